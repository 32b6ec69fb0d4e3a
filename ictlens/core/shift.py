"""Directions to steer along, and the hook functions that add them or project them out."""

import copy
import hashlib
import math
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import UNKNOWN_TOWER, VISION, Head, Site, hook_name
from ictlens.core.interventions import FittedHook, FwdHooks, Host, Phase
from ictlens.core.model_id import ModelId
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.core.tensor_file import TensorFile

type Steered = Literal["last", "all", "image", "question", "reply"]
"""The tokens that a shift acts at. `last` is the prompt's last token and the whole reply; `all` includes the image."""

_PHASES: dict[Steered, frozenset[Phase]] = {
    "last": frozenset({"last", "reply"}),
    "all": frozenset({"prefix", "prompt", "last", "reply"}),
}
_FILE = TensorFile("shift", format=1)
_AXES = {"z": "[layer, head, d_head]", "image_embed": "[width]"}


@dataclass(frozen=True, eq=False)
class Shift:
    """A vector to add to each head's output, or to each layer's activation at another site.

    Shifts add, subtract, negate and scale.

    >>> shift = Shift(torch.ones(4, 2, 8)).keep([(1, 0), (3, 1)])
    >>> 0.5 * shift
    Shift(2 of 4 x 2 heads, positions='last')
    >>> [name for name, _ in shift.hooks(alpha=2)]
    ['blocks.1.attn.hook_z', 'blocks.3.attn.hook_z']
    >>> Shift(torch.ones(4, 16), site="resid_post").keep([2])
    Shift(resid_post in 1 of 4 layers, positions='last')
    """

    vectors: Float[Tensor, "..."]
    """[layer, head, d_head] for `z` and `vision.z`, [width] for `image_embed`, and [layer, d_model] elsewhere.
    There, d_model may be cut into slices that count as heads, as in ICT's released code."""
    positions: Steered = "last"
    """For a shift of `image_embed` or of the vision tower it is always `image`: every image token, or every patch."""
    model: ModelId | None = None
    """The model that it was measured on, which alone accepts it; None if any of this shape may."""
    site: Site = "z"
    seen: frozenset[ImageId] = frozenset()
    """The photos that it was made from, which `evaluate` leaves out."""
    _: KW_ONLY
    preprocessing: frozendict[str, Any] = frozendict()
    """How those photos were prepared. A model that prepares images otherwise refuses it."""

    def __post_init__(self) -> None:
        check_choice("site", self.site, Site)
        check_choice("positions", self.positions, Steered)
        if self.vectors.ndim not in {"z": (3,), "image_embed": (1,)}.get(self._kind, (2, 3)):
            axes = _AXES.get(self._kind, "[layer, d_model]")
            raise InputError(f"a shift of {self.site} is {axes}, not {list(self.vectors.shape)}")
        if not self.vectors.isfinite().all():
            raise InputError("the shift holds NaN or infinite values")
        if self.precedes_tokens:
            object.__setattr__(self, "positions", "image")

    @property
    def _kind(self) -> str:
        return self.site.removeprefix(VISION)

    @property
    def precedes_tokens(self) -> bool:
        """Whether its site holds the image alone, ahead of the language model."""
        return self.site == "image_embed" or self.site.startswith(VISION)

    @classmethod
    def made_from(cls, provenance: Provenance, vectors: Tensor, positions: Steered = "last", site: Site = "z") -> Shift:
        """A shift that remembers the model, preprocessing and photos in `provenance`."""
        preprocessing = frozendict(provenance.preprocessing)
        return cls(vectors, positions, provenance.model, site, provenance.photos, preprocessing=preprocessing)

    @property
    def provenance(self) -> Provenance:
        """Its model, preprocessing and photos as one value."""
        return Provenance(self.model, self.preprocessing, photos=self.seen)

    def __repr__(self) -> str:
        if self.site == "image_embed":
            return "Shift(image_embed)"
        what = f"{self.site} in {len(self.layers)} of {len(self.vectors)} layers"
        if self._kind == "z":
            side = "vision " * self.precedes_tokens
            what = f"{len(self.heads)} of {len(self.vectors)} x {self.vectors.shape[1]} {side}heads"
        return f"Shift({what}, positions={self.positions!r})"

    @property
    def by_layer(self) -> Float[Tensor, "layer width"]:
        """The vectors with one flat row for each hook point."""
        return torch.atleast_2d(self.vectors).flatten(1)

    @property
    def layers(self) -> list[int]:
        """The layers that it moves."""
        return self.by_layer.any(1).nonzero()[:, 0].tolist()

    @property
    def heads(self) -> list[Head]:
        """The heads that it moves; none for a shift that is not per head."""
        return [Head(*index) for index in self.vectors.any(-1).nonzero().tolist()] if self.vectors.ndim == 3 else []

    @property
    def phases(self) -> frozenset[Phase] | None:
        """The tokens that it changes, if the shared prefix can apply it."""
        return _PHASES.get(self.positions)

    @property
    def digest(self) -> str:
        """A short hash of what it does, to record with the answers that it steered."""
        values = (self.vectors.detach().float().cpu() + 0.0).numpy().tobytes()  # adding 0 turns -0 into 0
        return hashlib.sha256(values + f"{self.positions} {self.site}".encode()).hexdigest()[:16]

    def keep(self, heads: Iterable[int | tuple[int, int] | str]) -> Shift:
        """The same shift in these layers (numbers) or on these heads (`(12, 7)` or `"L12H7"`), and zero elsewhere."""
        kept = torch.zeros_like(self.vectors)
        for place in heads:
            at: Any = Head.within(place, kept.shape[:2]) if isinstance(place, str) else place
            whole_layer = not hasattr(at, "__len__")
            if kept.ndim < (2 if whole_layer else 3):
                raise InputError(f"{self} has no {'layers' if whole_layer else 'heads'} to choose from")
            try:
                kept[at if whole_layer else tuple(at)] = self.vectors[at if whole_layer else tuple(at)]
            except IndexError:
                raise InputError(f"{self} has no layer or head {place!r}") from None
        return replace(self, vectors=kept)

    def randomised(self, *, seed: int = 0) -> Shift:
        """A control: vectors of the same lengths in the same places, in random directions."""
        noise = torch.randn(self.vectors.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        directions = torch.nn.functional.normalize(noise, dim=-1).to(self.vectors)
        return replace(self, vectors=directions * self.vectors.norm(dim=-1, keepdim=True))

    def transferred(self) -> Shift:
        """The same shift, which any model of its shape accepts, however it prepares images."""
        return replace(self, model=None, preprocessing=frozendict())

    def __mul__(self, factor: float) -> Shift:
        if not math.isfinite(factor):
            raise InputError(f"a shift's strength must be a finite number, not {factor}")
        return replace(self, vectors=self.vectors * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Shift:
        return self * (1 / divisor)

    def __neg__(self) -> Shift:
        return self * -1

    def __add__(self, other: Shift) -> Shift:
        if (self.vectors.shape, self.positions, self.site) != (other.vectors.shape, other.positions, other.site):
            raise InputError(f"cannot add {self} and {other}: sites, shapes and positions must agree; join their hooks")
        vectors = self.vectors + other.vectors.to(self.vectors.device)
        return self.made_from(self.provenance.joined(other.provenance), vectors, self.positions, self.site)

    def __radd__(self, other: int) -> Shift:
        return self if other == 0 else NotImplemented  # `sum` starts from 0

    def __sub__(self, other: Shift) -> Shift:
        return self + -other

    def check(self, host: Host) -> None:
        """Refuse a model that this shift was not made for."""
        if self.model:
            self.provenance.require(host.provenance, "the steering")
        sizes = host.tower if self.site.startswith(VISION) else (host.shape, host.d_model)
        if sizes is None:
            raise InputError(UNKNOWN_TOWER)
        shape, d_model = sizes
        if self.site == "image_embed":
            fits = len(self.vectors) % d_model == 0
        elif self._kind == "z":
            fits = self.vectors.shape == shape
        else:
            fits = self.by_layer.shape == (shape[0], d_model)
        if not fits:
            raise InputError(
                f"a shift of {self.site} with shape {list(self.vectors.shape)} does not fit {host.name} "
                f"({' x '.join(map(str, shape))}, d_model {d_model})"
            )

    def at(self, layer: int) -> Float[Tensor, "..."]:
        """One layer's vectors, shaped like one position of the activation that they are added to."""
        return self.vectors[layer] if self._kind == "z" else self.by_layer[layer]

    def hooks(self, alpha: float = 1.0, *, positions: Steered | None = None, transfer: bool = False) -> FwdHooks:
        """`fwd_hooks` that add `alpha` times the shift, one for each layer that it moves.

        With `transfer`, any model of its shape accepts them.
        """
        shift = (self * alpha)._aimed(positions, transfer)
        return [(name, AddShift(shift, layer)) for layer, name in shift._points().items()]

    def project_out(self, alpha: float = 1.0, *, positions: Steered | None = None, transfer: bool = False) -> FwdHooks:
        """`fwd_hooks` that remove the activation's component along the shift; with `alpha`, that share of it."""
        shift = self._aimed(positions, transfer)
        return [(name, ProjectOut(shift, layer, alpha)) for layer, name in shift._points().items()]

    def _aimed(self, positions: Steered | None, transfer: bool) -> Shift:
        if self.site.startswith(VISION) and positions not in (None, "image", "all"):
            raise InputError(f"a shift of {self.site} acts at every patch, not at {positions!r}; leave out positions=")
        return replace(self.transferred() if transfer else self, positions=positions or self.positions)

    def _points(self) -> dict[int, str]:
        # A shift of zero keeps one hook, so that the wrong model is refused at any strength.
        return {layer: hook_name(self.site, layer) for layer in self.layers or [0]}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with its provenance. Only a file that holds a shift is ever replaced."""
        about = {"positions": self.positions, "site": self.site, "provenance": self.provenance.to_json()}
        _FILE.write(Path(path), {"vectors": self.vectors}, about)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Shift:
        """Read what `save` wrote. It needs no model."""
        with _FILE.read(Path(path)) as (tensors, about):
            provenance = Provenance.from_json(about["provenance"])
            return cls.made_from(provenance, tensors["vectors"], about["positions"], about["site"])


class ShiftHook(FittedHook):
    """The hook function for one layer of a shift."""

    source: Shift

    def __init__(self, shift: Shift, layer: int) -> None:
        self.source, self.layer = shift, layer
        self._vectors = self._placed = shift.at(layer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(positions={self.source.positions!r})"

    def along(self, shift: Shift) -> ShiftHook:
        """The same hook function for another shift of this shape."""
        other = copy.copy(self)
        ShiftHook.__init__(other, shift, self.layer)
        return other

    def transferred(self) -> ShiftHook:
        return self.along(self.source.transferred())

    def _placed_like(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._vectors.shape[-1]:  # only the activation shows how wide `image_embed` is
            raise InputError(f"{self.source} is {self._vectors.shape[-1]} wide, but that site is {x.shape[-1]} here")
        if self._vectors.requires_grad:  # a shift that is being trained must not be kept between passes
            return self._vectors.to(x)
        if (self._placed.device, self._placed.dtype) != (x.device, x.dtype):
            with torch.inference_mode(False):
                self._placed = self._vectors.to(x)
        return self._placed

    def _changed(self, x: Tensor, change: Tensor, hook: Any) -> Tensor:
        """`x + change` at the shift's positions, and `x` elsewhere."""
        if self.source.positions == "all" or self.source.precedes_tokens:
            return x + change
        where = self._where(x, hook)
        return torch.where(where.view(*where.shape, *[1] * (x.ndim - 2)), x + change, x)

    def _where(self, x: Tensor, hook: Any) -> Bool[Tensor, "#batch pos"]:
        positions = self.source.positions
        if hasattr(hook, "positions"):
            return getattr(hook.positions, "response" if positions == "last" else positions)
        if positions != "last":  # another library's hook point knows nothing of padding or prompts
            raise InputError(f"positions={positions!r} needs the hook points of a HookedLVLM")
        return torch.arange(x.shape[1], device=x.device)[None] == x.shape[1] - 1


class AddShift(ShiftHook):
    """Adds one layer of a shift."""

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        return self._changed(activation, self._placed_like(activation), hook)


class ProjectOut(ShiftHook):
    """Removes the component along one layer of a shift, in float32."""

    def __init__(self, shift: Shift, layer: int, alpha: float) -> None:
        super().__init__(shift, layer)
        self._alpha = alpha

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        x = activation.to(torch.promote_types(activation.dtype, torch.float32))
        unit = torch.nn.functional.normalize(self._placed_like(x), dim=-1)
        return self._changed(x, -self._alpha * (x * unit).sum(-1, keepdim=True) * unit, hook).to(activation.dtype)
