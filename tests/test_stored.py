"""What released versions wrote must open, whole, in every later one. Never rewrite the files in tests/stored."""

from pathlib import Path

import pytest

from ictlens import ICT, Results, score_files

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"


def test_a_steering_file_of_format_1():
    ict = ICT.load(FORMAT_1 / "steering.safetensors")
    assert (float(ict.shift().vectors.norm()), ict.tuning.yes_bias) == pytest.approx((1.97191, -0.25679), abs=1e-5)
    assert ict.image.top_heads(2) == [(2, 2), (0, 1)]
    assert (len(ict.origin.fit_images), len(ict.origin.tuning_images), len(ict.object.trusted)) == (6, 2, 6)


def test_a_results_folder_of_format_1():
    results, answers = Results.load(FORMAT_1 / "results"), FORMAT_1 / "results" / "answers" / "random"
    assert "56.2 [50.0, 68.8]" in str(results)
    assert score_files(answers / "_questions.jsonl", answers / "ict.jsonl")[0]["f1"] == results.row("ict")["f1"]
