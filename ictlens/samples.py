"""Photos with their objects, and questions about photos."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ictlens.errors import InputError
from ictlens.images import Box, ImageId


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

    def lacks(self, name: str) -> bool:
        """Whether the object is known to be absent."""
        return name in self.checked and name not in self.objects


@dataclass(frozen=True)
class Question:
    """A yes/no question about an image file, with its true answer."""

    id: int | str
    image: Path
    text: str
    label: bool
    benchmark: str = "questions"
    """Questions with the same name here are scored together."""
    source: str = field(default="", repr=False)
    """The file and row that it came from, for error messages."""


@contextmanager
def located(source: str) -> Iterator[None]:
    """Put a file and row in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        if not source:
            raise
        raise InputError(f"{source}: {error}") from error.__cause__


def identify(samples: Iterable[Photo | Question]) -> dict[Path, ImageId]:
    """The id of each sample's image. Raises at the first one that is missing or corrupt."""
    ids: dict[Path, ImageId] = {}
    for sample in samples:
        if sample.image not in ids:
            with located(sample.source):
                ids[sample.image] = ImageId.of(sample.image)
    return ids
