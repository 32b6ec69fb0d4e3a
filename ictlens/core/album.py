"""Photos for a page, found by the SHA-256 of their bytes. A file that only has the right name is never shown."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from ictlens.core.image_files import SUFFIXES, images_in
from ictlens.core.images import data_uri, open_image, shrunk

type Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

_SIDE = 360


@dataclass(frozen=True)
class Thumbnail:
    """A small copy of a photo that a page can hold."""

    name: str
    source: str
    """A data URI."""
    width: int
    height: int

    @classmethod
    def of(cls, photo: Path | Image.Image, name: str = "", side: int = _SIDE) -> Thumbnail:
        small = shrunk(open_image(photo), side)
        return cls(name or getattr(photo, "name", ""), data_uri(small), *small.size)


class Album:
    """The photos in some folders.

    Args:
        images: A folder or several that the user gave. They must exist, and are searched to any depth.
        recorded: Folders in which photos once were. They may be gone, and only their own files are looked at.
    """

    def __init__(self, images: Folders = None, recorded: Iterable[Path] = (), *, side: int = _SIDE) -> None:
        given = [images] if isinstance(images, str | os.PathLike) else images or ()
        self._given = [file for folder in given for file in images_in(folder)]
        self._recorded, self._side = list(recorded), side
        self._digests: dict[Path, str | None] = {}
        self._by_digest: dict[str | None, Path] = {}
        self._thumbnails: dict[str, Thumbnail | None] = {}

    def find(self, name: str, digest: str) -> Path | None:
        """The file that has this digest, if any. `name` only says which to try first."""
        for files in (self._by_name.get(name, []), self._unread):
            for file in () if digest in self._by_digest else files:
                if self._digest(file) == digest:
                    break
        return self._by_digest.get(digest)

    def thumbnail(self, name: str, digest: str) -> Thumbnail | None:
        """That file's thumbnail, if it is there."""
        if digest not in self._thumbnails:
            file = self.find(name, digest)
            self._thumbnails[digest] = None if file is None else Thumbnail.of(file, name, self._side)
        return self._thumbnails[digest]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files, found = list(self._given), dict[str, list[Path]]()
        for folder in self._recorded:
            with suppress(OSError, ValueError):
                files += sorted(folder.resolve().iterdir())
        for file in dict.fromkeys(files):
            found.setdefault(file.name, []).append(file)
        return found

    @cached_property
    def _unread(self) -> Iterator[Path]:
        """The search for renamed photos, which goes on from where it last stopped."""
        return (file for files in self._by_name.values() for file in files if file.suffix.lower() in SUFFIXES)

    def _digest(self, path: Path) -> str | None:
        if path not in self._digests:
            self._digests[path] = None
            with suppress(OSError):
                if path.is_file():
                    with path.open("rb") as file:
                        self._digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
            self._by_digest.setdefault(self._digests[path], path)
        return self._digests[path]
