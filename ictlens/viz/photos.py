"""Figures that show a photo."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.images import ImageLike, data_uri, open_image, shrunk
from ictlens.viz.look import colour_axis, finish, photo
lazy from ictlens.engine.noise import noised_inputs
lazy from ictlens.models.geometry import as_seen, widest_view
lazy from ictlens.models.hooked import HookedLVLM

_CELLS = 64
_GLOW = [[0, "rgba(0,0,30,0.6)"], [0.25, "rgba(0,114,178,0.35)"], [1, "rgba(240,228,66,0.75)"]]


def noised_views(
    model: HookedLVLM,
    image: ImageLike,
    *,
    boxes: Sequence[Sequence[float]] | None = None,
    step: int = 999,
    seed: int = 0,
) -> go.Figure:
    """The image as the model gets it: clean, under noise, and with noise on `boxes` (x0, y0, x1, y1).

    Of a tiled image, the view that shows all of it is drawn.
    """
    picture = open_image(image)
    shown = {
        "trusted": model.prompter("", picture),
        "untrusted: image level": noised_inputs(model, "", image=picture, step=step, seed=seed),
    }
    if boxes is not None:
        shown["untrusted: object level"] = noised_inputs(model, "", image=picture, boxes=boxes, step=step, seed=seed)
    figure = make_subplots(1, len(shown), subplot_titles=list(shown), horizontal_spacing=0.02)
    view = widest_view(model.prompter, picture.size)
    for column, inputs in enumerate(shown.values(), 1):
        figure.add_trace(photo(as_seen(model.prompter, inputs)[view], 320), 1, column)
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    finish(figure, "What the model sees", f"after its own resizing · noise step {step}", height=420)
    return figure.update_layout(margin={"l": 20, "r": 20, "b": 20})


def attention_on_image(
    model: HookedLVLM, prompt: str, *, image: ImageLike, head: tuple[int, int] | str, at: int | str = -1
) -> go.Figure:
    """Where in the photo one head looks from one token: a position, or the end of a word `at` in the prompt."""
    head, picture = Head.within(head, model.cfg.shape[:2]), open_image(image)
    inputs = model.prepare(prompt, image=picture)
    tokens, is_image = model.to_str_tokens(inputs), model.image_token_mask(inputs)[0]
    if isinstance(at, str):
        start = int(is_image.nonzero()[-1]) + 1
        ends = (end for end in range(start, len(tokens)) if at in "".join(tokens[start : end + 1]))
        position = next(ends, len(tokens))
    else:
        position = at
    if not -len(tokens) <= position < len(tokens):
        raise InputError(f"at={at!r} is not in the prompt, which has {len(tokens)} tokens")
    name = f"blocks.{head.layer}.attn.hook_pattern"
    with torch.no_grad():
        options: dict[str, Any] = {"names_filter": name, "pos_slice": position, "stop_at_layer": head.layer + 1}
        pattern = model.run_with_cache(inputs, **options)[1][name][0, head.head, 0]
    weights = pattern[is_image.to(pattern.device)].float().cpu()
    density = attention_density(weights, model.image_token_boxes(picture), picture.size)
    dy, dx = picture.height / len(density), picture.width / density.shape[1]
    overlay = go.Heatmap(
        z=density.numpy(),
        x0=dx / 2,
        dx=dx,
        y0=dy / 2,
        dy=dy,
        coloraxis="coloraxis",
        hovertemplate="%{z:.1f} times an even spread<extra></extra>",
    )
    figure = go.Figure(
        [overlay], {"coloraxis": colour_axis(_GLOW, 0, float(density.max()) or 1, "times an even spread")}
    )
    behind = {"xref": "x", "yref": "y", "x": 0, "y": 0, "sizex": picture.width, "sizey": picture.height}
    figure.add_layout_image(source=data_uri(shrunk(picture, 512)), layer="below", sizing="stretch", **behind)
    figure.update_xaxes(visible=False, range=[0, picture.width], constrain="domain")
    figure.update_yaxes(visible=False, range=[picture.height, 0], scaleanchor="x", constrain="domain")
    finish(
        figure,
        f"Where {head} looks from {tokens[position]!r}",
        f"{weights.sum():.0%} of its attention is on the image · {prompt}",
        height=520,
    )
    return figure.update_layout(margin={"l": 20, "b": 20, "t": 90})


def attention_density(
    weights: Float[Tensor, "image_token"], boxes: Float[Tensor, "image_token 4"], size: tuple[int, int]
) -> Float[Tensor, "row column"]:
    """Each token's weight spread over its box, on a grid over the photo. An even spread is 1 everywhere."""
    shows = ~boxes.isnan().any(1)
    weights, boxes, shares = weights[shows], boxes[shows], []
    for axis, length in enumerate(size):
        edges = torch.linspace(0, length, _CELLS + 1, device=boxes.device)
        start, end = boxes[:, axis, None], boxes[:, axis + 2, None]
        shares.append((edges[1:].minimum(end) - edges[:-1].maximum(start)).clamp_min(0) / (end - start))
    return (shares[1].T * weights) @ shares[0] * _CELLS**2 / weights.sum().clamp_min(1e-12)
