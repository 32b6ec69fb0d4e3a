"""Trusted and untrusted activations, a pool of photos at a time."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ictlens.core.files import digest
from ictlens.core.heads import hook_name
from ictlens.core.images import Box
from ictlens.core.photo_ids import ImageId
from ictlens.core.row_store import Layered, RowStore
from ictlens.core.shift import Shift
from ictlens.data.photos import Photo
from ictlens.engine.pools import Prepared, run_pooled
from ictlens.engine.prefix import Prefix, PrefixPath, Suffix
from ictlens.engine.reading import read, text_slots
from ictlens.engine.scene import Scene
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.plus.prompts import Lesson
from ictlens.methods.plus.training import read_lessons
from ictlens.models.budget import Need
from ictlens.tasks.pope import ask_about

WHAT_IS_IT = "What is it in the image?"

_SLICE = 32
_CLEAN, _WHOLE = "clean", "whole"
type _View = str | tuple[Box, ...]
"""A way to show the photo: clean, all corrupted, or these boxes corrupted."""
type _Reading = tuple[_View, Suffix]
"""A view, and the text to read at."""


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
    prepare, work = partial(_prepare, path, recipe, seed), partial(_read_photos, recipe, direction)
    run_pooled(path, subjects, prepare, work, store, "Collecting", progress=progress)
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


class _Shown(NamedTuple):
    """A subject, ready for the model."""

    subject: Subject
    scene: Scene
    plan: dict[str, list[tuple[_Reading, _Reading]]]
    views: dict[_View, tuple[Prefix, list[Suffix]]]


def _prepare(path: PrefixPath, recipe: Recipe, seed: int, subject: Subject) -> Prepared[_Shown]:
    scene = Scene(path, subject.photo.image, seed=seed)
    plan, views = _plan(scene, subject, recipe), dict[_View, tuple[Prefix, list[Suffix]]]()
    for view, text in dict.fromkeys(reading for pairs in plan.values() for pair in pairs for reading in pair):
        if view not in views:
            boxes = None if isinstance(view, str) else view
            prefix = scene.clean if view == _CLEAN else scene.corrupted(boxes, recipe.corruption, recipe.noise_step)
            views[view] = prefix, []
        views[view][1].append(text)
    texts = [views[_CLEAN][1], [path.suffix(lesson.text) for lesson in subject.lessons]]
    need = Need(scene.clean.length, max(map(text_slots, texts)))
    return Prepared(_Shown(subject, scene, plan, views), need, scene.nbytes * (2 + len(views)))


def _read_photos(recipe: Recipe, direction: Shift | None, photos: list[_Shown]) -> list[dict[str, Tensor]]:
    names = [hook_name(recipe.site, layer) for layer in range(photos[0].scene.path.host.shape[0])]
    values: list[dict[_Reading, Tensor]] = [{} for _ in photos]

    def read_views(*, clean: bool) -> None:
        wanted = [(at, view) for at, photo in enumerate(photos) for view in photo.views if (view == _CLEAN) == clean]
        readings = read([photos[at].views[view] for at, view in wanted], keep=names, margins=False)
        for (at, view), reading in zip(wanted, readings, strict=True):
            rows = torch.stack(reading.kept, 1)
            if recipe.site == "attn_out":
                rows = rows.unflatten(-1, (-1, math.gcd(rows.shape[-1], _SLICE)))
            values[at] |= {(view, text): row for text, row in zip(photos[at].views[view][1], rows, strict=True)}

    read_views(clean=True)
    lessons = [(photo.scene.clean, photo.subject.lessons) for photo in photos]
    taught = read_lessons(lessons, direction) if direction else [{} for _ in photos]
    read_views(clean=False)  # last, since these may push the clean prefixes out of memory
    return [own | _stacked(photo.plan, rows) for own, photo, rows in zip(taught, photos, values, strict=True)]


def _stacked(plan: dict[str, list[tuple[_Reading, _Reading]]], values: dict[_Reading, Tensor]) -> dict[str, Tensor]:
    none = next(iter(values.values()))[None][:0]
    return {
        f"{level}.{side}": torch.stack([values[pair[index]] for pair in pairs]) if pairs else none.clone()
        for level, pairs in plan.items()
        for index, side in enumerate(("trusted", "untrusted"))
    }
