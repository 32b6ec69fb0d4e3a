"""Where a fit's photos were on this machine, so that a page can show them.

The record is in the user's cache and not in the fit, so a fit that is shared gives away no path.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ictlens.core.files import cache_folder, digest, write_json
from ictlens.core.ownership import json_document
from ictlens.core.photo_ids import ImageId


def record_folders(photos: Iterable[ImageId], files: Iterable[Path]) -> None:
    """Note the folders of these photos' files. If the cache cannot be written, nothing is noted."""
    folders = [str(folder.resolve()) for folder in dict.fromkeys(file.parent for file in files)]
    with suppress(OSError):
        write_json(_record(photos), {"folders": folders})


def recorded_folders(photos: Iterable[ImageId]) -> list[Path]:
    """The folders that were last noted for just these photos. They may be gone."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(map(Path, json_document(_record(photos))["folders"]))
    return []


def _record(photos: Iterable[ImageId]) -> Path:
    return cache_folder("photo-folders") / f"{digest(sorted(photo.digest for photo in photos))}.json"
