"""A photo goes through the vision tower once, and what is kept of it is never stale."""

import functools

import peft
import pytest
import tiny
import torch
from accelerate import cpu_offload
from conftest import picture
from oracle import close
from torch import nn

from ictlens import HookedLVLM
from ictlens.models import kernels

PROMPT, LONGER = "Is there a cat?", "Is there a dog in the image? Please answer yes or no."
A, B, TALL = picture(0), picture(1), picture(2, (40, 90))


pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def model():
    return tiny.build("llava")


def tower_runs(model, monkeypatch):
    """A list that grows with each run of the tower. A torch hook would itself turn the memo off."""
    runs, core = [], type(model.parts.core)
    original = core.get_image_features
    monkeypatch.setattr(
        core, "get_image_features", functools.wraps(original)(lambda *a, **k: runs.append(1) or original(*a, **k))
    )
    return runs


def bare(model, image=A):
    return model.hf_model(**model.prepare(PROMPT, image=image)).logits


def projector(model):
    return model.parts.core.multi_modal_projector.linear_1


def test_the_tower_runs_once_for_all_runs_hooks_and_generations(family, monkeypatch):
    expected, runs = bare(family), tower_runs(family, monkeypatch)
    family.image_memo.clear()
    assert torch.equal(family(PROMPT, image=A), expected)
    family.run_with_cache([PROMPT, LONGER], image=A.copy())
    family.run_with_hooks(LONGER, image=A, fwd_hooks=[("hook_image_embed", lambda x, hook: x.zero_())])
    family.generate(LONGER, image=A, max_new_tokens=2, use_cache=False)
    (path := family.shared_prefix()).encode(path.prepare(A)).read([path.suffix(PROMPT)])
    assert torch.equal(family(PROMPT, image=A), expected)
    assert len(runs) == 1


@pytest.mark.parametrize("images", [[None, TALL, A], [[A, TALL], None, B]], ids=["one each", "two in a prompt"])
def test_batches_and_beams_give_the_bare_models_bits(family, images):
    family.image_memo.clear()
    inputs = family.prepare([PROMPT, LONGER, PROMPT], image=images)
    assert torch.equal(family(inputs), family.hf_model(**inputs).logits)
    options = {"max_new_tokens": 2, "num_beams": 2, "output_logits": True, "return_dict_in_generate": True}
    found, expected = family.generate(inputs, **options), family.hf_model.generate(**inputs, do_sample=False, **options)
    assert torch.equal(torch.cat(found.logits), torch.cat(expected.logits))


def test_a_batch_of_new_repeated_and_known_photos_differs_by_rounding_at_most(family):
    family.image_memo.clear()
    family(PROMPT, image=A)
    inputs = family.prepare([PROMPT] * 4, image=[B, A, TALL, B])
    close(family(inputs), family.hf_model(**inputs).logits, 2e-5)


def _scale_forward(model):
    layer, factor = projector(model), [1]
    layer.forward = lambda x: nn.Linear.forward(layer, x) * factor[0]
    model(PROMPT, image=A)
    factor[0] = 2


def _dim_pixels(_, args, kwargs):
    return args, kwargs | {"pixel_values": kwargs["pixel_values"] / 2}


CHANGES = {
    "in place": lambda model: projector(model).weight.mul_(2),
    "through .data": lambda model: projector(model).weight.data[3, 5].add_(1),
    "new .data": lambda model: setattr(projector(model).bias, "data", projector(model).bias + 1),
    "two rows swapped": lambda model: projector(model).weight.data.copy_(projector(model).weight.roll(1, 0)),
    "a module replaced": lambda model: setattr(model.parts.core.multi_modal_projector, "act", nn.Tanh().eval()),
    "a torch hook": lambda model: projector(model).register_forward_hook(lambda _, args, output: output * 2),
    "a torch hook on the pixels": lambda model: model.parts.core.register_forward_pre_hook(
        _dim_pixels, with_kwargs=True
    ),
    "a forward with state": _scale_forward,
    "the layer that is read": lambda model: setattr(model.hf_model.config, "vision_feature_layer", -1),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_features_follow_any_change_of_the_tower(model, change):
    before = model(PROMPT, image=A)
    CHANGES[change](model)
    assert torch.equal(model(PROMPT, image=A), bare(model))
    assert not torch.equal(model(PROMPT, image=A).double(), before.double())


def test_features_follow_an_offloaded_tower(model):
    whole = model.parts.core.multi_modal_projector
    weights = {name: value.clone() for name, value in whole.state_dict().items()}
    cpu_offload(whole, torch.device("cpu"), state_dict=weights)
    before = model(PROMPT, image=A)
    weights["linear_1.weight"] *= 2
    assert torch.equal(model(PROMPT, image=A), bare(model)) and not torch.equal(bare(model), before)


def test_features_follow_adapters_on_the_tower(model):
    config = functools.partial(peft.LoraConfig, target_modules=["fc1"], init_lora_weights=False)
    adapted = peft.get_peft_model(model.hf_model, config())
    adapted.add_adapter("other", config())
    model, seen = HookedLVLM(adapted, model.processor), []

    def check():
        seen.append(model(PROMPT, image=A))
        assert torch.equal(seen[-1], bare(model)) and len(model.image_memo) == 1

    check()
    adapted.set_adapter("other")
    check()
    with adapted.disable_adapter():
        check()
    with peft.helpers.rescale_adapter_scale(adapted, 0.5):
        check()
    assert len({each.sum().item() for each in seen}) == 4


def test_features_made_under_autocast_serve_only_there(model):
    for enabled in (True, False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            assert torch.equal(model(PROMPT, image=A), bare(model))


def test_pixels_edited_in_place_are_another_photo(model):
    inputs = model.prepare(PROMPT, image=A)
    model(inputs)
    inputs["pixel_values"].data[0, 0, 0, 0] += 1
    assert torch.equal(model(inputs), model.hf_model(**inputs).logits)


def test_it_keeps_the_photos_used_last_within_its_bound(model, monkeypatch):
    memo, runs, one = model.image_memo, tower_runs(model, monkeypatch), 16 * 32 * 4
    memo.max_bytes = 2 * one
    for image, expected in ((A, 1), (B, 2), (A, 2), (TALL, 3), (A, 3), (B, 4)):
        model(PROMPT, image=image)
        assert (len(runs), memo.nbytes) == (expected, min(expected, 2) * one)
    memo.max_bytes = 0
    assert torch.equal(model(PROMPT, image=B), bare(model, B))
    assert (len(runs), len(memo)) == (6, 0)


@torch.enable_grad()
def test_the_decoder_gets_the_bare_models_gradients_and_the_tower_none(model):
    weights = [model.parts.decoder.layers[0].mlp.up_proj.weight, projector(model).weight]
    expected, _ = torch.autograd.grad(bare(model).sum(), weights)
    for _ in range(2):
        decoder, tower = torch.autograd.grad(model(PROMPT, image=A).sum(), weights, allow_unused=True)
        assert torch.equal(decoder, expected) and tower is None


@pytest.mark.parametrize("cause", ["option", "hook", "pixels", "training"])
def test_the_tower_gets_gradients_when_they_are_asked_for(cause):
    model = tiny.build("llava", vision_gradients=cause == "option").train(cause == "training")
    inputs = model.prepare(PROMPT, image=A)
    model(inputs)
    if cause == "hook":
        projector(model).register_forward_hook(lambda *_: None)
    wanted = inputs["pixel_values"].requires_grad_() if cause == "pixels" else projector(model).weight
    with torch.enable_grad():
        found, expected = (
            torch.autograd.grad(y.sum(), wanted)[0] for y in (model(inputs), model.hf_model(**inputs).logits)
        )
    assert torch.equal(found, expected) and found.any()


@pytest.fixture
def wide(monkeypatch):
    """A model whose engine takes the oneDNN kernels, for its tower's attention too, on any CPU."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    config, processor = tiny.llava(hidden_size=128)
    config.vision_config.update({"patch_size": 2, "hidden_size": 64})
    processor.patch_size = 2
    return HookedLVLM(*tiny.randomise(config, processor))


def test_the_fast_kernels_agree_with_the_plain_ones(wide, monkeypatch):
    expected, calls, linear = bare(wide), [], kernels.onednn_linear
    monkeypatch.setattr(
        kernels, "onednn_linear", lambda *arguments: calls.append(arguments[1].shape) or linear(*arguments)
    )
    with kernels.fast_kernels(wide.cfg.device, wide.cfg.dtype, wide.cfg.d_model):
        close(bare(wide), expected)
        assert {(128, 128), (257, 32)} <= set(calls)  # a projection, and one head's keys in the tower
        calls.clear()
        with torch.enable_grad():
            assert torch.equal(bare(wide), expected) and not calls


def test_the_engine_on_the_fast_kernels_gives_the_bare_models_margin_under_autocast_too(wide):
    path = wide.shared_prefix()
    expected = path.vocabulary.margin(wide(PROMPT, image=A)[0, -1]).item()
    for enabled, tolerance in ((False, 1e-4), (True, 0.1)):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            found = path.encode(path.prepare(A)).margins([path.suffix(PROMPT)], [None])
        assert found.item() == pytest.approx(expected, abs=tolerance)


def test_features_from_the_fast_kernels_never_serve_an_ordinary_run(wide, monkeypatch):
    expected, runs, path = bare(wide), tower_runs(wide, monkeypatch), wide.shared_prefix()
    path.encode(path.prepare(A)).read([path.suffix(PROMPT)])
    assert torch.equal(wide(PROMPT, image=A), expected) and len(runs) == 2
    wide(PROMPT, image=B)
    path.encode(path.prepare(B)).read([path.suffix(PROMPT)])
    assert len(runs) == 3
