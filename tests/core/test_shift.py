"""Shifts at any site: what their hooks do, their arithmetic and their files."""

from itertools import product

import numpy as np
import oracle
import pytest
import tiny
import torch
from scoring import assert_as_generate, described, noise, run

from ictlens import ICT, HookedLVLM, InputError, Method, Shift, collect, mean_shift
from ictlens.core.heads import hook_name

SITES = ["z", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post"]
POSITIONS = ["last", "all", "image", "question", "reply"]


def shift_at(model, site, positions="last"):
    shape = model.cfg.shape if site == "z" else (model.cfg.n_layers, model.cfg.d_model)
    return Shift(0.4 * noise(*shape), positions, site=site)


def seen_at(model, inputs, name, hooks):
    with torch.no_grad(), model.hooks(hooks):
        return model.run_with_cache(inputs, names_filter=name)[1][name]


@pytest.mark.parametrize("site", SITES)
def test_hooks_add_or_project_out_at_the_site_and_positions_that_are_named(model, photo, site):
    inputs, name = (
        model.prepare(["What is it", "A"], image=photo, reply=["a cat", "a dog in the cup"]),
        hook_name(site, 1),
    )
    shift, at, plain = shift_at(model, site).keep([1]), model.positions(inputs), seen_at(model, inputs, name, [])
    vector = shift.vectors[1]
    along = (plain * vector).sum(-1, keepdim=True) * vector / vector.square().sum(-1, keepdim=True)
    masks = {"last": at.last | at.reply, "all": at.real, "image": at.image, "question": at.question, "reply": at.reply}
    for positions, mask in masks.items():
        mask = mask.view(*mask.shape, *[1] * vector.ndim)
        for hooks, change in (
            (shift.hooks(alpha=2, positions=positions), 2 * vector),
            (shift.project_out(positions=positions), -along),
            (shift.project_out(0.5, positions=positions), -along / 2),
        ):
            oracle.close(seen_at(model, inputs, name, hooks)[at.real], (plain + mask * change)[at.real])


def compare_engines(model, questions, folder, shifts):
    asked, methods = [questions[:1], described(questions)[:1]], [Method(f"s{n}", each) for n, each in enumerate(shifts)]
    run(model, asked, *methods, controls=False, max_new_tokens=3, out=folder)
    for method, items in product(methods, asked):
        assert_as_generate(model, folder, method.name, items, method.shift.hooks(), 3)


def test_evaluate_equals_the_hooked_run_for_each_site_and_position(model, questions, tmp_path):
    compare_engines(model, questions, tmp_path, [shift_at(model, *place) for place in product(SITES, POSITIONS)])


@pytest.mark.few_families
def test_the_shared_prefix_equals_the_hooked_run_in_every_family(family, questions, photo, tmp_path):
    places = [("resid_pre", "all"), ("resid_post", "all"), ("resid_mid", "last"), ("mlp_out", "last")]
    width = family.run_with_cache("A", image=photo)[1]["hook_image_embed"].shape[1]
    shifts = [*(shift_at(family, *place) for place in places), Shift(noise(width), site="image_embed")]
    compare_engines(family, questions, tmp_path, shifts)


def test_arithmetic():
    a, b = Shift(noise(3, 5), site="mlp_out"), Shift(noise(3, 5, seed=1), site="mlp_out")
    oracle.close((2 * a - b / 4 + -a * np.float32(3)).vectors, -a.vectors - b.vectors / 4)
    oracle.close((np.float64(2) * sum([a, b]) / 2).vectors, a.vectors + b.vectors)
    for other in (Shift(a.vectors, site="attn_out"), Shift(a.vectors, "all", site="mlp_out")):
        with pytest.raises(InputError, match="cannot add"):
            a + other


@pytest.mark.parametrize(
    ("site", "at"),
    [
        *product(SITES, ["last"]),
        ("z", "question"),
        ("mlp_out", "reply"),
        *product(["resid_post", "image_embed"], ["image"]),
    ],
)
def test_a_mean_shift_from_caches_or_from_collect_is_the_difference_of_means_over_prompts(model, photos, site, at):
    texts = [("What is it", "a cat"), ("Is there a dog in the image?", "Yes a dog in the boat")]
    sides = [[(text, photo.image, reply * (at == "reply")) for text, reply in texts] for photo in photos[:2]]
    names, means, caches = list(dict.fromkeys(hook_name(site, layer) for layer in range(3))), [], []
    for side in sides:
        inputs = [model.prepare(text, image=image, reply=reply) for text, image, reply in side]
        caches.append(own := [model.run_with_cache(each, names_filter=names)[1] for each in inputs])
        if site == "image_embed":
            means.append(torch.cat([cache[names[0]] for cache in own]).mean(0))
            continue
        masks = [getattr(model.positions(each), at) for each in inputs]
        rows = [[cache[name][mask].mean(0) for name in names] for cache, mask in zip(own, masks, strict=True)]
        means.append(torch.stack(list(map(torch.stack, rows))).mean(0))
    collected = [collect(model, side, names, at=at, progress=False) for side in sides]
    shifts = [mean_shift(*caches, site=site, at=at), mean_shift(*collected, site=site)]
    for shift in shifts:
        oracle.close(shift.vectors, means[0] - means[1])
        assert (shift.site, shift.positions) == (site, at)
        assert {photo.name for photo in shift.seen} == {"photo1.png", "photo2.png"}


def test_a_saved_shift_keeps_its_model_its_preprocessing_and_its_photos(model, photos, ict, tmp_path):
    caches = [model.run_with_cache("What is it", image=photo.image)[1] for photo in photos[:2]]
    shift, file = mean_shift(*caches, site="resid_post", at="question").keep([1]), tmp_path / "mine.safetensors"
    shift.save(file)
    loaded = Shift.load(file)
    assert (loaded.digest, loaded.provenance) == (shift.digest, shift.provenance) and len(loaded.seen) == 2
    model.run_with_hooks("A", fwd_hooks=loaded.hooks())
    for other in (tiny.build("llava", seed=1), HookedLVLM(model.hf_model, model.processor, pad=True)):
        for hooks in (loaded.hooks, loaded.project_out, (2 * loaded - loaded).hooks, (0 * loaded).hooks):
            with pytest.raises(InputError, match="was made with"):
                other.run_with_hooks("A", fwd_hooks=hooks())
            other.run_with_hooks("A", fwd_hooks=hooks(transfer=True))
    ict.save(fit := tmp_path / "fit.safetensors")
    for use in (lambda: shift.save(fit), lambda: Shift.load(fit), lambda: ICT.load(file)):
        with pytest.raises(InputError):
            use()
    assert ICT.load(fit).digest == ict.digest


def test_shifts_of_two_models_cannot_be_added(model):
    first, second = (Shift(noise(3, 4, 8), model=each.id) for each in (model, tiny.build("llava", seed=1)))
    with pytest.raises(InputError, match="one model"):
        first + second
