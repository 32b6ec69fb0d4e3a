"""Where objects are: the protocol for detectors, and running one over photos with a cache on disk."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from ictlens.core.errors import InputError
from ictlens.core.files import cache_folder, digest, write_json
from ictlens.core.image_files import existing_images, images_near
from ictlens.core.images import Box, Frame
from ictlens.core.photo_ids import ImageId, PhotoSet, image_key
from ictlens.core.processes import from_main, shared_out
from ictlens.data.coco import BoxesOn, Size, annotated_frame, check_boxes_on, conventions, read_coco, with_upright_boxes
from ictlens.data.photos import Photo, located

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"

type Found = Mapping[str, Sequence[Box]]
"""The boxes of each object that was found, the surest object first."""

_BATCH = 4
_CACHE_VERSION = 2  # raise it when a change here or in a detector changes boxes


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
    """A COCO instances file as a detector. `boxes_on` is as in `load_coco`.

    An image takes the entry with its file name or COCO id, and among several the one with its folders too. If the
    annotated photo lies beside the file or in `images/` there, the image must show the same picture.
    """

    key: str | None = None

    def __init__(self, instances: str | os.PathLike[str], *, boxes_on: BoxesOn | None = None) -> None:
        check_boxes_on(boxes_on)
        self.name, self._file, self._boxes_on = Path(instances).name, Path(instances), boxes_on
        rows = read_coco(instances)
        self._rows = defaultdict[int | str, list[tuple[Photo, Size]]](list)
        for photo, size in rows:
            path = Path(photo.image.as_posix().replace("\\", "/"))
            self._rows[image_key(path)].append((replace(photo, image=path), size))
        self._sizes = {photo.image.as_posix(): size for each in self._rows.values() for photo, size in each}
        self._originals = images_near(self._file, self._sizes)
        self._told: dict[Path, set[BoxesOn]] = {}
        self.vocabulary: Sequence[str] = sorted(rows[0][0].checked) if rows else []

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        return [only(wanted, self._objects(image)) for image, wanted in zip(images, names, strict=True)]

    def _objects(self, image: Path) -> Found:
        photo, size = self._entry(image)
        original = self._originals.get(photo.image.as_posix(), image)
        with located(photo.source):
            frame = annotated_frame(image, size)
            if not original.samefile(image) and ImageId.of(image) not in PhotoSet([ImageId.of(original)]):
                raise InputError(
                    f"its boxes belong to {original}, and {image} is another picture of the same name; "
                    f"give that picture's own annotations, or a detector"
                )
        folder = image.parents[max(_shared_folders(photo.image, image), 0)]
        told = partial(self._conventions, folder)
        return with_upright_boxes(replace(photo, image=image), size, frame, self._boxes_on, told).objects

    def _entry(self, image: Path) -> tuple[Photo, Size]:
        if not (rows := self._rows.get(image_key(image))):
            raise InputError(f"{self._file}: has no entry for image {image.name}")
        shared = [_shared_folders(photo.image, image) for photo, _ in rows]
        if shared.count(max(shared)) > 1:
            raise InputError(
                f"{self._file}: image {image} could be any of {', '.join(str(photo.image) for photo, _ in rows)}; "
                f"keep the photos in the folders that the file names"
            )
        return rows[shared.index(max(shared))]

    def _conventions(self, folder: Path) -> set[BoxesOn]:
        """What all the file's photos tell, also those that nobody asks about, so that no batch changes a box."""
        if folder not in self._told:
            frames = []
            for name, path in (self._originals | existing_images(folder, self._sizes)).items():
                with suppress(InputError):
                    frames.append((Frame.of(path), self._sizes[name]))
            self._told[folder] = conventions(frames)
        return self._told[folder]


def _shared_folders(named: Path, image: Path) -> int:
    """How many folders an entry's name has if the image lies in them all, and otherwise -1."""
    folders = named.parent.parts
    return len(folders) if image.parts[-1 - len(folders) : -1] == folders else -1


def locate(
    photos: Sequence[Photo], detector: Detector, ids: Mapping[Path, ImageId], *, progress: bool = False
) -> list[Photo]:
    """The photos with the detector's boxes in place of their own.

    An object that is known to be there stays even if it gets no box. A photo about which nothing is known
    takes the objects that are found in it, and the rest of the detector's vocabulary counts as absent.
    Boxes are kept in the cache folder, if it can be written.
    """
    names = {photo.image: list(photo.objects if photo.labelled else detector.vocabulary) for photo in photos}
    kept = {
        image: cache_folder("boxes") / f"{digest(_CACHE_VERSION, detector.key, ids[image].digest, names[image])}.json"
        for image in names
        if detector.key
    }
    found = from_main(lambda: {image: boxes for image, file in kept.items() if (boxes := _recall(file)) is not None})
    # A detector may stack the images of a batch, so only equal sizes share one.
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
            _keep(kept[image], new[image])

    boxed = []
    for photo in photos:
        objects = {name: tuple(Box(*box) for box in boxes) for name, boxes in found.get(photo.image, {}).items()}
        if photo.labelled:
            boxed.append(replace(photo, objects={name: objects.get(name, ()) for name in photo.objects}))
        else:
            boxed.append(replace(photo, objects=objects, checked=frozenset(detector.vocabulary)))
    return boxed


def _keep(file: Path, found: Found) -> None:
    """Store boxes with a checksum. They can be found again, so a folder that cannot be written is no error."""
    boxes = [[name, [list(map(float, box)) for box in each]] for name, each in found.items()]
    with suppress(OSError):
        write_json(file, {"boxes": boxes, "checksum": digest(file.name, boxes)})


def _recall(file: Path) -> Found | None:
    """The boxes that `_keep` stored; None if the file is missing, unreadable or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(file.read_bytes())
        if stored["checksum"] == digest(file.name, stored["boxes"]):
            return dict(stored["boxes"])
    return None
