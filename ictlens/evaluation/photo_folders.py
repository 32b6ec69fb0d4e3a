"""Where a results folder's photos were, so that a report can show them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ictlens.core.files import json_bytes
from ictlens.core.ownership import json_document
from ictlens.evaluation.folder_files import MARK, PHOTO_FOLDERS, PHOTO_FOLDERS_NAME


def record_photo_folders(results: Path, photos: Iterable[Path]) -> None:
    """Add these photos' folders to the list in a results folder.

    Each is listed twice: in full, which holds if the results move, and from the results, which holds if both do.
    """
    folders = _listed(results)
    for folder in map(Path.resolve, dict.fromkeys(photo.parent for photo in photos)):
        folders.append(folder.as_posix())
        with suppress(ValueError):  # on another drive
            folders.append(Path(os.path.relpath(folder, results.resolve())).as_posix())
    document = {MARK: "photo folders", "folders": list(dict.fromkeys(folders))}
    PHOTO_FOLDERS.write(results / PHOTO_FOLDERS_NAME, json_bytes(document))


def photo_folders(results: Path) -> list[Path]:
    """The folders that a results folder lists, which may be gone. One from before version 0.4 lists none."""
    return [results / folder for folder in _listed(results)]


def _listed(results: Path) -> list[str]:
    file = results / PHOTO_FOLDERS_NAME
    folders = json_document(file).get("folders") if PHOTO_FOLDERS.owns(file) else None
    return [folder for folder in folders if isinstance(folder, str)] if isinstance(folders, list) else []
