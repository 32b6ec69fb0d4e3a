"""Asking about parts of photos. All that is asked about one window shares its encoding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched

from PIL import Image

from ictlens.core.answers import Answer, Task, Window
from ictlens.core.images import Box
from ictlens.core.interventions import Intervention
from ictlens.engine.decoder import Decoder, Request, decode
from ictlens.engine.rules import cropped
lazy from ictlens.engine.scene import Scene, prepared

type InWindow = tuple[Window | None, str, Intervention | None]
"""A window, or None for the whole photo; a prompt; and the shift that it is asked under."""

_PER_BATCH = 64  # windows whose pixels are held at a time


def seen_part(scene: Scene) -> Box:
    """The part of the photo that the model sees, in pixels. That is all of it, unless the processor crops."""
    boxes = scene.token_boxes[~scene.token_boxes.isnan().any(1)]
    edges, whole = [*boxes.amin(0)[:2].tolist(), *boxes.amax(0)[2:].tolist()], (0, 0, *scene.image.size)
    near = 0.02 * max(scene.image.size)  # the tokens' rectangles are measured, and a little off
    return Box(*(end if abs(edge - end) < near else edge for edge, end in zip(edges, whole, strict=True)))


def as_window(box: Box, scene: Scene) -> Window:
    """A box in pixels as shares of the photo, rounded so that equal windows are stored alike."""
    return tuple(round(edge / side, 4) for edge, side in zip(box, scene.image.size * 2, strict=True))


def zoomed(scene: Scene, window: Window) -> Scene:
    """The window alone. A model that takes photos at their own size gets it as large as the photo."""
    part = cropped(scene.image, window)
    if scene.path.prompter.family.any_size:
        part = part.resize(scene.image.size, Image.Resampling.LANCZOS)
    return Scene(scene.path, part, seed=scene.seed)


def ask_in_windows(
    decoder: Decoder,
    asked: Sequence[tuple[Scene, Sequence[InWindow]]],
    task: Task,
    show: Callable[[Scene, Window], Scene] = zoomed,
) -> list[list[Answer]]:
    """For each photo, an answer to each of its questions, which carries its window."""
    groups: dict[tuple[Scene, Window | None], tuple[dict[str, None], dict[Intervention | None, None]]] = {}
    for scene, questions in asked:
        for window, prompt, shift in questions:
            prompts, shifts = groups.setdefault((scene, window), ({}, {}))
            prompts[prompt] = shifts[shift] = None
    found: dict[tuple[Scene, InWindow], Answer] = {}
    for batch in batched(groups, _PER_BATCH, strict=False):
        shown = prepared(batch[0][0].path, lambda key: show(key[0], key[1]) if key[1] else key[0], batch)
        requests = [
            Request(scene, [*groups[key][0]], [*groups[key][1]]) for scene, key in zip(shown, batch, strict=True)
        ]
        for (scene, window), request, replies in zip(batch, requests, decode(decoder, requests, task), strict=True):
            for (which, index), answer in replies.items():
                found[scene, (window, request.prompts[index], request.shifts[which])] = replace(answer, window=window)
    return [[found[scene, each] for each in questions] for scene, questions in asked]
