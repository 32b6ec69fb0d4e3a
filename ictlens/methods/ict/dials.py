"""Steering by hand with a fit: the methods that the explorer's sliders stand for, and the heads that methods use."""

from collections.abc import Mapping
from dataclasses import dataclass

from ictlens.core.heads import Head
from ictlens.methods.ict.fit import ICT
from ictlens.methods.method import Method

ADJUSTABLE = ("ict", "random-shift")
"""The methods that the sliders act on: ICT, and its control."""


@dataclass(frozen=True)
class Dials:
    """Where the sliders stand, and which heads were switched by hand."""

    fit: ICT
    name: str
    alpha: float
    beta: float
    top_k: int
    switched: Mapping[str, bool]
    """A head that is named here is on at both levels, or off at both, whatever `top_k` is."""

    def method(self) -> Method:
        every, (image, object_) = self.fit.image.accuracy.numel(), steered_heads(self.fit, self.top_k, self.switched)
        shift = self.fit.shift(self.alpha, 0, every).keep(image) + self.fit.shift(0, self.beta, every).keep(object_)
        return Method(self.name, shift if self.name == "ict" else shift.randomised(seed=0))

    def code(self) -> str:
        """Python that makes `method` from `fit`."""
        lines = [f"shift = fit.shift(alpha={self.alpha!r}, beta={self.beta!r}, top_k={self.top_k})"]
        if self.switched:
            every, levels = self.fit.image.accuracy.numel(), steered_heads(self.fit, self.top_k, self.switched)
            image, object_ = (list(map(str, heads)) for heads in levels)
            lines = [
                f"shift = fit.shift(alpha={self.alpha!r}, beta=0, top_k={every}).keep({image})",
                f"shift += fit.shift(alpha=0, beta={self.beta!r}, top_k={every}).keep({object_})",
            ]
        shift = "shift" if self.name == "ict" else "shift.randomised(seed=0)"
        return "\n".join([*lines, f'method = Method("{self.name}", {shift})'])


def steered_heads(fit: ICT, top_k: int, switched: Mapping[str, bool]) -> list[list[Head]]:
    """The heads that are on at the image level, and at the object level."""
    named = {Head.within(name, fit.image.accuracy.shape): on for name, on in switched.items()}
    levels = (dict.fromkeys(level.top_heads(top_k), True) | named for level in (fit.image, fit.object))
    return [sorted(head for head, on in level.items() if on) for level in levels]


def heads_used(fit: ICT, name: str) -> dict[str, list[Head]]:
    """The heads whose outputs a method of this fit has to `read`, and those whose attention `points` it to a window."""
    parts = name.split("+")
    return {
        "read": fit.plus.reads if fit.plus and "ict-plus" in parts else [],
        "points": fit.look.heads if fit.look and "look-again" in parts else [],
    }
