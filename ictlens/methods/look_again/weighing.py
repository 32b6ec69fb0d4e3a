"""When to look again, and how much each look counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy.optimize import minimize

UNSURE_SHARE = 0.4  # of questions; at six a photo, that needs two windows
_HAIR = 1e-3  # the quantile is often one question's own value, whose side rounding would then decide
_PULL = 10.0  # towards the plain average of the looks, which so decides where there are few questions


class Weighing(NamedTuple):
    """From the margins of the two looks to the log-odds that the object is there."""

    slope: float
    bias: float
    """The first look alone gives slope x margin + bias."""
    unsure: float
    """There is a second look if that is nearer to 0 than this."""
    first: float
    second: float
    constant: float
    """Both looks give first x one margin + second x the other + constant."""

    def is_unsure(self, first: float) -> bool:
        return abs(self.log_odds(first)) < self.unsure

    def log_odds(self, first: float, second: float | None = None) -> float:
        if second is None:
            return self.slope * first + self.bias
        return self.first * first + self.second * second + self.constant


def first_look(margins: Sequence[float], labels: Sequence[bool], bias: float) -> Weighing:
    """The weighing of the first look, which starts from adding `bias`. Both looks are so far simply averaged."""
    x = np.column_stack([margins, np.ones(len(margins))])
    slope, bias = _logistic(x, labels, [1, bias])
    unsure = float(np.quantile(np.abs(x @ [slope, bias]), UNSURE_SHARE)) + _HAIR if len(x) else 1.0
    return Weighing(slope, bias, unsure, slope / 2, slope / 2, bias)


def with_second_look(
    weighing: Weighing, first: Sequence[float], second: Sequence[float | None], labels: Sequence[bool]
) -> Weighing:
    """The same with the weights of both looks, from the questions whose first answer is unsure."""
    unsure = [at for at, margin in enumerate(first) if weighing.is_unsure(margin)]
    x = np.array([[first[at], second[at], 1] for at in unsure], dtype=float).reshape(-1, 3)
    return Weighing(*weighing[:3], *_logistic(x, [labels[at] for at in unsure], weighing[3:]))


def _logistic(x: Float[np.ndarray, "row feature"], labels: Sequence[bool], start: Sequence[float]) -> list[float]:
    """Logistic regression whose penalty is on the distance from `start`, which scikit-learn's cannot be."""
    signed = x * (2 * np.array(labels, dtype=float) - 1)[:, None]

    def loss(weights: Float[np.ndarray, "feature"]) -> float:
        return float(np.logaddexp(0, -signed @ weights).sum() + _PULL / 2 * np.square(weights - start).sum())

    return [round(weight, 4) for weight in minimize(loss, np.array(start, dtype=float)).x.tolist()]
