"""`ICT.fit`, its hooks and its file."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import oracle
import pytest
import safetensors.torch
import tiny
import torch
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close
from PIL import Image, ImageFilter

from ictlens import ICT, InputError, Photo, Recipe, build_questions, evaluate, noised_inputs
from ictlens.core.images import Box, painted
from ictlens.data.photos import identify
from ictlens.engine.prefix import PrefixPath
from ictlens.methods.baselines import best_bias
from ictlens.methods.ict.recipe import RECIPES
from ictlens.methods.ict.split import split
from ictlens.methods.ict.tuning import tune
from ictlens.tasks.pope import ask_about

PROMPT = "Is there a cat in the image?"


def fit(model, photos, **options):
    return ICT.fit(model, photos, progress=False, **options)


def assert_same(first, second):
    for name in ("image", "object"):
        for field, value in vars(getattr(first, name)).items():
            other = getattr(getattr(second, name), field)
            if field == "profiles":
                assert value.photos == other.photos
                value, other = value.values(), other.values()
            assert torch.equal(value, other) if isinstance(value, torch.Tensor) else value == other
    assert (first.setting, first.tuning, first.origin, first.model) == (
        second.setting,
        second.tuning,
        second.origin,
        second.model,
    )


def test_shifts_and_profiles_equal_the_papers_equations_in_a_plain_loop(model, photos, ict):
    fitted, differences = {image.name for image in ict.origin.fit_images}, {"image": [], "object": []}
    owners = []
    for photo in (photo for photo in photos if photo.image.name in fitted):
        for name, boxes in photo.objects.items():
            owners.append(photo.image.name)
            clean = oracle.inputs_for(model, "What is it in the image?", photo.image, f" {name}")
            for level, where in (("image", None), ("object", boxes)):
                noised = {
                    **clean,
                    "pixel_values": noised_inputs(model, "", image=photo.image, boxes=where)["pixel_values"],
                }
                differences[level].append(oracle.run(model, clean)[1] - oracle.run(model, noised)[1])
    for level, rows in differences.items():
        close(getattr(ict, level).shift, torch.stack(rows).mean(0))
        assert getattr(ict, level).n_pairs == len(rows)
        profiles = getattr(ict, level).profiles
        assert profiles.photos == ict.origin.fit_images
        means = [torch.stack(rows)[[name == each.name for name in owners]].mean(0) for each in profiles.photos]
        true, kept = (torch.einsum("plhd,qlhd->lhpq", x, x) for x in (torch.stack(means), profiles.values()))
        assert ((kept - true).norm(dim=(2, 3)) / true.norm(dim=(2, 3))).max() < 0.02


def test_the_released_recipe_equals_a_plain_loop(model, photos):
    ict = fit(model, photos, recipe="released", holdout=0)

    def read(image, name, answer):
        inputs = oracle.inputs_for(model, ask_about(name), image, f" {answer}")
        z = oracle.run(model, inputs)[1].flatten(1)
        return torch.stack(
            [layer.self_attn.o_proj(row) for layer, row in zip(model.parts.decoder.layers, z, strict=True)]
        )

    rows = []  # trusted, image level, object level
    for subject in split(
        photos, detector=None, recipe=RECIPES["released"], holdout=0, prompt="yes-no", seed=0, progress=False
    ).subjects:
        clean = Image.open(subject.photo.image)
        blurred = clean.filter(ImageFilter.GaussianBlur(5))
        for name, boxes in subject.photo.objects.items():
            rows.append([read(image, name, "yes") for image in (clean, blurred, painted(clean, boxes, "black"))])
        assert len(subject.absent) == len(subject.photo.objects)
        rows += [
            [read(clean, name, "no"), read(clean, name, "yes"), read(blurred, name, "no")] for name in subject.absent
        ]
    trusted, *others = (torch.stack(side).detach() for side in zip(*rows, strict=True))
    for level, untrusted in zip((ict.image, ict.object), others, strict=True):
        direction = torch.nn.functional.normalize((trusted - untrusted).mean(0), dim=1)
        spread = (torch.cat([trusted, untrusted]) * direction).sum(2).std(0, correction=0)
        close(level.shift[:, 0], direction * spread[:, None])  # d_model is 32, so a layer is one slice

    inputs, shift = oracle.inputs_for(model, PROMPT, photos[0].image), ict.shift(2, top_k=2)
    close(
        model.run_with_hooks(inputs, fwd_hooks=ict.hooks(2, top_k=2))[0, -1],
        oracle.next_logits(model, inputs, shift=shift),
    )
    path = model.shared_prefix()
    for tree, group in path.encode(path.prepare(Image.open(photos[0].image))).passes([path.suffix(PROMPT)], [shift]):
        close(
            path.machine.logits(tree.grow(list(group.values())).hidden)[0],
            oracle.next_logits(model, inputs, shift=shift),
        )


def test_hooks_add_each_levels_shift_on_its_own_top_heads(model, ict, photo):
    expected = torch.zeros(model.id.shape)
    for level, strength in ((ict.image, 2), (ict.object, -0.5)):
        for head in level.top_heads(5):
            expected[head] += strength * level.shift[head]
    close(ict.shift(alpha=2, beta=-0.5, top_k=5).vectors, expected)
    _, plain = model.run_with_cache(PROMPT, image=photo)
    with model.hooks(fwd_hooks=ict.hooks(alpha=2, beta=-0.5, top_k=12)):
        change = model.run_with_cache(PROMPT, image=photo)[1]["z", 0] - plain["z", 0]
    close(change[0, -1], 2 * ict.image.shift[0] - 0.5 * ict.object.shift[0])
    assert not change[0, :-1].any()


def test_zero_alpha_leaves_logits_unchanged(model, ict, photo):
    assert torch.equal(
        model.run_with_hooks(PROMPT, image=photo, fwd_hooks=ict.hooks(alpha=0)), model(PROMPT, image=photo)
    )


def test_a_fit_depends_on_its_seed_but_not_on_the_order_of_photos(model, photos, ict):
    assert_same(fit(model, photos[::-1]).at(alpha=3, top_k=4), ict)
    assert not torch.equal(fit(model, photos, seed=1).image.shift, ict.image.shift)


def test_tuning_scores_each_setting_on_other_photos(model, photos):
    ict = fit(model, photos, holdout=0.5)
    held = {image.name for image in ict.origin.tuning_images}
    assert len(held) == 8 and not held & {image.name for image in ict.origin.fit_images}
    data = split(photos, detector=None, recipe=Recipe(), holdout=0.5, prompt="yes-no", seed=0, progress=False)
    questions = data.tuning_questions(3, 0)
    assert {question.image.name for question in questions} <= held
    trials = ict.tuning.trials
    assert trials[0]["alpha"] == 0 and len({trial["accuracy"] for trial in trials}) > 1
    for trial in (trials[0], trials[-1], max(trials, key=lambda trial: trial["accuracy"])):
        shift = ict.shift(trial["alpha"], top_k=trial["top_k"])
        said = [
            oracle.greedy(model, oracle.inputs_for(model, q.prompt("yes-no"), q.image), 1, shift) for q in questions
        ]
        right = [word == ("Yes" if question.label else "No") for word, question in zip(said, questions, strict=True)]
        assert trial["accuracy"] == pytest.approx(sum(right) / len(right))


@pytest.mark.parametrize(("gains", "alpha"), [(0, 0), (1, 0), (4, 0), (5, 3), (99, 3)])
def test_a_setting_replaces_no_steering_only_with_a_gain_beyond_luck(model, ict, photos, gains, alpha):
    questions = build_questions(photos)
    answers = evaluate(model, questions, methods=[ict], protocol="paper", progress=False).answers
    plain, steered = answers["random", "plain"], answers["random", "ict"]
    changed = [question.id for question in questions if plain[question.id] != steered[question.id]]
    assert len(changed) > 5
    # Steering is right on `gains` of the questions where it differs; the others are not asked.
    asked = [replace(each, label=steered[each.id] == "Yes") for each in questions if each.id not in changed[gains:]]
    candidates = {each.setting: each.shift() for each in (ict.at(alpha=value) for value in (0, 3, 3.00001, -30))}
    setting, *_ = tune(model.shared_prefix(), asked, identify(asked), candidates, prompt="yes-no")
    assert setting.alpha == alpha


def test_the_grid_follows_the_models_scale_and_the_papers_stays_reachable(ict):
    smaller = replace(
        ict,
        **{
            name: replace(level, shift=level.shift / 100)
            for name, level in (("image", ict.image), ("object", ict.object))
        },
    )
    assert sorted(each.alpha for each in smaller.grid()) == pytest.approx(
        sorted(100 * each.alpha for each in ict.grid())
    )
    assert [(each.alpha, each.top_k) for each in ict.grid("paper")] == [(8, 12), (16, 12), (24, 12), (32, 12)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-6, 6), st.booleans()), min_size=1))
def test_no_bias_is_more_accurate_than_the_tuned_one(rows):
    def right(bias):
        return sum((margin + bias > 0) == label for margin, label in rows)

    assert right(best_bias(*zip(*rows, strict=True))) == max(right(half / 2) for half in range(-15, 16))


def test_what_is_skipped_is_counted(model, photos, tmp_path):
    picture(77, (200, 50)).save(tmp_path / "wide.png")
    picture(78).save(tmp_path / "empty.png")
    shutil.copy(photos[0].image, tmp_path / "copy.png")
    extra = [
        Photo(tmp_path / "wide.png", {"cat": (Box(0, 0, 20, 20),), "dog": ()}),
        Photo(tmp_path / "empty.png", {}, photos[0].checked),
        replace(photos[0], image=tmp_path / "copy.png"),
    ]
    ict = fit(model, [*photos[:4], *extra], holdout=0)
    assert set(ict.origin.skipped.values()) == {1} and len(ict.origin.skipped) == 4
    assert ict.image.n_pairs - ict.object.n_pairs == 2
    assert "skipped: photos with no object: 1" in repr(ict)


def test_an_image_is_encoded_once_for_all_its_objects_and_a_checkpoint_spares_even_that(
    model, photos, tmp_path, monkeypatch
):
    encoded, encode = [], PrefixPath.encode
    monkeypatch.setattr(PrefixPath, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    model.image_memo.clear()
    first = fit(model, photos[:4], holdout=0, checkpoint=tmp_path)
    # The search for pointing heads asks about each photo again, and finds its features in the memo.
    assert len(encoded) - 4 == len(model.image_memo) == sum(2 + len(photo.objects) for photo in photos[:4])
    encoded.clear()
    assert_same(fit(model, photos[:4], holdout=0, checkpoint=tmp_path), first)
    assert not encoded
    for other, options in ((model, {"seed": 1}), (tiny.build("llava", seed=1), {})):
        assert_same(
            fit(other, photos[:4], holdout=0, checkpoint=tmp_path, **options),
            fit(other, photos[:4], holdout=0, **options),
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": "big"}, "unknown grid"),
        ({"grid": [(1, 13)]}, "from 1 to 12"),
        ({"recipe": "mine"}, "unknown recipe"),
        ({"prompt": "short"}, "unknown prompt"),
        ({"positions": "first"}, "positions"),
        ({"holdout": 0.95}, "too few photos"),
    ],
)
def test_bad_options_are_refused_before_any_work(model, photos, options, cause, monkeypatch):
    monkeypatch.delattr(PrefixPath, "encode")
    with pytest.raises(InputError, match=cause):
        fit(model, photos, **options)


def test_a_fit_refuses_a_model_that_has_hooks_on(model, photos, ict):
    with model.hooks(ict.hooks()), pytest.raises(InputError, match="reset_hooks"):
        fit(model, photos)


def test_steering_goes_on_another_model_only_when_asked_for(ict):
    other = tiny.build("llava", seed=1)
    with pytest.raises(InputError, match="transfer=True"):
        other.run_with_hooks(PROMPT, fwd_hooks=ict.hooks())
    assert not torch.equal(other.run_with_hooks(PROMPT, fwd_hooks=ict.hooks(transfer=True)), other(PROMPT))
    with pytest.raises(InputError, match="does not fit"):
        tiny.build("qwen3_vl").run_with_hooks(PROMPT, fwd_hooks=ict.hooks(transfer=True))


def test_a_saved_fit_loads_whole_and_without_transformers(ict, tmp_path):
    ict.save(file := tmp_path / "new folder" / "s.safetensors")
    assert_same(ICT.load(file), ict)
    code = f"import ictlens, sys; ictlens.viz.head_heatmap(ictlens.ICT.load({str(file)!r})); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "plotly" in modules and "transformers" not in modules


def test_a_damaged_foreign_or_newer_file_is_refused(ict, tmp_path):
    ict.save(file := tmp_path / "s.safetensors")
    newer = {"ictlens.steering": json.dumps({"format": 99, "ictlens": "9.0"})}
    for data, cause in (
        (file.read_bytes()[:-100], "damaged"),
        (b"hello", "damaged"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not ictlens steering"),
        (safetensors.torch.save({"a": torch.ones(1)}, newer), "newer format"),
    ):
        file.write_bytes(data)
        with pytest.raises(InputError, match=cause):
            ICT.load(file)


def test_questions_with_no_boxes_need_a_detector(model, photos, monkeypatch):
    def refuse(name, device):
        raise InputError(f"asked for {name}")

    monkeypatch.setattr("ictlens.methods.ict.split.load_detector", refuse)
    with pytest.raises(InputError, match="asked for IDEA-Research/grounding-dino-tiny"):
        fit(model, build_questions(photos))
