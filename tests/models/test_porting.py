"""What a notebook written for TransformerLens reaches for."""

import pytest
import tiny
import torch

from ictlens import HookedLVLM, InputError

PROMPT = "Is there a cat in the cat image?"


@torch.no_grad()
def test_the_weights_reproduce_the_activations(family, photo):
    cache = family.run_with_cache(PROMPT, image=photo, names_filter=lambda name: True, remove_batch_dim=True)[1]
    block, sharing = family.blocks[1], family.cfg.n_heads // family.cfg.n_key_value_heads
    into_attention, into_mlp = block.ln1(cache["resid_pre", 1]), block.ln2(cache["resid_mid", 1])
    for name, weights in {"q": family.W_Q, "k": family.W_K, "v": family.W_V}.items():
        found = cache[name, 1].repeat_interleave(1 if name == "q" else sharing, 1)
        expected = torch.einsum("pm,hmd->phd", into_attention, weights[1])
        torch.testing.assert_close(found.diff(dim=0), expected.diff(dim=0), atol=1e-4, rtol=0)  # biases cancel
    torch.testing.assert_close(cache["blocks.1.mlp.hook_pre"], into_mlp @ family.W_gate[1])
    torch.testing.assert_close(cache["blocks.1.mlp.hook_pre_linear"], into_mlp @ family.W_in[1])
    torch.testing.assert_close(
        cache["blocks.1.mlp.hook_post"] @ family.W_out[1], family.parts.decoder.layers[1].mlp(into_mlp)
    )
    torch.testing.assert_close(cache["hook_embed"][-3:], family.W_E[cache.input_ids[0, -3:]])


def test_familiar_calls_mean_what_they_mean_there(photo):
    model = tiny.build("llava")
    inputs = model.prepare(PROMPT, image=photo)
    first, last = (model.get_token_position(" cat", inputs, mode=mode) for mode in ("first", "last"))
    assert first < last and model.to_string(inputs[0, [first, last]]) == " cat cat"
    assert model.all_head_labels()[5] == "L1H1"
    assert model(inputs, return_type="both")[1] == model(inputs, return_type="loss")
    model.set_use_attn_result(True)
    cache = model.run_with_cache(inputs, return_cache_object=False)[1]
    assert type(cache) is dict and "blocks.0.attn.hook_result" in cache
    with torch.random.fork_rng():
        torch.manual_seed(0)
        greedy, cold, hot = (
            model.generate(inputs, max_new_tokens=8, verbose=False, temperature=t) for t in (None, 0, 5.0)
        )
    assert greedy == cold != hot
    with pytest.raises(InputError, match="fold_ln is not supported"):
        HookedLVLM.from_pretrained("anything", fold_ln=True)


def test_the_switch_for_split_inputs_shows_them_to_predicates_and_the_cache(model, photo):
    model, name = HookedLVLM(model.hf_model, model.processor), "blocks.2.hook_v_input"
    with pytest.raises(InputError, match="anywhere"):
        model.names_to_cache(lambda each: each.endswith("v_input"))
    assert name not in model.names_to_cache(None)
    model.set_use_split_qkv_input(True)
    assert model.names_to_cache(lambda each: each.endswith("v_input"))[-1] == name
    assert model.run_with_cache("Is it?", image=photo)[1]["v_input", 2].shape[2:] == (2, 32)
