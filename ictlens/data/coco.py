"""Photos and boxes from a COCO instances file."""

import os
from dataclasses import replace
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.image_files import find_image, require_folder
from ictlens.core.images import Box, Frame
from ictlens.core.photo_ids import image_key
from ictlens.core.records import Record, read_json
from ictlens.data.photos import Photo, located

_SLACK = 2.0  # pixels by which rounding may push a box over the edge


def load_coco(instances: str | os.PathLike[str], images: str | os.PathLike[str]) -> list[Photo]:
    """The photos of a COCO `instances.json`, each with its objects and their boxes.

    Every image must be in the folder `images`. COCO's boxes refer to the stored pixels, so they are turned
    with the photo where EXIF turns it. Photos with no object are kept here; `ICT.fit` skips and counts them.
    """
    folder = require_folder(images)
    return [place(photo, size, folder) for photo, size in read_coco(instances)]


def read_coco(instances: str | os.PathLike[str]) -> list[tuple[Photo, tuple[float, float]]]:
    """Each photo as annotated, with the width and height that the file gives. No image is opened."""
    root = Record.of(read_json(instances), str(instances))
    names = {key: row.text("name") for key, row in _by_id(root, "categories").items()}
    rows = _by_id(root, "images")
    sizes = {key: (row.number("width"), row.number("height")) for key, row in rows.items()}
    objects: dict[int | str, dict[str, tuple[Box, ...]]] = {key: {} for key in rows}
    for row in _section(root, "annotations"):
        image, category = row.id("image_id"), row.id("category_id")
        if image not in rows:
            raise row.error(f"image_id {image!r} is not among the file's images")
        if category not in names:
            raise row.error(f"category_id {category!r} is not among the file's categories")
        found = objects[image]
        found[names[category]] = found.get(names[category], ()) + _boxes(row, *sizes[image])
    checked = frozenset(names.values())
    return [
        (Photo(Path(row.text("file_name")), objects[key], checked, row.source), sizes[key]) for key, row in rows.items()
    ]


def read_captions(captions: str | os.PathLike[str]) -> list[tuple[int | str, str]]:
    """Each reference caption of a COCO captions file, after its photo's `image_key`."""
    root = Record.of(read_json(captions), str(captions))
    keys = {key: image_key(row.text("file_name")) for key, row in _by_id(root, "images").items()}
    return [(keys.get(row.id("image_id"), ""), row.text("caption")) for row in _section(root, "annotations")]


def place(photo: Photo, size: tuple[float, float], folder: Path) -> Photo:
    """An annotated photo, tied to its file in `folder`."""
    with located(photo.source):
        path = find_image(folder, photo.image.as_posix())
        frame = Frame.of(path)
        if size == (frame.width, frame.height):
            objects = {name: tuple(map(frame.upright, boxes)) for name, boxes in photo.objects.items()}
            return replace(photo, image=path, objects=objects)
        if frame.orientation >= 5 and size == (frame.height, frame.width):  # annotated after turning
            return replace(photo, image=path)
        raise InputError(
            f"image {path} is {frame.width} x {frame.height}, "
            f"but its boxes were drawn on one of {size[0]:g} x {size[1]:g}"
        )


def _section(root: Record, name: str) -> list[Record]:
    rows = root.get(name)
    if not isinstance(rows, list):
        raise root.error(f"{name!r} must be a list")
    return [Record.of(row, f"{root.source}, {name} row {number}") for number, row in enumerate(rows, 1)]


def _by_id(root: Record, name: str) -> dict[int | str, Record]:
    rows: dict[int | str, Record] = {}
    for row in _section(root, name):
        if rows.setdefault(row.id("id"), row).fields != row.fields:
            raise row.error(f"id {row.id('id')!r} is used twice")
    return rows


def _boxes(row: Record, width: float, height: float) -> tuple[Box, ...]:
    """The annotation's box, or none if it has no area (COCO itself has a few such)."""
    bbox = row.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise row.error(f"bbox must be [x, y, width, height], not {bbox!r}")
    x, y, w, h = (row.as_number("bbox", value) for value in bbox)
    if w < 0 or h < 0:
        raise row.error(f"box {bbox} has a negative width or height")
    if min(x, y) < -_SLACK or x + w > width + _SLACK or y + h > height + _SLACK:
        raise row.error(f"box {bbox} lies outside image {row.id('image_id')} ({width:g} x {height:g})")
    box = Box(max(x, 0), max(y, 0), min(x + w, width), min(y + h, height))
    return (box,) if box.x1 > box.x0 and box.y1 > box.y0 else ()
