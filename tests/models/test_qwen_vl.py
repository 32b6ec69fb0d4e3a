"""The original Qwen-VL, from a checkpoint in its published layout."""

import json

import pytest
import qwen_vl_reference as reference
import torch
from oracle import close

from ictlens import ICT, HookedLVLM, InputError

IMAGE = "<img>" + "<imgpad>" * 256 + "</img>"


@pytest.mark.parametrize(
    ("chat", "prompt", "expected"),
    [
        (
            True,
            "Is it red?",
            f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nPicture 1: {IMAGE}\n"
            "Is it red?<|im_end|>\n<|im_start|>assistant\n",
        ),
        (False, "Is it red?", f"{IMAGE}Is it red? Answer:"),
        (False, "Describe the image in English:", f"{IMAGE}Describe the image in English:"),
    ],
    ids=["chat", "base question", "base caption"],
)
def test_it_matches_the_reference_under_both_prompt_forms(tmp_path, photo, chat, prompt, expected):
    weights = reference.write_checkpoint(tmp_path, n_queries=256, chat=chat)
    model = HookedLVLM.from_pretrained(tmp_path, device="cpu")
    ids = model.to_tokens(prompt, image=photo)[0].tolist()
    assert model.to_string(ids) == expected
    with torch.no_grad():
        close(model(prompt, image=photo)[0], reference.logits(weights, ids, photo))
    stops = model.tokenizer.convert_ids_to_tokens(model.hf_model.generation_config.eos_token_id)
    assert stops == ["<|im_end|>", "<|im_start|>"] * chat + ["<|endoftext|>"]


def test_it_goes_through_fit_and_eval(tmp_path, cli, photos, test_photos):
    reference.write_checkpoint(tmp_path / "qwen")
    fit, test = photos[0].image.parents[1], test_photos[0].image.parents[1]
    shared = ["--model", tmp_path / "qwen"]
    cli("fit", *shared, "--images", fit / "images", "--boxes", fit / "instances.json", "--out", tmp_path / "s")
    cli("questions", test / "instances.json", "--out", tmp_path / "q.jsonl")
    files = ["--questions", tmp_path / "q.jsonl", "--steering", tmp_path / "s", "--out", tmp_path / "out"]
    cli("eval", *shared, "--images", test / "images", *files, "--limit", 3)
    assert ICT.load(tmp_path / "s").image.shift.shape == (3, 4, 64)
    assert len(json.loads((tmp_path / "out" / "results.json").read_text())) == 6


def test_it_loads_offloaded(tmp_path, photo):
    reference.write_checkpoint(tmp_path / "qwen")
    whole = HookedLVLM.from_pretrained(tmp_path / "qwen", device="cpu")
    options = {"device_map": "auto", "max_memory": {"cpu": "5MB"}, "offload_folder": tmp_path / "offload"}
    split = HookedLVLM.from_pretrained(tmp_path / "qwen", dtype="float32", **options)
    assert "disk" in split.hf_model.hf_device_map.values()
    close(split("Is it red?", image=photo), whole("Is it red?", image=photo))


def test_a_prompt_past_the_length_where_qwen2_agrees_is_refused(tmp_path):
    reference.write_checkpoint(tmp_path)
    with pytest.raises(InputError, match="limit of 2,048"):
        HookedLVLM.from_pretrained(tmp_path)("x" * 2100)


def test_a_reply_that_would_pass_the_trained_length_is_refused(tmp_path):
    reference.write_checkpoint(tmp_path)
    model = HookedLVLM.from_pretrained(tmp_path, device="cpu")
    tokens = torch.full((1, 2047), 5)
    assert isinstance(model.generate(tokens, min_new_tokens=2, max_new_tokens=2), str)
    with pytest.raises(InputError, match="2,048 tokens, reply included"):
        model.generate(tokens, min_new_tokens=3, max_new_tokens=3)
