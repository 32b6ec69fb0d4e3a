"""The vision side of the bare Hugging Face model, read and edited with plain torch hooks."""

import copy
import sys
from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import torch

CLIP = ("self_attn", "out_proj", "layer_norm2", "fc1", "fc2")
LAYERS = {
    "CLIPEncoderLayer": CLIP,
    "SiglipEncoderLayer": CLIP,
    "Idefics3EncoderLayer": CLIP,
    "SmolVLMEncoderLayer": CLIP,
    "InternVLVisionLayer": ("attention", "projection_layer", "layernorm_after", "fc1", "fc2"),
    "Qwen2VLVisionBlock": ("attn", "proj", "norm2", "fc1", "fc2"),
    "Qwen2_5_VLVisionBlock": ("attn", "proj", "norm2", "gate_proj", "down_proj"),
    "Qwen3VLVisionBlock": ("attn", "proj", "norm2", "linear_fc1", "linear_fc2"),
    "VisualBlock": ("attn", "out_proj", "ln_2", "c_fc", "c_proj"),
}


def blocks(hf_model):
    return [module for module in hf_model.modules() if type(module).__name__ in LAYERS]


def _whole(x):
    return x


def places(hf_model):
    """For each name: a module, whether it is that module's input, and a view of the part of that tensor."""
    core, found = hf_model.model, {}
    for layer, block in enumerate(blocks(hf_model)):
        attention, output, norm, first, last = LAYERS[type(block).__name__]
        attention = getattr(block, attention)
        own = {
            "hook_resid_pre": (block, True, _whole),
            "hook_resid_mid": (getattr(block, norm), True, _whole),
            "hook_resid_post": (block, False, _whole),
            "hook_attn_out": (attention, False, _whole),
            "hook_mlp_out": (block.mlp, False, _whole),
            "attn.hook_z": (getattr(attention, output), True, _whole),
            "mlp.hook_pre": (getattr(block.mlp, first), False, _whole),
            "mlp.hook_post": (getattr(block.mlp, last), True, _whole),
        }
        if first == "gate_proj":
            own["mlp.hook_pre_linear"] = (block.mlp.up_proj, False, _whole)
        for index, kind in enumerate("qkv"):
            if hasattr(attention, "qkv"):
                place = attention.qkv, False, lambda x, i=index: x.unflatten(-1, (3, -1))[..., i, :]
            elif hasattr(attention, "in_proj"):
                shape = (attention.num_heads, 3, -1)
                place = attention.in_proj, False, lambda x, i=index, shape=shape: x.unflatten(-1, shape)[..., i, :]
            else:
                place = getattr(attention, f"{kind}_proj"), False, _whole
            own[f"attn.hook_{kind}"] = place
        found |= {f"vision.blocks.{layer}.{name}": place for name, place in own.items()}
    found["vision.hook_embed"] = found["vision.blocks.0.hook_resid_pre"]
    visual = getattr(core, "visual", None)
    named = [(core, "multi_modal_projector"), (core, "connector"), (visual, "merger"), (visual, "attn_pool")]
    projector = next(getattr(owner, name) for owner, name in named if hasattr(owner, name))
    mergers = {f"deepstack.{at}": each for at, each in enumerate(getattr(visual, "deepstack_merger_list", ()))}
    for name, module in {"projector": projector, **mergers}.items():
        found |= {f"vision.{name}.hook_in": (module, True, _whole), f"vision.{name}.hook_out": (module, False, _whole)}
    if hasattr(visual, "attn_pool"):
        found["vision.projector.hook_out"] = (visual, False, _whole)
        found["vision.projector.attn.hook_z"] = (projector.attn.out_proj, True, _whole)
    return found


def run(hf_model, inputs, scaled=None, factor=0.5):
    """The logits and each name's tensor in each run of the tower, with the activation named `scaled` multiplied."""
    seen = defaultdict(list)

    def note(name, part, x):
        if name == scaled:
            x = x if name.endswith("resid_mid") else x.clone()  # the skip connection holds that very tensor
            part(x).mul_(factor)
        value = part(x).clone()
        if name.endswith(("attn_out", "mlp_out")):  # InternVL scales each branch
            block = blocks(hf_model)[int(name.split(".")[2])]
            value = value * getattr(block, "lambda_1" if "attn" in name else "lambda_2", 1)
        seen[name].append(value)
        return x

    with ExitStack() as stack:
        for name, (module, is_input, part) in places(hf_model).items():

            def before(_, args, name=name, part=part):
                return note(name, part, args[0]), *args[1:]

            def after(_, args, y, name=name, part=part):
                return (note(name, part, y[0]), *y[1:]) if isinstance(y, tuple) else note(name, part, y)

            add = module.register_forward_pre_hook if is_input else module.register_forward_hook
            stack.enter_context(add(before if is_input else after, prepend=True))
        return hf_model(**inputs).logits, seen


def eager_patterns(hf_model, inputs):
    """The [view, head, patch, key_patch] weights of each call of the tower's attention, in order."""
    eager, found = copy.deepcopy(hf_model), []
    block = blocks(eager)[0]
    if type(block).__name__ == "VisualBlock":
        owner, name = torch.nn.functional, "scaled_dot_product_attention"
    else:
        eager.set_attn_implementation("eager")
        owner, name = sys.modules[type(block).__module__], "eager_attention_forward"
    original = getattr(owner, name)

    def noting(*args, **kwargs):
        output = original(*args, **kwargs)
        if isinstance(output, tuple):
            found.extend([] if args[0].is_causal else [output[1]])
        elif not kwargs:
            found.append((args[0] @ args[1].mT / args[0].shape[-1] ** 0.5).softmax(-1))
        return output

    with patch.object(owner, name, noting):
        eager(**inputs)
    return found


def assert_equal_to_the_bare_models(model, inputs, cache, names=None):
    """Whatever lies in the cache beyond the bare model's values is padding, which is zero."""
    for name, runs in run(model.hf_model, inputs)[1].items():
        if names is None or name in names:
            found, expected = cache[name].cpu().flatten(), torch.cat([each.cpu().flatten() for each in runs])
            assert torch.equal(found[found != 0], expected[expected != 0]), name
