"""The small mode of benchmarks/gpu.py."""

import importlib
import json
from pathlib import Path

import pytest


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu")


def run(gpu, folder, options):
    status = gpu.main(["--small", "--out", str(folder / "gpu.json"), *options.split()])
    return status, [row for row in json.loads((folder / "gpu.json").read_text())["results"] if row["job"] != "build"]


def test_the_jobs_run_and_agree_with_their_peers(gpu, tmp_path):
    status, rows = run(gpu, tmp_path, "--models llava --jobs pope6 captions probes capped")
    assert status == 0
    assert [row["job"] for row in rows] == ["pope6", "captions", "fit", "pope18", "captions", "probes", "probes"]
    assert all(row["agrees"] for row in rows if row["job"] != "fit")
    assert all(row["planned_gb"] > 0 for row in rows[1:5])
    assert rows[0]["ratio"] == pytest.approx(rows[0]["peer_ms_per_photo"] / rows[0]["ms_per_photo"], rel=0.01)


def test_a_failure_and_a_disagreement_are_reported_and_the_other_jobs_go_on(gpu, tmp_path, monkeypatch):
    margins = gpu.Transformers.margins
    monkeypatch.setattr(gpu.Transformers, "margins", lambda *arguments: margins(*arguments).flip(0))
    monkeypatch.setattr(gpu, "linear_svc", None)
    status, (pope, captions, *probes) = run(gpu, tmp_path, "--models qwen --jobs pope6 captions probes --photos 3")
    assert (status, pope["agrees"], captions["agrees"]) == (1, False, True)
    assert len(probes) == 2 and all(row["error"].startswith("TypeError") for row in probes)
