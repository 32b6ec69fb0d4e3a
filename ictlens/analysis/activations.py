"""The two sides of a contrast, from caches or tensors."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError

type Activations = Any
"""An `ActivationCache` with every layer's `hook_z` (read at each row's last token), a
[row, layer, head, d_head] tensor or array, or a list of these, whose rows are joined."""


def as_rows(activations: Activations) -> Float[Tensor, "row layer head d_head"]:
    """`activations` as one tensor."""
    if isinstance(activations, list | tuple) and activations:
        return torch.cat([as_rows(part) for part in activations])
    if hasattr(activations, "last_token_z"):
        return activations.last_token_z()
    if hasattr(activations, "stack_activation"):  # a cache of TransformerLens's own
        z = activations.stack_activation("z")[..., -1, :, :]
        return z.transpose(0, 1) if z.ndim == 4 else z[None]
    rows = torch.as_tensor(activations).detach()
    if rows.ndim != 4 or not len(rows):
        raise InputError(f"activations must be [row, layer, head, d_head], not {list(rows.shape)}")
    return rows


def contrast(
    trusted: Activations, untrusted: Activations
) -> tuple[Float[Tensor, "trusted layer head d_head"], Float[Tensor, "untrusted layer head d_head"]]:
    """Both sides as tensors on one device, checked to be comparable."""
    first, second = as_rows(trusted), as_rows(untrusted)
    if first.shape[1:] != second.shape[1:]:
        raise InputError(f"the sides have different heads: {list(first.shape[1:])}, {list(second.shape[1:])}")
    if not all(extreme.isfinite() for side in (first, second) for extreme in side.aminmax()):
        raise InputError("the activations hold NaN or infinite values")
    return first, second.to(first.device)
