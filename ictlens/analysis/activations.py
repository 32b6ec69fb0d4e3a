"""The two sides of a contrast, from caches or tensors."""

from functools import reduce
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import Site
from ictlens.core.provenance import Provenance

type Activations = Any
"""An `ActivationCache` (read at each row's last token), what `collect` returned, a [row, layer, ...] tensor or array,
or a list of these, whose rows are joined."""

_AXES = {"z": ("layer", "head", "d_head"), "image_embed": ("width",)}


def as_rows(activations: Activations, site: Site = "z", at: str = "last") -> Float[Tensor, "row ..."]:
    """A site's `activations` as one tensor: [row, layer, head, d_head] for `z`, and [row, layer, d_model] for most."""
    check_choice("site", site, Site)
    if isinstance(activations, list | tuple) and activations:
        return torch.cat([as_rows(part, site, at) for part in activations])
    if hasattr(activations, "rows"):
        return activations.rows(site, at)
    if hasattr(activations, "stack_activation"):  # a cache of TransformerLens's own
        stack = activations.stack_activation(site)
        return (stack if activations.has_batch_dim else stack[:, None])[:, :, -1].transpose(0, 1)
    rows = activations.detach() if isinstance(activations, Tensor) else torch.as_tensor(activations, device="cpu")
    axes = _AXES.get(site, ("layer", "d_model"))
    if rows.ndim != 1 + len(axes) or not len(rows):
        raise InputError(f"activations must be [row, {', '.join(axes)}], not {list(rows.shape)}")
    return rows


def provenance_of_rows(*sides: Activations) -> Provenance:
    """The model and photos behind caches and collected activations, which must be of one model."""
    parts = [part for side in sides for part in (side if isinstance(side, list | tuple) else [side])]
    described: dict[int, Provenance] = {}  # each model is read once, however many caches there are
    return reduce(
        Provenance.joined,
        (part.made_from(described) for part in parts if hasattr(part, "made_from")),
        Provenance(),
    )


def contrast(
    trusted: Activations, untrusted: Activations, site: Site = "z", at: str = "last"
) -> tuple[Float[Tensor, "trusted ..."], Float[Tensor, "untrusted ..."]]:
    """Both sides as tensors on one device, checked to be comparable."""
    first, second = as_rows(trusted, site, at), as_rows(untrusted, site, at)
    if first.shape[1:] != second.shape[1:]:
        raise InputError(f"the sides have different heads: {list(first.shape[1:])}, {list(second.shape[1:])}")
    if not all(extreme.isfinite() for side in (first, second) for extreme in (side.amin(), side.amax())):
        raise InputError("the activations hold NaN or infinite values")
    return first, second.to(first.device)
