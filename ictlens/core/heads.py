"""Names for attention heads and for the model that they belong to."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import contains
from typing import Any, Literal, NamedTuple

from ictlens.core.errors import InputError

# Rounding to bfloat16 moves a fingerprint by about 0.005; unrelated weights move it by more than 1.
_SAME_WEIGHTS = 0.02


class Head(NamedTuple):
    """One attention head.

    >>> Head(12, 7)
    L12H7
    """

    layer: int
    head: int

    def __repr__(self) -> str:
        return f"L{self.layer}H{self.head}"

    @classmethod
    def within(cls, head: tuple[int, int] | str, grid: Sequence[int]) -> Head:
        """`head`, as (layer, head) or by its name, if a model of `grid` = (layers, heads) has it.

        >>> Head.within("l2h0", (3, 4))
        L2H0
        """
        named = re.fullmatch(r"L(\d+)H(\d+)", head, re.IGNORECASE) if isinstance(head, str) else None
        pair: Any = tuple(map(int, named.groups())) if named else head
        if not (
            isinstance(pair, tuple | list)
            and len(pair) == 2
            and all(map(contains, map(range, grid), pair, strict=False))
        ):
            raise InputError(f"there is no head {head!r}; give (layer, head) up to ({grid[0] - 1}, {grid[1] - 1})")
        return cls(*map(int, pair))


type Site = Literal["z", "attn_out"]
"""Where a shift is read and added: per head before the output projection, or in slices after it."""


def hook_name(site: Site, layer: int) -> str:
    return f"blocks.{layer}.attn.hook_z" if site == "z" else f"blocks.{layer}.hook_attn_out"


@dataclass(frozen=True)
class ModelId:
    """Which model something was measured on. The weights decide, so a moved or renamed copy matches."""

    name: str
    shape: tuple[int, ...]
    """Layers, heads, d_head."""
    fingerprint: tuple[float, ...]
    """What a few of its output projections make of a fixed vector."""

    def __repr__(self) -> str:
        return f"{self.name} ({' x '.join(map(str, self.shape))})"

    def matches(self, other: ModelId) -> bool:
        """Whether both are the same weights, up to the rounding of a dtype."""
        if self.shape != other.shape or len(self.fingerprint) != len(other.fingerprint):
            return False
        distance = math.dist(self.fingerprint, other.fingerprint)
        return distance <= _SAME_WEIGHTS * math.hypot(*self.fingerprint)

    def require(self, other: ModelId) -> None:
        """Refuse to use steering from this model on `other`, unless they match."""
        if self.matches(other):
            return
        remedy = "to try it all the same, pass transfer=True (--transfer)"
        if self.shape != other.shape:
            remedy = "layers x heads x d_head differ, so fit this model afresh, or use `ictlens transfer`"
        raise InputError(f"the steering was fitted on {self}, but {other} is another model; {remedy}")
