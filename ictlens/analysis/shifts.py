"""Directions to steer along."""

import torch

from ictlens.analysis.activations import Activations, contrast
from ictlens.interventions import Shift


def mean_shift(trusted: Activations, untrusted: Activations) -> Shift:
    """Mean of trusted minus mean of untrusted, per head; not normalised (the paper's Eq. 4 and 6).

    A shift from this library's caches remembers their model and is refused by any other.

    >>> mean_shift(torch.full((5, 2, 3, 4), 3.0), torch.ones(7, 2, 3, 4)).vectors.unique()
    tensor([2.])
    """
    first, second = contrast(trusted, untrusted)
    difference = first.mean(0, dtype=torch.float32) - second.mean(0, dtype=torch.float32)
    source = trusted[0] if isinstance(trusted, list | tuple) else trusted
    return Shift(difference.cpu(), model=getattr(getattr(source, "model", None), "id", None))
