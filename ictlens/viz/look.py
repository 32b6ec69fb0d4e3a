"""The look that all figures share. Its colours stay apart for colour-blind readers."""

from collections.abc import Sequence
from html import escape
from textwrap import wrap
from typing import Any

import plotly.graph_objects as go
from PIL import Image

from ictlens.core.images import data_uri, shrunk
from ictlens.viz.notebook import Figure

SERIES = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#999999",
)  # Okabe and Ito
DASHES = ("solid", "dash", "dot", "dashdot")
BLUES = ("#ffffff", "#c6dbef", "#6baed6", "#2171b5", "#08306b")
DIVERGING = ("#8c3d04", "#e08214", "#fdd9a8", *BLUES[:2], *BLUES[3:])
"""Orange below the middle, and blue above."""
_LINE = 100  # the letters of a subtitle that fit a notebook's width

type Stops = list[tuple[float, str]]


def spread(colours: Sequence[str], start: float = 0, end: float = 1) -> Stops:
    """Colours at even steps over a part of a scale."""
    steps = len(colours) - 1
    return [((start * (steps - index) + end * index) / steps, colour) for index, colour in enumerate(colours)]


def centred(colours: Sequence[str], blank: float = 0) -> Stops:
    """A scale around zero, on which values up to the share `blank` of its reach have the middle colour."""
    middle, half = len(colours) // 2, min(blank, 1) / 2
    return spread(colours[: middle + 1], 0, 0.5 - half) + spread(colours[middle:], 0.5 + half, 1)


def line(index: int) -> dict[str, str]:
    """The style of a figure's `index`-th line."""
    return {"color": SERIES[index % len(SERIES)], "dash": DASHES[index // len(SERIES) % len(DASHES)]}


def text(value: object) -> str:
    """Plotly reads tags in any label; this keeps them text."""
    return escape(str(value), quote=False)


def visible(value: str) -> str:
    """A token with its line breaks and bare spaces made visible."""
    return value.replace("\n", "\\n") if value.strip(" ") else "␣" * len(value)


def token(value: str) -> str:
    """A token as a short label."""
    return text(visible(value if len(value) <= 14 else f"{value[:13]}…"))


def upright(title: str) -> str:
    """The title of a vertical axis or a colour bar, in lines that are no longer than it is high."""
    return "<br>".join(map(text, wrap(title, 42)))


def layer_axis(layers: Sequence[Any]) -> dict[str, Any]:
    """The side of a heatmap with a row for each of these layers, the first on top."""
    every = 1 + len(layers) // 17
    ticks = {"tickvals": list(range(0, len(layers), every)), "ticktext": list(map(text, layers))[::every]}
    return {"range": [len(layers) - 0.5, -0.5], "showgrid": False, "zeroline": False, **ticks}


def colour_axis(scale: Any, low: float, high: float, title: str, tickformat: str = "") -> dict[str, Any]:
    bar = {"title": {"text": upright(title), "side": "right"}, "tickformat": tickformat, "thickness": 14}
    return {"colorscale": scale, "cmin": low, "cmax": high, "colorbar": bar}


def photo(image: Image.Image, side: int = 512) -> go.Image:
    """A small JPEG of an image, on axes that count the original's pixels."""
    small = shrunk(image, side)
    dx, dy = image.width / small.width, image.height / small.height
    return go.Image(source=data_uri(small), x0=dx / 2, dx=dx, y0=dy / 2, dy=dy, hoverinfo="skip")


def finish(figure: go.Figure, title: str, subtitle: str, *, height: int) -> go.Figure:
    """The figure with its title and the shared look. It grows by the lines that a long subtitle needs."""
    lines: list[str] = []
    for note in subtitle.split(" · "):
        if lines and len(joined := f"{lines[-1]} · {note}") <= _LINE:
            lines[-1] = joined
        else:
            lines += wrap(note, _LINE, break_on_hyphens=False, max_lines=3, placeholder="…")
    more = 17 * max(0, len(lines) - 1)
    figure.__class__ = Figure  # in place, since callers go on with their own reference
    return figure.update_layout(
        meta={"about": subtitle},
        modebar_remove=["sendChartToCloud"],
        template="none",
        title={
            "text": text(title),
            "subtitle": {"text": "<br>".join(map(text, lines))},
            "x": 0.02,
            "xanchor": "left",
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 30},
        },
        font={"family": "system-ui, sans-serif", "size": 13, "color": "#1c2330"},
        height=height + more,
        margin={"t": 120 + more, "l": 65, "r": 30, "b": 70},
        paper_bgcolor="white",
        plot_bgcolor="white",
    )
