"""Figures of what patching, knockouts and ablations do to a metric."""

import numpy as np
import plotly.graph_objects as go

from ictlens.analysis.effects import HeadEffects
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.viz.curves import Curve, curves, mark_band, mark_level
from ictlens.viz.grids import PATCHING_ALL, change_grid, head_rows, interval_texts, patching_all
from ictlens.viz.heads import head_heatmap
from ictlens.viz.look import SERIES, colour_axis, finish, layer_axis, text
from ictlens.viz.photos import on_image


def effects(result: Effects | HeadEffects) -> go.Figure:
    """What `patch`, `knockout`, `path_patch` or `ablate` returned, or an ablation's `.curve`, as its axes suit.

    Heads are a heatmap, with a panel per group. Image tokens are drawn on their photo. Layers are lines, one per
    group, and groups alone are bars; both show their 95% intervals, the noise floor, and what patching everything
    would give. More than eight groups, or the image tokens of several photos, are a heatmap by layer.
    """
    if not isinstance(result, Effects | HeadEffects):
        raise InputError(
            f"effects draws what patch, knockout, path_patch or ablate returns, not a {type(result).__name__}; "
            f"for a number per image token, use on_image"
        )
    if isinstance(result, HeadEffects) or "head" in (result := head_rows(result)).axes:
        return head_heatmap(result)
    if "image token" in result.axes and result.image is not None:
        return on_image(result)
    (axis, labels), *others = result.axes.items()
    if others and (others[0][0] != "group" or len(others[0][1]) > len(SERIES)):
        return _by_layer(result)

    columns = [each.view(len(labels), -1).T for each in (result.values, *(result.interval or ()))]
    named = {str(name): Curve(*parts) for name, *parts in zip(others[0][1] if others else [""], *columns, strict=True)}
    figure = curves(axis, labels, named, f"change in {result.metric}", "+.3~g", bars=axis == "group")
    if axis == "heads kept" and len(set(np.diff(labels))) > 1:  # 0, 1, 2, 4, ... would crowd at one end
        figure.update_xaxes(type="category")
    if (whole := patching_all(result)) is not None:
        mark_level(figure, whole, PATCHING_ALL)
    if result.caveats:
        mark_band(figure, -result.noise_floor, result.noise_floor, "within rounding")
    notes = [result.about, *result.caveats, *["with 95% intervals over photos"] * bool(result.interval)]
    return finish(figure, result.title, " · ".join(notes), height=460)


def _by_layer(result: Effects) -> go.Figure:
    grid, ((_, layers), (axis, labels)) = change_grid(result), result.axes.items()
    names, intervals = list(map(text, labels)), interval_texts(result.interval, result.values.shape)
    value = f"effect %{{z:{grid.format}}}%{{text}}"
    heatmap = go.Heatmap(
        z=result.values.numpy(),
        customdata=[[(layer, name) for name in names] for layer in layers],
        text=intervals,
        hovertemplate=f"<b>layer %{{customdata[0]}}, {text(axis)} %{{customdata[1]}}</b><br>{value}<extra></extra>",
        coloraxis="coloraxis",
    )
    figure = go.Figure([heatmap], {"coloraxis": colour_axis(grid.colours, grid.low, grid.high, grid.unit)})
    every = 1 + len(names) // 40 if axis == "group" else 1 + len(names) // 17
    ticks = {"tickvals": list(range(0, len(names), every)), "ticktext": names[::every]}
    figure.update_xaxes(title=text(axis), zeroline=False, automargin=True, **ticks)
    figure.update_yaxes(title="layer", **layer_axis(layers))
    return finish(figure, grid.title, " · ".join(grid.notes), height=min(900, max(440, 210 + 14 * len(layers))))
