"""Trusted and untrusted activations, a photo at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ictlens.core.files import digest
from ictlens.core.images import Box
from ictlens.core.photo_ids import ImageId
from ictlens.core.row_store import Layered, RowStore
from ictlens.core.runner import run
from ictlens.core.shift import Shift
from ictlens.data.photos import Photo
from ictlens.engine.prefix import PrefixPath, Suffix
from ictlens.engine.scene import Scene
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.plus.prompts import Lesson
from ictlens.methods.plus.training import read_lessons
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

    trusted: Layered
    """[pair, layer, head, d_head]."""
    untrusted: Layered
    images: list[ImageId]


def gather(
    path: PrefixPath,
    subjects: Sequence[Subject],
    folder: Path,
    *,
    recipe: Recipe,
    seed: int,
    direction: Shift | None = None,
    progress: bool = False,
) -> RowStore:
    """Both levels' pairs, written to `folder` as they come; an earlier run's are read back.

    Given the `direction` that `ict-plus` writes in, the store also holds what that learns from. An object that has
    no box in the model's view gives no object-level pair.
    """
    wanted = [
        [each.id.digest, each.present, each.absent, [lesson.text for lesson in each.lessons] if direction else []]
        for each in subjects
    ]
    store = RowStore(folder, f"{digest(path.provenance.exact_digest, asdict(recipe), seed, wanted)}.")
    store.begin({})

    def one(subject: Subject) -> dict[str, Tensor]:
        return path.within_memory(partial(_read_photo, path, subject, recipe, seed, direction))

    run(subjects, one, store, "Collecting", progress=progress)
    return store


def pairs_of(store: RowStore, level: str, subjects: Sequence[Subject]) -> Pairs:
    """One level's part of what `gather` stored."""
    counts = [unit[f"{level}.trusted"] for unit in store.counts]
    images = [subject.id for subject, count in zip(subjects, counts, strict=True) for _ in range(count)]
    return Pairs(store.layered(f"{level}.trusted"), store.layered(f"{level}.untrusted"), images)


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


def _read_photo(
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
