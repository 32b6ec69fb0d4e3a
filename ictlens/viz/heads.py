"""Maps of heads, and one head up close."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from math import ceil
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.analysis.effects import HeadEffects
from ictlens.analysis.pointing import Pointing
from ictlens.analysis.probes import ProbeScores
from ictlens.analysis.ranking import ranked
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.methods.ict.fit import ICT
from ictlens.viz.curves import Curve, curves, mark_band, mark_level
from ictlens.viz.grids import Grid, accuracy_grid, change_grid, effect_grid, fit_grid, interval_texts, pointing_grid
from ictlens.viz.look import SERIES, colour_axis, finish, layer_axis, text

_PANELS_IN_A_ROW = 4
_DOT = {"size": 7, "color": "#f0e442", "line": {"color": "#000000", "width": 1}}


def head_heatmap(
    fit: ICT | ProbeScores | Pointing | Effects | HeadEffects, *, show: str = "accuracy", top_k: int | None = None
) -> go.Figure:
    """A cell per head, with layers down the side and the `top_k` best heads marked.

    Args:
        fit: An `ICT`, which gives a panel per level and marks the heads that it steers; what `train_probes`,
            `pointing_heads` or `causal_effects` returned; or `Effects` by head. Probes of a site that has no heads
            are drawn as a curve by layer.
        show: For an `ICT`: held-out probe `accuracy`, the length of the `shift` against that of the head's
            output, the `agreement` (cosine) of the two levels' shifts, or each head's `pointing` at named objects.
        top_k: How many heads to mark.
    """
    if show != "accuracy" and isinstance(fit, ProbeScores | Pointing | Effects | HeadEffects):
        raise InputError(f"show={show!r} is for an ICT; a {type(fit).__name__} has one thing to show")
    if isinstance(fit, ProbeScores) and fit.accuracy.shape[1] == 1:
        return _accuracy_curve(fit, top_k)
    drawn = _drawn(fit, show)
    grid, top_k = drawn.grid, drawn.top_k if top_k is None else top_k
    columns = min(_PANELS_IN_A_ROW, len(grid.panels))
    rows, (n_layers, n_heads) = ceil(len(grid.panels) / columns), next(iter(grid.panels.values())).shape
    layers, height = drawn.layers or range(n_layers), min(900, max(400, 170 + 14 * n_layers))
    spacing = {"horizontal_spacing": 0.04, "vertical_spacing": 90 / (rows * height)}
    figure = make_subplots(rows, columns, subplot_titles=list(map(text, grid.panels)), shared_yaxes=True, **spacing)
    hover = f"<b>L%{{customdata[0]}}H%{{x}}</b><br>{drawn.name} %{{z:{grid.format}}}%{{text}}<br>{drawn.rank} "
    for index, (values, keys) in enumerate(zip(grid.panels.values(), drawn.keys, strict=True)):
        place = index // columns + 1, index % columns + 1
        ranks = {tuple(head): rank for rank, head in enumerate(ranked(values.numel(), *keys), 1)}
        heatmap = go.Heatmap(
            z=values.numpy(),
            customdata=[[(layer, ranks[row, head]) for head in range(n_heads)] for row, layer in enumerate(layers)],
            text=interval_texts(None, values.shape) if drawn.details is None else drawn.details[..., index],
            hovertemplate=f"{hover}%{{customdata[1]}}<extra></extra>",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
        )
        figure.add_trace(heatmap, *place)
        if top_k:
            y, x = zip(*ranked(top_k, *keys), strict=True)
            figure.add_trace(go.Scatter(x=x, y=y, mode="markers", marker=_DOT, hoverinfo="skip"), *place)

    ticks = {"range": [-0.5, n_heads - 0.5], "dtick": 1 + n_heads * max(1, columns - 1) // 17}
    figure.update_xaxes(showgrid=False, zeroline=False, **ticks).update_xaxes(title="head", row=rows)
    figure.update_yaxes(layer_axis(layers)).update_yaxes(title="layer", col=1)
    scale = colour_axis(grid.colours, grid.low, grid.high, grid.unit, ".0%" * grid.format.endswith("%"))
    figure.update_layout(showlegend=False, coloraxis=scale)
    notes = [*drawn.notes, *grid.notes, *[f"dots: the top {top_k}"] * bool(top_k)]
    return finish(figure, grid.title, " · ".join(notes), height=rows * height - 100 * (rows - 1))


@dataclass(frozen=True, eq=False)
class _Drawn:
    grid: Grid
    name: str
    """What the value is called on hover."""
    keys: Sequence[Sequence[Any]]
    """For each panel, the scores that rank its heads, and perhaps those that break ties."""
    layers: Sequence[int] = ()
    details: np.ndarray | None = None
    """By layer, head and panel, what follows the value on hover."""
    notes: list[str] = field(default_factory=list)
    top_k: int | None = None
    rank: str = "rank"


@singledispatch
def _drawn(scores: Any, show: str) -> _Drawn:
    raise InputError(
        f"head_heatmap draws an ICT, Effects by head, or what train_probes, pointing_heads or causal_effects returns; "
        f"not a {type(scores).__name__}"
    )


@_drawn.register(ProbeScores)
def _drawn_probes(scores: ProbeScores, show: str) -> _Drawn:
    return _Drawn(accuracy_grid({"": scores}), show, [(scores.accuracy, scores.margin)], scores.layers)


@_drawn.register(HeadEffects)
def _drawn_head_effects(effects: HeadEffects, show: str) -> _Drawn:
    return _Drawn(effect_grid(effects), "effect", [(effects.beyond_rounding.abs(), effects.effect.abs())])


@_drawn.register(Effects)
def _drawn_effects(effects: Effects, show: str) -> _Drawn:
    if list(effects.axes)[:2] != ["layer", "head"]:
        raise InputError(f"these effects are by {' and '.join(effects.axes)}, not by head; draw them with viz.effects")
    grid, details = change_grid(effects), np.atleast_3d(interval_texts(effects.interval, effects.values.shape))
    return _Drawn(grid, "effect", [[each.abs()] for each in grid.panels.values()], list(effects.axes["layer"]), details)


@_drawn.register(Pointing)
def _drawn_pointing(pointing: Pointing, show: str) -> _Drawn:
    shape, ratios = pointing.share.shape, np.char.mod("<br>%.1f", pointing.ratio.numpy()).astype(object)
    details = interval_texts(pointing.interval, shape, ".1%") + ratios
    details += interval_texts(pointing.ratio_interval, shape, ".1f") + " times its share of the area"
    return _Drawn(pointing_grid(pointing), "in the box", [[pointing.share]], details=details[..., None])


@_drawn.register(ICT)
def _drawn_fit(fit: ICT, show: str) -> _Drawn:
    grid, notes = fit_grid(fit, show), [fit.model.name, f"{len(fit.origin.fit_images)} photos"]
    if len(grid.panels) == 1:
        return _Drawn(grid, show, [[grid.panels[""]]], notes=notes)
    keys, rank = (
        [(each.accuracy, each.margin) for each in (fit.image, fit.object)],
        "rank" + " by accuracy" * (show == "shift"),
    )
    return _Drawn(grid, show, keys, notes=notes, top_k=fit.setting.top_k, rank=rank)


def _accuracy_curve(scores: ProbeScores, top_k: int | None) -> go.Figure:
    figure = curves("layer", scores.layers, {"": Curve(scores.accuracy[:, 0])}, "probe accuracy", ".1%")
    mark_level(figure, scores.chance, "chance")
    if scores.floor is not None:
        mark_band(figure, scores.chance, scores.floor, "within luck")
    if top_k:
        rows = [head.layer for head in ranked(top_k, scores.accuracy, scores.margin)]
        best = {"x": [scores.layers[row] for row in rows], "y": scores.accuracy[rows, 0].numpy()}
        figure.add_scatter(**best, name=f"the top {top_k}", mode="markers", marker=_DOT, hoverinfo="skip")
    title = accuracy_grid({"": scores}).title.replace("Heads", "Layers")
    return finish(figure, title, f"read at {scores.site}", height=420)


def head_activations(ict: ICT, head: tuple[int, int] | str) -> go.Figure:
    """One head's output on the photos that the fit kept, clean and corrupted, along its shift and across it."""
    head, levels = Head.within(head, ict.image.accuracy.shape), {"Image": ict.image, "Object": ict.object}
    titles = [f"{name} level: accuracy {level.accuracy[head]:.1%}" for name, level in levels.items()]
    figure = make_subplots(1, 2, subplot_titles=titles, horizontal_spacing=0.08)
    for column, level in enumerate(levels.values(), 1):
        points = level.along_shift(head)
        x, y = ([end for pair in points[..., axis].T.tolist() for end in (*pair, None)] for axis in (0, 1))
        thin = {"color": "#d5d9e0", "width": 1}
        figure.add_trace(go.Scatter(x=x, y=y, mode="lines", line=thin, hoverinfo="skip", showlegend=False), 1, column)
        for side, name, colour, symbol in zip(points, ("trusted", "untrusted"), SERIES, ("circle", "x"), strict=False):
            trace = go.Scatter(
                x=side[:, 0].numpy(),
                y=side[:, 1].numpy(),
                name=name,
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 9},
                hovertext=list(map(text, level.sample)),
                legendgroup=name,
                showlegend=column == 1,
            )
            figure.add_trace(trace, 1, column)
    figure.update_xaxes(title="along the shift", zeroline=False).update_yaxes(zeroline=False)
    figure.update_layout(yaxis_title="across it")
    return finish(figure, f"{head} on clean and corrupted photos", "a line joins the two sides of one pair", height=440)
