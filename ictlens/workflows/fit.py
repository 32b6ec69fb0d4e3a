"""From files to a steering file: by fitting, or by carrying another model's fit over."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.files import resumable
from ictlens.core.image_files import images_in
from ictlens.data.boxes import CocoBoxes
from ictlens.data.coco import load_coco
from ictlens.data.photos import Photo
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.storage import STEERING
from ictlens.tasks.pope import load_pope, photos_of
from ictlens.tasks.question_files import without_images_of
lazy from ictlens.methods.ict.transfer import head_outputs, transfer
lazy from ictlens.models.hooked import HookedLVLM


def fit_to_file(
    load_model: Callable[[], HookedLVLM],
    images: Path,
    out: Path,
    *,
    questions: Path | None,
    boxes: Path | None,
    detector: str | None,
    exclude: Sequence[Path],
    limit: int | None,
    seed: int,
    boxes_on: Any = None,
    **options: Any,
) -> ICT:
    """Fit, save to `out` and return the fit. The files are checked before `load_model` is called.

    `options` go to `ICT.fit`. Work in progress is kept in `OUT.partial`, so the same call resumes.
    """
    if boxes and detector:
        raise InputError("give --boxes or --detector, not both")
    STEERING.check(out, [questions, boxes, detector, *exclude])
    if questions:
        photos = photos_of(load_pope(questions, images))
    else:
        photos = load_coco(boxes, images, boxes_on=boxes_on) if boxes else [Photo(image) for image in images_in(images)]
    photos = without_images_of(exclude, photos, images, limit=limit, seed=seed)
    finder = CocoBoxes(boxes, boxes_on=boxes_on) if boxes and questions else detector
    with resumable(out) as checkpoint:
        ict = ICT.fit(load_model(), photos, detector=finder, seed=seed, checkpoint=checkpoint, **options)
        ict.save(out)
    return ict


def transfer_to_file(
    load_source: Callable[[str], HookedLVLM],
    load_target: Callable[[], HookedLVLM],
    steering: Path,
    images: Path,
    out: Path,
    *,
    exclude: Sequence[Path],
    limit: int | None,
    seed: int,
) -> ICT:
    """Carry `steering` to the target model, save it to `out` and return it. One model is in memory at a time.

    `load_source` is given the name of the model that the steering was fitted on.
    """
    STEERING.check(out, [steering, *exclude])
    ict = ICT.load(steering)
    photos = without_images_of(exclude, map(Photo, images_in(images)), images, limit=limit, seed=seed)
    before = head_outputs(load_source(ict.model.name), photos, steering=ict)
    gc.collect()
    carried = transfer(ict, before, head_outputs(load_target(), photos))
    carried.save(out)
    return carried
