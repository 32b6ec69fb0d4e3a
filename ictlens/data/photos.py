"""Photos with their objects, and checking the image files that data names."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ictlens.core.errors import InputError
from ictlens.core.files import seed_from
from ictlens.core.images import Box, as_boxes
from ictlens.core.photo_ids import ImageId

_DECODERS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Photo:
    """An image file and what is known to be in it."""

    image: Path
    objects: Mapping[str, tuple[Box, ...]] = field(default_factory=dict)
    """Each object that is present, with its boxes on the upright image (none if not located)."""
    checked: frozenset[str] = field(default=frozenset(), repr=False)
    """The objects that were looked for: those not in `objects` are known to be absent."""
    source: str = field(default="", repr=False)
    """The file and row that it came from, for error messages."""

    def __post_init__(self) -> None:
        objects = {name: tuple(as_boxes(boxes) or ()) for name, boxes in self.objects.items()}
        vars(self).update(image=Path(self.image), objects=objects, checked=frozenset(self.checked))

    @property
    def labelled(self) -> bool:
        """Whether anything is known about what is in it."""
        return bool(self.objects or self.checked)

    def lacks(self, name: str) -> bool:
        """Whether the object is known to be absent."""
        return name in self.checked and name not in self.objects


class Pictured(Protocol):
    """Anything about an image file."""

    @property
    def image(self) -> Path: ...
    @property
    def source(self) -> str: ...


@contextmanager
def located(source: str) -> Iterator[None]:
    """Put a file and row in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        if not source:
            raise
        raise InputError(f"{source}: {error}") from error.__cause__


def pick(
    photos: Sequence[Photo], limit: int | None, seed: int, *, keep: Callable[[list[Photo]], list[Photo]] = list
) -> list[Photo]:
    """A random `limit` of the photos, in their order. Which ones depends on their paths and the seed alone.

    `keep` filters a list of photos. It is shown only as many as it takes to reach the limit.
    """
    by_image = {photo.image: photo for photo in photos}
    waiting = sorted(by_image.values(), key=lambda photo: (seed_from(photo.image.name, seed), photo.image))
    chosen: set[Path] = set()
    while some := waiting[: None if limit is None else limit - len(chosen)]:
        chosen.update(photo.image for photo in keep(some))
        del waiting[: len(some)]
    return [photo for photo in photos if photo.image in chosen]


def identify(samples: Iterable[Pictured]) -> dict[Path, ImageId]:
    """The id of each sample's image. Raises at the first one that is missing or corrupt."""
    sources: dict[Path, str] = {}
    for sample in samples:
        sources.setdefault(sample.image, sample.source)

    def one(image: Path) -> ImageId:
        with located(sources[image]):
            return ImageId.of(image)

    with ThreadPoolExecutor(_DECODERS) as pool:  # decoding lets go of the interpreter lock
        return dict(zip(sources, pool.map(one, sources), strict=True))
