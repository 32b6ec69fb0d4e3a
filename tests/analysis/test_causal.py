"""Causal effects against true patching on the bare model."""

import pytest
import torch

from ictlens import InputError, Shift, causal_effects, noised_inputs

PROMPT = "Is there a cat in the image?"


@torch.no_grad()
def slowly(model, inputs, change):
    """A forward pass of the bare model per head."""
    margin, effect = model.shared_prefix().vocabulary.margin, torch.zeros(change.shape[:2])
    plain = margin(model.hf_model(**inputs).logits[0, -1])
    for layer, block in enumerate(model.parts.decoder.layers):
        for head in range(change.shape[1]):
            added = torch.zeros(1, inputs.shape[1], *change.shape[1:])
            added[0, -1, head] = change[layer, head]
            with block.self_attn.o_proj.register_forward_pre_hook(lambda _, args, by=added: args[0] + by.flatten(2)):
                effect[layer, head] = margin(model.hf_model(**inputs).logits[0, -1]) - plain
    return effect


@pytest.mark.few_families
def test_exact_patching_is_a_pass_per_head(family, photo):
    clean, noised = family.prepare(PROMPT, image=photo), noised_inputs(family, PROMPT, image=photo)
    before, after = (family.run_with_cache(inputs)[1].last_token_z()[0] for inputs in (clean, noised))
    found = causal_effects(family, PROMPT, image=photo, exact=True).effect
    torch.testing.assert_close(found, slowly(family, clean, after - before), atol=2e-4, rtol=0)


@pytest.mark.few_families
def test_the_estimate_is_the_true_effect_of_a_small_shift(family, photo):
    shift = 0.01 * torch.randn(family.id.shape, generator=torch.Generator().manual_seed(0))
    true = slowly(family, family.prepare(PROMPT, image=photo), shift)
    with torch.no_grad():  # the caller's grad mode must not matter
        found = causal_effects(family, PROMPT, image=photo, shift=shift).effect
    assert (found - true).norm() < 0.05 * true.norm()
    assert all(weight.grad is None for weight in family.hf_model.parameters()) and not family.list_hooks()


def test_effects_are_averaged_over_prompts_and_follow_the_boxes(model, photo):
    both = causal_effects(model, [PROMPT, "Is it?"], image=photo)
    each = [causal_effects(model, prompt, image=photo).effect for prompt in (PROMPT, "Is it?")]
    torch.testing.assert_close(both.effect, sum(each) / 2)
    assert both.effect[both.top_heads(1)[0]].abs() == both.effect.abs().max()
    assert not torch.allclose(causal_effects(model, PROMPT, image=photo, boxes=[(20, 10, 30, 20)]).effect, each[0])
    with pytest.raises(InputError, match="does not fit"):
        causal_effects(model, PROMPT, image=photo, shift=Shift(torch.ones(2, 2, 2)))
