"""Captions with their objects marked."""

import re
import textwrap
from collections.abc import Collection, Mapping

import plotly.graph_objects as go

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike, open_image
from ictlens.data.lexicon import Lexicon
from ictlens.methods.plus.objects import Said, is_doubted
from ictlens.viz.look import SERIES, finish, photo, text
lazy from ictlens.evaluation.ask import Answers

_LINE = 18
_OPEN, _CLOSE, _SPACE = "\ue000\ue001", "\ue002", "\u00a0"  # marks that pass through wrapping and escaping


def marked_caption(
    captions: str | Said | Answers | Mapping[str, str | Said],
    *,
    truth: Collection[str] | None = None,
    image: ImageLike = None,
) -> go.Figure:
    """Captions with hallucinated objects marked.

    Args:
        captions: One caption, several by name, or what `ask` returned, whose objects carry their confidence.
        truth: The objects that are really there. Without it, an object is marked if its confidence is low.
        image: A photo to show beside them.
    """
    if isinstance(captions, str | Said):
        captions = {"": captions}
    elif not isinstance(captions, Mapping):
        captions = {"plain": captions.plain, captions.method: captions.steered}
    if truth is None and any(isinstance(each, str) for each in captions.values()):
        raise InputError("give truth=, the objects in the photo; or what ask() returned, which has confidences")
    lines = []
    for name, caption in captions.items():
        marked = _marked(Said(caption) if isinstance(caption, str) else caption, truth)
        wrapped = [part for each in marked.splitlines() for part in textwrap.wrap(each, 100 if image is None else 68)]
        lines += [*[f"<b>{text(name)}</b>"] * bool(name), *map(_styled, wrapped), " "]

    figure, left = go.Figure(), 0.0
    if image is not None:
        left = 0.38
        figure.add_trace(photo(open_image(image)))
        figure.update_xaxes(domain=[0, left - 0.02], constrain="domain")
        figure.update_yaxes(constrain="domain", constraintoward="top")
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    place = {"xref": "paper", "yref": "paper", "x": left, "y": 1, "xanchor": "left", "yanchor": "top"}
    figure.add_annotation(text="<br>".join(lines), align="left", showarrow=False, **place)
    legend = "✗ not in the photo" if truth is not None else "✗ doubted by the model"
    finish(figure, "Objects in the caption", legend, height=100 + max(_LINE * len(lines), 0 if image is None else 260))
    return figure.update_layout(margin={"l": 20, "t": 85, "b": 10})


def _marked(said: Said, truth: Collection[str] | None) -> str:
    sure = {(each.start, each.end): each.confidence for each in said.objects}
    if truth is None:
        wrong = {(each.start, each.end): is_doubted(each.word, each.confidence) for each in said.objects}
    else:
        lexicon = Lexicon.load()
        there = {lexicon.classes.get(name.lower(), name) for name in ([truth] if isinstance(truth, str) else truth)}
        wrong = {(each.start, each.end): each.name not in there for each in lexicon.find(said.text)}
    marked = re.sub(f"[{_OPEN}{_CLOSE}]", "\ufffd", said.text)
    for (start, end), is_wrong in sorted(wrong.items(), reverse=True):
        words = [*marked[start:end].split(), *"✗" * is_wrong]
        words += [f"{sure[start, end]:.0%}"] if (start, end) in sure else []
        marked = f"{marked[:start]}{_OPEN[is_wrong]}{_SPACE.join(words)}{_CLOSE}{marked[end:]}"
    return marked


def _styled(line: str) -> str:
    tags = {
        mark: f'<span style="color:{colour};font-weight:bold">' for mark, colour in zip(_OPEN, SERIES, strict=False)
    }
    return text(line).translate(str.maketrans({**tags, _CLOSE: "</span>"}))
