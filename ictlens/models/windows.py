"""Qwen2.5-VL's windowed attention in one call, where transformers makes one for each window of each photo."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ictlens.models.private import attention_implementation

_ATTENTION = "Qwen2_5_VLVisionAttention"
_LARGEST = 256  # patches in a window; the layers that see whole photos go on as they are


class _Windows(NamedTuple):
    """A list of patches as a batch of windows, all padded to the size of the largest."""

    patches: Int[Tensor, "window slot"]
    real: Bool[Tensor, "window 1 1 slot"]
    slots: Int[Tensor, "patch"]
    """Where each patch stands in the flattened batch."""

    @classmethod
    def of(cls, borders: Int[Tensor, "border"], device: torch.device) -> _Windows | None:
        borders = borders.cpu().long()
        if (size := int(borders.diff().max())) > _LARGEST:
            return None
        patches = borders[:-1, None] + torch.arange(size, device="cpu")
        real = patches < borders[1:, None]
        return cls(*(x.to(device) for x in (patches * real, real[:, None, None], real.flatten().nonzero()[:, 0])))


@contextmanager
def windows_together(modules: Iterable[Any]) -> Iterator[None]:
    """A context for one run of the tower that has these modules. It changes nothing in other families."""
    known = dict[int, tuple[Tensor, _Windows | None]]()
    with ExitStack() as stack:
        for module in modules:
            plain = type(module).__name__ == _ATTENTION and "forward" not in vars(module)
            if plain and attention_implementation(module.config) == "sdpa":
                module.forward = partial(_attend, module, known)
                stack.callback(delattr, module, "forward")
        yield


def _attend(
    module: Any, known: dict[int, Any], x: Float[Tensor, "patch d_model"], cu_seqlens: Tensor, **more: Any
) -> Float[Tensor, "patch d_model"]:
    if id(cu_seqlens) not in known:
        known[id(cu_seqlens)] = cu_seqlens, _Windows.of(cu_seqlens, x.device)
    if (windows := known[id(cu_seqlens)][1]) is None:
        return type(module).forward(module, x, cu_seqlens, **more)
    query, key, value = module.qkv(x).unflatten(1, (3, module.num_heads, -1)).unbind(1)
    rotated = sys.modules[type(module).__module__].apply_rotary_pos_emb_vision(query, key, *more["position_embeddings"])
    query, key, value = (each[windows.patches].transpose(1, 2) for each in (*rotated, value))
    z = nn.functional.scaled_dot_product_attention(query, key, value, windows.real, scale=module.scaling)
    return module.proj(z.transpose(1, 2).flatten(0, 1)[windows.slots].flatten(1))
