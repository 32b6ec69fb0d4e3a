"""Side passes, which show the model the photo in another way, and rules that combine their logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from ictlens.core.answers import Task, Window
from ictlens.core.corruption import check_noise_step
from ictlens.core.errors import InputError


@dataclass(frozen=True)
class SidePass:
    """A second run of the same prompt and reply. A method's hooks act in it too, unless it has no image."""

    show: Literal["nothing", "noised", "crop"]
    step: int | None = None
    box: Window | Callable[[Any], Sequence[float]] | None = None

    @classmethod
    def no_image(cls) -> SidePass:
        """The text alone."""
        return cls("nothing")

    @classmethod
    def noised(cls, step: int | None = None) -> SidePass:
        """The photo under diffusion noise. By default the step is 999 for yes/no files, and 500 for the rest."""
        check_noise_step(step or 0)
        return cls("noised", step)

    @classmethod
    def crop(cls, box: Sequence[float] | Callable[[Any], Sequence[float]]) -> SidePass:
        """A part of the photo: x0, y0, x1, y1 as shares of its size, or a function from an `Example` to those."""
        return cls("crop", box=box if callable(box) else tuple(map(float, box)))

    @property
    def shared(self) -> bool:
        """Whether all prompts about a photo can share its prefix."""
        return self.show != "nothing" and not callable(self.box)

    def on(self, task: Task) -> SidePass:
        """The same with the benchmark's own noise step, if it names none."""
        return replace(self, step=task.noise_step) if self.show == "noised" and self.step is None else self


class Rule(Protocol):
    """How the logits of the main pass and of the side passes decide the next token."""

    @property
    def sides(self) -> Sequence[SidePass]: ...
    @property
    def cutoff(self) -> float: ...
    @property
    def combine(self) -> Callable[..., Float[Tensor, "row d_vocab"]]: ...


@dataclass(frozen=True)
class LogitRule:
    """A rule that combines the logits of the main pass with those of side passes.

    >>> guided = LogitRule([SidePass.no_image()], lambda seeing, blind: 2 * seeing - blind, cutoff=0.1)
    >>> guided.combine(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 1.0]]))
    tensor([[-1.,  3.]])
    """

    sides: Sequence[SidePass]
    combine: Callable[..., Float[Tensor, "row d_vocab"]]
    """From the main pass's logits, then each side pass's, to scores. All are [row, d_vocab], in float32."""
    cutoff: float = 0.0
    """A token may be chosen only if the main pass gives it this share of the top probability, or more."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sides", tuple(self.sides))
        if not (0 <= self.cutoff <= 1 and all(isinstance(side, SidePass) for side in self.sides)):
            raise InputError("a LogitRule takes a list of SidePass, a function, and a cutoff from 0 to 1")


def scored(
    rule: Rule | None, logits: Float[Tensor, "row pass d_vocab"], dtype: torch.dtype
) -> tuple[Float[Tensor, "row d_vocab"], Float[Tensor, "row d_vocab"]]:
    """The scores that margins are read from, and those that a token is chosen by."""
    main = logits[:, 0]
    if rule is None:
        return main, main.to(dtype).float()  # as `generate` sees them, ties included
    scores = rule.combine(*logits.unbind(1))
    if not isinstance(scores, Tensor) or scores.shape != main.shape or scores.isnan().any():
        raise InputError(f"a rule must combine logits into one tensor of shape {list(main.shape)}, with no NaN")
    floor = main.amax(-1, keepdim=True) + (math.log(rule.cutoff) if rule.cutoff else -math.inf)
    return scores, scores.masked_fill(main < floor, -torch.inf)


def cropped(image: Image.Image, box: Window) -> Image.Image:
    """That part of an image, of at least one pixel."""
    if not (len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
        raise InputError(f"a crop is x0, y0, x1, y1 as shares from 0 to 1 of the photo's size, not {box}")
    x0, y0, x1, y1 = (share * side for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))
