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

_RISING = ("rgba(160,205,250,0)", "rgba(70,155,235,0.45)", "rgba(10,85,205,0.62)", "rgba(5,20,130,0.76)")
_SIGNED = ("rgba(165,50,0,0.76)", "rgba(235,105,0,0.62)", "rgba(250,165,50,0.45)", "rgba(255,255,255,0)", *_RISING[1:])
_UNDER_WORDS = ("rgba(255,240,150,0)", "rgba(255,215,40,0.45)", "rgba(245,125,0,0.65)")
_WIDTH, _LEFT, _BAR, _GAP = 820, 20, 120, 30
_WORD, _WIDEST = 35, 1600  # pixels for a token that holds a word, and for a row of them
_LETTER = 0.56  # a letter's width, as a share of the font's size

type _ByLayer = list[dict[str, Any]]
"""What a trace holds in each layer."""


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
    start: int | None = None
    """The row to show first. By default it is the one with the most colour."""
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
        sheets = _sheets(self.boxes)
        columns = 1 if self.words else min(2, len(sheets))
        rows, (left, upper, width, height, zoom) = ceil(len(sheets) / columns), self._view(sheets, columns)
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

        traces: list[_ByLayer] = []
        # On a grey, pale photo, all colour is the values'.
        pale = ImageEnhance.Color(shrunk(self.picture, 640)).enhance(0.15).point(lambda level: 95 + level * 0.62)
        behind = {"source": data_uri(pale), "x": 0, "y": 0, "sizex": self.picture.width, "sizey": self.picture.height}
        for index, tokens in enumerate(sheets):
            place = {"row": index // columns + 1, "col": index % columns + 1}
            drawn = [self._colours(tokens, values)] + ([self._words(tokens, zoom)] if self.words else [])
            for trace, by_layer in drawn:
                figure.add_trace(trace, **place)
                traces.append(by_layer)
            figure.add_layout_image(**behind, sizing="stretch", layer="below", **place)
            figure.update_yaxes(scaleanchor=figure.data[-1].xaxis, **place)
        first = int(np.nansum(np.abs(shown), 1).argmax()) if self.start is None else self.start
        for trace, by_layer in zip(figure.data, traces, strict=True):
            trace.update(by_layer[first])

        figure.update_xaxes(visible=False, range=[left, left + width], constrain="domain")
        figure.update_yaxes(visible=False, range=[upper + height, upper], constrain="domain")
        figure.update_layout(coloraxis=self._scale(shown, high), showlegend=False)
        if self.layers is not None:
            figure.update_layout(sliders=[self._slider(traces, first, wide)])
        top = finish(figure, title, about, height=10).layout.margin.t - 20 * (len(sheets) == 1)
        right, bottom = max(_BAR, _WIDTH - _LEFT - wide), 20 if self.layers is None else 100
        margin = {"l": _LEFT, "r": right, "t": top, "b": bottom}
        size = {"width": _LEFT + wide + right, "height": top + high + bottom}
        return figure.update_layout(margin=margin | {"autoexpand": False}, **size)

    def _view(self, sheets: list[Int[np.ndarray, "token"]], columns: int) -> tuple[float, float, float, float, float]:
        """The left, top, width and height of what a panel shows, and the screen's pixels to one of the photo's.

        Words need room, so then it shows only what the model sees, and may be wider than other figures.
        """
        room = (_WIDTH - _LEFT - _BAR - _GAP * (columns - 1)) / columns
        if not self.words:
            width, height = self.picture.size
            return 0, 0, width, height, min(room / width, 440 / height)
        boxes = self.boxes[np.concatenate(sheets)]
        left, top = boxes[:, :2].min(0).tolist()
        width, height = (boxes[:, 2:].max(0) - (left, top)).tolist()
        legible = min(_WORD / float(np.median(boxes[:, 2] - boxes[:, 0])), _WIDEST / width)
        return left, top, width, height, max(room / max(width, height), legible)

    def _colours(self, tokens: Int[np.ndarray, "token"], values: np.ndarray) -> tuple[go.Heatmap, _ByLayer]:
        xs, ys, cells = _cells(self.boxes, tokens)
        by_layer = [{"z": np.where(cells < 0, np.nan, row[cells])} for row in values]
        for layer, details in zip(by_layer, self.details or (), strict=False):
            layer["text"] = np.array([*details, ""], object)[cells]
        value = f"{text(self.unit)}: %{{z:{self.format}}}"
        hover = f"<b>image token %{{customdata}}</b><br>{value}{'<br>%{text}' * bool(self.details)}<extra></extra>"
        options = {"coloraxis": "coloraxis", "hovertemplate": hover, "hoverongaps": False}
        return go.Heatmap(x=xs, y=ys, customdata=cells, **options), by_layer

    def _words(self, tokens: Int[np.ndarray, "token"], zoom: float) -> tuple[go.Scatter, _ByLayer]:
        x0, y0, x1, y1 = self.boxes[tokens].T
        room = float(np.median(x1 - x0)) * zoom
        size = float(np.clip(room / (10 * _LETTER), 8, 14))
        letters = max(3, int(room / (size * _LETTER)))

        def cut(word: str) -> str:
            return text(word if len(word) <= letters else f"{word[: letters - 1]}…")

        font = {"size": size, "color": "#000000", "shadow": "0 0 2px #fff, 0 0 2px #fff, 0 0 3px #fff"}
        trace = go.Scatter(x=(x0 + x1) / 2, y=(y0 + y1) / 2, mode="text", textfont=font, hoverinfo="skip")
        return trace, [{"text": [cut(words[token]) for token in tokens]} for words in self.words or ()]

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
        scale["colorbar"]["title"]["font"] = {"size": 13}
        return scale

    def _slider(self, traces: list[_ByLayer], first: int, pixels: float) -> dict[str, Any]:
        def step(label: Any, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
            names = dict.fromkeys(name for state in states for name in state)
            change = {name: [np.asarray(state.get(name)).tolist() for state in states] for name in names}
            return {"label": text(label), "method": "restyle", "args": [change]}

        steps = [step(label, states) for label, *states in zip(self.layers or (), *traces, strict=True)]
        length = {"lenmode": "pixels", "len": max(pixels, 400), "pad": {"t": 10}}
        prefix = "layer " * all(step["label"].isdigit() for step in steps)  # other labels name themselves
        return {"steps": steps, "active": first, "currentvalue": {"prefix": prefix}, "minorticklen": 0, **length}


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
