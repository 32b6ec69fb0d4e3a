"""Colours and words for image tokens, laid over their photo. Every figure on a photo is drawn here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int
from PIL import Image, ImageEnhance
from plotly.subplots import make_subplots

from ictlens.core.errors import InputError
from ictlens.core.images import data_uri, shrunk
from ictlens.viz.look import centred, colour_axis, finish, text

_RISING = ("rgba(255,255,255,0)", "rgba(86,160,225,0.55)", "rgba(20,90,190,0.75)", "rgba(8,30,110,0.88)")
_SIGNED = ("rgba(150,50,0,0.88)", "rgba(230,110,0,0.75)", "rgba(250,170,60,0.55)", *_RISING)
_UNDER_WORDS = ("rgba(255,255,255,0)", "rgba(250,225,60,0.7)", "rgba(245,150,20,0.85)")
_WIDTH, _LEFT, _BAR, _GAP = 820, 20, 110, 30
_LETTER = 0.56  # a letter's width, as a share of the font's size


@dataclass(frozen=True, eq=False)
class Overlay:
    """A number for each image token, perhaps in each of several layers. What is not finite stays blank."""

    values: Float[np.ndarray, "layer token"]
    boxes: Float[np.ndarray, "token 4"]
    picture: Image.Image
    _: KW_ONLY
    unit: str
    layers: Sequence[Any] | None = None
    """The slider's labels. None draws no slider."""
    format: str = ".3~g"
    """For d3-format."""
    signed: bool = False
    """Centre the colours on zero, even if no value is negative."""
    floor: float = 0.0
    """Signed values up to this size get no colour."""
    details: Sequence[Sequence[str]] | None = None
    """By layer and token, markup to add on hover."""
    words: Sequence[Sequence[str]] | None = None
    """By layer and token, plain text to write on the photo."""

    def figure(self, title: str, about: str) -> go.Figure:
        """The photo, once for each set of tokens that covers it: a tiled photo's overview stands beside its tiles."""
        sheets, (width, height) = _sheets(self.boxes), self.picture.size
        columns = 1 if self.words else min(2, len(sheets))
        rows, room = ceil(len(sheets) / columns), (_WIDTH - _LEFT - _BAR - _GAP * (columns - 1)) / columns
        zoom = min(room / width, (room if self.words else 440) / height)
        wide, high = columns * (zoom * width + _GAP) - _GAP, max(120, rows * (zoom * height + _GAP) - _GAP)
        figure = make_subplots(
            rows,
            columns,
            subplot_titles=[f"image tokens {each[0]} to {each[-1]}" for each in sheets] * (len(sheets) > 1),
            horizontal_spacing=_GAP / wide,
            vertical_spacing=_GAP / high,
        ).update_annotations(font_size=13)
        values = np.where(np.isfinite(self.values), self.values, np.nan)
        shown = values[:, np.concatenate(sheets)]
        if np.isnan(shown).all():
            raise InputError("no token that shows the photo has a finite value, so there is nothing to draw")

        # Each trace comes with what it holds in each layer. A grey, pale photo keeps its colours out of the scale's.
        traces: list[list[dict[str, Any]]] = []
        pale = ImageEnhance.Color(shrunk(self.picture, 640)).enhance(0.15).point(lambda level: 70 + level * 0.72)
        behind = {"source": data_uri(pale), "x": 0, "y": 0, "sizex": width, "sizey": height, "sizing": "stretch"}
        for index, tokens in enumerate(sheets):
            place = {"row": index // columns + 1, "col": index % columns + 1}
            for trace, by_layer in (self._colours(tokens, values), *(self._words(tokens, zoom) if self.words else ())):
                figure.add_trace(trace, **place)
                traces.append(by_layer)
            figure.add_layout_image(**behind, layer="below", **place)
            figure.update_yaxes(scaleanchor=figure.data[-1].xaxis, **place)
        first = int(np.nansum(np.abs(shown), 1).argmax())
        for trace, by_layer in zip(figure.data, traces, strict=True):
            trace.update(by_layer[first])

        figure.update_xaxes(visible=False, range=[0, width], constrain="domain")
        figure.update_yaxes(visible=False, range=[height, 0], constrain="domain")
        figure.update_layout(coloraxis=self._scale(shown, high), showlegend=False)
        if self.layers is not None:
            figure.update_layout(sliders=[self._slider(traces, first, wide)])
        top = finish(figure, title, about, height=10).layout.margin.t - 20 * (len(sheets) == 1)
        margin = {"l": _LEFT, "r": _WIDTH - _LEFT - wide, "t": top, "b": 20 if self.layers is None else 100}
        size = {"width": _WIDTH, "height": top + high + margin["b"]}
        return figure.update_layout(margin=margin | {"autoexpand": False}, **size)

    def _colours(self, tokens: Int[np.ndarray, "token"], values: np.ndarray) -> tuple[go.Heatmap, list[dict[str, Any]]]:
        xs, ys, cells = _cells(self.boxes, tokens)
        by_layer = [{"z": np.append(row, np.nan)[cells]} for row in values]
        for layer, details in zip(by_layer, self.details or (), strict=False):
            layer["text"] = np.array([*details, ""], object)[cells]
        value = f"{text(self.unit)}: %{{z:{self.format}}}"
        hover = f"<b>image token %{{customdata}}</b><br>{value}{'<br>%{text}' * bool(self.details)}<extra></extra>"
        options = {"coloraxis": "coloraxis", "hovertemplate": hover, "hoverongaps": False}
        return go.Heatmap(x=xs, y=ys, customdata=cells, **options), by_layer

    def _words(self, tokens: Int[np.ndarray, "token"], zoom: float) -> list[tuple[go.Scatter, list[dict[str, Any]]]]:
        x0, y0, x1, y1 = self.boxes[tokens].T
        room = float(np.median(x1 - x0)) * zoom
        size = float(np.clip(room / (10 * _LETTER), 7, 14))
        letters = max(3, int(room / (size * _LETTER)))

        def cut(word: str) -> str:
            return text(word if len(word) <= letters else f"{word[: letters - 1]}…")

        font = {"size": size, "color": "#000000", "shadow": "0 0 2px #fff, 0 0 2px #fff, 0 0 3px #fff"}
        trace = go.Scatter(x=(x0 + x1) / 2, y=(y0 + y1) / 2, mode="text", textfont=font, hoverinfo="skip")
        return [(trace, [{"text": [cut(words[token]) for token in tokens]} for words in self.words or ()])]

    def _scale(self, shown: Float[np.ndarray, "layer token"], pixels: float) -> dict[str, Any]:
        """One scale for all layers, so that they can be compared."""
        low, high = float(np.nanmin(shown)), float(np.nanmax(shown))
        colours: Any = _UNDER_WORDS if self.words else _RISING
        if self.signed or low < 0:
            high = max(-low, high, self.floor) or 1.0
            low, colours = -high, centred(_SIGNED, self.floor / high)
        elif not high / 2 < low < high:  # values that lie far from zero, as norms do, would all look the same
            low, high = 0.0, high or 1.0
        scale = colour_axis(colours, low, high, self.unit, "~%" * self.format.endswith("%"))
        scale["colorbar"] |= {"x": 1, "xpad": 16, "y": 1, "yanchor": "top", "ypad": 0}
        scale["colorbar"] |= {"lenmode": "pixels", "len": min(pixels, 440)}
        return scale

    def _slider(self, traces: list[list[dict[str, Any]]], first: int, pixels: float) -> dict[str, Any]:
        def step(label: Any, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
            names = dict.fromkeys(name for state in states for name in state)
            change = {name: [np.asarray(state.get(name)).tolist() for state in states] for name in names}
            return {"label": text(label), "method": "restyle", "args": [change]}

        steps = [step(label, states) for label, *states in zip(self.layers or (), *traces, strict=True)]
        length = {"lenmode": "pixels", "len": max(pixels, 400), "pad": {"t": 10}}
        return {"steps": steps, "active": first, "currentvalue": {"prefix": "layer "}, **length}


def _sheets(boxes: Float[np.ndarray, "token 4"]) -> list[Int[np.ndarray, "token"]]:
    """The tokens that show pixels, cut into runs within which none lies over another."""
    (tokens,) = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero()
    if not len(tokens):
        raise InputError("none of the boxes has an area; give each as x0, y0, x1, y1 in the photo's pixels")
    boxes, starts = boxes[tokens], [0]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for index, box in enumerate(boxes):
        run = slice(starts[-1], index)
        overlap = (np.minimum(boxes[run, 2:], box[2:]) - np.maximum(boxes[run, :2], box[:2])).clip(0).prod(1)
        if (overlap > 0.2 * np.minimum(areas[run], areas[index])).any():
            starts.append(index)
    return [tokens[start:stop] for start, stop in pairwise([*starts, None])]


def _cells(
    boxes: Float[np.ndarray, "token 4"], tokens: Int[np.ndarray, "drawn"]
) -> tuple[Float[np.ndarray, "x"], Float[np.ndarray, "y"], Int[np.ndarray, "row column"]]:
    """The edges at which these tokens' boxes cut the plane, and the token in each cell between them, or -1."""
    boxes = boxes[tokens].round(2)
    xs, ys = np.unique(boxes[:, ::2]), np.unique(boxes[:, 1::2])
    cells = np.full((len(ys) - 1, len(xs) - 1), -1)
    # Neighbouring tiles meet only to within a pixel or so. Boxes drawn a little too large first close those seams.
    for slack in (0.1, 0):
        grown = boxes + slack * np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-1, -1, 1, 1]
        for token, (x0, y0, x1, y1) in zip(tokens, grown, strict=True):
            rows = slice(ys.searchsorted(y0), ys.searchsorted(y1, "right") - 1)
            cells[rows, xs.searchsorted(x0) : xs.searchsorted(x1, "right") - 1] = token
    return xs, ys, cells
