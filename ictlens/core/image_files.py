"""Finding image files: in a folder, and by the names that data files give them."""

import os
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath

from ictlens.core.errors import InputError

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"})


def image_in(folder: Path, name: str) -> Path:
    """The path that an image's name stands for. The name cannot lead out of the folder."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in name[:2]:
        raise InputError(f"image name {name!r} leads outside the image folder")
    return folder / relative


def find_image(folder: Path, name: str) -> Path:
    """The file that a typed name means: letter case, the encoding of accents and a missing suffix do not matter.

    If there is none, the path that was named comes back, for whoever opens it to report.
    """
    named, found = image_in(folder, name), folder
    if named.is_file():
        return named
    for part in named.relative_to(folder).parts:
        if not (found / part).exists() and found.is_dir():
            matches = _entries(found, found.stat().st_mtime_ns).get(_folded(part), [part])
            if len(matches) > 1:
                raise InputError(f"image name {name!r} could mean any of {', '.join(matches)}")
            part = matches[0]
        found = found / part
    return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


@lru_cache(maxsize=64)
def _entries(folder: Path, modified: int) -> dict[str, list[str]]:
    entries = defaultdict(list)
    for path in sorted(folder.iterdir()):
        for name in (path.name, path.stem) if path.suffix.lower() in SUFFIXES else (path.name,):
            entries[_folded(name)].append(path.name)
    return entries


def images_in(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files in a folder and below it, without hidden ones."""
    root = require_folder(folder)
    found = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]
    if not found:
        raise InputError(f"{folder}: holds no image ({', '.join(sorted(SUFFIXES))})")
    return found


def require_folder(folder: str | os.PathLike[str]) -> Path:
    """`folder` as a path, if it is there."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such folder")
    return Path(folder)
