"""Photos and boxes from a COCO instances file."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

from ictlens.core.errors import InputError
from ictlens.core.image_files import find_image, require_folder
from ictlens.core.images import Box, Frame
from ictlens.core.photo_ids import image_key
from ictlens.core.records import Record, read_json
from ictlens.data.photos import Photo, located

type BoxesOn = Literal["upright", "stored"]
"""What boxes were drawn on: the photo as viewers show it, or its pixels before EXIF turns them."""

type Size = tuple[float, float]

_SLACK = 2.0  # pixels by which rounding may push a box over the edge


def load_coco(
    instances: str | os.PathLike[str], images: str | os.PathLike[str], *, boxes_on: BoxesOn | None = None
) -> list[Photo]:
    """The photos of a COCO `instances.json`, each with its objects and their boxes on the upright photo.

    Every image must be in the folder `images`. Photos with no object are kept here; `ICT.fit` skips and counts them.

    Where EXIF turns a photo, the width and height in the file tell whether its boxes were drawn on the "upright"
    photo or on its "stored" pixels. For a half turn, a mirroring or a square photo they cannot. Such a photo
    follows `boxes_on`, or else the file's other turned photos; if they do not settle it, it is refused.
    """
    check_boxes_on(boxes_on)
    folder, rows = require_folder(images), read_coco(instances)
    files = [_file(photo, size, folder) for photo, size in rows]
    told = cache(lambda: conventions((frame, size) for (_, frame), (_, size) in zip(files, rows, strict=True)))
    return [
        with_upright_boxes(replace(photo, image=path), size, frame, boxes_on, told)
        for (photo, size), (path, frame) in zip(rows, files, strict=True)
    ]


def read_coco(instances: str | os.PathLike[str]) -> list[tuple[Photo, Size]]:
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
    keys: dict[int | str, int | str] = {}
    names: dict[int | str, str] = {}
    for number, row in _by_id(root, "images").items():
        name = row.text("file_name")
        keys[number] = image_key(name)
        if (first := names.setdefault(keys[number], name)) != name:
            raise row.error(f"{first} and {name} share a name or COCO id, so their captions would be mixed; rename one")
    return [(keys.get(row.id("image_id"), ""), row.text("caption")) for row in _section(root, "annotations")]


def place(photo: Photo, size: Size, folder: Path) -> Photo:
    """An annotated photo tied to its file in `folder`, with its objects but no boxes, for callers that need none."""
    return replace(photo, image=_file(photo, size, folder)[0], objects=dict.fromkeys(photo.objects, ()))


def check_boxes_on(boxes_on: str | None) -> None:
    if boxes_on not in ("upright", "stored", None):
        raise InputError(f"boxes_on={boxes_on!r} (--boxes-on); choose 'upright' or 'stored'")


def conventions(photos: Iterable[tuple[Frame, Size]]) -> set[BoxesOn]:
    """What the boxes of these photos were drawn on, as far as their annotated sizes tell."""
    return {ways[0] for frame, size in photos if len(ways := _ways(frame, size)) == 1}


def with_upright_boxes(
    photo: Photo, size: Size, frame: Frame, boxes_on: BoxesOn | None, told: Callable[[], set[BoxesOn]]
) -> Photo:
    """The photo with its boxes on the upright image. `told()` gives its file's `conventions`, if they are needed."""
    turned = replace(photo, objects={name: tuple(map(frame.upright, boxes)) for name, boxes in photo.objects.items()})
    ways = set(_ways(frame, size))
    if len(ways) > 1 and turned != photo:
        ways = {boxes_on} if boxes_on else told()
        if len(ways) != 1:
            others = "were annotated both ways" if ways else "do not tell"
            with located(photo.source):
                raise InputError(
                    f"EXIF turns image {photo.image} (orientation {frame.orientation}), and its size cannot tell "
                    f"whether its boxes were drawn before or after the turn; the file's other photos {others}. Pass "
                    f"boxes_on='upright' (--boxes-on upright) if they were drawn on the photo as viewers show it, or "
                    f"boxes_on='stored' (--boxes-on stored) if on its unturned pixels, as COCO's own were"
                )
    return turned if ways == {"stored"} else photo


def annotated_frame(image: Path, size: Size) -> Frame:
    """An image file's frame, which must have the annotated size, stored or upright."""
    frame = Frame.of(image)
    if not _ways(frame, size):
        raise InputError(
            f"image {image} is {frame.width} x {frame.height}, "
            f"but its boxes were drawn on one of {size[0]:g} x {size[1]:g}"
        )
    return frame


def _ways(frame: Frame, size: Size) -> list[BoxesOn]:
    """The forms of the image that have the annotated size."""
    sizes: dict[BoxesOn, Size] = {"stored": (frame.width, frame.height), "upright": frame.upright_size}
    return [way for way in sizes if sizes[way] == size]


def _file(photo: Photo, size: Size, folder: Path) -> tuple[Path, Frame]:
    with located(photo.source):
        path = find_image(folder, photo.image.as_posix())
        return path, annotated_frame(path, size)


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
