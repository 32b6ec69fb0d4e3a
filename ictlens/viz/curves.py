"""Lines and bars along one axis, with their intervals and the levels to read them against."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from ictlens.viz.look import line, text, upright


class Curve(NamedTuple):
    """Values along an axis, with the ends of their intervals if they have any."""

    values: Float[Tensor, "x"]
    low: Float[Tensor, "x"] | None = None
    high: Float[Tensor, "x"] | None = None


def curves(
    axis: str, labels: Sequence[Any], named: Mapping[str, Curve], unit: str, format: str, *, bars: bool = False
) -> go.Figure:
    """A line with a band, or bars with whiskers, for each curve. Lines run over numbers, in rising order."""
    figure, order = go.Figure(), np.arange(len(labels)) if bars else np.argsort(labels)
    x = [text(labels[at]) if bars else labels[at] for at in order]
    for index, (name, curve) in enumerate(named.items()):
        y, *ends = (each.numpy()[order] for each in curve if each is not None)
        style, group = line(index), {"legendgroup": str(index), "x": x}
        hover = f"{text(axis)} %{{x}}: %{{y:{format}}}"
        if ends:
            hover += f" [%{{customdata[0]:{format}}}, %{{customdata[1]:{format}}}]"
        trace = group | {"y": y, "name": text(name), "hovertemplate": hover, "showlegend": bool(name)}
        trace["customdata"] = np.stack(ends, 1) if ends else None
        if bars:
            whiskers = {"array": ends[1] - y, "arrayminus": y - ends[0], "color": "#1c2330"} if ends else None
            figure.add_bar(**trace, marker_color=style["color"], error_y=whiskers)
            continue
        if ends:
            outline = {"x": x + x[::-1], "y": np.append(ends[0], ends[1][::-1]), "mode": "none", "fill": "toself"}
            figure.add_scatter(
                **group | outline, fillcolor=style["color"], opacity=0.18, hoverinfo="skip", showlegend=False
            )
        figure.add_scatter(**trace, mode="lines+markers", line=style, marker_size=5)
    ticks = {"type": "category"} if bars else {"tickvals": x} if len(x) <= 16 else {}
    figure.update_xaxes(title=text(axis), zeroline=False, showgrid=False, automargin=True, **ticks)
    title = {"text": upright(unit), "standoff": 10}
    return figure.update_yaxes(title=title, tickformat="~%" * format.endswith("%"), automargin=True)


def mark_level(figure: go.Figure, level: float, name: str) -> None:
    """A dashed line across the figure, named in the legend."""
    style = {"color": "#555555", "dash": "dash", "width": 1.5}
    figure.add_hline(level, line=style, opacity=1, name=name, showlegend=True).update_layout(showlegend=True)


def mark_band(figure: go.Figure, low: float, high: float, name: str) -> None:
    """A grey band across the figure, named in the legend."""
    style = {"fillcolor": "#999999", "opacity": 0.25, "line_width": 0, "layer": "below"}
    figure.add_hrect(low, high, **style, name=name, showlegend=True).update_layout(showlegend=True)
