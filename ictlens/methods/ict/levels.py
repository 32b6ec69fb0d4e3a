"""The values that a fit produces."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.probes import ProbeScores
from ictlens.core.errors import check_choice
from ictlens.core.heads import Head
from ictlens.core.model_id import ModelId
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.methods.ict.profiles import Profiles
from ictlens.methods.ict.recipe import Recipe

LEVELS = ("image", "object")

type Positions = Literal["last", "all"]
"""`last`: the last prompt token and every generated one. `all`: every position, the image's too."""

_HEAD_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4)  # the paper's K, of LLaVA's 1,024 heads


@dataclass(frozen=True, eq=False, repr=False)
class Level(ProbeScores):
    """Probes and shifts for one kind of pair: the whole image corrupted, or one object."""

    shift: Float[Tensor, "layer head d_head"]
    """Mean of trusted minus untrusted (rescaled if the recipe says so)."""
    norm: Float[Tensor, "layer head"]
    """Root-mean-square length of each head's trusted output: the scale that a shift is judged against."""
    trusted: Float[Tensor, "sample layer head d_head"]
    """A few pairs' activations, in float16 if they fit, for looking at a head without the model."""
    untrusted: Float[Tensor, "sample layer head d_head"]
    sample: tuple[str, ...]
    """The image file of each of those pairs."""
    n_pairs: int
    profiles: Profiles | None = None
    """How each photo moves each head. None in a fit from before version 0.4, and in one that `transfer` made."""

    @property
    def head_counts(self) -> list[int]:
        """The values of K that suit a model with this many heads, smallest first."""
        return sorted({max(1, round(share * self.accuracy.numel())) for share in _HEAD_SHARES})

    def along_shift(self, head: tuple[int, int]) -> Float[Tensor, "2 sample 2"]:
        """One head's kept activations (trusted, then untrusted) in a plane through their mean.

        The first axis is its shift; the second is the direction across it in which they vary most.
        """
        head = Head.within(head, self.accuracy.shape)
        points = torch.cat([side[:, head.layer, head.head] for side in (self.trusted, self.untrusted)]).float()
        points, direction = points - points.mean(0), torch.nn.functional.normalize(self.shift[head], dim=0)
        rest = points - torch.outer(points @ direction, direction)
        across = torch.linalg.svd(rest, full_matrices=False).Vh[0]
        return torch.stack([points @ direction, rest @ across], dim=1).unflatten(0, (2, -1))


@dataclass(frozen=True)
class Setting:
    """How hard to steer (the paper's Eq. 8)."""

    alpha: float
    """Multiplies the image-level shift."""
    beta: float
    """Multiplies the object-level shift."""
    top_k: int
    """Heads per level."""
    positions: Positions = "last"

    def __post_init__(self) -> None:
        check_choice("positions", self.positions, Positions)

    @property
    def steers(self) -> bool:
        return bool(self.alpha or self.beta)

    def __str__(self) -> str:
        if not self.steers:
            return "no steering"
        where = "the last prompt token and on" if self.positions == "last" else "all positions"
        return f"alpha={self.alpha:g}, beta={self.beta:g}, top_k={self.top_k}, at {where}"


@dataclass(frozen=True)
class Origin:
    """What a fit was made from."""

    recipe: Recipe
    prompt: str
    """The name of the instruction that followed the tuning questions."""
    preprocessing: dict[str, bool]
    seed: int
    boxes: str
    """Where the boxes came from."""
    fit_images: tuple[ImageId, ...] = field(repr=False)
    tuning_images: tuple[ImageId, ...] = field(repr=False)
    skipped: dict[str, int]
    """How many photos or objects were passed over, by reason."""
    transferred_from: str | None = None
    """The model that the shifts were measured on, if `transfer` carried them to this one."""
    image_settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """The image processor's sizes and other settings."""

    def provenance(self, model: ModelId) -> Provenance:
        """All this about a fit on `model`, as one value."""
        return Provenance(model, {**self.preprocessing, **self.image_settings}, self.prompt, self.seen)

    @cached_property
    def seen(self) -> frozenset[ImageId]:
        """All photos that were fitted or tuned on."""
        return frozenset((*self.fit_images, *self.tuning_images))


@dataclass(frozen=True)
class Tuning:
    """What was tried on the held-back photos."""

    yes_bias: float = 0.0
    """The number which, added to the yes/no margin, was most accurate: the control for steering."""
    n_questions: int = 0
    sampling: str = ""
    trials: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    """A row per setting, with its accuracy and yes-ratio; the first is no steering."""
