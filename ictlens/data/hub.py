"""Benchmarks' copies on the Hugging Face hub, whose images come inside the rows."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy import datasets

from ictlens.core.errors import InputError, loading
from ictlens.core.files import cache_folder, write_bytes
from ictlens.core.records import Record


def is_hub_copy(source: str | os.PathLike[str]) -> bool:
    """Whether this is a hub id or a clone of a data set's repository, and not a folder of images."""
    return not Path(source).is_dir() or any(Path(source).rglob("*.parquet"))


def raw_rows(
    source: str | os.PathLike[str], *, column: str = "image", **options: Any
) -> Iterator[tuple[bytes, Record]]:
    """Each row of a data set with its image file's bytes. `options` go to `datasets.load_dataset`."""
    with loading(os.fspath(source)):
        # A local clone is streamed: the library would cache it by its folder's name, whatever is in it.
        data = datasets.load_dataset(os.fspath(source), **{"streaming": Path(source).is_dir(), **options})
        for name, feature in data.features.items():
            if isinstance(feature, datasets.Image):
                data = data.cast_column(name, datasets.Image(decode=False))
        for number, fields in enumerate(data, 1):
            row = Record.of(fields, f"{source}, row {number}")
            yield row.get(column)["bytes"] or Path(row.get(column)["path"]).read_bytes(), row


def hub_rows(
    source: str | os.PathLike[str], called: Callable[[Record], str], **options: Any
) -> Iterator[tuple[Path, Record]]:
    """Each row with its image as a file in ictlens's cache. `called(row)` names the file, which keeps its COCO id."""
    for data, row in raw_rows(source, **options):
        file = Path(called(row).replace("\\", "/")).with_suffix(".png" if data.startswith(b"\x89PNG") else ".jpg").name
        path = cache_folder("images") / hashlib.sha256(data).hexdigest()[:24] / file
        try:
            if not path.is_file() or path.read_bytes() != data:
                write_bytes(path, data)
        except OSError as error:
            raise InputError(
                f"the images of {source} are kept in {cache_folder('images')}, which cannot be written "
                f"({error.strerror}); set ICTLENS_CACHE to a folder that can"
            ) from error
        yield path, row
