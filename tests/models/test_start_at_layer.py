"""A run that starts from a residual stream gives the whole run's logits."""

import copy
from contextlib import ExitStack

import pytest
import tiny
import torch
import tower_oracle
from conftest import picture
from oracle import close, random_shift

from ictlens import InputError

PROMPT = "Is there a cat in the image?"

pytestmark = pytest.mark.usefixtures("no_grad")


def test_every_start_gives_the_bare_models_logits_and_runs_nothing_earlier(family, photo):
    inputs = family.prepare([PROMPT, "A cat"], image=[photo, picture(1, (24, 50))])
    expected, layers = family(inputs), family.parts.decoder.layers
    close(expected, family.hf_model(**inputs).logits)
    for start in (0, 1, -1, 3):
        stream, ran = family(inputs, stop_at_layer=start), []
        needs_features = start in (0, 1) and family.cfg.family == "Qwen3-VL"
        with ExitStack() as stack:
            for module in (*layers[:start], *([] if needs_features else tower_oracle.blocks(family.hf_model))):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, ran=ran: ran.append(1)))
            close(family(stream, start_at_layer=start), expected, 1e-5)
            close(family(stream.clone(), start_at_layer=start, tokens=inputs), expected, 1e-5)
        assert not ran
    with pytest.raises(InputError, match="tokens=x"):
        family(stream.clone(), start_at_layer=3)


@pytest.mark.parametrize("with_image", [True, False])
def test_an_edited_stream_needs_no_tokens_where_its_layout_is_known(family, photo, with_image):
    family = copy.deepcopy(family)
    inputs = family.prepare(PROMPT, image=photo if with_image else None, reply="Yes a cat")
    shift = random_shift(family, 0).keep([2]).hooks()
    stream = family.run_with_cache(inputs)[1]["resid_pre", 2]
    expected = family.run_with_hooks(inputs, fwd_hooks=[("blocks.2.hook_resid_pre", lambda x, hook: x + 1), *shift])
    with family.hooks(shift):
        close(family(torch.cat([stream + 1] * 2), start_at_layer=2), torch.cat([expected] * 2))
        close(family(stream + 1, start_at_layer=2, tokens=inputs["input_ids"]), expected)


def test_a_stream_from_elsewhere_runs_only_where_nothing_is_missing(model, photo):
    inputs = model.prepare([PROMPT, "A cat"], image=photo)
    stream, fresh = model(inputs, stop_at_layer=1), copy.deepcopy(model)
    close(fresh(stream, start_at_layer=1, attention_mask=inputs["attention_mask"]), model(inputs))
    close(fresh(stream, start_at_layer=1, tokens=inputs["input_ids"]), model(inputs))
    close(fresh(stream[:1], start_at_layer=1), model(inputs)[:1])
    with pytest.raises(InputError, match="padding"):
        fresh(stream, start_at_layer=1)
    qwen = tiny.build("qwen3_vl")
    stream = qwen(PROMPT, image=photo, stop_at_layer=1)
    with pytest.raises(InputError, match="adds image features"):
        qwen(stream + 1, start_at_layer=1)
    with pytest.raises(InputError, match="where its image lies"):
        copy.deepcopy(qwen)(stream, start_at_layer=1)


def test_hooks_caches_losses_and_gradients_are_the_whole_runs(model, photo):
    inputs = model.prepare([PROMPT, "A cat"], image=photo, reply="Yes a cat")
    _, whole = model.run_with_cache(inputs)
    stream, hooks = whole["resid_pre", 1], random_shift(model, 0).keep([1, 2]).hooks()
    before = stream.clone()
    hooks.append(("blocks.1.hook_resid_pre", lambda x, hook: x.mul_(2)))
    close(
        model.run_with_hooks(stream, start_at_layer=1, fwd_hooks=hooks), model.run_with_hooks(inputs, fwd_hooks=hooks)
    )
    assert torch.equal(stream, before)
    close(model(stream, start_at_layer=1, stop_at_layer=-1), whole["resid_pre", 2])
    loss, later = model.run_with_cache(stream, start_at_layer=1, return_type="loss")
    close(loss, model(inputs, return_type="loss"))
    close(dict(later), {name: each for name, each in whole.items() if "embed" not in name and ".0." not in name})
    _, bare = model.run_with_cache(before, start_at_layer=1, attention_mask=inputs["attention_mask"], pos_slice=-1)
    close(bare.apply_slice_to_batch_dim(1)["z", 2], whole["z", 2][1, -1:])
    with torch.enable_grad():
        _, whole = model.run_with_cache(inputs, return_type="loss", incl_bwd=True)
        model(before.requires_grad_(), start_at_layer=1, tokens=inputs, return_type="loss").backward()
    model.zero_grad()
    close(before.grad, whole["blocks.1.hook_resid_pre_grad"])


@pytest.mark.parametrize("name", ["blocks.0.attn.hook_z", "hook_embed", "hook_image_embed", "vision.hook_embed"])
def test_a_hook_on_what_is_skipped_is_refused(model, photo, name):
    stream = model(PROMPT, image=photo, stop_at_layer=1)
    with pytest.raises(InputError, match=f"skips {name}"):
        model.run_with_hooks(stream, start_at_layer=1, fwd_hooks=[(name, lambda x, hook: x)])
    with pytest.raises(InputError, match=f"skips {name}"):
        model.run_with_cache(stream, start_at_layer=1, names_filter=[name, "hook_unembed"])


def test_mistakes_name_their_remedy(model, photo):
    stream = model(PROMPT, image=photo, stop_at_layer=2)
    for first, options, cause in [
        (stream, {}, "start_at_layer="),
        (PROMPT, {"start_at_layer": 1}, "give the residual stream"),
        (stream, {"start_at_layer": 4}, "has 3 layers"),
        (stream, {"start_at_layer": 2, "stop_at_layer": 1}, "comes before"),
        (stream, {"start_at_layer": 2, "tokens": model.prepare(PROMPT)}, "input_ids is"),
        (stream, {"start_at_layer": 2, "image": photo}, "image alone"),
    ]:
        with pytest.raises(InputError, match=cause):
            model(first, **options)


def test_a_stream_that_a_hook_kept_does_not_get_another_photos_layout():
    model, kept = tiny.build("qwen2_vl"), []
    model("Is it?", image=picture(0, (60, 44)), stop_at_layer=1)
    keep = [("blocks.1.hook_resid_pre", lambda x, hook: kept.append(x.clone()))]
    model.run_with_hooks("Is it?", image=picture(0, (44, 60)), fwd_hooks=keep)
    with pytest.raises(InputError, match="where its image lies"):
        model(kept[0], start_at_layer=1)
