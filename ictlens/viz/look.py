"""The look that all figures share. Its colours stay apart for colour-blind readers."""

from html import escape
from typing import Any

import plotly.graph_objects as go
from PIL import Image

from ictlens.core.images import data_uri, shrunk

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


def line(index: int) -> dict[str, str]:
    """The style of a figure's `index`-th line."""
    return {"color": SERIES[index % len(SERIES)], "dash": DASHES[index // len(SERIES) % len(DASHES)]}


def text(value: object) -> str:
    """Plotly reads tags in any label; this keeps them text."""
    return escape(str(value), quote=False)


def token(value: str) -> str:
    """A token as a label, with line breaks and bare spaces made visible."""
    value = value if len(value) <= 14 else f"{value[:13]}…"
    return text(value.replace("\n", "\\n") if value.strip(" ") else "␣" * len(value))


def colour_axis(scale: Any, low: float, high: float, title: str, tickformat: str = "") -> dict[str, Any]:
    bar = {"title": {"text": title, "side": "right"}, "tickformat": tickformat, "thickness": 14}
    return {"colorscale": scale, "cmin": low, "cmax": high, "colorbar": bar}


def photo(image: Image.Image, side: int = 512) -> go.Image:
    """A small JPEG of an image, on axes that count the original's pixels."""
    small = shrunk(image, side)
    dx, dy = image.width / small.width, image.height / small.height
    return go.Image(source=data_uri(small), x0=dx / 2, dx=dx, y0=dy / 2, dy=dy, hoverinfo="skip")


def finish(figure: go.Figure, title: str, subtitle: str, *, height: int) -> go.Figure:
    return figure.update_layout(
        template="none",
        title={
            "text": text(title),
            "subtitle": {"text": text(subtitle)},
            "x": 0.02,
            "xanchor": "left",
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 30},
        },
        font={"family": "system-ui, sans-serif", "size": 13, "color": "#1c2330"},
        height=height,
        margin={"t": 120, "l": 65, "r": 30, "b": 70},
        paper_bgcolor="white",
        plot_bgcolor="white",
    )
