"""What a user does with a model on an accelerator gives what it gives on the CPU."""

import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import simulated
import tiny
import torch
from oracle import close, random_shift

import ictlens
from ictlens import (
    ICT,
    Method,
    Shift,
    ask,
    causal_effects,
    collect,
    evaluate,
    mean_shift,
    train_probes,
    viz,
)
from ictlens.core.answers import Task
from ictlens.engine.decoder import Request
from ictlens.engine.scene import Scene
from ictlens.methods.look_again.decoder import LookAgain
from ictlens.methods.look_again.pointer import Look
from ictlens.methods.look_again.weighing import Weighing
from ictlens.methods.tiled import Tiled
from ictlens.methods.vicrop import ViCrop

PROMPT = "Is there a cat in the image? Please answer yes or no."
PROMPTS = [PROMPT, "Is there a dog?"]


@pytest.fixture(params=["cpu-default", "device-default"])
def defaulted(request, device):
    """A context in which new tensors land on the CPU, or on the device as after `torch.set_default_device`."""
    return nullcontext() if request.param == "cpu-default" else torch.device(device)


@pytest.fixture(scope="module")
def once():
    """Runs a function on the CPU's model the first time, and then gives that result again."""
    results = {}

    def run(job, model):
        if job.__code__ not in results:
            results[job.__code__] = job(model)
        return results[job.__code__]

    return run


@pytest.fixture
def both(twin, model, defaulted, once):
    """Gives a function's result for the model on the device, and for that on the CPU."""

    def run(job):
        expected = once(job, model)
        with defaulted:
            return job(twin), expected

    return run


def test_a_fit(both, photos, tmp_path):
    def job(model):
        ICT.fit(model, photos[:6], progress=False).save(tmp_path / "fit.safetensors")
        return ICT.load(tmp_path / "fit.safetensors")

    found, ict = both(job)
    assert found.setting == ict.setting
    close(found.shift().vectors, ict.shift().vectors)
    for level in ("image", "object"):
        close(getattr(found, level).accuracy, getattr(ict, level).accuracy)
    close(found.plus.weights, ict.plus.weights, 1e-2)
    close(found.plus.shift.vectors, ict.plus.shift.vectors, 1e-3)
    assert found.tuning.yes_bias == pytest.approx(ict.tuning.yes_bias, abs=1e-3)
    close([found.look.share, found.look.layer_share], [ict.look.share, ict.look.layer_share])
    assert found.look.weighings == {key: pytest.approx(each, abs=1e-2) for key, each in ict.look.weighings.items()}


def nudge(x, hook):
    x[:, -1] += torch.linspace(-1, 1, x.shape[-1], device=x.device)


def mute(scores, hook):
    return scores.masked_fill(hook.positions.last[:, None, :, None] & hook.key_positions.image[:, None, None], -9)


def test_an_evaluation(both, ict, questions):
    mine = Method("mine", [("blocks.0.hook_resid_post", nudge), ("blocks.2.attn.hook_attn_scores", mute)])
    methods = ["ict", "ict-plus", "sampled", "vcd", "opera", "pai", "vista", "ict-plus+look-again", "vicrop", mine]
    found, expected = both(
        lambda model: evaluate(model, questions[:2], methods=methods, steering=ict, max_new_tokens=2, progress=False)
    )
    assert found.answers == expected.answers
    assert list(found.rows) == [pytest.approx(row, abs=1e-4, nan_ok=True) for row in expected.rows]


@pytest.fixture(scope="module")
def tiling():
    """A model that can tile its images, and does not."""
    return tiny.build("idefics3", tiling=False)


def test_the_methods_that_look_closer(tiling, placement, defaulted, once, photos):
    """On photos of several sizes, which an accelerator takes in one batch."""

    def job(model):
        share = torch.rand(model.cfg.shape[:2], generator=torch.Generator().manual_seed(0), device="cpu")
        look = Look(share, share.mean(1), model.provenance(), {"plain": Weighing(2, 0.5, math.inf, 0.3, 0.9, -0.2)})
        path, shifts = model.shared_prefix(), [None, shift]
        requests = [Request(Scene(path, each.image, seed=0), PROMPTS, shifts) for each in photos[:3]]
        decoders = LookAgain(look, None), LookAgain(look, None, seed=0), ViCrop(1, size=0.5), Tiled(3)
        replies = [each for decoder in decoders for each in decoder.together(requests, Task(2, yes_no=True))]
        return [answer for each in replies for _, answer in sorted(each.items())]

    shift = random_shift(tiling, 0)
    expected, twin = once(job, tiling), tiny.place(tiling, placement)
    with defaulted:
        found = job(twin)
    assert len({each.window for each in expected}) > 4
    assert found == [replace(each, margin=pytest.approx(each.margin, abs=1e-4)) for each in expected]


def test_asking(both, ict, photo):
    def job(model):
        return [
            ask(model, prompt, image=photo, steering=ict, method=method, max_new_tokens=3).steered
            for method in ("ict-plus+look-again", "ict+opera", "vcd", "pai", "vista")
            for prompt in (PROMPT, "Describe it.")
        ]

    for found, expected in zip(*both(job), strict=True):
        assert (found.text, found.p_yes) == (expected.text, pytest.approx(expected.p_yes, abs=1e-4))


def test_collecting(both, photos, tmp_path):
    rows = [(prompt, photo.image) for photo in photos[:2] for prompt in PROMPTS]
    names = ["blocks.0.attn.hook_z", "blocks.2.hook_resid_post"]
    close(
        *both(
            lambda model: [
                dict(collect(model, rows, names, at=at, out=tmp_path / f"{id(model)}{at}", progress=False))
                for at in ("last", "image")
            ]
        )
    )


def test_causal_effects(both, photo):
    close(*both(lambda model: [causal_effects(model, PROMPT, image=photo, exact=e).effect for e in (False, True)]))


def test_carrying_a_fit_to_another_model(both, ict, photos):
    def job(model):
        read = ictlens.head_outputs(model, photos[:4], progress=False)
        carried = ictlens.transfer(ict, read, read)
        return carried.shift().vectors

    close(*both(job), 1e-3)


def test_comparing_fits(both, ict):
    found, expected = both(lambda _: str(ictlens.compare(ict, ict)))
    assert found == expected


def test_figures(both, ict, photo):
    def job(model):
        figures = [
            viz.attention_on_image(model, PROMPT, image=photo, head=(1, 2)),
            viz.logit_lens(model, PROMPT, image=photo),
            viz.head_heatmap(ict),
        ]
        bars = viz.image_attention(model, PROMPT, image=photo, steering=ict).data
        views = viz.noised_views(model, photo, boxes=[(20, 10, 40, 30)]).data
        explorer = ictlens.explore(ict, model, photos=photo, prompt=PROMPT, max_new_tokens=2)
        explorer.box, explorer.box_mode, explorer.show = (20, 10, 40, 30), "knockout", "effect"
        explored = [explorer.answers.steered.p_yes, explorer.attention, explorer.heatmap.values]
        return [each.data[0].z for each in figures], [each.y for each in bars], len(views), explored

    close(*both(job), 1e-3)


def test_the_model_is_the_same_model(both):
    found, expected = both(lambda model: model.id)
    assert found.difference(expected) is None


def test_a_cache_on_any_device_works_with_the_weights(both, photo):
    @torch.no_grad()
    def job(model):
        results = []
        for device in (None, "cpu"):
            _, cache = model.run_with_cache(PROMPT, image=photo, names_filter=lambda _: True, device=device)
            parts = cache.decompose_resid()
            results += [
                cache.logit_lens().readout.values,
                cache.logit_attrs(parts, 7, incorrect_tokens=9),
                cache.apply_ln_to_stack(parts, layer=-1),
                cache.accumulated_resid(apply_ln=True),
                cache.stack_head_results(),
                cache.stack_neuron_results(-1, neuron_slice=(0, 2)),
                cache.input_ids,
                cache.stack_activation("z"),
                cache.rows("resid_post", "image"),
            ]
            _, cache = model.run_with_cache(PROMPT, image=photo, device=device)
            results.append(cache.stack_head_results())
            assert device is None or all(each.is_cpu for each in results[-9:])
        return results

    close(*both(job))


def test_a_shift_from_the_device_adds_to_a_loaded_one(twin, model, photo, tmp_path):
    (stored := random_shift(model, 0)).save(tmp_path / "shift.safetensors")
    loaded = Shift.load(tmp_path / "shift.safetensors")
    z = twin.run_with_cache(PROMPT, image=photo)[1].last_token_z()[0]
    for total in (Shift(z) + loaded, loaded + Shift(z)):
        close(total.vectors, z.cpu() + stored.vectors)
    total = (Shift(z) + loaded).keep([(2, 1)]).randomised()
    total.save(tmp_path / "sum.safetensors")
    for hooks in (total.hooks(), total.project_out()):
        close(*(each.run_with_hooks(PROMPT, image=photo, fwd_hooks=hooks) for each in (twin, model)))


def test_shifts_and_probes_from_caches(both, photos):
    def job(model):
        images = [photo.image for photo in photos[:6]]
        a, b = (model.run_with_cache([prompt] * 6, image=images)[1] for prompt in PROMPTS)
        probes = train_probes(a, b, floor=True)
        shifts = [mean_shift(a, b, site=site).vectors for site in ("z", "resid_post")]
        return shifts, probes.accuracy, viz.head_heatmap(probes).data[0].z

    close(*both(job))


def test_the_memo_serves_a_photo_until_the_tower_changes(twin, photo):
    twin.image_memo.clear()
    with torch.no_grad():
        before = twin(PROMPT, image=photo)
        assert torch.equal(twin(PROMPT, image=photo), before) and len(twin.image_memo) == 1
        weight = twin.parts.core.multi_modal_projector.linear_2.weight
        weight.data.mul_(2)
        changed, expected = twin(PROMPT, image=photo), twin.hf_model(**twin.prepare(PROMPT, image=photo)).logits
        weight.data.div_(2)
    assert torch.equal(changed, expected) and not torch.equal(changed, before)


@pytest.mark.simulated
def test_steering_more_layers_adds_no_waits(twin, photo):
    inputs, hooks = twin.prepare(PROMPT, image=photo), random_shift(twin, 0).hooks()
    twin.run_with_hooks(inputs, fwd_hooks=hooks)
    with simulated.counted() as one_layer:
        twin.run_with_hooks(inputs, fwd_hooks=hooks[:1])
    with simulated.counted() as every_layer:
        twin.run_with_hooks(inputs, fwd_hooks=hooks)
    assert every_layer["waits"] == one_layer["waits"]


@pytest.mark.parametrize("exact", [True, False])
def test_the_causal_tools(twin, model, defaulted, photo, exact):
    def job(model):
        clean, other = (model.prepare(PROMPTS, image=each, reply="a cat") for each in (photo, photo.rotate(180)))
        options = {"metric": ictlens.logit_diff(model, "Yes", "No"), "exact": exact, "progress": False}
        needed = ictlens.ablate(model, clean, mode="mean", **options)
        results = [
            ictlens.patch(model, clean, other, **options),
            ictlens.patch(model, clean, other, site="z", **options),
            ictlens.path_patch(model, clean, other, receiver="L2H1", input="k", **options),
            ictlens.knockout(
                model, clean, source="image_tokens", window=2, **options | {"metric": ictlens.log_prob(model)}
            ),
            ictlens.ablate(model, clean, mode="resample", site="mlp_out", groups="response", **options),
            needed,
            needed.curve,
        ]
        return [each.each for each in results]

    expected = job(model)
    with defaulted:
        close(job(twin), expected)
