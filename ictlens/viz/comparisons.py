"""Figures of a comparison between models."""

from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots

from ictlens.analysis.similarity import Projection, project, project_together
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.evaluation.comparison import Comparison
from ictlens.evaluation.similarity import Twin, same_depth
from ictlens.methods.ict.levels import LEVELS
from ictlens.viz.look import DIVERGING, SERIES, colour_axis, finish, text

_SYMBOLS = ("circle", "cross")
_SHAPES = ("circle", "diamond", "square", "triangle-up", "cross")
_NAMES = {"tsne": "t-SNE", "pca": "PCA"}


def head_map(comparison: Comparison, *, method: Projection = "tsne") -> go.Figure:
    """Every head of every model as a point, near the heads that the same photos move alike. Hovering names its twins.

    Beside it stands the same map with the photos of each model but the first shuffled. Closeness between models that
    shows in both is an accident.
    """
    figure = _two_panels("Null: photos shuffled")
    for column, shuffled in enumerate((False, True), 1):
        profiles = comparison.profiles(shuffled=shuffled)
        groups = [each.flatten(0, 1) for each in profiles.values()]
        placed = project_together(groups, method, seed=comparison.seed)
        low, high = (extreme(np.concatenate(placed), axis=0) for extreme in (np.min, np.max))
        across, up = np.stack([low - (high - low) / 16, high + (high - low) / 16], 1).tolist()
        figure.update_xaxes(range=across, col=column).update_yaxes(range=up, col=column)
        for name, points in zip(profiles, placed, strict=True):
            index, (n_layers, n_heads) = list(comparison.fits).index(name), profiles[name].shape[:2]
            heads = [Head(*divmod(row, n_heads)) for row in range(len(points))]
            others = {other: comparison.twins(name, other) for other in profiles if other != name and not shuffled}
            trace = go.Scatter(
                x=points[:, 0].tolist(),
                y=points[:, 1].tolist(),
                name=text(name),
                mode="markers",
                marker={
                    "color": SERIES[index % len(SERIES)],
                    "symbol": _SHAPES[index % len(_SHAPES)],
                    "size": [4 + 6 * head.layer / max(1, n_layers - 1) for head in heads],
                    "opacity": 0.7,
                    "line": {"width": 0},
                },
                hovertext=[_hover(head, others) for head in heads],
                hoverinfo="text",
                meta={"model": index, "shuffled": shuffled},
                legendgroup=str(index),
                showlegend=not shuffled,
            )
            figure.add_trace(trace, 1, column)
    names, shared = comparison.mapped
    about = [
        f"{_NAMES[method]} of each head's responses to {len(shared.photos)} photos",
        "larger marks are deeper layers",
    ]
    about += [f"{name} shares too few photos to be drawn" for name in comparison.fits if name not in names]
    finish(figure, "Heads that the same photos move alike", " · ".join(about), height=620)
    return figure.update_layout(margin={"l": 12, "r": 12, "b": 40})


def _hover(head: Head, others: Mapping[str, Mapping[Head, Twin]]) -> str:
    twins = {name: each[head] for name, each in others.items() if head in each}
    lines = (f"twin in {text(name)}: {twin.head}, CKA {twin.cka:.2f}" for name, twin in twins.items())
    return "<br>".join([f"<b>{head}</b>", *lines])


def _two_panels(null: str) -> go.Figure:
    figure = make_subplots(1, 2, subplot_titles=["As fitted", null], horizontal_spacing=0.04)
    frame = {"showticklabels": False, "showgrid": False, "zeroline": False, "showline": True, "mirror": True}
    figure.update_xaxes(frame).update_yaxes(frame)
    return figure.update_layout(legend={"orientation": "h", "y": -0.01, "itemsizing": "constant"})


def shift_map(comparison: Comparison, *, method: Projection = "tsne") -> go.Figure:
    """Every head's shift as a point, by model and level, with a slider over layers (the paper's Figure 4).

    Beside it stands the same map after a random rotation of each model but the first. Closeness that shows in
    both is an accident. `head_map` needs no shared basis.
    """
    figure = _two_panels("Null: randomly rotated")
    grids = []
    for column, rotated in enumerate((False, True), 1):
        directions = comparison.directions(rotated=rotated)
        vectors = torch.cat([each.flatten(0, 2) for each in directions.values()])
        points = project(vectors, method, seed=comparison.seed).astype(np.float32)
        for index, (name, each) in enumerate(directions.items()):
            n_layers, n_heads = each.shape[1:3]
            for which, (level, symbol) in enumerate(zip(LEVELS, _SYMBOLS, strict=True)):
                own, points = np.split(points, [n_layers * n_heads])
                label = text(f"{name}, {level} level")
                trace = go.Scatter(
                    x=own[:, 0],
                    y=own[:, 1],
                    name=label,
                    mode="markers",
                    marker={"color": _colour(index, which), "symbol": symbol, "size": 5, "opacity": 0.75},
                    selected={"marker": {"size": 10, "opacity": 1}},
                    unselected={"marker": {"opacity": 0.08}},
                    hovertext=[str(Head(*divmod(row, n_heads))) for row in range(len(own))],
                    hovertemplate="<b>%{hovertext}</b>",
                    legendgroup=label,
                    showlegend=not rotated,
                )
                figure.add_trace(trace, 1, column)
                grids.append((n_layers, n_heads))

    depth = grids[0][0]
    steps = [{"label": "all", "method": "restyle", "args": [{"selectedpoints": [None] * len(grids)}]}]
    for layer in range(depth):
        starts = [(same_depth(depth, n_layers)[layer] * n_heads, n_heads) for n_layers, n_heads in grids]
        chosen = [list(range(start, start + count)) for start, count in starts]
        steps.append({"label": str(layer), "method": "restyle", "args": [{"selectedpoints": chosen}]})
    figure.update_layout(
        sliders=[{"steps": steps, "currentvalue": {"prefix": "layer: "}, "y": -0.12}],
        hoverlabel_namelength=-1,
    )
    about = f"{_NAMES[method]} of unit vectors · the slider counts the first model's layers; others follow by depth"
    return finish(figure, "Shift vectors", about, height=700)


def _colour(model: int, level: int) -> str:
    """A dark and a light shade for each model."""
    return SERIES[(0, 5, 1, 4, 2, 7, 6, 3)[(2 * model + level) % len(SERIES)]]


def cka_heatmap(comparison: Comparison, *, pair: int = 0) -> go.Figure:
    """CKA between each layer of one model and each of the other, for one of `comparison.pairs`."""
    similarity = comparison.pairs[pair]
    if similarity.cka is None:
        raise InputError(similarity.table().title)
    first, second = map(text, similarity.names)
    hover = "layer %{y} and layer %{x}<br>CKA %{z:.2f}<extra></extra>"
    heatmap = go.Heatmap(z=similarity.cka.numpy(), hovertemplate=hover, coloraxis="coloraxis")
    figure = go.Figure([heatmap], {"coloraxis": colour_axis(DIVERGING, -1, 1, "CKA")})
    figure.update_xaxes(title=f"layer of {second}", zeroline=False, constrain="domain")
    figure.update_yaxes(
        title=f"layer of {first}", autorange="reversed", zeroline=False, scaleanchor="x", constrain="domain"
    )
    null = similarity.measures["cka"]
    about = f"{similarity.n_photos} shared photos · shuffled photos give {null.null_low:.2f} to {null.null_high:.2f}"
    return finish(figure, "Whether noise moves the same photos alike in both models", about, height=600)


def depth_curves(comparison: Comparison) -> go.Figure:
    """Each model's mean probe accuracy per layer, against relative depth."""
    figure = make_subplots(1, 2, subplot_titles=[f"{level.title()} level" for level in LEVELS], shared_yaxes=True)
    for index, (name, fit) in enumerate(comparison.fits.items()):
        for column, level in enumerate(LEVELS, 1):
            accuracy = getattr(fit, level).accuracy.mean(1).numpy()
            trace = go.Scatter(
                x=np.linspace(0, 1, len(accuracy)),
                y=accuracy,
                name=text(name),
                mode="lines+markers",
                line={"color": _colour(index, 0)},
                marker={"symbol": index},
                hovertemplate="layer %{pointNumber}: %{y:.1%}",
                legendgroup=str(index),
                showlegend=column == 1,
            )
            figure.add_trace(trace, 1, column)
    figure.update_xaxes(title="relative depth", tickformat=".0%", zeroline=False).update_yaxes(tickformat=".0%")
    figure.update_layout(yaxis_title="probe accuracy", legend={"orientation": "h", "y": -0.25})
    return finish(figure, "Where in the model the two sides come apart", "the mean of each layer's heads", height=480)
