"""Telling whether two image files are the same photo."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ictlens.core.images import open_image


@dataclass(frozen=True)
class ImageId:
    """An image file's name and the SHA-256 of its bytes."""

    name: str
    digest: str

    @classmethod
    def of(cls, path: Path) -> ImageId:
        """Decodes the whole file too, so that a corrupt one is found here and not hours later."""
        open_image(path)
        with path.open("rb") as file:
            return cls(path.name, hashlib.file_digest(file, "sha256").hexdigest())

    @property
    def keys(self) -> frozenset[str]:
        """Two files that share a key are one photo: the same bytes, or the same COCO id."""
        number = coco_id(self.name)
        return frozenset({self.digest} if number is None else {self.digest, f"coco:{number}"})


def coco_id(name: str) -> int | None:
    """The id in a COCO file name, which is the same in the 2014 and 2017 releases.

    >>> coco_id("COCO_val2014_000000003845.jpg"), coco_id("000000003845.jpg"), coco_id("3845.jpg")
    (3845, 3845, None)
    """
    match = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(0\d{11})\.\w+", name, re.IGNORECASE)
    return int(match[1]) if match else None


def image_key(image: str | Path) -> int | str:
    """What matches a photo between data files: the COCO id in its file name, or else that name."""
    name = Path(image).name
    return coco_id(name) or name


class PhotoSet:
    """Some photos. `photo in photos` also finds the same photo in another file."""

    def __init__(self, photos: Iterable[ImageId] = ()) -> None:
        self._photos = tuple(dict.fromkeys(photos))
        self._keys = {key for photo in self._photos for key in photo.keys}

    def __contains__(self, photo: ImageId) -> bool:
        return bool(photo.keys & self._keys)

    def __iter__(self) -> Iterator[ImageId]:
        return iter(self._photos)
