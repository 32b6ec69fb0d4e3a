"""Finding image files: in a folder, and by the names that data files give them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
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


def existing_images(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """The file of each name that means exactly one file in the folder."""
    found = {}
    for name in names:
        with suppress(InputError, OSError):
            if (path := find_image(folder, name)).is_file():
                found[name] = path
    return found


def images_near(file: Path, names: Collection[str], folder: Path | None = None) -> dict[str, Path]:
    """The images that a data file names, as far as they are in `images/` beside it, in its own folder or in `folder`.

    A name that is in several of these is taken from the one that has the most of the names, or else the first.
    """
    places = [file.parent / "images", file.parent, *([folder] if folder else [])]
    found = sorted((existing_images(place, names) for place in places), key=len, reverse=True)
    return {name: path for each in reversed(found) for name, path in each.items()}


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
