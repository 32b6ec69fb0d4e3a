"""Reading activations changes nothing in half precision, and autograd's modes change no value."""

import copy

import oracle
import pytest
import tiny
import torch
from conftest import picture
from oracle import close, random_shift

from ictlens import HookedLVLM

PROMPTS = ["Is there a cat?", "Is there a dog in the image? Please answer yes or no."]
PATTERN = "blocks.1.attn.hook_pattern"


def everything(name):
    return True


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_caching_every_activation_changes_no_bit_of_the_logits(family, photo, dtype):
    model = HookedLVLM(copy.deepcopy(family.hf_model).to(dtype), family.processor)
    inputs = model.prepare(PROMPTS, image=[photo, picture(1)])
    logits, cache = model.run_with_cache(inputs, names_filter=everything)
    assert torch.equal(logits, model.hf_model(**inputs).logits)
    assert cache["attn_scores", 1].dtype == torch.float32 and cache["pattern", 1].isfinite().all()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("autocast", [False, True])
def test_nor_does_it_with_gradients_on_or_in_generation(photo, attention, autocast):
    model = tiny.build("llava").to(torch.float32 if autocast else torch.bfloat16)
    model.hf_model.set_attn_implementation(attention)
    inputs = model.prepare(PROMPTS, image=[photo, picture(1)])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert torch.equal(model.run_with_cache(inputs, names_filter=everything)[0], model.hf_model(**inputs).logits)
        found = model.generate_with_cache(inputs, names_filter=everything, **options)[0]
        assert torch.equal(torch.cat(found.logits), torch.cat(model.hf_model.generate(**inputs, **options).logits))


@pytest.mark.parametrize("gradients", [False, True])
def test_scores_beyond_float16s_range_can_be_read_and_edited(photo, gradients):
    model = tiny.build("llava").half()
    attention = model.parts.decoder.layers[1].self_attn
    attention.q_proj.weight.data *= 300
    attention.k_proj.weight.data *= 300
    inputs = model.prepare(PROMPTS, image=[photo, picture(1)])
    with torch.set_grad_enabled(gradients):
        bare = model.hf_model(**inputs).logits
        logits, cache = model.run_with_cache(inputs, names_filter=[PATTERN, "blocks.1.attn.hook_attn_scores"])
        edited = model.run_with_hooks(inputs, fwd_hooks=[("blocks.1.attn.hook_attn_scores", lambda x, hook: x * 2)])
    assert cache["attn_scores", 1].max() > torch.finfo(torch.float16).max
    assert torch.equal(logits, bare)
    real = inputs["attention_mask"].bool()
    close(edited[real], bare[real], 0.05)  # each query already attends to one key alone


@torch.no_grad()
def test_reading_head_results_that_overflow_and_cancel_changes_nothing():
    model = tiny.build("llava").half()
    attention = model.parts.decoder.layers[1].self_attn
    attention.q_proj.weight.zero_()
    attention.v_proj.weight *= 500
    attention.o_proj.weight.zero_()
    attention.o_proj.weight[:, 0], attention.o_proj.weight[:, 8] = 1024, -1024  # heads 0 and 1 share their values
    logits, cache = model.run_with_cache(PROMPTS[0], names_filter="blocks.1.attn.hook_result")
    assert cache["result", 1].isinf().any()
    assert torch.equal(logits, model.hf_model(**model.prepare(PROMPTS[0])).logits)


def test_inference_mode_gives_the_same_values_and_spoils_no_later_gradient(photo):
    model = tiny.build("llava")
    shift, inputs = random_shift(model, 0), oracle.inputs_for(model, PROMPTS[0], photo)
    hooks, expected = shift.hooks(), oracle.run(model, inputs, shift=shift)[0].logits
    reply = oracle.greedy(model, inputs, 3, shift)
    with torch.inference_mode(), model.hooks(hooks):
        close(model.run_with_cache(PROMPTS[0], image=photo, names_filter=everything)[0], expected)
        assert model.generate(PROMPTS[0], image=photo, max_new_tokens=3) == reply
    model.run_with_hooks(PROMPTS[0], image=photo, fwd_hooks=hooks, return_type="loss").backward()
    assert model.parts.decoder.layers[0].mlp.up_proj.weight.grad.any()
