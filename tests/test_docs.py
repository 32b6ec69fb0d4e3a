"""The manual's examples run, on a small model with SmolVLM's layers and heads in place of every real one."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny
import typer
from conftest import picture, write_coco, write_lines

import ictlens
from ictlens import ICT, HookedLVLM, build_questions
from ictlens.cli import app
from ictlens.core.shipped import SHIPPED
from ictlens.methods import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADDING = ROOT / "docs" / "adding-a-method.md"
# Their commands need the network or the real test data, so only their options are checked.
NOT_RUN = re.compile(r"\$D|--detector|pope\.json|^ictlens (data|reproduce|demo)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("manual"), {"num_hidden_layers": 30, "num_attention_heads": 9}
    photos = write_coco(folder, 13)
    parts = tiny.randomise(*tiny.llava(**shape, num_key_value_heads=3, hidden_size=36))
    model = tiny.make_answering(HookedLVLM(*parts), photos[:2])
    fitted = [*photos[:4], photos[-1]]  # one is held back, and twins need four
    ict, questions = ICT.fit(model, fitted, grid=[(1, 8)], progress=False).at(1, top_k=8), build_questions(photos)
    write_lines(folder / "questions.jsonl", [question.row(question.image.name) for question in questions])
    for name, some in (("tuning", photos[4:6]), ("test", photos[6:8])):
        first = [next(each for each in questions if each.image == photo.image) for photo in some]
        write_lines(folder / f"{name}.jsonl", [question.row(question.image.name) for question in first])
    for block in blocks(ADDING, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)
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
    registry.find("plain")  # loads the built-in methods, so that only what the examples register is forgotten
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, workspace):
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_commands_parse_and_run(page, workspace, cli):
    group = typer.main.get_command(app)
    for line in re.findall(r"^ictlens .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line.replace("--limit 250", "--limit 6"), comments=True)[1:]
        group.commands[name].make_context(name, list(arguments))
        if page.name in ("README.md", "cli.md", "plus.md", "look-again.md", ADDING.name) and not NOT_RUN.search(line):
            assert cli(name, *arguments)


def test_the_example_method_has_30_lines_at_most_and_ships_by_its_entry_point(workspace, monkeypatch):
    assert len(Path("lean.py").read_text().splitlines()) <= 30
    ((group, points),) = tomllib.loads(*blocks(ADDING, "toml"))["project"]["entry-points"].items()
    (installed := Path("lean-1.0.dist-info")).mkdir()
    (installed / "METADATA").write_text("Name: lean\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nlean = {points['lean']}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert registry.named("lean").details == {"alpha": 0.5, "gamma": 0.5, "depth": 0.6}
    del sys.modules["lean"]


def test_the_tables_of_the_command_line_have_every_command_and_option_and_no_other():
    tables = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8").partition("\n## ")[0]
    commands = typer.main.get_command(app).commands
    options = {name for each in commands.values() for one in each.params for name in (*one.opts, *one.secondary_opts)}
    assert set(re.findall(r"`(--[\w-]+)", tables)) == {name for name in options if name.startswith("--")}
    assert set(re.findall(r"^\| `([a-z]+)", tables, re.MULTILINE)) == set(commands)


def test_every_source_file_that_the_manual_names_exists():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = set(re.findall(r"(?<![\w/$])\w+/[\w/]+\.(?:py|txt|sh)\b", text))
    assert "methods/pai.py" in named
    assert {path for path in named if not ((ROOT / path).exists() or (ROOT / "ictlens" / path).exists())} == set()


def test_the_api_reference_lists_the_public_names_as_they_are_imported():
    listed = re.findall(r"^::: ictlens\.(.*)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted([*listed, "__version__"]) == sorted(ictlens.__all__)


def test_the_manual_builds_with_no_broken_link_and_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    anchors = set(re.findall(r'id="[\w.]+\.(\w+)"', (tmp_path / "api.html").read_text(encoding="utf-8")))
    assert {*ictlens.__all__, *ictlens.viz.__all__} - anchors <= {"__version__", "viz"}


def test_a_notebook_holds_its_own_pictures():
    for file in sorted(ROOT.glob("notebooks/*.ipynb")):
        for cell in json.loads(file.read_text(encoding="utf-8"))["cells"]:
            shown = re.findall(r"!\[.*?\]\((.*?)\)", "".join(cell["source"]))
            assert set(shown) == {f"attachment:{name}" for name in cell.get("attachments", ())}, file.name
