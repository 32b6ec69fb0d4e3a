"""Shifts of head outputs, and the hook functions that add them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, get_args

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.heads import Head, ModelId, Site, hook_name
from ictlens.core.photo_ids import ImageId

type Positions = Literal["last", "all"]
"""`last`: the last prompt token and every generated one. `all`: every position, the image's too."""

type FwdHooks = list[tuple[str | Callable[[str], bool], Callable[..., Any]]]


def check_positions(positions: str) -> None:
    if positions not in get_args(Positions.__value__):
        raise InputError(f"positions={positions!r}; choose 'last' or 'all'")


@dataclass(frozen=True, eq=False)
class Shift:
    """A vector to add to each head's output. Shifts add, negate and scale.

    >>> shift = Shift(torch.ones(4, 2, 8)).keep([(1, 0), (3, 1)])
    >>> 0.5 * shift
    Shift(2 of 4 x 2 heads, positions='last')
    >>> [name for name, _ in shift.hooks(alpha=2)]
    ['blocks.1.attn.hook_z', 'blocks.3.attn.hook_z']
    """

    vectors: Float[Tensor, "layer head d_head"]
    positions: Positions = "last"
    model: ModelId | None = None
    """The model that it was measured on, which alone accepts it; None if any of this shape may."""
    site: Site = "z"
    """With `attn_out`, a "head" is a slice of the attention layer's output, as in the authors' code."""
    seen: frozenset[ImageId] = frozenset()
    """The photos that it was made from, which `evaluate` leaves out."""

    def __post_init__(self) -> None:
        if self.vectors.ndim != 3:
            raise InputError(f"a shift is [layer, head, d_head], not {list(self.vectors.shape)}")
        if not self.vectors.isfinite().all():
            raise InputError("the shift holds NaN or infinite values")
        check_positions(self.positions)

    def __repr__(self) -> str:
        n_layers, n_heads, _ = self.vectors.shape
        return f"Shift({len(self.heads)} of {n_layers} x {n_heads} heads, positions={self.positions!r})"

    @property
    def heads(self) -> list[Head]:
        """The heads that it moves."""
        return [Head(*index) for index in self.vectors.any(-1).nonzero().tolist()]

    @property
    def digest(self) -> str:
        """A short hash of what it does, to record with the answers that it steered."""
        values = (self.vectors.detach().float().cpu() + 0.0).numpy().tobytes()  # adding 0 turns -0 into 0
        return hashlib.sha256(values + f"{self.positions} {self.site}".encode()).hexdigest()[:16]

    def keep(self, heads: Iterable[tuple[int, int]]) -> Shift:
        """The same shift on these heads, and none elsewhere."""
        kept = torch.zeros_like(self.vectors)
        for layer, head in heads:
            kept[layer, head] = self.vectors[layer, head]
        return replace(self, vectors=kept)

    def randomised(self, *, seed: int = 0) -> Shift:
        """A control: the same heads and norms, in random directions."""
        noise = torch.randn(self.vectors.shape, generator=torch.Generator().manual_seed(seed))
        directions = torch.nn.functional.normalize(noise, dim=-1).to(self.vectors)
        return replace(self, vectors=directions * self.vectors.norm(dim=-1, keepdim=True))

    def __mul__(self, factor: float) -> Shift:
        if not math.isfinite(factor):
            raise InputError(f"a shift's strength must be a finite number, not {factor}")
        return replace(self, vectors=self.vectors * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Shift:
        return self * -1

    def __add__(self, other: Shift) -> Shift:
        if (self.vectors.shape, self.positions, self.site) != (
            other.vectors.shape,
            other.positions,
            other.site,
        ):
            raise InputError(f"cannot add {self} and {other}: their shapes and positions must agree")
        if self.model and other.model:
            other.model.require(self.model)
        vectors = self.vectors + other.vectors
        return replace(self, vectors=vectors, model=self.model or other.model, seen=self.seen | other.seen)

    def __sub__(self, other: Shift) -> Shift:
        return self + -other

    def check(self, model: ModelId) -> None:
        """Refuse a model that this shift was not made for."""
        if self.model:
            self.model.require(model)
        axes = 3 if self.site == "z" else 1
        if tuple(self.vectors.shape)[:axes] != model.shape[:axes]:
            raise InputError(f"a shift of shape {list(self.vectors.shape)} does not fit {model}")

    def at(self, layer: int) -> Float[Tensor, "..."]:
        """One layer's vectors, shaped like one position of the activation that they are added to."""
        return self.vectors[layer] if self.site == "z" else self.vectors[layer].flatten()

    def hooks(self, alpha: float = 1.0, *, positions: Positions | None = None) -> FwdHooks:
        """`fwd_hooks` that add `alpha` times the shift to `hook_z`, one for each layer that it moves."""
        shift = replace(self * alpha, positions=positions or self.positions)
        # A shift of zero keeps one hook, so that the wrong model is refused at any strength.
        layers = sorted({head.layer for head in shift.heads}) or [0]
        return [(hook_name(self.site, layer), AddShift(shift, layer)) for layer in layers]


class Adaptive(Protocol):
    """An intervention whose size depends on the activations, at the last prompt token alone."""

    @property
    def positions(self) -> Positions: ...
    @property
    def seen(self) -> frozenset[ImageId]: ...
    @property
    def heads(self) -> list[Head]: ...
    @property
    def digest(self) -> str: ...
    def check(self, model: ModelId) -> None: ...
    def hooks(self) -> FwdHooks: ...
    def hooks_at(self, where: Bool[Tensor, "batch pos"]) -> FwdHooks: ...


type Intervention = Shift | Adaptive


def while_replying(intervention: Intervention | None) -> Shift | None:
    """What of an intervention goes on at generated tokens."""
    return intervention if isinstance(intervention, Shift) else None


class FittedHook(ABC):
    """A hook function that a model may refuse."""

    @abstractmethod
    def check(self, model: ModelId) -> None: ...


class AddShift(FittedHook):
    """The hook function for one layer of a shift."""

    def __init__(self, shift: Shift, layer: int) -> None:
        self.shift = shift
        self._vectors = self._placed = shift.at(layer)

    def check(self, model: ModelId) -> None:
        self.shift.check(model)

    def __repr__(self) -> str:
        return f"AddShift(positions={self.shift.positions!r})"

    def __call__(self, z: Float[Tensor, "batch pos ..."], hook: Any = None) -> Float[Tensor, "batch pos ..."]:
        if (self._placed.device, self._placed.dtype) != (z.device, z.dtype):
            self._placed = self._vectors.to(z)
        if self.shift.positions == "all":
            return z + self._placed
        if hasattr(hook, "response"):
            steered = hook.response(z)
            return torch.addcmul(z, steered.view(*steered.shape, *[1] * self._placed.ndim), self._placed)
        # Another library's hook point knows nothing of padding or prompts.
        return torch.cat([z[:, :-1], z[:, -1:] + self._placed], dim=1)
