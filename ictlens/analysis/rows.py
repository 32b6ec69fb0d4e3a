"""The prompts that `collect` takes, and telling whether two lists of them are the same."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.images import ImageLike, open_image, pixel_digest
from ictlens.data.photos import Photo
from ictlens.tasks.base import Item
from ictlens.tasks.yesno import check_prompt


class Row(NamedTuple):
    """One prompt, and its place in the list."""

    number: int
    prompt: str
    image: ImageLike = None
    reply: str = ""


def numbered(rows: Iterable[Any], prompt: str) -> list[Row]:
    """Rows of any of the kinds that `collect` takes. `prompt` names the instruction that follows a `Question`."""
    check_prompt(prompt)
    return [_as_row(number, row, prompt) for number, row in enumerate([rows] if isinstance(rows, str) else rows)]


def _as_row(number: int, row: Any, instruction: str) -> Row:
    if isinstance(row, Item):
        row = (row.prompt(instruction), row.image)
    elif isinstance(row, Mapping):
        row = (row.get("prompt", row.get("text", row.get("question"))), row.get("image"), row.get("reply") or "")
    row = (row,) if isinstance(row, str) else row
    if not (isinstance(row, tuple | list) and 1 <= len(row) <= 3 and isinstance(row[0], str)):
        raise InputError(f"row {number} is not a question, a prompt, (prompt, image), (prompt, image, reply) or a dict")
    made = Row(number, *row)
    image = made.image.image if isinstance(made.image, Photo) else made.image
    return made._replace(image=Path(image) if isinstance(image, str | os.PathLike) else image)


def photo_digests(rows: Sequence[Row]) -> list[str | None]:
    """A hash of each row's image: of a file's bytes, or else of its pixels. None where there is no image."""
    keys = [row.image if isinstance(row.image, Path) else id(row.image) for row in rows]
    digests = {key: _digest(row.image) for key, row in dict(zip(keys, rows, strict=True)).items()}
    return [digests[key] for key in keys]


def _digest(image: ImageLike) -> str | None:
    if not isinstance(image, Path):
        return None if image is None else pixel_digest(open_image(image))
    if not image.is_file():
        raise InputError(f"image {image} does not exist")
    with image.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(rows: Sequence[Row], photos: Sequence[str | None], names: Iterable[str], at: str) -> str:
    """A hash of all that a call of `collect` asked for."""
    return digest(at, list(names), [(row.prompt, photos[row.number], row.reply) for row in rows])[:16]
