"""The decoder's layers for prefixes and generated tokens, written out in few operations.

For one token, Python's work around the matrix products takes as long as they do, and on a GPU far longer. So layers of
the plain Llama kind that carry no hook are run from here. All others run their own `forward`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.core.devices import autocasting
from ictlens.models.kernels import gains_from_onednn, rms_norm_kernel
from ictlens.models.parts import Parts, inputs_of
from ictlens.models.private import attention_implementation, onednn_linear, torch_hooks

_KNOWN = {
    f"transformers.models.{each}.modeling_{each}" for each in ("llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl")
}

type Attend = Callable[[int, Float[Tensor, "batch head token d_head"], float], Tensor | None]
"""From a layer's number, its rotated queries and keys and its values side by side, and its scale, to `z`.

Every layer gives the same tensor, with new numbers in it. None ends the run.
"""


class _Projection(NamedTuple):
    """A linear module, with its tensors if calling it would do no more than multiply by them."""

    module: nn.Module
    matrix: Float[Tensor, "d_in d_out"] | None = None
    bias: Float[Tensor, "d_out"] | None = None

    @classmethod
    def of(cls, module: Any) -> _Projection:
        plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and _is_untouched(module)
        return cls(module, module.weight.detach().T, module.bias) if plain else cls(module)


class Layer(NamedTuple):
    """All that a step reads of one layer, since looking it up in modules is slow."""

    norms: list[Callable[[Tensor], Tensor]]
    projections: list[_Projection]
    activation: Callable[[Tensor], Tensor]
    scale: float


def direct_layers(parts: Parts) -> list[Layer] | None:
    """The decoder's layers as they are now; None under autocast, or if any is unknown, hooked or in training."""
    decoder, found = parts.decoder, []
    if attention_implementation(decoder.config) != "sdpa" or autocasting() or not _is_known(decoder):
        return None
    for layer in decoder.layers:
        attention, mlp, norms = layer.self_attn, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm)
        if not all(map(_is_known, (layer, attention, mlp, *norms))) or attention.config is not decoder.config:
            return None
        if not _is_untouched(mlp.act_fn):
            return None
        if any(norm.weight.dtype != parts.dtype or norm.weight.device != parts.device for norm in norms):
            return None
        linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        found.append(
            Layer(
                [rms_norm_kernel(norm.weight.detach(), norm.variance_epsilon) for norm in norms],
                list(map(_Projection.of, (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj))),
                mlp.act_fn.forward,
                attention.scaling,
            )
        )
    return found


def _is_known(module: nn.Module) -> bool:
    return type(module).forward.__module__ in _KNOWN and not module.training and _is_untouched(module)


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not any(torch_hooks(module))


def run_directly(
    parts: Parts, layers: Sequence[Layer], arguments: Mapping[str, Any], attend: Attend
) -> Float[Tensor, "batch token d_model"]:
    """The residual stream after the last layer. The decoder's own `forward` makes the embeddings and the rotations."""
    (x,), given = inputs_of(parts.decoder.layers[0], lambda: parts.decoder(**{**arguments, "use_cache": False}))
    cos, sin = (each[:, :, None] for each in given["position_embeddings"])
    config, shape, d_head, onednn = parts.decoder.config, x.shape[:2], sin.shape[-1], gains_from_onednn(x)
    sin = torch.cat([-sin[..., : d_head // 2], sin[..., d_head // 2 :]], -1)
    together = x.new_empty(*shape, config.num_attention_heads + 2 * config.num_key_value_heads, d_head)
    rows, heads = together.view(shape.numel(), -1), together.transpose(1, 2)
    turned = together[:, :, : -config.num_key_value_heads]

    def project(projection: _Projection, x: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
        module, matrix, bias = projection
        if matrix is None:
            return module(x.unflatten(0, shape)).flatten(0, 1)
        if onednn:
            return onednn_linear(x, matrix.T, bias)
        return x.mm(matrix) if bias is None else bias.addmm(x, matrix)

    def add(projection: _Projection, z: Float[Tensor, "row d_in"]) -> None:
        if onednn or projection.matrix is None or projection.bias is not None:
            x.add_(project(projection, z))
        else:
            x.addmm_(z, projection.matrix)

    def rotate(x: Tensor, q: _Projection, k: _Projection, v: _Projection) -> None:
        torch.cat([project(q, x), project(k, x), project(v, x)], -1, out=rows)
        swapped = turned.roll(d_head // 2, -1)
        turned.mul_(cos).addcmul_(swapped, sin)

    x = x.flatten(0, 1).clone()
    for number, ((first, second), (q, k, v, o, gate, up, down), activation, scale) in enumerate(layers):
        rotate(first(x), q, k, v)
        if (z := attend(number, heads, scale)) is None:
            break
        add(o, z.reshape(x.shape[0], -1))
        z = second(x)
        add(down, activation(project(gate, z)) * project(up, z))
    return x.unflatten(0, shape)
