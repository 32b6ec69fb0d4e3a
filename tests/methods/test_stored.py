"""What released versions wrote must open, whole, in every later one. Never rewrite the files in tests/stored."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import picture
from safetensors.torch import load_file
from scoring import contents, run
from stored_model import stored_model

from ictlens import ICT, InputError, Results, Shift, ask, load_pope, score_files, write_report

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
FORMAT_3 = FORMAT_1.with_name("format-3")


def test_a_steering_file_of_format_1():
    ict = ICT.load(FORMAT_1 / "steering.safetensors")
    assert (float(ict.shift().vectors.norm()), ict.tuning.yes_bias) == pytest.approx((1.97191, -0.25679), abs=1e-5)
    assert ict.image.top_heads(2) == [(2, 2), (0, 1)]
    assert (len(ict.origin.fit_images), len(ict.origin.tuning_images), len(ict.object.trusted)) == (6, 2, 6)


def test_a_results_folder_of_format_1():
    results, answers = Results.load(FORMAT_1 / "results"), FORMAT_1 / "results" / "answers" / "random"
    assert "56.2 [50.0, 68.8]" in str(results)
    assert score_files(answers / "_questions.jsonl", answers / "ict.jsonl")[0]["f1"] == results.row("ict")["f1"]


def test_format_1_has_no_plus_and_survives_being_saved_again(tmp_path):
    old = ICT.load(FORMAT_1 / "steering.safetensors")
    old.save(tmp_path / "again")
    new = ICT.load(tmp_path / "again")
    assert (new.plus, new.image.floor, new.origin, new.shift().digest) == (None, None, old.origin, old.shift().digest)
    assert old.image.profiles is new.object.profiles is None
    write_report(tmp_path / "report.html", old, FORMAT_1 / "results")
    assert "56.2 [50.0, 68.8]" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_steering_file_of_format_2_and_its_results():
    ict, results = ICT.load(FORMAT_2 / "steering.safetensors"), Results.load(FORMAT_2 / "results")
    assert ict.plus.held_back["auroc"] == 0.75
    assert (ict.image.floor, results.row("ict-plus")["auroc"]) == pytest.approx((0.69048, 0.44983), abs=1e-5)


@pytest.mark.parametrize("folder", [FORMAT_2, FORMAT_3])
def test_an_older_plus_opens_whole_and_takes_every_name_for_a_strange_one(folder):
    ict, stored = ICT.load(folder / "steering.safetensors"), load_file(folder / "steering.safetensors")
    kept = {"plus.weights": ict.plus.weights, "plus.bias": ict.plus.bias, "plus.shift": ict.plus.shift.vectors}
    assert all(torch.equal(stored[name], tensor) for name, tensor in kept.items()) and ict.look is None
    steps = ict.plus.step(ict.tuning.yes_bias + torch.tensor([4.0, -4.0]), torch.zeros(2, 0))
    assert (steps - ict.tuning.yes_bias).tolist() == pytest.approx([1, -3])


def test_a_steering_file_of_format_3_and_a_shift_file():
    ict, shift = ICT.load(FORMAT_3 / "steering.safetensors"), Shift.load(FORMAT_3 / "shift.safetensors")
    assert ict.image.top_heads(2) == [(2, 3), (0, 2)]
    assert float(ict.shift().vectors.norm()) == pytest.approx(0.2037, abs=1e-4)
    assert (shift.digest, shift.site) == ("1771a27202f8abbc", "resid_post")
    for each in (ict.provenance, shift.provenance):
        assert each.model.weights and "size" in each.preprocessing and all(photo.picture for photo in each.photos)
        assert not list(each.differences(stored_model().provenance()))


def test_a_steering_file_of_format_4_answers_as_it_did():
    ict = ICT.load(FORMAT_1.with_name("format-4") / "steering.safetensors")
    assert (ict.plus.digest, ict.look.digest, ict.look.vicrop_layer) == ("6ab82e8c7266968b", "dc3ded0ad381a722", 2)
    assert ict.image.profiles.photos == ict.origin.fit_images
    answers = ask(stored_model(), "Is there a cat?", image=picture(7), steering=ict, max_new_tokens=1)
    assert answers.steered.p_yes == pytest.approx(0.4793, abs=1e-3)


def test_a_results_folder_of_format_2_opens_and_a_rerun_keeps_its_answers(tmp_path):
    folder, data = shutil.copytree(FORMAT_3 / "results", tmp_path / "out"), FORMAT_1.with_name("unfinished")
    results, ict = Results.load(folder), ICT.load(FORMAT_3 / "steering.safetensors")
    assert results.row("pai")["f1"] == pytest.approx(2 / 3) and "alpha=3" in str(results)
    write_report(tmp_path / "report.html", ict, folder)
    asked, before = load_pope(data / "asked.jsonl", data / "images"), contents(folder / "answers")
    again = run(stored_model(), asked, "ict", "pai", steering=ict, max_new_tokens=2, out=folder)
    assert again.row("pai")["f1"] == results.row("pai")["f1"] and contents(folder / "answers") == before


@pytest.mark.parametrize(("name", "shape"), [("smolvlm-256m", (30, 9, 64)), ("SmolVLM-500M", (32, 15, 64))])
def test_a_shipped_fit_and_its_results_open_by_name(name, shape):
    ict, row = ICT.load(name), Results.load(name).row("ict", "balanced")
    assert ict.plus.shift.vectors.shape == shape and name.lower() in ict.model.name.lower()
    assert (row["alpha"], row["top_k"]) == (ict.setting.alpha, ict.setting.top_k)


def test_the_shipped_fits_have_full_provenance_and_refuse_each_others_results(tmp_path):
    for name, other in (("smolvlm-256m", "smolvlm-500m"), ("smolvlm-500m", "smolvlm-256m")):
        made = ICT.load(name).provenance
        assert len(made.model.weights) > 400 and made.preprocessing.keys() >= {"tiling", "size"}
        assert all(photo.picture for photo in made.photos)
        write_report(tmp_path / "report.html", name, name)
        with pytest.raises(InputError, match="another fit"):
            write_report(tmp_path / "report.html", name, other)
