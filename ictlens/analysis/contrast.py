"""Directions to steer along."""

from typing import Literal, cast

import torch

from ictlens.analysis.activations import Activations, contrast, provenance_of_rows
from ictlens.core.errors import check_choice
from ictlens.core.heads import Site
from ictlens.core.shift import Shift, Steered

type Scale = Literal["raw", "spread"]


def mean_shift(
    trusted: Activations, untrusted: Activations, *, site: Site = "z", at: str = "last", scale: Scale = "raw"
) -> Shift:
    """Mean of trusted minus mean of untrusted, in float32; not normalised (the paper's Eq. 4 and 6).

    A shift from this library's caches, or from `collect`, remembers their model and is refused by any other. It also
    remembers their image files, which `evaluate` leaves out.

    Args:
        trusted: One side of the contrast.
        untrusted: The other side.
        site: `z` for each head; `resid_pre`, `resid_mid`, `resid_post`, `attn_out` or `mlp_out` for each layer; or
            `image_embed` for the image tokens as they enter the language model. With `vision.` in front, all but the
            last are in the vision tower: read as the mean over each row's patches, and added to every patch.
        at: Where caches are read: at each row's `last` token, or averaged over its `image`, `question` or `reply`
            tokens. The shift then acts at those tokens.
        scale: With `spread`, each vector is as long as the standard deviation of all rows along it, as in ITI and
            the authors' code.

    >>> mean_shift(torch.full((5, 2, 3, 4), 3.0), torch.ones(7, 2, 3, 4)).vectors.unique()
    tensor([2.])
    """
    check_choice("scale", scale, Scale)
    if at == "last":  # collected activations know where they were read
        at = getattr(trusted[0] if isinstance(trusted, list | tuple) and trusted else trusted, "at", at)
    first, second = contrast(trusted, untrusted, site, at)
    difference = first.mean(0, dtype=torch.float32) - second.mean(0, dtype=torch.float32)
    if scale == "spread":
        direction = torch.nn.functional.normalize(difference, dim=-1)
        along = torch.stack([(row * direction).sum(-1) for side in (first, second) for row in side])
        difference = direction * along.std(0, correction=0)[..., None]
    return Shift.made_from(provenance_of_rows(trusted, untrusted), difference.cpu(), cast(Steered, at), site)
