"""The look that all figures share. Its colours stay apart for colour-blind readers."""

from html import escape

import plotly.graph_objects as go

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


def line(index: int) -> dict[str, str]:
    """The style of a figure's `index`-th line."""
    return {"color": SERIES[index % len(SERIES)], "dash": DASHES[index // len(SERIES) % len(DASHES)]}


def text(value: object) -> str:
    """Plotly reads tags in any label; this keeps them text."""
    return escape(str(value), quote=False)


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
        margin={"t": 110, "l": 65, "r": 30, "b": 70},
        paper_bgcolor="white",
        plot_bgcolor="white",
    )
