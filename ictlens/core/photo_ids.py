"""Telling whether two image files are the same photo."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ictlens.core.images import Frame, is_lossless, open_image, opened
from ictlens.core.pictures import Pictures, signature


@dataclass(frozen=True)
class ImageId:
    """An image file's name, the SHA-256 of its bytes, and a signature of what it shows.

    Equal ids are one file. Whether two files are one photo is for `PhotoSet` to say.
    """

    name: str
    digest: str
    picture: str | None = field(default=None, compare=False, repr=False)
    """None if the picture is not known, as in a fit that was saved without it."""

    @classmethod
    def of(cls, path: Path) -> ImageId:
        """Decodes the whole file too, so that a corrupt one is found here and not hours later."""
        with opened(path, path) as image:
            orientation, lossless = Frame.of_image(image).orientation, is_lossless(image)
            upright = open_image(image)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path.name, digest, signature(upright, orientation=orientation, lossless=lossless))


def coco_id(name: str) -> int | None:
    """The id in a COCO file name, which is the same in the 2014 and 2017 releases.

    >>> coco_id("COCO_val2014_000000003845.jpg"), coco_id("000000003845.jpg"), coco_id("3845.jpg")
    (3845, 3845, None)
    """
    match = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(0\d{11})\.\w+", name, re.IGNORECASE)
    return int(match[1]) if match else None


def image_key(image: str | Path) -> int | str:
    """The COCO id in a file's name, or else that name: all there is to go by where no picture can be opened."""
    name = Path(image).name
    return coco_id(name) or name


class PhotoSet:
    """Some photos. `photo in photos` also finds the same photo in another file.

    Two files are one photo if they have the same bytes. Otherwise their pictures decide, whatever their names: a copy
    in another format or size, or with its EXIF turn applied or dropped, is the same photo. Only if a picture is
    not known does the COCO id in their names decide.
    """

    def __init__(self, photos: Iterable[ImageId] = ()) -> None:
        files: dict[ImageId, ImageId] = {}
        for photo in photos:
            if photo.picture or photo not in files:
                files[photo] = photo
        self._photos = tuple(files.values())
        self._pictures = Pictures([photo.picture for photo in self._photos])
        self._by_digest, self._by_coco_id = defaultdict[str, list[int]](list), defaultdict[int | None, list[int]](list)
        for place, photo in enumerate(self._photos):
            self._by_digest[photo.digest].append(place)
            if (number := coco_id(photo.name)) is not None:
                self._by_coco_id[number].append(place)

    def matches(self, photo: ImageId) -> list[ImageId]:
        """The files here that are this photo, in the order in which they were given."""
        namesakes = self._by_coco_id.get(coco_id(photo.name), [])
        places = {place for place in namesakes if not (photo.picture and self._photos[place].picture)}
        places.update(self._by_digest.get(photo.digest, []), self._pictures.like(photo.picture or ""))
        return [self._photos[place] for place in sorted(places)]

    def __contains__(self, photo: ImageId) -> bool:
        return bool(self.matches(photo))

    def __iter__(self) -> Iterator[ImageId]:
        return iter(self._photos)

    def __len__(self) -> int:
        return len(self._photos)
