"""Where objects are: the protocol for detectors, and running one over photos with a cache on disk."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ictlens.core.errors import InputError
from ictlens.core.files import cache_folder, digest, write_json
from ictlens.core.images import Box, Frame
from ictlens.core.photo_ids import ImageId, image_key
from ictlens.core.processes import from_main, shared_out
from ictlens.data.coco import place, read_coco
from ictlens.data.photos import Photo

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"

type Found = Mapping[str, Sequence[Box]]
"""The boxes of each object that was found, the surest object first."""

_BATCH = 4


class Detector(Protocol):
    """Anything that finds named objects in image files."""

    name: str
    """Shown to users, and recorded with a fit."""
    vocabulary: Sequence[str]
    """What to look for in a photo whose objects are not known."""
    key: str | None
    """Changes whenever its boxes could; None if they are not worth keeping on disk."""

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        """Look for each image's `names` in it. The images are all of one size."""
        ...


def only(wanted: Sequence[str], found: Found) -> Found:
    """The boxes of the wanted objects, matched in any letter case and spelt as they were asked for."""
    spelled = {name.lower(): name for name in wanted}
    return {spelled[name.lower()]: boxes for name, boxes in found.items() if name.lower() in spelled}


class CocoBoxes:
    """A COCO instances file as a detector. Images are matched by file name, or else by COCO id."""

    key: str | None = None

    def __init__(self, instances: str | os.PathLike[str]) -> None:
        self.name, self._file = Path(instances).name, instances
        rows = read_coco(instances)
        self._rows = {image_key(photo.image): (photo, size) for photo, size in rows}
        if len(self._rows) < len(rows):
            raise InputError(f"{instances}: two of its images have one file name, so a name cannot pick its boxes")
        self.vocabulary: Sequence[str] = sorted(rows[0][0].checked) if rows else []

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        found: list[Found] = []
        for image, wanted in zip(images, names, strict=True):
            if (key := image_key(image)) not in self._rows:
                raise InputError(f"{self._file}: has no entry for image {image.name}")
            photo, size = self._rows[key]
            objects = place(replace(photo, image=Path(image.name)), size, image.parent).objects
            found.append(only(wanted, objects))
        return found


def locate(
    photos: Sequence[Photo], detector: Detector, ids: Mapping[Path, ImageId], *, progress: bool = False
) -> list[Photo]:
    """The photos with the detector's boxes in place of their own.

    An object that is known to be there stays even if it gets no box. A photo about which nothing is known
    takes the objects that are found in it, and the rest of the detector's vocabulary counts as absent.
    """
    names = {photo.image: list(photo.objects if photo.labelled else detector.vocabulary) for photo in photos}
    files = {
        image: cache_folder("boxes") / f"{digest(detector.key, ids[image].digest, names[image])}.json"
        for image in names
    }
    kept = {image: file for image, file in files.items() if detector.key}
    found = from_main(lambda: {image: json.loads(file.read_bytes()) for image, file in kept.items() if file.exists()})
    # Padding one image to the size of another would change its boxes, so only equal sizes share a batch.
    by_size: defaultdict[Frame, list[Path]] = defaultdict(list)
    for image in names:
        if names[image] and image not in found:
            by_size[Frame.of(image)].append(image)
    batches = [group[start : start + _BATCH] for group in by_size.values() for start in range(0, len(group), _BATCH)]

    def detect(batch: list[Path]) -> dict[Path, Found]:
        return dict(zip(batch, detector.detect(batch, [names[each] for each in batch]), strict=True))

    for new in shared_out(detect, batches, "Detecting", progress=progress, photos=len):
        found |= new
        for image in new.keys() & kept.keys():
            write_json(kept[image], new[image])

    located = []
    for photo in photos:
        objects = {name: tuple(Box(*box) for box in boxes) for name, boxes in found.get(photo.image, {}).items()}
        if photo.labelled:
            located.append(replace(photo, objects={name: objects.get(name, ()) for name in photo.objects}))
        else:
            located.append(replace(photo, objects=objects, checked=frozenset(detector.vocabulary)))
    return located
