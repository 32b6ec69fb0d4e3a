"""The command line, from files to files."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from conftest import write_lines
from layouts import write_mme

from ictlens import ICT
from ictlens.engine.prefix import PrefixPath

# Stalls for good at its fifth photo, so that the kill lands midway however fast the machine is.
STALLING = """
import itertools, pathlib, sys, time, torch
from ictlens.cli import main
from ictlens.engine.scene import Scene
torch.set_num_threads(1)
count, start = itertools.count(1), Scene.__init__
def stall(*args, **options):
    if next(count) == 5:
        pathlib.Path(sys.argv[1]).touch()
        time.sleep(600)
    start(*args, **options)
Scene.__init__ = stall
main(sys.argv[2:])
"""


def kill_midway(arguments, tmp_path):
    with subprocess.Popen([sys.executable, "-c", STALLING, tmp_path / "stalled", *arguments]) as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_fit_eval_and_score_agree(cli, commands, tmp_path):
    assert "fitted on 12 photos" in cli(*commands["fit"], "--out", tmp_path / "s.safetensors")
    assert not list(tmp_path.glob("*.partial"))
    printed = cli(*commands["eval"], "--steering", tmp_path / "s.safetensors", "--alpha", 2, "--out", tmp_path / "out")
    assert "vs yes-bias" in printed and "alpha=2, beta=2" in printed
    rows = json.loads((tmp_path / "out" / "results.json").read_text())
    assert len(rows) == 6
    for row in rows:
        answers = tmp_path / "out" / "answers" / "q" / f"{row['method']}.jsonl"
        scored = json.loads(cli("score", "--questions", tmp_path / "q.jsonl", "--answers", answers, "--json"))
        assert {"benchmark", "method", "n", "accuracy", "precision", "recall", "f1", "yes_ratio", "auroc"} <= set(
            scored
        )
        assert scored == {name: row[name] for name in scored}


def test_fit_can_leave_out_a_question_files_photos(cli, commands, tmp_path):
    cli(*commands["fit"], "--exclude", tmp_path / "q.jsonl", "--limit", 6, "--out", tmp_path / "s")
    origin = ICT.load(tmp_path / "s").origin
    names = {image.name for image in (*origin.fit_images, *origin.tuning_images)}
    assert len(names) == 6 and not names & {f"photo{number}.png" for number in range(1, 9)}


def test_one_eval_takes_every_kind_of_benchmark(cli, commands, tmp_path):
    choice = {"image": "photo1.png", "question": "Which?", "options": ["red", "blue"], "answer": "A"}
    kinds = ["--questions", write_lines(tmp_path / "choice.jsonl", [choice])]
    kinds += ["--mme", write_mme(tmp_path / "mme", ["color"]), "--chair", tmp_path / "b" / "instances.json"]
    printed = cli(*commands["eval"], *kinds, "--max-new-tokens", 3, "--out", tmp_path / "out")
    assert "acc+" in printed and "CHAIRs" in printed
    rows = json.loads((tmp_path / "out" / "results.json").read_text())
    assert {row["benchmark"] for row in rows} == {"q", "choice", "mme-color", "chair"}
    cli(
        *commands["eval"][:5],
        "--open",
        tmp_path / "q.jsonl",
        "--limit",
        1,
        "--max-new-tokens",
        3,
        "--out",
        tmp_path / "open",
    )
    assert "No judge" in (tmp_path / "open" / "q.html").read_text()


def test_sweep_writes_rows_and_curves(cli, commands, tmp_path):
    cli(*commands["sweep"], "--alpha=-1,0,1", "--top-k", 2, "--top-k", 3, "--out", tmp_path / "out")
    assert len(json.loads((tmp_path / "out" / "results.json").read_text())) == 2 + 6
    assert "K = 3" in (tmp_path / "out" / "sweep.html").read_text()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_fit_resumes_to_the_same_file(cli, commands, tmp_path):
    cli(*commands["fit"], "--out", tmp_path / "whole")
    kill_midway([*commands["fit"], "--out", tmp_path / "broken"], tmp_path)
    assert not (tmp_path / "broken").exists()
    assert len(list((tmp_path / "broken.partial").glob("[!.]*"))) >= 4
    cli(*commands["fit"], "--out", tmp_path / "broken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_eval_resumes_to_the_same_files(cli, commands, tmp_path):
    command = [*commands["eval"], "--method", "ict,sampled,vcd", "--out"]
    cli(*command, tmp_path / "whole")
    kill_midway([*command, tmp_path / "broken"], tmp_path)
    answers = tmp_path / "broken" / "answers" / "q" / "ict.jsonl"
    answers.write_bytes(answers.read_bytes()[:-25])  # a half-written last line
    cli(*command, tmp_path / "broken")
    files = [path.relative_to(tmp_path / "whole") for path in (tmp_path / "whole").rglob("*.json*")]
    files.remove(Path("seconds.json"))
    assert len(files) == 12
    for file in files:
        assert (tmp_path / "broken" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.parametrize("command", ["fit", "eval"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(Path.unlink, "does not exist"), (lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be read")],
)
def test_a_bad_image_is_found_before_the_run_and_nothing_is_lost(
    cli, commands, tmp_path, monkeypatch, command, damage, cause
):
    monkeypatch.delattr(PrefixPath, "encode")
    damage(tmp_path / ("a" if command == "fit" else "b") / "images" / "photo8.png")
    before = (tmp_path / "given.safetensors").read_bytes()
    line = cli(*commands[command], "--out", tmp_path / ("given.safetensors" if command == "fit" else "out"), status=2)
    assert ("instances.json, images row 8" if command == "fit" else "q.jsonl, row ") in line
    assert "photo8.png" in line and cause in line
    assert (tmp_path / "given.safetensors").read_bytes() == before


def test_the_wrong_model_is_refused(cli, commands, tmp_path):
    other = tiny.build("llava", seed=1)
    command = [*commands["eval"], "--out", tmp_path / "out", "--model"]
    assert "another model" in cli(*command, tiny.save(other, tmp_path / "other"), status=2)
    assert "Wrote" in cli(*command, tmp_path / "other", "--transfer")
    transformers.LlamaForCausalLM(other.parts.decoder.config).save_pretrained(tmp_path / "text")
    assert "not a vision-language model" in cli(*command, tmp_path / "text", status=2)
    assert "cannot load" in cli(*command, tmp_path / "a", status=2)
    (weights := tmp_path / "other" / "model.safetensors").write_bytes(weights.read_bytes()[:-99])
    assert "cannot load" in cli(*command, tmp_path / "other", status=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--method", "magic"], "unknown method"),
        (["--top-k", 99], "choose 1 to 12"),
        (["--pad"], "was fitted with pad=False"),
        (["--dtype", "int3x"], "unknown dtype"),
        (["--device", "abacus"], "cannot use device"),
        (["--steering", "absent"], "no such file"),
    ],
)
def test_bad_options_get_one_line(cli, commands, tmp_path, options, cause):
    assert cause in cli(*commands["eval"], "--out", tmp_path / "out", *options, status=2)


def test_the_demo_writes_its_page_and_says_that_it_is_no_result(cli, model_folder, tmp_path):
    assert "not a result" in cli("demo", "--model", model_folder, "--out", tmp_path / "demo")
    page = (tmp_path / "demo" / "index.html").read_text()
    assert "not a result" in page and "model-labelled" in page
    assert torch.isfinite(ICT.load(tmp_path / "demo" / "steering.safetensors").object.shift).all()
