"""Figures that show a photo."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from ictlens.analysis.looking import word_end
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.images import ImageLike, open_image
from ictlens.viz.grids import change_grid, head_rows, interval_texts
from ictlens.viz.look import finish, photo
from ictlens.viz.overlay import Overlay
lazy from ictlens.engine.noise import noised_inputs
lazy from ictlens.models.geometry import as_seen, widest_view
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.inputs import Prompts

type Numbers = Tensor | np.ndarray | Sequence[Any]


def on_image(
    values: Numbers | Effects,
    model: HookedLVLM | None = None,
    *,
    image: ImageLike = None,
    boxes: Numbers | None = None,
    prompt: Prompts | None = None,
    layers: Sequence[Any] | None = None,
    title: str | None = None,
    about: str | None = None,
    unit: str | None = None,
) -> go.Figure:
    """Any number for each image token, as a colour on the part of the photo that the token shows.

    With a negative value, or for `Effects`, the scale is centred on zero: orange below and blue above. Otherwise it
    rises to blue. A photo that the model sees more than once, as an overview and as tiles, gets a panel for each.
    Tokens that show no pixels are left out, and a value that is not finite stays blank.

    Args:
        values: [image token], or [layer, image token] for a slider with one scale for all layers. Axes of length 1,
            such as a batch, are dropped. Or `Effects` by image token, which bring their own photo and boxes.
        model: The model, which says where in the photo each token lies.
        image: The photo.
        boxes: In place of `model`: x0, y0, x1, y1 for each value in the photo's pixels, as for the tower's patches.
        prompt: If the values are for every position of a run: its prompt, or what `model.prepare` gave.
        layers: The slider's labels, if they are not 0, 1, 2, ...
        title: The figure's title.
        about: A line under it.
        unit: What the values measure.
    """
    options: dict[str, Any] = {"unit": unit or "value"}
    if isinstance(values, Effects):
        values = head_rows(values)
        if list(values.axes) not in (["image token"], ["layer", "image token"]):
            raise InputError(f"these effects are by {' and '.join(values.axes)}; draw them with viz.effects")
        grid = change_grid(values)
        options = {"unit": unit or grid.unit, "format": grid.format, "signed": True, "floor": values.noise_floor}
        if values.interval:
            ends = interval_texts(values.interval, values.values.shape)
            options["details"] = np.atleast_2d("95% interval" + ends).tolist()
        title, about = title or grid.title, about or " · ".join(grid.notes)
        image = values.image if image is None else image
        boxes = values.boxes if boxes is None and model is None else boxes
        layers = values.axes.get("layer") if layers is None else layers
        values = values.values
    if image is None or (model is None and boxes is None):
        raise InputError("to place the values, give image= and the model, or image= and boxes=")
    picture, numbers = open_image(image), _array(values, "values")
    places = _array(model.image_token_boxes(picture) if model is not None and boxes is None else boxes, "boxes")
    if places.ndim != 2 or places.shape[1] != 4:
        raise InputError(f"boxes has the shape {list(places.shape)}; give x0, y0, x1, y1 for each value")

    shape, rows = list(numbers.shape), np.atleast_1d(numbers.squeeze())
    if rows.shape[-1] != len(places) and model is not None and prompt is not None:
        rows = rows[..., _image_positions(model, prompt, picture, rows.shape[-1])]
    if rows.ndim > 2 or rows.shape[-1] != len(places):
        raise InputError(
            f"the values have the shape {shape}, but the photo has {len(places)} image tokens; give [{len(places)}] or "
            f"[layer, {len(places)}], or, for values at every position of a run, the model and prompt= too"
        )
    rows = np.atleast_2d(rows)
    if layers is not None and len(layers) != len(rows):
        raise InputError(f"layers= has {len(layers)} labels for {len(rows)} rows of values; give one for each")
    layers = range(len(rows)) if layers is None and len(rows) > 1 else layers
    overlay = Overlay(rows, places, picture, layers=None if layers is None else np.asarray(layers).tolist(), **options)
    return overlay.figure(title or "Values on the photo", about or "")


def _array(numbers: Any, name: str) -> Float[np.ndarray, "..."]:
    """Numbers, or tensors on any devices, as one array."""
    if isinstance(numbers, list | tuple) and numbers and isinstance(numbers[0], Tensor):
        numbers = [_array(each, name) for each in numbers]
    try:
        return np.asarray(numbers.detach().cpu().double() if isinstance(numbers, Tensor) else numbers, float)
    except TypeError, ValueError:
        raise InputError(f"{name} must be a tensor, an array, or lists of numbers of one length") from None


def _image_positions(model: HookedLVLM, prompt: Prompts, picture: ImageLike, length: int) -> np.ndarray:
    is_image = model.image_token_mask(prompt, image=picture if isinstance(prompt, str) else None).cpu().numpy()
    if is_image.shape != (1, length):
        raise InputError(
            f"the values are for {length} positions, but the prompt's tokens have the shape {list(is_image.shape)}; "
            f"give the inputs of one run, or pick the photo's tokens as in values[..., model.positions(x).image[0]]"
        )
    return is_image[0]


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
        position = word_end(model.prompter.template, inputs["input_ids"][0].tolist(), at, start)
    else:
        position = at
    if not -len(tokens) <= position < len(tokens):
        raise InputError(f"at={at!r} is not in the prompt, which has {len(tokens)} tokens")
    name = f"blocks.{head.layer}.attn.hook_pattern"
    with torch.no_grad():
        options: dict[str, Any] = {"names_filter": name, "pos_slice": position, "stop_at_layer": head.layer + 1}
        pattern = model.run_with_cache(inputs, **options)[1][name][0, head.head, 0]
    weights = pattern[is_image.to(pattern.device)].float().cpu()
    boxes = model.image_token_boxes(picture)
    return on_image(
        weights / weights[~boxes.isnan().any(1)].mean().clamp_min(1e-30),
        image=picture,
        boxes=boxes,
        title=f"Where {head} looks from {tokens[position]!r}",
        about=f"{weights.sum():.0%} of its attention is on the image · {prompt}",
        unit="times an even spread",
    )
