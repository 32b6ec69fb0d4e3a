"""Trusted and untrusted activations, a photo at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.files import remember
from ictlens.core.images import Box
from ictlens.core.interventions import Shift
from ictlens.core.photo_ids import ImageId
from ictlens.core.processes import shared_out
from ictlens.data.photos import Photo
from ictlens.engine.prefix import PrefixPath, Suffix
from ictlens.engine.scene import Scene
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.plus.prompts import Lesson
from ictlens.methods.plus.training import Readings, read_lessons
from ictlens.tasks.pope import ask_about

WHAT_IS_IT = "What is it in the image?"

_SLICE = 32
_CLEAN, _WHOLE = "clean", "whole"
type _Reading = tuple[str | tuple[Box, ...], Suffix]
"""A way to show the photo (clean, all corrupted, or these boxes corrupted), and the text to read at."""


@dataclass(frozen=True)
class Subject:
    """A photo to fit on."""

    photo: Photo
    id: ImageId
    present: list[tuple[str, tuple[Box, ...]]]
    """The objects to make pairs of, with their boxes."""
    absent: tuple[str, ...]
    """Objects that it lacks, for a recipe that asks about those too."""
    lessons: tuple[Lesson, ...] = ()
    """The prompts that `ict-plus` learns from."""


@dataclass(frozen=True, eq=False)
class Pairs:
    """One level's activations."""

    trusted: Float[Tensor, "pair layer head d_head"]
    untrusted: Float[Tensor, "pair layer head d_head"]
    images: list[ImageId]


def collect(
    path: PrefixPath,
    subjects: Sequence[Subject],
    *,
    recipe: Recipe,
    seed: int,
    direction: Shift | None = None,
    checkpoint: Path | None = None,
    progress: bool = False,
) -> tuple[dict[str, Pairs], Readings | None]:
    """The pairs of both levels, and given the `direction` that `ict-plus` writes in, what it learns from.

    An object that has no box in the model's view gives no object-level pair.
    """

    def one(subject: Subject) -> dict[str, Tensor]:
        lessons = [lesson.text for lesson in subject.lessons] if direction else []
        key = [path.signature, asdict(recipe), seed, subject.id.digest, subject.present, subject.absent, lessons]
        work = partial(path.within_memory, partial(_collect_one, path, subject, recipe, seed, direction))
        return remember(checkpoint, key, work, dump=safetensors.torch.save, load=safetensors.torch.load)

    rows = list(shared_out(one, subjects, "Collecting", progress=progress))

    def joined(name: str) -> Tensor:
        return torch.cat([row.pop(name) for row in rows if name in row])

    levels = {}
    for level in ("image", "object"):
        images = [subject.id for subject, row in zip(subjects, rows, strict=True) for _ in row[f"{level}.trusted"]]
        levels[level] = Pairs(joined(f"{level}.trusted"), joined(f"{level}.untrusted"), images)
    lessons = [lesson for subject in subjects for lesson in subject.lessons]
    return levels, Readings(lessons, *map(joined, ("z", "margin", "slope"))) if direction and lessons else None


def _plan(scene: Scene, subject: Subject, recipe: Recipe) -> dict[str, list[tuple[_Reading, _Reading]]]:
    suffix = scene.path.suffix
    image: list[tuple[_Reading, _Reading]] = []
    objects: list[tuple[_Reading, _Reading]] = []
    for name, boxes in subject.present:
        text = suffix(WHAT_IS_IT, name) if recipe.text == "object" else suffix(ask_about(name), "yes")
        image.append(((_CLEAN, text), (_WHOLE, text)))
        if scene.shows(boxes):
            objects.append(((_CLEAN, text), (boxes, text)))
    for name in subject.absent:  # as in the authors' code, where half the image-level pairs differ in the answer
        no, yes = suffix(ask_about(name), "no"), suffix(ask_about(name), "yes")
        image.append(((_CLEAN, no), (_CLEAN, yes)))
        objects.append(((_CLEAN, no), (_WHOLE, no)))
    return {"image": image, "object": objects}


def _collect_one(
    path: PrefixPath, subject: Subject, recipe: Recipe, seed: int, direction: Shift | None
) -> dict[str, Tensor]:
    scene = Scene(path, subject.photo.image, seed=seed)
    plan = _plan(scene, subject, recipe)
    wanted: defaultdict[str | tuple[Box, ...], list[Suffix]] = defaultdict(list)
    for view, text in dict.fromkeys(reading for pairs in plan.values() for pair in pairs for reading in pair):
        wanted[view].append(text)

    values: dict[_Reading, Tensor] = {}
    for view, texts in wanted.items():
        boxes = None if isinstance(view, str) else view
        prefix = scene.clean if view == _CLEAN else scene.corrupted(boxes, recipe.corruption, recipe.noise_step)
        read = prefix.read(texts, recipe.site)
        if recipe.site == "attn_out":
            read = read.unflatten(-1, (-1, math.gcd(read.shape[-1], _SLICE)))
        values |= {(view, text): row for text, row in zip(texts, read, strict=True)}
    taught = read_lessons(scene.clean, subject.lessons, direction) if direction and subject.lessons else {}
    return taught | {
        f"{level}.{side}": torch.stack([values[pair[index]] for pair in pairs]) if pairs else read[:0].clone()
        for level, pairs in plan.items()
        for index, side in enumerate(("trusted", "untrusted"))
    }
