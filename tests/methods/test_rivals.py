"""PAI and VISTA against slow loops on the bare model, with no KV cache."""

import ast
import copy
import inspect
import math
from contextlib import ExitStack

import oracle
import pytest
import tiny
import torch
from scoring import INSTRUCTION, described, run, stored
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import ictlens
from ictlens import InputError
from ictlens.methods.pai import pai
from ictlens.methods.vista import vista


@pytest.fixture(scope="module")
def deep():
    """Eight layers, so that shares of depth choose some and not others."""
    return ictlens.HookedLVLM(*tiny.randomise(*tiny.llava(num_hidden_layers=8)))


def pai_scores(model, item, prompt, alpha, gamma, first_layer):
    seeing, blind = (oracle.inputs_for(model, prompt, image) for image in (item.image, None))
    ids, bare = seeing["input_ids"][0], copy.deepcopy(model.hf_model)
    image = (ids == bare.config.image_token_id).nonzero()[:, 0]

    def attention(module, query, key, value, attention_mask, scaling, **_):
        key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
        scores = query @ key.mT * scaling
        for row in range(len(ids) - 1, scores.shape[2]) if module.layer_idx >= first_layer else ():
            scores[:, :, row, image] += alpha * scores[:, :, row, image].abs()
        return ((scores + attention_mask).softmax(-1) @ value).transpose(1, 2).contiguous(), None

    AttentionInterface.register("pai_reference", attention)
    AttentionMaskInterface.register("pai_reference", eager_mask)
    bare.set_attn_implementation({"text_config": "pai_reference"})

    @torch.no_grad()
    def scores(tokens):
        c = bare(**oracle.extended(seeing, tokens), use_cache=False).logits[0, -1].log_softmax(-1)
        u = oracle.next_logits(model, blind, tokens).log_softmax(-1)
        guided = u + gamma * (c - u)
        return guided, guided.masked_fill(c < c.max() + math.log(0.1), -math.inf)

    return scores


def vista_scores(model, item, prompt, strength, mix, late):
    seeing, blind = (oracle.inputs_for(model, prompt, image) for image in (item.image, None))
    layers = model.hf_model.get_decoder().layers

    def turned(x, d):
        unit = lambda v: v / v.norm(dim=-1, keepdim=True)  # noqa: E731
        k = 1 + (-(unit(x) @ unit(d))).clamp(min=0)
        return x.norm(dim=-1, keepdim=True) * unit(unit(x) + strength * k[..., None] * unit(d))

    def passed(inputs, tokens=(), directions=()):
        residuals = []
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda _, a, y: residuals.append(y[0, -1].clone())))
            for layer, d in zip(layers, directions, strict=False):
                mlp = getattr(layer, "post_feedforward_layernorm", layer.mlp)  # Gemma's MLP ends in a norm
                stack.enter_context(mlp.register_forward_hook(lambda _, a, y, d=d: turned(y, d)))
            return oracle.next_logits(model, inputs, tokens), torch.stack(residuals)

    directions = passed(seeing)[1] - passed(blind)[1]

    @torch.no_grad()
    def scores(tokens):
        logits, residuals = passed(seeing, tokens, directions)
        return [(1 - mix) * logits + mix * model.hf_model.lm_head(residuals[late]).mean(0)] * 2

    return scores


def compare(model, questions, folder, method, reference):
    asked, opened = questions[0], described(questions)[0]
    run(model, [[asked], [opened]], method, controls=False, max_new_tokens=5, out=folder)
    margin = oracle.margin(model, reference(asked, asked.text + INSTRUCTION)([])[0])
    assert stored(folder, method.name)[0]["margin"] == pytest.approx(margin, abs=1e-3)
    scores = reference(opened, opened.text)
    reply = oracle.decode(model, lambda tokens: scores(tokens)[1].argmax(), 5)
    assert stored(folder, method.name, "open")[0]["answer"] == reply
    return reply


def test_pai_equals_the_slow_loop(deep, questions, tmp_path):
    method = pai(alpha=2, gamma=1.5, start=0.25)
    reply = compare(deep, questions, tmp_path, method, lambda *asked: pai_scores(deep, *asked, 2, 1.5, 2))
    assert reply != deep.generate("Describe", image=questions[0].image, max_new_tokens=5)


@pytest.mark.parametrize("kind", ["llava_next", "qwen3_vl", "smolvlm", "gemma3"])
def test_both_at_the_authors_settings_in_other_families(kind, questions, tmp_path):
    model = tiny.build(kind)
    compare(model, questions, tmp_path, pai(), lambda *asked: pai_scores(model, *asked, 0.2, 1.1, 0))

    def reference(item, prompt):
        return vista_scores(model, item, prompt, 0.01 if item.task.yes_no else 0.17, 0.3, [2])

    compare(model, questions, tmp_path, vista(), reference)


def test_vista_equals_the_slow_loop(deep, questions, tmp_path):
    method = vista(strength=0.8, mix=0.4, first=0.5, last=0.75)
    reply = compare(deep, questions, tmp_path, method, lambda *asked: vista_scores(deep, *asked, 0.8, 0.4, [4, 5, 6]))
    assert reply != deep.generate("Describe", image=questions[0].image, max_new_tokens=5)


@pytest.mark.parametrize("make", [lambda: pai(start=2), lambda: vista(first=25, last=30), lambda: vista(last=0.1)])
def test_a_layer_number_is_not_taken_for_a_share_of_depth(make):
    with pytest.raises(InputError, match="of the depth"):
        make()


@pytest.mark.parametrize("method", [pai, vista])
def test_they_use_only_what_ictlens_exports(method):
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(method)))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("ictlens")]
    assert {alias.name for node in imports for alias in node.names} <= set(ictlens.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
