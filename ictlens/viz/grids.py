"""A number for every head, with the scale to show it on. The heatmap and the explorer both draw these."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.effects import HeadEffects
from ictlens.analysis.pointing import Pointing
from ictlens.analysis.probes import ProbeScores
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.methods.ict.fit import ICT
from ictlens.viz.look import BLUES, DIVERGING, Stops, centred, spread

SHOWN = ("accuracy", "shift", "agreement")
PATCHING_ALL = "patching everything"
_POINTING = ("Heads that point at the named object", "image attention in the box", ".1%")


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


def accuracy_grid(scores: dict[str, ProbeScores]) -> Grid:
    """White from chance up to the shuffled-label floor, and as far below chance."""
    first, floors = next(iter(scores.values())), [each.floor for each in scores.values() if each.floor is not None]
    floor = min(0.99, max([first.chance, *floors]))
    above = [floor + (1 - floor) * share for share in (0, 0.35, 0.65, 0.9)]  # many heads crowd near the top
    colours = [(0.0, DIVERGING[0]), (max(0.0, 2 * first.chance - floor), BLUES[0])]
    colours += zip([*above, 1.0], BLUES, strict=True)
    notes = [f"read at {first.site}"] * (first.site != "z") + [f"chance: {first.chance:.0%}"] * (first.chance != 0.5)
    notes += [f"white: within luck (shuffled labels reach {max(floors):.0%})"] if floors else []
    panels = {name: each.accuracy for name, each in scores.items()}
    apart = "the two sides" if len(first.classes) == 2 else f"{len(first.classes)} classes"
    return Grid(f"Heads that tell {apart} apart", "probe accuracy", ".1%", panels, 0, 1, colours, notes)


def pointing_grid(pointing: Pointing) -> Grid:
    """White at the boxes' share of the area, which a head reaches without pointing."""
    high = max(float(pointing.share.max()), min(1.0, 2 * pointing.area))
    return Grid(
        *_POINTING,
        {"": pointing.share},
        0,
        high,
        [(0.0, DIVERGING[2]), *spread(BLUES, min(1.0, pointing.area / high))],
        [pointing.about, f"white: the boxes' share of the area, {pointing.area:.1%}"],
    )


def patching_all(effects: Effects) -> float | None:
    """The change in the metric that patching everything would give, if the effects are of patching."""
    return None if effects.clean is None else float((effects.clean - effects.baseline).mean())


def change_grid(effects: Effects) -> Grid:
    """White within the noise floor. A third axis gives a panel for each of its labels."""
    values, floor, whole = effects.values, effects.noise_floor, patching_all(effects)
    reach = max(float(values.nan_to_num(0, 0, 0).abs().max()), floor) or 1.0
    groups = [map(str, labels) for labels in effects.axes.values()][2:]
    panels = dict(zip(groups[0], values.unbind(2), strict=True)) if groups else {"": values}
    notes = [effects.about, *(f"{each} (±{floor:.2g}), and have no colour" for each in effects.caveats)]
    notes += [] if whole is None else [f"{PATCHING_ALL} gives {whole:+.3g}"]
    colours = centred(DIVERGING, floor / reach)
    return Grid(effects.title, f"change in {effects.metric}", "+.3~g", panels, -reach, reach, colours, notes)


def head_rows(effects: Effects) -> Effects:
    """Effects by layer, head and image token, with a row for each head where the layers were; others as they are."""
    if list(effects.axes) != ["layer", "head", "image token"]:
        return effects
    layers, heads, tokens = effects.axes.values()
    axes = {"layer": [str(Head(*each)) for each in product(layers, heads)], "image token": tokens}
    return replace(effects, each=effects.each.flatten(1, 2), axes=axes)


def interval_texts(interval: Sequence[Tensor] | None, shape: Sequence[int], format: str = "+.3g") -> np.ndarray:
    """What follows each value on hover: its interval, or nothing if there are none."""
    if interval is None:
        return np.full(shape, "", object)
    ends = zip(*(each.flatten().tolist() for each in interval), strict=True)
    return np.array([f" [{low:{format}}, {high:{format}}]" for low, high in ends], object).reshape(shape)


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
        spread(DIVERGING),
        [effects.about, *(f"{each}, and drawn as 0" for each in effects.caveats)],
    )


def fit_grid(ict: ICT, show: str) -> Grid:
    """One of the `SHOWN` measures of a fit, or the `pointing` of one that can look again."""
    levels = {"Image level": ict.image, "Object level": ict.object}
    if show == "accuracy":
        return replace(accuracy_grid({**levels}), title="Heads that tell a clean image from a corrupted one")
    if show == "shift":
        sizes = {name: each.shift.norm(dim=-1) / each.norm.clamp_min(1e-12) for name, each in levels.items()}
        high = max(float(each.max()) for each in sizes.values()) or 1.0
        unit = "length of the shift / length of the output"
        return Grid("How far corruption moves each head", unit, ".2f", sizes, 0, high, spread(BLUES))
    if show == "agreement":
        cosine = torch.cosine_similarity(ict.image.shift, ict.object.shift, dim=-1)
        title = "Whether the image-level and object-level shifts agree"
        return Grid(title, "cosine", "+.2f", {"": cosine}, -1, 1, spread(DIVERGING))
    if show == "pointing":
        share = ict.require_look().share
        notes = ["from the object's word, on the fit's photos", f"white: up to the median head's {share.median():.1%}"]
        high = max(float(share.max()), min(1.0, 2 * float(share.median()))) or 1.0
        colours = [(0.0, BLUES[0]), *spread(BLUES, float(share.median()) / high)]
        return Grid(*_POINTING, {"": share}, 0, high, colours, notes)
    raise InputError(f"show={show!r}; choose from {', '.join(SHOWN)}, pointing")
