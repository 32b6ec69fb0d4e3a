"""A results folder goes on only with the model, the methods and the truth that began it."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import tiny
import torch
from scoring import contents, described, margins, noise, push, run, stored
from stored_model import stored_model
from transformers import BitsAndBytesConfig

from ictlens import ICT, HookedLVLM, InputError, LogitRule, Method, Results, Shift, load_chair, load_pope
from ictlens.tasks.yesno import YesNoScorer

UNFINISHED = Path(__file__).parents[1] / "stored" / "unfinished"


def refused(folder, cause, *arguments, **options):
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        run(*arguments, out=folder, **options)
    assert contents(folder) == before


def first_convolution(model):
    return next(module for module in model.hf_model.modules() if isinstance(module, torch.nn.Conv2d))


def test_a_fine_tune_of_a_4_bit_model_is_refused(questions, tmp_path):
    def load(name):
        skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
        config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
        return HookedLVLM.from_pretrained(tmp_path / name, device_map="cpu", quantization_config=config)

    pytest.importorskip("bitsandbytes")
    model = HookedLVLM(*tiny.randomise(*tiny.llava(hidden_size=64, intermediate_size=64)))
    tiny.save(model, tmp_path / "base")
    model.parts.decoder.layers[1].mlp.down_proj.weight.data += 0.01 * noise(64, 64)  # too little for a sketch to see
    tiny.save(model, tmp_path / "tuned")
    first = run(load("base"), questions[:2], max_new_tokens=1, out=tmp_path / "out")
    refused(tmp_path / "out", "an earlier run", load("tuned"), questions[:2], max_new_tokens=1)
    assert run(load("base"), questions[:2], max_new_tokens=1, out=tmp_path / "out").rows == first.rows


def test_another_adapter_or_none_is_refused(model, questions, tmp_path):
    lora = peft.LoraConfig(target_modules=r".*language_model.*\.[qv]_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model.hf_model), lora)
    adapted.add_adapter("other", copy.deepcopy(lora))
    arguments = HookedLVLM(adapted, model.processor), questions[:2]
    first = run(*arguments, out=tmp_path)
    with adapted.disable_adapter():
        refused(tmp_path, "lacks the adapter", *arguments)
    adapted.set_adapter("other")
    refused(tmp_path, "another adapter", *arguments)
    adapted.set_adapter("default")
    assert run(*arguments, out=tmp_path).rows == first.rows


def test_a_torch_hook_on_the_tower_that_came_went_or_changed_is_refused(model, questions, tmp_path):
    def scaled(factor):
        return first_convolution(model).register_forward_hook(lambda _, args, x: x * factor)

    arguments = model, questions[:2]
    run(*arguments, out=tmp_path / "bare")
    with scaled(0):
        refused(tmp_path / "bare", "torch hooks", *arguments)
        first = run(*arguments, out=tmp_path / "hooked")
        assert run(*arguments, out=tmp_path / "hooked").rows == first.rows
    refused(tmp_path / "hooked", "torch hooks", *arguments)
    with scaled(-1):
        refused(tmp_path / "hooked", "has changed", *arguments)


METHODS = {
    "hooks": lambda size: Method("mine", push(size)),
    "builder": lambda size: Method("mine", lambda example: push(size)),
    "rule": lambda size: Method("mine", rule=LogitRule([], lambda logits: size * logits)),
    "shift": lambda size: Method("mine", Shift(size * noise(3, 4, 8))),
    "projection": lambda size: Method("mine", Shift(noise(3, 4, 8)).project_out(size)),
    "version": lambda size: Method("mine", push(), version=round(100 * size)),
    "details": lambda size: Method("mine", push(), details={"size": size, "helper": lambda: size}),
}


@pytest.mark.parametrize("kind", METHODS)
def test_a_killed_run_of_any_method_resumes_unless_the_method_was_edited(model, questions, tmp_path, kind):
    run(model, questions[:12:3], METHODS[kind](1), out=tmp_path)
    whole, file = contents(tmp_path), tmp_path / "answers" / "random" / "mine.jsonl"
    file.write_bytes(file.read_bytes()[:-200])
    (tmp_path / "results.json").unlink()
    refused(tmp_path, "an earlier run", model, questions[:12:3], METHODS[kind](1.05))
    run(model, questions[:12:3], METHODS[kind](1), out=tmp_path)
    assert contents(tmp_path) == whole


def test_an_edit_too_small_to_change_an_open_reply_is_refused(model, questions, tmp_path):
    asked = described(questions)
    first = run(model, asked, Method("mine", push()), max_new_tokens=2, out=tmp_path)
    assert run(model, asked, Method("mine", push(1.02)), max_new_tokens=2).answers == first.answers
    refused(tmp_path, "has changed", model, asked, Method("mine", push(1.02)), max_new_tokens=2)


@pytest.mark.parametrize("kind", ["shift", "version"])
def test_a_name_stands_for_one_method_on_all_of_a_folders_benchmarks(model, questions, tmp_path, kind):
    run(model, questions[:2], METHODS[kind](1), max_new_tokens=1, out=tmp_path)
    refused(tmp_path, "an earlier run", model, described(questions), METHODS[kind](2), max_new_tokens=1)


def test_a_new_version_of_a_scorer_scores_the_earlier_methods_again(model, questions, tmp_path, monkeypatch):
    run(model, questions[:8:4], Method("a", push()), out=tmp_path)
    monkeypatch.setattr(YesNoScorer, "version", 99)
    run(model, questions[:8:4], Method("b", push(2)), controls=False, out=tmp_path)
    assert {row["method"]: row["scorer_version"] for row in Results.load(tmp_path).rows} == dict.fromkeys(
        ["plain", "a", "yes-bias", "b"], 99
    )
    monkeypatch.setattr(YesNoScorer, "version", 100)
    (tmp_path / "answers" / "random" / "a.jsonl").unlink()
    refused(tmp_path, "another truth or scorer", model, questions[:8:4])


def test_chair_rows_with_and_without_captions_never_share_a_table(model, test_photos, tmp_path):
    def says_dog(logits, hook):
        logits[..., model.to_single_token(" dog")] = 99

    folder, file = test_photos[0].image.parents[1], tmp_path / "captions.json"
    images = json.loads((folder / "instances.json").read_text())["images"]
    dogs = [{"image_id": image["id"], "caption": "A dog."} for image in images]
    file.write_text(json.dumps({"images": images, "annotations": dogs}))
    rows = []
    for name, captions in (("a", None), ("b", file)):
        items = load_chair(folder / "instances.json", folder / "images", captions=captions)
        method = Method(name, [("hook_unembed", says_dog)])
        rows += run(model, items, method, controls=False, max_new_tokens=1, out=tmp_path / "out").rows
    without_dog = sum("dog" not in photo.objects for photo in test_photos) / len(test_photos)
    assert [row["chair_s"] for row in rows] == [without_dog, 0] and without_dog and len(Results(rows).tables()) == 2
    assert [row["chair_s"] for row in Results.load(tmp_path / "out").rows] == [0, 0]


@pytest.fixture
def unfinished(tmp_path):
    """A folder that version 0.2.0 left in the middle of a line, and the arguments of its run."""
    asked, fit = load_pope(UNFINISHED / "asked.jsonl", UNFINISHED / "images"), UNFINISHED / "steering.safetensors"
    folder = shutil.copytree(UNFINISHED / "results", tmp_path / "old")
    return folder, (asked, "ict", "vcd"), {"steering": ICT.load(fit), "max_new_tokens": 2}


def test_an_unfinished_folder_of_format_1_is_resumed_with_every_answer_kept(unfinished, tmp_path):
    folder, arguments, options = unfinished
    before = {path: data.rpartition(b"\n")[0] for path, data in contents(folder / "answers").items()}
    resumed, fresh = (run(stored_model(), *arguments, **options, out=out) for out in (folder, tmp_path / "new"))
    assert resumed.answers == fresh.answers and len(stored(folder, "ict", "asked")) == 6
    for name in ("plain", "ict", "vcd", "random-shift"):
        assert margins(folder, name, "asked") == pytest.approx(margins(tmp_path / "new", name, "asked"), abs=1e-4)
    assert all(path.read_bytes().startswith(data) for path, data in before.items())
    assert run(stored_model(), *arguments, **options, out=folder).rows == resumed.rows == Results.load(folder).rows


def test_an_unfinished_folder_of_format_1_refuses_what_its_hash_saw_and_what_it_missed(unfinished):
    folder, arguments, options = unfinished
    model = stored_model()
    with first_convolution(model).register_forward_hook(lambda _, args, x: -x):
        refused(folder, "has changed", model, *arguments, **options)
        other = [replace(each, benchmark="other") for each in arguments[0]]
        refused(folder, "recorded too little", model, other, **options)
    first_convolution(model).weight.data[0] += 1
    refused(folder, "an earlier run had weights", model, *arguments, **options, transfer=True)
