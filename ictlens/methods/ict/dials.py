"""Steering by hand with a fit: the methods that the explorer's controls stand for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ictlens.core.heads import Head
from ictlens.core.interventions import Intervention
from ictlens.methods.ict.fit import ICT

ADJUSTABLE = "ict"
"""The method that the sliders act on."""


@dataclass(frozen=True)
class Dialled:
    """The intervention and the heads that the explorer's sliders and clicks select."""

    shift: Intervention
    heads: list[set[Head]]
    """The heads that it steers or reads, at each level."""


def dialled(fit: ICT, method: str, alpha: float, beta: float, top_k: int, toggled: Iterable[Any]) -> Dialled:
    """`toggled` heads are off if they are among the top K, and on at both levels if not."""
    if method != ADJUSTABLE:
        return Dialled(fit.require_plus(), [set(fit.require_plus().reads)] * 2)
    tops, every = [set(level.top_heads(top_k)) for level in (fit.image, fit.object)], fit.image.accuracy.numel()
    by_hand = {Head.within(each, fit.image.accuracy.shape) for each in toggled}
    image, object_ = (top - by_hand | (by_hand - tops[0] - tops[1]) for top in tops)
    return Dialled(fit.shift(alpha, 0, every).keep(image) + fit.shift(0, beta, every).keep(object_), [image, object_])
