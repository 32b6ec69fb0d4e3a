"""Pointing heads, against the bare model's eager attention and boxes counted pixel by pixel."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close

from ictlens import InputError, Photo, Pointing, pointing_heads, viz
from ictlens.analysis.looking import attention_from, word_end
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.scene import Scene

OBJECTS = {"cat": [(14, 6, 30, 22), (22, 16, 38, 30)], "ice box": [(36, 28, 48, 40)]}
QUESTIONS = {"cat": "Is there a cat in the image?", "ice box": "Is there an ice box in the image?"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    picture(0).save(path := tmp_path_factory.mktemp("pointing") / "photo.png")
    return path


def part_inside(token, boxes, fine=40):
    """By a fine grid of points in the token."""
    x, y = np.meshgrid(*(token[i] + (np.arange(fine) + 0.5) / fine * (token[i + 2] - token[i]) for i in (0, 1)))
    return np.any([(x0 < x) & (x < x1) & (y0 < y) & (y < y1) for x0, y0, x1, y1 in boxes], 0).mean()


@torch.no_grad()
def test_shares_are_those_of_the_bare_models_eager_attention(family, cpu_family, file):
    eager = copy.deepcopy(cpu_family.hf_model)
    eager.set_attn_implementation("eager")
    found = {at: pointing_heads(family, Photo(file, OBJECTS), at=at, progress=False) for at in ("word", "last")}
    tokens = cpu_family.image_token_boxes(file)
    shows = ~tokens.isnan().any(1)
    for row, (name, prompt) in enumerate(QUESTIONS.items()):
        inputs = oracle.inputs_for(cpu_family, prompt, file)
        ids = inputs["input_ids"][0]
        patterns = torch.cat(eager(**inputs, output_attentions=True).attentions)
        patterns = patterns[..., ids == cpu_family.prompter.image_token][..., shows]
        inside = torch.tensor([part_inside(each, OBJECTS[name]) for each in tokens[shows].numpy()]).float()
        word = next(end for end in range(len(ids)) if cpu_family.to_string(ids[: end + 1]).endswith(f" {name}"))
        for at, position in (("word", word), ("last", -1)):
            weights = patterns[:, :, position]
            close(found[at].shares[row], (weights @ inside / weights.sum(-1)).nan_to_num(), 0.015)
            close(found[at].areas[row], inside.mean(), 0.005)
    scene = Scene(family.shared_prefix(), file, seed=0)
    close(attention_from(scene, [prompt], [name])[0][..., shows], patterns[:, :, word], 1e-5)


def test_a_photo_is_encoded_once_and_small_passes_change_nothing(model, file, monkeypatch):
    whole, calls, encode = pointing_heads(model, Photo(file, OBJECTS), progress=False), [], PrefixPath.encode
    monkeypatch.setattr(PrefixPath, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    monkeypatch.setattr("ictlens.models.budget.Budget.tokens_per_photo", 1)
    close(pointing_heads(model, {"one": Photo(file, OBJECTS)}, progress=False).shares, whole.shares, 1e-5)
    assert len(calls) == 1


def test_objects_that_are_large_cut_off_or_not_located_are_left_out(model, file):
    photo = Photo(file, {**OBJECTS, "kite": [(0, 0, 6, 44)], "dog": [], "boat": [(0, 0, 60, 44)]})
    found = pointing_heads(model, [photo], progress=False)
    assert found.objects == ("cat", "ice box", "boat") and "no box in the model's view: 2" in repr(found)
    assert found.areas[1:].tolist() == pytest.approx([12 * 12 / 44**2, 1], abs=0.005)  # of the centre crop
    assert pointing_heads(model, [photo], max_area=0.12, progress=False).objects == ("ice box",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "cat"}, "choose from word, last"),
        ({"max_area": 10}, "a share of the photo"),
        ({"max_area": 0.001}, "raise max_area"),
        ({"question": "Where is the {}?"}, "takes a function"),
        ({"question": lambda name: "What is it?"}, "'cat' is not in the prompt"),
        ({"photos": "photo.png"}, "give Photos"),
        ({"photos": []}, "no objects have a box"),
        ({"photos": Photo("gone.png", OBJECTS)}, "does not exist"),
    ],
)
def test_mistakes_are_named(model, file, options, message):
    with pytest.raises(InputError, match=message):
        pointing_heads(model, **{"photos": Photo(file, OBJECTS), **options}, progress=False)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text("tézy", min_size=1, max_size=5))
def test_a_word_is_found_where_it_stands_alone_and_not_within_another(model, word):
    ids = model.tokenizer.encode(f"Lo{word}e one {word} or {word}?", add_special_tokens=False)
    assert model.to_string(ids[: word_end(model.prompter.template, ids, word, 0) + 1]) == f"Lo{word}e one {word}"


def test_intervals_resample_whole_photos_and_the_heatmap_shows_the_pointing_head():
    areas = torch.linspace(0.02, 0.2, 10)
    shares = areas[:, None, None].repeat(1, 3, 4)
    shares[:, 2, 1] *= 4
    photos = [Path(f"{number}.png") for number in range(10)]
    once = Pointing(shares, areas, photos=photos, objects=["cat"] * 10, about="")
    twice = replace(once, shares=shares.repeat(2, 1, 1), areas=areas.repeat(2), photos=photos * 2)
    close(twice.interval, once.interval)
    low, high = once.interval
    assert float(high[0, 0] - low[0, 0]) == pytest.approx(2 * 1.96 * float(areas.std(correction=0)) / 10**0.5, rel=0.1)
    assert [float(each[2, 1]) for each in (once.ratio, *once.ratio_interval)] == pytest.approx([4, 4, 4])
    assert replace(once, photos=photos[:5] * 2).interval is None and once.top_heads(1) == [(2, 1)]

    figure = viz.head_heatmap(once, top_k=1)
    (heatmap, dots), scale = figure.data, figure.layout.coloraxis
    assert heatmap.z.tolist() == once.share.tolist() and (dots.y, dots.x) == ((2,), (1,))
    assert "4.0 [4.0, 4.0] times" in heatmap.text[2][1]
    assert [at * scale.cmax for at, colour in scale.colorscale if colour == "#ffffff"] == pytest.approx([0.11])
