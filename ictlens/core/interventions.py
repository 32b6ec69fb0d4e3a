"""What the engines and the hooked model need to know about anything that edits activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from jaxtyping import Bool
from torch import Tensor

from ictlens.core.provenance import Provenance

type FwdHooks = list[tuple[str | Callable[[str], bool], Callable[..., Any]]]
"""Pairs of a hook point (its name, or a predicate on names) and a function `fn(activation, hook)`."""

type Phase = Literal["prefix", "prompt", "last", "reply"]
"""The tokens up to the image's end; the rest of the prompt; the prompt's last token; the generated tokens."""


@dataclass
class Host:
    """The model that an intervention is about to act on."""

    name: str
    shape: tuple[int, int, int]
    """Layers, heads, d_head."""
    d_model: int
    describe: Callable[[], Provenance]
    select: Callable[[Any], list[str]]
    """The hook points that a name or a predicate stands for. It raises if there are none."""
    tower: tuple[tuple[int, int, int], int] | None = None
    """The vision tower's shape and d_model, if it has hook points."""

    @cached_property
    def provenance(self) -> Provenance:
        """Taken on first use, since that reads every weight."""
        return self.describe()


class Intervention(Protocol):
    """Anything that gives `fwd_hooks`. `evaluate` runs each prompt under them as `generate` would.

    It may also have `check(host)`, to refuse a model; a `provenance`; and a `digest` of what it does.
    """

    def hooks(self) -> FwdHooks: ...


class Packable(Intervention, Protocol):
    """An intervention that treats each token on its own, and so can share a row with many prompts and methods."""

    @property
    def phases(self) -> frozenset[Phase]:
        """The tokens that it changes. All before the first of these are shared with other methods."""

    def hooks_at(self, where: Bool[Tensor, "batch pos"]) -> FwdHooks:
        """Hooks for one pass, which act at these tokens and no others."""


def phases_of(intervention: Intervention | None) -> frozenset[Phase] | None:
    """The phases that an intervention declares; None if it declares none, and so must run as a plain hooked run."""
    return frozenset() if intervention is None else getattr(intervention, "phases", None)


def provenance_of(intervention: Intervention | None) -> Provenance:
    """What an intervention was made from, as far as it says."""
    return getattr(intervention, "provenance", Provenance())


class FittedHook(ABC):
    """A hook function that was made from one model's activations, and that other models refuse."""

    source: Any
    """The intervention that it is part of."""

    @abstractmethod
    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor | None: ...
