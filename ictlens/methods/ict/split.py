"""Choosing the photos of a fit, finding their boxes, and holding some back."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ictlens.core.errors import InputError
from ictlens.core.files import seed_from
from ictlens.core.image_files import images_in
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.data.boxes import DEFAULT_DETECTOR, Detector, locate
from ictlens.data.detectors.loading import load_detector
from ictlens.data.photos import Photo, identify
from ictlens.methods.ict.pairs import Subject
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.plus.prompts import lessons
from ictlens.tasks.pope import object_of, photos_of
from ictlens.tasks.sampling import build_questions
from ictlens.tasks.yesno import Question

FEWEST_PHOTOS = 2  # one for each fold


@dataclass(frozen=True)
class Split:
    """The photos of a fit: checked, with boxes, and divided between shifts and tuning."""

    subjects: list[Subject]
    held_back: list[Photo]
    ids: dict[Path, ImageId]
    boxes: str
    skipped: Counter[str]

    def tuning_questions(self, per_photo: int, seed: int) -> list[Question]:
        """Balanced questions about the held-back photos; with too few photos for that, random negatives."""
        if questions := build_questions(self.held_back, sampling="balanced", per_photo=per_photo, seed=seed):
            return questions
        photos, images = (
            [*self.held_back, *(each.photo for each in self.subjects)],
            {p.image for p in self.held_back},
        )
        return [each for each in build_questions(photos, per_photo=per_photo, seed=seed) if each.image in images]

    def weighing_questions(self, seed: int) -> list[Question]:
        """Balanced and adversarial questions about the held-back photos, whose absent objects fit all photos."""
        photos, images = [*self.held_back, *(each.photo for each in self.subjects)], {p.image for p in self.held_back}
        kinds = (build_questions(photos, sampling=kind, per_photo=8, seed=seed) for kind in ("balanced", "adversarial"))
        return [question for questions in kinds for question in questions if question.image in images]


def as_photos(data: Any) -> tuple[list[Photo], bool]:
    """The photos in a folder, a list of POPE questions or a list of photos, and whether they lack boxes."""
    if isinstance(data, str | os.PathLike):
        return [Photo(image) for image in images_in(data)], True
    items = list(data)
    if items and all(isinstance(item, Question) for item in items):
        return photos_of(items), True
    if not all(isinstance(item, Photo) for item in items):
        raise InputError("fit on what load_coco or load_pope returns, or on a folder of images")
    return items, not any(boxes for photo in items for boxes in photo.objects.values())


def split(
    data: Any,
    *,
    detector: str | Detector | None,
    recipe: Recipe,
    holdout: float,
    prompt: str,
    seed: int,
    progress: bool,
    device: str | torch.device | None = None,
) -> Split:
    """Check every image, drop repeats, find boxes, and hold photos back. The outcome does not depend on their order.

    A detector that is given by name is loaded on `device`.
    """
    if not 0 <= holdout < 1:
        raise InputError(f"holdout={holdout}; choose a share from 0 up to 1")
    given, boxless = as_photos(data)
    ids = identify(given)
    photos, skipped = [], Counter[str]()
    everything, earlier = PhotoSet(ids.values()), set[ImageId]()
    for photo in sorted(given, key=lambda each: (seed_from(ids[each.image].digest, seed), str(each.image))):
        if earlier.isdisjoint(everything.matches(ids[photo.image])):
            photos.append(photo)
        else:
            skipped["photos that repeat another"] += 1
        earlier.add(ids[photo.image])

    boxes = "annotations"
    if detector is not None or (boxless and any(photo.objects or not photo.checked for photo in photos)):
        detector = DEFAULT_DETECTOR if detector is None else detector
        detector = load_detector(detector, device=device) if isinstance(detector, str | os.PathLike) else detector
        photos, boxes = locate(photos, detector, ids, progress=progress), detector.name
    skipped["photos with no object"] = sum(not photo.objects for photo in photos)
    photos = [photo for photo in photos if photo.objects]

    n_held = max(1, round(holdout * len(photos))) if holdout else 0
    held_back, fitted = photos[:n_held], photos[n_held:]
    absent = defaultdict[Path, tuple[str, ...]](tuple)
    if recipe.text == "answer":
        for question in build_questions(fitted, per_photo=recipe.objects_per_photo, seed=seed):
            absent[question.image] += () if question.label else (object_of(question),)
    taught = lessons(fitted, prompt=prompt, seed=seed)
    subjects = [
        Subject(
            photo,
            ids[photo.image],
            list(photo.objects.items())[: recipe.objects_per_photo],
            absent[photo.image],
            taught.get(photo.image, ()),
        )
        for photo in fitted
    ]
    has_boxes = [[bool(found) for _, found in subject.present] for subject in subjects]
    skipped["objects with no box"] = sum(row.count(False) for row in has_boxes)
    if (boxed := sum(map(any, has_boxes))) < FEWEST_PHOTOS:
        raise InputError(
            f"too few photos: of {len(given)}, {len(photos)} have an object and {len(held_back)} of those are "
            f"held back; {boxed} with a box are left, and a fit needs {FEWEST_PHOTOS}"
        )
    return Split(subjects, held_back, ids, boxes, skipped)
