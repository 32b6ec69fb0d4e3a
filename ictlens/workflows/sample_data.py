"""A data folder made of the sample photos, to try a reproduction without any download."""

import os
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.files import json_bytes, json_lines
from ictlens.core.images import Frame
from ictlens.core.ownership import exactly
from ictlens.data.samples import demo_photos
from ictlens.data.sources import SUBSETS, Layout
from ictlens.tasks.sampling import build_questions


def write_samples(out: str | os.PathLike[str]) -> list[str]:
    """Lay the sample photos out as `fetch` lays out POPE, and say what is there."""
    layout, (fit, test) = Layout(Path(out)), demo_photos()
    if any(layout.root.resolve().glob("*")) and not layout.samples_note.resolve().exists():
        raise InputError(f"{out}: is not empty, and samples must not mix with real data; choose another folder")
    files = {layout.samples_note: b"Sample photos with model-labelled objects. These questions are not POPE's.\n"}
    for folder, photos in ((layout.fit_images, fit), (layout.images(SUBSETS[0]), test)):
        files |= {folder / photo.image.name: photo.image.read_bytes() for photo in photos}
    asked = [each for each in build_questions(fit + test) if each.image in {photo.image for photo in test}]
    files[layout.questions(SUBSETS[0])] = json_lines(each.row(each.image.name) for each in asked)
    frames = [Frame.of(photo.image) for photo in fit]
    instances = {
        "categories": [{"id": name, "name": name} for name in sorted({name for each in fit for name in each.objects})],
        "images": [
            {"id": photo.image.name, "file_name": photo.image.name, "width": frame.width, "height": frame.height}
            for photo, frame in zip(fit, frames, strict=True)
        ],
        "annotations": [
            {"image_id": photo.image.name, "category_id": name, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for photo in fit
            for name, boxes in photo.objects.items()
            for x0, y0, x1, y1 in boxes
        ],
    }
    files[layout.fit_instances] = json_bytes(instances)
    kinds = {path: exactly("the sample data", data) for path, data in files.items()}
    for path, kind in kinds.items():
        kind.check(path)
    for path, kind in kinds.items():
        kind.write(path, files[path])
    return [f"{len(asked)} questions on {len(test)} sample photos, and {len(fit)} photos to fit on, in {layout.root}"]
