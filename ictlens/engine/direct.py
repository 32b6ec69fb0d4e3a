"""The decoder's layers for generated tokens, written out in few operations.

For one token, Python's work around the matrix products takes as long as they do, and on a GPU far longer. So layers of
the plain Llama kind that carry no hook are run from here. All others run their own `forward`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.models.parts import Parts
from ictlens.models.private import attention_implementation, torch_hooks

_KNOWN = {
    f"transformers.models.{each}.modeling_{each}" for each in ("llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl")
}

type Linear = Callable[..., Tensor]
type Attend = Callable[[int, Float[Tensor, "1 head token d_head"], float], Float[Tensor, "1 token width"]]
"""From a layer's number, its rotated queries and keys and its values side by side, and its scale, to `z`."""


class _Projection(NamedTuple):
    """A linear module, with its tensors if calling it would do no more than multiply by them."""

    module: nn.Module
    tensors: tuple[Tensor, Tensor | None] | None

    @classmethod
    def of(cls, module: Any) -> _Projection:
        plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and _is_untouched(module)
        return cls(module, (module.weight, module.bias) if plain else None)


class Layer(NamedTuple):
    """All that a step reads of one layer, since looking it up in modules is slow."""

    norms: list[tuple[torch.Size, Tensor, float]]
    projections: list[_Projection]
    activation: Callable[[Tensor], Tensor]
    scale: float


def direct_layers(parts: Parts) -> list[Layer] | None:
    """The decoder's layers as they are now; None if any of them is of another kind, hooked, patched or in training."""
    decoder, found = parts.decoder, []
    if attention_implementation(decoder.config) != "sdpa" or not _is_known(decoder):
        return None
    for layer in decoder.layers:
        attention, mlp, norms = layer.self_attn, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm)
        if not all(map(_is_known, (layer, attention, mlp, *norms))) or attention.config is not decoder.config:
            return None
        if any(norm.weight.dtype != parts.dtype or norm.weight.device != parts.device for norm in norms):
            return None
        linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        found.append(
            Layer(
                [(norm.weight.shape, norm.weight, norm.variance_epsilon) for norm in norms],
                list(map(_Projection.of, (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj))),
                mlp.act_fn.forward if _is_untouched(mlp.act_fn) else mlp.act_fn,
                attention.scaling,
            )
        )
    return found


def _is_known(module: nn.Module) -> bool:
    return type(module).forward.__module__ in _KNOWN and not module.training and _is_untouched(module)


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not any(torch_hooks(module))


def run_directly(
    layers: Sequence[Layer],
    x: Float[Tensor, "1 token d_model"],
    rotary: Sequence[Float[Tensor, "1 token d_head"]],
    attend: Attend,
    linear: Linear,
) -> Float[Tensor, "1 token d_model"]:
    """The residual stream after the last layer. `linear` is the kernel for plain matrices."""

    def project(projection: _Projection, x: Tensor) -> Tensor:
        return projection.module(x) if projection.tensors is None else linear(x, *projection.tensors)

    (cos, sin), rms_norm = rotary, nn.functional.rms_norm
    d_head = sin.shape[-1]
    sin = torch.cat([-sin[..., : d_head // 2], sin[..., d_head // 2 :]], -1)
    for number, ((first, second), (q, k, v, o, gate, up, down), activation, scale) in enumerate(layers):
        normed = rms_norm(x, *first)
        heads = torch.cat([project(q, normed), project(k, normed), values := project(v, normed)], -1)
        heads = heads.view(1, x.shape[1], -1, d_head).transpose(1, 2)
        turned = heads[:, : -values.shape[-1] // d_head]
        swapped = turned.roll(d_head // 2, -1)
        turned.mul_(cos).addcmul_(swapped, sin)
        x = x + project(o, attend(number, heads, scale))
        normed = rms_norm(x, *second)
        x = x + project(down, activation(project(gate, normed)) * project(up, normed))
    return x
