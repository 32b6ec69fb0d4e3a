"""What a scorer says about each number that it gives. Tables, verdicts and figures follow from it."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ictlens.core.errors import InputError


@dataclass(frozen=True)
class Metric:
    """One of a scorer's numbers.

    >>> Metric("f1", "F1", scale=100, better="higher", headline=True).format(0.8714)
    '87.1'
    >>> Metric("brevity").format(0.0312, sign="+")
    '+0.031'
    """

    name: str
    """Its key in what `Scorer.weighted` returns, and in rows of results."""
    label: str = ""
    """Its heading in tables and figures; by default the name."""
    _: KW_ONLY
    scale: float = 1
    """What it is multiplied by when shown: 100 prints a fraction in percent."""
    better: Literal["higher", "lower"] | None = None
    """None if it only describes the replies, as their length does."""
    headline: bool = False
    """Whether it gets intervals and paired differences. Verdicts go by a scorer's first headline metric."""
    minor: bool = False
    """Whether a printed table leaves it out to make room for those differences."""
    decimals: int | None = None
    """By default 1 for percentages, and else 3."""

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower", None):
            raise InputError(f"metric {self.name!r} has better={self.better!r}; choose 'higher', 'lower' or None")
        if not self.scale > 0:
            raise InputError(f"metric {self.name!r} has scale={self.scale!r}; give a positive number, such as 100")
        object.__setattr__(self, "label", self.label or self.name)

    def format(self, value: float, *, sign: str = "") -> str:
        """A value, or a difference of two, as it is printed. `sign="+"` marks positive ones."""
        decimals = (1 if self.scale == 100 else 3) if self.decimals is None else self.decimals
        return f"{value * self.scale:{sign}z.{decimals}f}"


ACCURACY = Metric("accuracy", scale=100, better="higher", headline=True)
PARSED = Metric("parsed", scale=100, better="higher")
