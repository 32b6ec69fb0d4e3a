"""The patches and prompts that most excite a head, a neuron or a feature."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go
from PIL import Image
from plotly.subplots import make_subplots

from ictlens.analysis.collected import Collected
from ictlens.analysis.rows import Row, fingerprint, numbered, photo_digests
from ictlens.analysis.top_examples import TopExample, Unit, rank_examples
from ictlens.core.errors import InputError
from ictlens.core.heads import VISION
from ictlens.core.images import Box, open_image
from ictlens.viz.look import SERIES, finish, photo, text
lazy from ictlens.models.hooked import HookedLVLM

_COLUMNS, _LINE, _BEFORE, _AFTER = 4, 70, 110, 60
_MARK = SERIES[1]


def top_examples(
    model: HookedLVLM,
    collected: Collected,
    rows: Iterable[Any],
    unit: Unit,
    *,
    site: Any = None,
    top_k: int = 8,
    per_photo: int | None = 1,
    prompt: str = "yes-no",
) -> go.Figure:
    """The stored tokens that most excite `unit`: photos with the patch outlined, or prompts with the token marked.

    `model`, `rows` and `prompt` are those that `collect` was given; others are refused. The model is not run.
    `rank_examples` explains the other arguments, and gives the same ranking as data.
    """
    if not isinstance(collected, Collected):
        raise InputError("top_examples takes the model, what `collect` returned, its rows, and a head or other unit")
    given = numbered(rows, prompt)
    if fingerprint(given, photo_digests(given), collected, collected.at) != collected.asked:
        raise InputError(
            f"these {len(given)} rows are not the {len(collected.photos)} that were collected; pass the same prompts, "
            f"images and replies in the same order, and the same prompt="
        )
    collected.provenance.require(model.provenance(), "this collection", remedy="pass the model that it was made with")
    examples = rank_examples(collected, unit, site=site, top_k=top_k, per_photo=per_photo)
    shown = [(each, given[each.prompt]) for each in examples.best]
    in_tower = examples.name.startswith(VISION)
    if in_tower or collected.at == "image":
        pictures, counts = [open_image(row.image) for _, row in shown], collected.source.bincount().tolist()
        places = [
            _place(model, picture, each.token, counts[each.prompt], in_tower) if collected.at == "image" else None
            for (each, _), picture in zip(shown, pictures, strict=True)
        ]
        figure, height = _photos(shown, pictures, places)
    else:
        figure, height = _prompts(model, shown, collected.at)
    spread = f"the median of {len(examples.scores):,} stored rows is {examples.scores.median():.3g}"
    finish(figure, f"Top examples by {examples.measure}", f"{examples.name} · {spread}", height=height + 140)
    return figure.update_layout(margin={"l": 20, "r": 20, "b": 20}, showlegend=False)


def _place(model: HookedLVLM, picture: Image.Image, token: int, count: int, in_tower: bool) -> tuple[str, Box]:
    """What to call one of a photo's `count` stored rows, and its rectangle, which may be NaN."""
    if in_tower:
        boxes = model.patch_boxes(picture).flatten(0, 1)
        # Qwen's projector merges patches that stand together, and its tokens are put in order only afterwards.
        if len(boxes) == count or (model.vision and model.vision.tower.is_flat):
            own = boxes.unflatten(0, (count, -1))[token]
            return f"patch {token}", Box(*own[:, :2].amin(0).tolist(), *own[:, 2:].amax(0).tolist())
    if len(boxes := model.image_token_boxes(picture)) != count:
        raise InputError(
            f"this hook point has {count} rows for a photo, which are neither its patches nor its image tokens; "
            f"collect hook_image_embed, or a point in the tower's blocks"
        )
    return f"image token {token}", Box(*boxes[token].tolist())


def _photos(
    shown: list[tuple[TopExample, Row]], pictures: list[Image.Image], places: list[tuple[str, Box] | None]
) -> tuple[go.Figure, int]:
    """A grid of photos, and its height. A row that is the mean of a photo's patches has no place."""
    n_columns, n_rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    figure = make_subplots(n_rows, n_columns, horizontal_spacing=0.02, vertical_spacing=0.16 / n_rows)
    for number, ((example, row), picture, place) in enumerate(zip(shown, pictures, places, strict=True)):
        cell = {"row": number // _COLUMNS + 1, "col": number % _COLUMNS + 1}
        figure.add_trace(photo(picture, 384), **cell)
        which = f"row {example.prompt}" + (f", {place[0]}" if place else "")
        if place and math.isnan(place[1].x0):
            which += "<br>(class token, row break or padding)"
        elif place:
            x0, y0, x1, y1 = place[1]
            outline = {"x": [x0, x1, x1, x0, x0], "y": [y0, y0, y1, y1, y0], "mode": "lines"}
            figure.add_scatter(line={"color": "white", "width": 5}, hoverinfo="skip", **outline, **cell)
            label = "<br>".join(map(text, textwrap.wrap(row.prompt, 40, max_lines=4)))
            figure.add_scatter(line={"color": _MARK, "width": 2.5}, hoverinfo="text", text=label, **outline, **cell)
        figure.update_xaxes(range=[0, picture.width], constrain="domain", **cell)
        figure.update_yaxes(range=[picture.height, 0], constrain="domain", constraintoward="top", **cell)
        above = {"x": 0, "y": 0, "xanchor": "left", "yanchor": "bottom", "align": "left", "showarrow": False}
        figure.add_annotation(text=f"<b>{example.score:.3g}</b> · {which}", font={"size": 12}, **above, **cell)
    return figure.update_xaxes(visible=False).update_yaxes(visible=False), 230 * n_rows


def _prompts(model: HookedLVLM, shown: list[tuple[TopExample, Row]], at: str) -> tuple[go.Figure, int]:
    """A list of prompts, each beside its photo if it has one, and its height."""
    figure, step = go.Figure(), 1 / len(shown)
    has_photos = any(row.image is not None for _, row in shown)
    for place, (example, row) in enumerate(shown):
        middle = 1 - (place + 0.5) * step
        left = {"xref": "paper", "yref": "paper", "y": middle, "xanchor": "left", "yanchor": "middle"}
        written = {"align": "left", "showarrow": False, **left}
        figure.add_annotation(text=f"<b>{example.score:.3g}</b><br>row {example.prompt}", x=0, **written)
        if row.image is not None:
            source = photo(open_image(row.image), 160).source
            figure.add_layout_image(source=source, x=0.11, sizex=0.12, sizey=0.9 * step, **left)
        figure.add_annotation(text=_marked(model, row, at, example.token), x=0.25 if has_photos else 0.11, **written)
    return figure.update_xaxes(visible=False).update_yaxes(visible=False), 70 * len(shown)


def _marked(model: HookedLVLM, row: Row, at: str, token: int) -> str:
    """The words around one stored token, with that token marked, as lines of plotly's markup."""
    inputs = model.prepare(row.prompt, image=row.image, reply=row.reply)
    ids, positions = inputs["input_ids"][0].tolist(), model.positions(inputs)
    places = getattr(positions, at)[0].nonzero()[:, 0].tolist()
    place = places[token]
    start = min([place, *positions.question[0].nonzero()[:1, 0].tolist()])
    # Whole runs of tokens are decoded, since one token may hold part of a character, or lose its space when alone.
    before, through, whole = (model.to_string(ids[start:end]) for end in (place, place + 1, places[-1] + 1))
    first = len(before.rstrip("\ufffd"))
    last = max(first + 1, len(through.rstrip("\ufffd")) + through.endswith("\ufffd"))
    own = whole[first:last] if whole[first:last].strip(" ") else "␣"
    lead = "…" * (first > _BEFORE) + whole[max(0, first - _BEFORE) : first]
    rest = whole[last : last + _AFTER] + "…" * (len(whole) > last + _AFTER)
    lead, own, rest = (piece.replace("\n", "\\n") for piece in (lead, own, rest))

    lines, done = [], 0
    for line in textwrap.wrap(lead + own + rest, _LINE, drop_whitespace=False, expand_tabs=False):
        a, b = (max(0, edge - done) for edge in (len(lead), len(lead + own)))
        marked = f'<b style="color:{_MARK}"><u>{text(line[a:b])}</u></b>' if line[a:b] else ""
        lines.append(text(line[:a]) + marked + text(line[b:]))
        done += len(line)
    return "<br>".join(lines)
