"""Maps of heads, and one head up close."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.analysis.effects import HeadEffects
from ictlens.analysis.probes import ProbeScores
from ictlens.analysis.ranking import ranked
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.methods.ict.fit import ICT
from ictlens.viz.grids import Grid, accuracy_grid, effect_grid, fit_grid
from ictlens.viz.look import SERIES, colour_axis, finish, text


def head_heatmap(
    fit: ICT | ProbeScores | HeadEffects, *, show: str = "accuracy", top_k: int | None = None
) -> go.Figure:
    """A cell per head, with layers down the side and the `top_k` best heads marked.

    Args:
        fit: An `ICT`, which gives a panel per level and marks the heads that it steers; or what `train_probes`
            or `causal_effects` returned.
        show: For an `ICT`: held-out probe `accuracy`, the length of the `shift` against that of the head's
            output, or the `agreement` (cosine) of the two levels' shifts.
        top_k: How many heads to mark.
    """
    grid, rankers, notes, marked = _drawn(fit, show)
    top_k = marked if top_k is None else top_k
    orders = [each.top_heads for each in rankers] or [lambda top_k: ranked(top_k, grid.panels[""])]
    figure = make_subplots(1, len(orders), subplot_titles=list(grid.panels), shared_yaxes=True, horizontal_spacing=0.04)
    for column, (values, top_heads) in enumerate(zip(grid.panels.values(), orders, strict=True), 1):
        n_layers, n_heads = values.shape
        ranks = {tuple(head): rank for rank, head in enumerate(top_heads(values.numel()), 1)}
        heatmap = go.Heatmap(
            z=values.numpy(),
            customdata=[[ranks[layer, head] for head in range(n_heads)] for layer in range(n_layers)],
            hovertemplate=_hover(grid, show),
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
        )
        figure.add_trace(heatmap, 1, column)
        if top_k:
            layers, heads = zip(*top_heads(top_k), strict=True)
            dot = {"size": 7, "color": "#f0e442", "line": {"color": "#000000", "width": 1}}
            figure.add_trace(go.Scatter(x=heads, y=layers, mode="markers", marker=dot, hoverinfo="skip"), 1, column)

    axis = {"showgrid": False, "zeroline": False}
    figure.update_xaxes(title="head", range=[-0.5, n_heads - 0.5], dtick=1 + n_heads // 17, **axis)
    figure.update_yaxes(range=[n_layers - 0.5, -0.5], dtick=1 + n_layers // 17, **axis)
    scale = colour_axis(grid.colours, grid.low, grid.high, grid.unit, ".0%" * grid.format.endswith("%"))
    figure.update_layout(yaxis_title="layer", showlegend=False, coloraxis=scale)
    notes += [*grid.notes, *[f"dots: the top {top_k}"] * bool(top_k)]
    return finish(figure, grid.title, " · ".join(notes), height=min(900, max(340, 170 + 14 * n_layers)))


type _Drawn = tuple[Grid, Sequence[ProbeScores | HeadEffects], list[str], int | None]
"""The panels, what ranks the heads in each, notes, and how many heads to mark by default."""


@singledispatch
def _drawn(scores: Any, show: str) -> _Drawn:
    if not (isinstance(scores, ProbeScores | HeadEffects) and show == "accuracy"):
        raise InputError(
            f"head_heatmap draws an ICT, or without show= what train_probes or causal_effects returns; "
            f"not a {type(scores).__name__}"
        )
    return effect_grid(scores) if isinstance(scores, HeadEffects) else accuracy_grid({"": scores}), [scores], [], None


@_drawn.register(ICT)
def _drawn_fit(fit: ICT, show: str) -> _Drawn:
    grid, notes = fit_grid(fit, show), [fit.model.name, f"{len(fit.origin.fit_images)} photos"]
    return (
        (grid, [fit.image, fit.object], notes, fit.setting.top_k) if len(grid.panels) == 2 else (grid, [], notes, None)
    )


def _hover(grid: Grid, show: str) -> str:
    name = "effect" if grid.unit.startswith("change") else show
    rank = "rank by accuracy" if show == "shift" else "rank"
    return f"<b>L%{{y}}H%{{x}}</b><br>{name} %{{z:{grid.format}}}<br>{rank} %{{customdata}}<extra></extra>"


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
