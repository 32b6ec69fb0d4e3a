"""The methods that change no activation: plain and sampled decoding, and the yes-bias."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ictlens.engine.stepwise import Stepwise
from ictlens.methods.method import Method
from ictlens.methods.registry import register

_SAMPLES = 3


@register("plain")
def plain() -> Method:
    """Greedy decoding."""
    return Method("plain", control=True)


@register("sampled")
def sampled(seed: int = 0) -> Method:
    """Sampling at temperature 1, with three seeds."""
    return Method("sampled", decoders=tuple(Stepwise(each) for each in range(seed, seed + _SAMPLES)))


@register("yes-bias")
def yes_bias(steering: Any = None) -> Method:
    """One number added to the yes/no margin: the one that the fit tuned, or else one that `evaluate` cross-fits."""
    tuned = steering and (steering.tuning.n_questions or steering.tuning.yes_bias)
    if not tuned or steering.origin.transferred_from:  # a number that was tuned for another model is no control
        return Method("yes-bias", details={"cross_fitted": True}, control=True)
    bias = steering.tuning.yes_bias
    return Method("yes-bias", yes_bias=bias, details={"yes_bias": bias}, control=True)


def best_bias(margins: Sequence[float], labels: Sequence[bool]) -> float:
    """The number b for which "yes if margin + b > 0" is most often right; the smallest such in size.

    >>> best_bias([-3.0, -2.0, -1.0, 1.0], [False, False, True, True])
    1.5
    """
    values, truth = np.array(margins), np.array(labels, dtype=bool)
    distinct = np.unique(values)
    thresholds = np.concatenate([[0, distinct[0] - 1, distinct[-1] + 1], (distinct[1:] + distinct[:-1]) / 2])
    thresholds = thresholds[np.abs(thresholds).argsort(kind="stable")]
    below = [np.sort(values[side]).searchsorted(thresholds, "right") for side in (~truth, truth)]
    return 0.0 - float(thresholds[(below[0] - below[1]).argmax()])
