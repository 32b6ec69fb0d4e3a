"""The manual's examples run, on a small model with SmolVLM's layers and heads in place of every real one."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import typer
from conftest import picture, write_coco, write_lines

import ictlens
from ictlens import ICT, HookedLVLM, build_questions
from ictlens.cli import app
from ictlens.core.shipped import SHIPPED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their commands need the network or the real test data, so only their options are checked.
NOT_RUN = re.compile(r"\$D|--detector|pope\.json|^ictlens (data|reproduce|demo)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("manual"), {"num_hidden_layers": 30, "num_attention_heads": 9}
    photos = write_coco(folder, 12)
    parts = tiny.randomise(*tiny.llava(**shape, num_key_value_heads=3, hidden_size=36))
    model = tiny.make_answering(HookedLVLM(*parts), photos[:2])
    ict, questions = ICT.fit(model, photos[:4], grid=[(1, 8)], progress=False), build_questions(photos)
    write_lines(folder / "questions.jsonl", [question.row(question.image.name) for question in questions])
    rows = (f"{each.image.name},{each.text},{each.label}\n" for each in questions)
    (folder / "questions.csv").write_text("image,question,answer\n" + "".join(rows))
    ict.save(folder / "steering.safetensors")
    for name in SHIPPED:  # a file of this name comes before the shipped one
        ict.save(folder / name)
    for name in ("cat.png", "photo.jpg"):
        picture(0, (400, 300)).save(folder / name)
    return folder, parts


@pytest.fixture
def workspace(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared[0], tmp_path / "here"))
    monkeypatch.setattr("ictlens.models.hooked.load", lambda *_, **__: prepared[1])
    monkeypatch.setattr("ictlens.engine.reply.Reply.finished", property(lambda reply: len(reply.tokens) > 1))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, workspace):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 1


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_commands_parse_and_run(page, workspace, cli):
    group = typer.main.get_command(app)
    for line in re.findall(r"^ictlens .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line.replace("--limit 250", "--limit 6"), comments=True)[1:]
        group.commands[name].make_context(name, list(arguments))
        if page.name in ("README.md", "cli.md", "plus.md") and not NOT_RUN.search(line):
            assert cli(name, *arguments)


def test_the_manual_builds_with_no_broken_link_and_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    anchors = set(re.findall(r'id="[\w.]+\.(\w+)"', (tmp_path / "api.html").read_text(encoding="utf-8")))
    assert {*ictlens.__all__, *ictlens.viz.__all__} - anchors <= {"__version__", "viz"}
