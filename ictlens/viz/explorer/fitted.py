"""The steps that need no model: the marked heads, one head's panel, and a fit's own heatmaps."""

from dataclasses import replace
from operator import lt
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ictlens.core.shift import Shift
from ictlens.methods.ict.dials import ADJUSTABLE, heads_used, steered_heads
from ictlens.methods.ict.levels import LEVELS
from ictlens.viz.explorer.parts import Made, Reading
from ictlens.viz.explorer.subject import Subject
from ictlens.viz.grids import SHOWN, Grid, fit_grid


def rounded(values: Float[Tensor, "..."]) -> Any:
    """As lists for JSON, with five significant digits of the largest."""
    values = values.cpu().double().nan_to_num(0, 0, 0)
    return values.round(decimals=4 - int(values.abs().max().clamp_min(1e-30).log10().floor())).tolist()


def drawn(grid: Grid) -> dict[str, Any]:
    """A grid for the page."""
    panels = {name: rounded(values) for name, values in grid.panels.items()}
    return {**vars(grid), "panels": panels, "colours": list(map(list, grid.colours))}


def marks(subject: Subject, now: Reading) -> Made:
    """The heads that the method steers, at each of the two levels, and those that it only reads."""
    fit, shift = subject.fit, subject.methods[now.method].shift
    if fit and now.method in ADJUSTABLE:
        levels = steered_heads(fit, now.top_k, now.switched)
    else:
        levels = [shift.heads if isinstance(shift, Shift) and not shift.precedes_tokens else []] * 2
    used = {role: list(map(str, heads)) for role, heads in (heads_used(fit, now.method) if fit else {}).items()}
    return Made({"steered": [list(map(str, heads)) for heads in levels], **used})


def panel(subject: Subject, now: Reading) -> Made:
    """What the fit knows of the selected head."""
    fit, head = subject.fit, now.head
    if fit is None or not all(map(lt, head, fit.image.accuracy.shape, strict=True)):
        return Made()
    sizes = fit_grid(fit, "shift").panels.values()
    levels = [
        {
            "accuracy": float(level.accuracy[head]),
            "rank": level.top_heads(level.accuracy.numel()).index(head) + 1,
            "size": float(size[head]),
            "points": rounded(level.along_shift(head)),
            "photos": list(level.sample),
        }
        for level, size in zip((getattr(fit, name) for name in LEVELS), sizes, strict=True)
    ]
    agreement = float(fit_grid(fit, "agreement").panels[""][head])
    return Made({"levels": levels, "agreement": agreement}, f'viz.head_activations(fit, "{head}").show()')


def heatmap(subject: Subject, now: Reading) -> Made:
    """The chosen heatmap, if it is one of the fit's own."""
    if subject.fit is None or not (now.show in SHOWN or (now.show == "pointing" and subject.pointers and not now.box)):
        return Made()
    grid, code = fit_grid(subject.fit, now.show), f'viz.head_heatmap(fit, show="{now.show}").show()'
    if now.show == "pointing" and subject.live:
        grid = replace(grid, notes=[*grid.notes, "drag a box to ask about this photo"])
    return Made(drawn(grid), code)
