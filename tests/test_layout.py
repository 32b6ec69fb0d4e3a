"""Imports point down, and light jobs import no heavy library."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import write_coco, write_lines

COMMANDS = """
import json, sys
from ictlens.cli import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as ended:
        assert not ended.code, arguments
"""


def modules_after(code, *arguments):
    """The modules that a fresh interpreter holds after running `code`."""
    code += "\nimport sys; print(); print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).splitlines()[-1].split())


def test_imports_point_down():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run([linter, "--no-cache"], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_help_and_score_import_no_torch(tmp_path):
    write_coco(tmp_path, 4)
    write_lines(tmp_path / "captions.jsonl", [{"image_id": 1, "caption": "A cat."}])
    write_lines(tmp_path / "q.jsonl", [{"question_id": 1, "image": "a.png", "text": "A cat?", "label": "yes"}])
    write_lines(tmp_path / "a.jsonl", [{"question_id": 1, "answer": "Yes"}])
    (tmp_path / "objects.json").write_text('{"1": ["cat"]}')
    runs = [
        ["--help"],
        ["eval", "--help"],
        ["questions", tmp_path / "instances.json", "--out", tmp_path / "built.jsonl"],
        ["score", "--questions", tmp_path / "q.jsonl", "--answers", tmp_path / "a.jsonl"],
        ["score", "--objects", tmp_path / "objects.json", "--answers", tmp_path / "captions.jsonl"],
    ]
    modules = modules_after(COMMANDS, json.dumps(runs, default=str))
    assert "ictlens.tasks.chair" in modules and not modules & {"torch", "transformers"}


def test_a_shipped_fit_its_heatmap_and_its_results_import_no_transformers():
    modules = modules_after(
        "from ictlens import ICT, Results, viz\n"
        "viz.head_heatmap(ICT.load('smolvlm-256m'))\n"
        "print(Results.load('smolvlm-256m'))"
    )
    assert "plotly" in modules and "transformers" not in modules
