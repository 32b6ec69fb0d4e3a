"""What `patch`, `knockout`, `path_patch` and `ablate` return. It holds no model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor
lazy import pandas as pd

from ictlens.analysis.ranking import ranked
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.resampling import interval_of_mean

type Interval = tuple[Float[Tensor, "..."], Float[Tensor, "..."]]
"""The low and the high ends."""


def as_interval(ends: Float[np.ndarray, "2 ..."] | None) -> Interval | None:
    """What `interval_of_mean` gives, as tensors."""
    return None if ends is None else (torch.from_numpy(ends[0]), torch.from_numpy(ends[1]))


@dataclass(frozen=True, eq=False, repr=False)
class Effects:
    """How far each of many changes, made one at a time, moves a metric. All tensors are float32, on the CPU."""

    each: Float[Tensor, "example ..."]
    """For every example, the metric after each change less the metric without it."""
    axes: Mapping[str, Sequence[Any]]
    """The axes of `values` in order, each with its labels: `layer`, `head`, `group`, `image token` or `heads kept`."""
    baseline: Float[Tensor, "example"]
    """The metric with no change."""
    _: KW_ONLY
    title: str
    about: str
    """What was changed, and whether the numbers are exact."""
    metric: str
    """The metric's name."""
    photos: Sequence[Hashable]
    """Names each example's photo. Intervals resample whole photos."""
    noise_floor: float = 0.0
    """In half precision, how large an effect rounding alone could give."""
    clean: Float[Tensor, "example"] | None = None
    """After patching: the metric on the clean input, which patching everything would reach."""
    curve: Effects | None = None
    """After `ablate`: the change in the metric when only the top k heads are kept."""
    image: Image.Image | None = None
    """With an `image token` axis and one photo: that photo."""
    boxes: Float[Tensor, "image_token 4"] | None = None
    """Where in `image` each token lies."""

    @property
    def values(self) -> Float[Tensor, "..."]:
        """The metric after each change less the metric without it, averaged over the examples."""
        return self.each.mean(0)

    @cached_property
    def interval(self) -> Interval | None:
        """The low and high ends of each value's 95% interval, by bootstrap over photos. None below 8 photos."""
        return as_interval(interval_of_mean(self.each.numpy(), self.photos))

    @property
    def caveats(self) -> list[str]:
        """A note on how many values are within the noise floor, if any are."""
        hidden = int(((self.values != 0) & (self.values.abs() <= self.noise_floor)).sum())
        return [f"{hidden} of {self.values.numel()} effects are within rounding"] * bool(hidden)

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` heads with the largest effect of either sign, largest first."""
        if list(self.axes)[:2] != ["layer", "head"]:
            raise InputError(f"these effects are by {' and '.join(self.axes)}, not by head")
        sizes = self.values.abs().view(*self.values.shape[:2], -1).amax(-1)
        return [Head(self.axes["layer"][row], head) for row, head in ranked(top_k, sizes)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each change: its labels, `effect`, and `low` and `high` if there are intervals."""
        columns = dict(zip(("effect", "low", "high"), (self.values, *(self.interval or ())), strict=False))
        frame = pd.DataFrame(list(product(*self.axes.values())), columns=list(self.axes))
        return frame.assign(**{name: values.flatten().numpy() for name, values in columns.items()})

    def __repr__(self) -> str:
        place = tuple(map(int, torch.unravel_index(self.values.abs().argmax(), self.values.shape)))
        where = ", ".join(f"{axis} {labels[at]}" for (axis, labels), at in zip(self.axes.items(), place, strict=True))
        return f"Effects({'; '.join([self.about, *self.caveats])}; largest {self.values[place]:+.2f} at {where})"
