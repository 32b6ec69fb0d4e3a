"""What all question files share: ids, and images in a folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from ictlens.core.image_files import find_image
from ictlens.core.photo_ids import image_key
from ictlens.core.records import Record, read_records
from ictlens.data.photos import Photo, located

_ID = ("question_id", "id")


def id_of(row: Record) -> int | str:
    return row.id(*_ID)


def unique_rows(questions: str | os.PathLike[str]) -> dict[int | str, Record]:
    """The rows of a question file by id. If no row has one, they are numbered from 1."""
    records = read_records(questions)
    if not any(row.has(*_ID) for row in records):
        return dict(enumerate(records, 1))
    rows: dict[int | str, Record] = {}
    for row in records:
        if (first := rows.setdefault(id_of(row), row)) is not row:
            raise row.error(f"question_id {id_of(row)!r} is already used in {first.source}")
    return rows


def image_of(row: Record, folder: Path) -> Path:
    name = row.text("image", "image_1")
    with located(row.source):
        return find_image(folder, name)


def without_images_of(question_files: Iterable[Path], photos: Iterable[Photo]) -> list[Photo]:
    """The photos that none of these files asks about, under the same file name or the same COCO id."""
    named = {image_key(row.text("image")) for file in question_files for row in read_records(file)}
    return [photo for photo in photos if image_key(photo.image) not in named]
