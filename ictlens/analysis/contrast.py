"""Directions to steer along."""

from typing import Literal

import torch

from ictlens.analysis.activations import Activations, contrast
from ictlens.core.errors import InputError
from ictlens.core.interventions import Shift

type Scale = Literal["raw", "spread"]


def mean_shift(trusted: Activations, untrusted: Activations, *, scale: Scale = "raw") -> Shift:
    """Mean of trusted minus mean of untrusted, per head; not normalised (the paper's Eq. 4 and 6).

    With `scale="spread"`, each head's vector is as long as the standard deviation of all rows along it,
    as in ITI and the authors' code. A shift from this library's caches remembers their model, and is
    refused by any other.

    >>> mean_shift(torch.full((5, 2, 3, 4), 3.0), torch.ones(7, 2, 3, 4)).vectors.unique()
    tensor([2.])
    """
    first, second = contrast(trusted, untrusted)
    difference = first.mean(0, dtype=torch.float32) - second.mean(0, dtype=torch.float32)
    if scale == "spread":
        direction = torch.nn.functional.normalize(difference, dim=-1)
        along = torch.stack([(row * direction).sum(-1) for side in (first, second) for row in side])
        difference = direction * along.std(0, correction=0)[..., None]
    elif scale != "raw":
        raise InputError(f"scale={scale!r}; choose 'raw' or 'spread'")
    source = trusted[0] if isinstance(trusted, list | tuple) else trusted
    return Shift(difference.cpu(), model=getattr(getattr(source, "model", None), "id", None))
