"""Causal experiments the slow way: a whole pass of the bare model for each change, with plain torch hooks."""

from contextlib import ExitStack

import torch


def layers(model):
    return model.hf_model.get_decoder().layers


def tapped(model, site, layer, change):
    """A torch hook that sends a site's activation through `change`. Heads have an axis of their own."""
    block = layers(model)[layer]
    gemma = hasattr(block, "pre_feedforward_layernorm")

    def by_head(x):
        return change(x.clone().unflatten(-1, (-1, block.self_attn.head_dim))).flatten(-2)

    if site == "resid_pre":
        return block.register_forward_pre_hook(lambda _, args: (change(args[0].clone()),))
    if site == "z":
        return block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: (by_head(args[0]),))
    if site in "qkv":
        return getattr(block.self_attn, f"{site}_proj").register_forward_hook(lambda _, args, y: by_head(y))
    if site == "resid_mid":  # the layer keeps this tensor for its skip connection
        norm = block.pre_feedforward_layernorm if gemma else block.post_attention_layernorm
        return norm.register_forward_pre_hook(lambda _, args: (args[0].copy_(change(args[0].clone())),))
    module = {
        "resid_post": block,
        "attn_out": block.post_attention_layernorm if gemma else block.self_attn.o_proj,
        "mlp_out": block.post_feedforward_layernorm if gemma else block.mlp,
    }[site]
    return module.register_forward_hook(lambda _, args, y: change(y.clone()))


@torch.no_grad()
def logits(model, inputs, *hooks):
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        return model.hf_model(**inputs, use_cache=False).logits


def read(model, inputs, site, *hooks):
    """A site's activation in every layer."""
    kept = []

    def keep(x):
        kept.append(x.clone())
        return x

    logits(model, inputs, *hooks, *(tapped(model, site, layer, keep) for layer in range(len(layers(model)))))
    return kept


def replaced(model, site, layer, mask, values, heads=None):
    """A hook that puts `values`, which are shaped like the activation, at the masked tokens and these heads."""

    def change(x):
        where = mask.view(*mask.shape, *[1] * (x.ndim - 2))
        if heads is not None:
            where = where & torch.tensor([head in heads for head in range(x.shape[2])], device=x.device)[:, None]
        return torch.where(where, values, x)

    return tapped(model, site, layer, change)


def cut(model, layer, source, target, head=None):
    """A hook that masks one layer's attention, or one head's, from the `target` tokens to the `source` tokens."""
    heads = torch.tensor([head in (None, each) for each in range(model.cfg.n_heads)], device=source.device)

    def before(_, args, kwargs):
        mask, length = kwargs["attention_mask"], source.shape[1]
        if mask is None:
            mask = torch.ones(length, length, dtype=torch.bool, device=source.device).tril()[None, None]
        kwargs["attention_mask"] = mask & ~(heads[:, None, None] & target[:, None, :, None] & source[:, None, None, :])

    return layers(model)[layer].self_attn.register_forward_pre_hook(before, with_kwargs=True)


def along_path(model, corrupted, clean_z, sender, receiver, kind, at=None):
    """The logits when one head's `kind` input alone sees the sender's clean output. It takes four passes."""
    everywhere, (layer, head) = torch.ones_like(corrupted["input_ids"], dtype=torch.bool), receiver
    patched = replaced(model, "z", sender[0], everywhere if at is None else at, clean_z[sender[0]], [sender[1]])
    moved = read(model, corrupted, "attn_out", patched)[sender[0]] - read(model, corrupted, "attn_out")[sender[0]]
    block, streams = layers(model)[layer], []
    if kind == "logits":
        return logits(model, corrupted, tapped(model, "resid_post", layer, lambda x: x + moved))
    projection = getattr(block.self_attn, f"{kind}_proj")
    hooks = (
        block.register_forward_pre_hook(lambda _, args: streams.append(args[0])),
        projection.register_forward_pre_hook(lambda *_: (block.input_layernorm(streams[0] + moved),)),
    )
    z = read(model, corrupted, "z", *hooks)[layer]
    return logits(model, corrupted, replaced(model, "z", layer, everywhere, z, [head]))
