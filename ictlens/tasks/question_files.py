"""What all question files share: ids, and images in a folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from ictlens.core.image_files import find_image, images_near
from ictlens.core.photo_ids import PhotoSet, image_key
from ictlens.core.records import Record, read_records
from ictlens.data.photos import Photo, identify, located, pick

_IMAGE = ("image", "image_1")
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
    name = row.text(*_IMAGE)
    with located(row.source):
        return find_image(folder, name)


def without_images_of(
    question_files: Iterable[Path],
    photos: Iterable[Photo],
    folder: Path | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
) -> list[Photo]:
    """The photos that none of these files asks about; with a `limit`, those of them that `pick` takes.

    A question's image is looked for beside its file, in `images/` there and in `folder`. If it is found, its picture
    is left out under any name. If not, photos with its file name or COCO id are. No more photos are opened than
    the limit needs.
    """
    found: list[Photo] = []
    named: set[int | str] = set()
    for file in question_files:
        sources = {row.text(*_IMAGE): row.source for row in read_records(file)}
        paths = images_near(Path(file), sources, folder)
        found += [Photo(path, source=sources[name]) for name, path in paths.items()]
        named.update(image_key(name.replace("\\", "/")) for name in sources.keys() - paths.keys())
    asked = PhotoSet(identify(found).values())

    def unasked(some: list[Photo]) -> list[Photo]:
        some = [photo for photo in some if image_key(photo.image) not in named]
        if not asked:
            return some
        ids = identify(some)
        return [photo for photo in some if ids[photo.image] not in asked]

    return pick(list(photos), limit, seed, keep=unasked)
