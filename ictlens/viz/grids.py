"""A number for every head, with the scale to show it on. The heatmap and the explorer both draw these."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.effects import HeadEffects
from ictlens.analysis.probes import ProbeScores
from ictlens.core.errors import InputError
from ictlens.methods.ict.fit import ICT
from ictlens.viz.look import BLUES, DIVERGING

SHOWN = ("accuracy", "shift", "agreement")

type Stops = list[tuple[float, str]]


@dataclass(frozen=True, eq=False)
class Grid:
    """One or more panels on one colour scale."""

    title: str
    unit: str
    format: str
    """For d3-format."""
    panels: dict[str, Float[Tensor, "layer head"]]
    low: float
    high: float
    colours: Stops
    notes: list[str] = field(default_factory=list)


def _spread(colours: Sequence[str]) -> Stops:
    return [(index / (len(colours) - 1), colour) for index, colour in enumerate(colours)]


def accuracy_grid(scores: dict[str, ProbeScores]) -> Grid:
    """White from chance up to the shuffled-label floor, and as far below chance."""
    floors = [each.floor for each in scores.values() if each.floor is not None]
    floor = min(0.99, max([0.5, *floors]))
    above = [floor + (1 - floor) * share for share in (0, 0.35, 0.65, 0.9)]  # many heads crowd near the top
    colours = [(0.0, DIVERGING[0]), (1 - floor, BLUES[0]), *zip([*above, 1.0], BLUES, strict=True)]
    notes = [f"white: within luck (shuffled labels reach {max(floors):.0%})"] if floors else []
    panels = {name: each.accuracy for name, each in scores.items()}
    return Grid("Heads that tell the two sides apart", "probe accuracy", ".1%", panels, 0, 1, colours, notes)


def effect_grid(effects: HeadEffects) -> Grid:
    reach = float(effects.effect.abs().max()) or 1.0
    title, unit = "Heads that move the answer", "change in log P(yes) - log P(no)"
    return Grid(
        title,
        unit,
        "+.3f",
        {"": effects.beyond_rounding},
        -reach,
        reach,
        _spread(DIVERGING),
        [effects.about, *(f"{each}, and drawn as 0" for each in effects.caveats)],
    )


def fit_grid(ict: ICT, show: str) -> Grid:
    """One of the `SHOWN` measures of a fit."""
    levels = {"Image level": ict.image, "Object level": ict.object}
    if show == "accuracy":
        return replace(accuracy_grid({**levels}), title="Heads that tell a clean image from a corrupted one")
    if show == "shift":
        sizes = {name: each.shift.norm(dim=-1) / each.norm.clamp_min(1e-12) for name, each in levels.items()}
        high = max(float(each.max()) for each in sizes.values()) or 1.0
        unit = "length of the shift / length of the output"
        return Grid("How far corruption moves each head", unit, ".2f", sizes, 0, high, _spread(BLUES))
    if show == "agreement":
        cosine = torch.cosine_similarity(ict.image.shift, ict.object.shift, dim=-1)
        title = "Whether the image-level and object-level shifts agree"
        return Grid(title, "cosine", "+.2f", {"": cosine}, -1, 1, _spread(DIVERGING))
    raise InputError(f"show={show!r}; choose from {', '.join(SHOWN)}")
