"""Which files ictlens may replace: its own, of the kind that it is about to write, and never an input."""

import json
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ictlens.core import shipped
from ictlens.core.errors import InputError
from ictlens.core.writing import WriteError, check_folder, write_bytes, writing

type Inputs = Iterable[str | os.PathLike[str] | None]
"""The files that a run reads. None, and names that are no file (a hub id), are passed over."""

_LARGEST_DOCUMENT = 100_000_000  # bytes; also the limit that safetensors sets for its header


@dataclass(frozen=True)
class Kind:
    """A kind of file that ictlens writes. Call `check` before the long run, and `write` after it."""

    name: str
    """As it reads in "... is not a steering file"."""
    recognise: Callable[[Path], object]
    """Whether an existing file is ours and of this kind. It may trip over a foreign file, which counts as no."""

    def owns(self, path: Path) -> bool:
        """Whether `path` is a file of this kind."""
        try:
            return path.is_file() and bool(self.recognise(path))
        except OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError:
            return False

    def check(self, path: Path, inputs: Inputs = ()) -> None:
        """Raise an `InputError` unless `path` can be written, and is free or of this kind. Nothing changes on disk."""
        with writing(path):
            target = path.resolve()  # "absent/../mine" does not exist, yet writing there would hit "mine"
            if any(_same(folder, shipped.FOLDER) for folder in target.parents):
                raise InputError(f"{path}: lies among the fits that ship with ictlens; write elsewhere")
            check_folder(path.parent if target.parent == path.parent.resolve() else target.parent)
            try:
                mode = target.lstat().st_mode
            except FileNotFoundError:
                return
        if stat.S_ISDIR(mode):
            raise WriteError(f"{path}: is a folder, where a file is needed; move it, or give a file's name")
        if given := next((each for each in inputs if each and _same(target, each)), None):
            raise InputError(f"{path}: writing here would overwrite an input ({given}); write elsewhere")
        if not self.owns(target):
            raise InputError(
                f"{path}: is not {self.name} that ictlens wrote, so it is left as it is; move it, or write elsewhere"
            )
        if not os.access(target, os.W_OK):
            raise WriteError(f"{path}: is read-only; make it writable, or write elsewhere")

    def write(self, path: Path, data: bytes, inputs: Inputs = ()) -> None:
        """Check again, since a file may have come during the run, then write `data` whole."""
        self.check(path, inputs)
        write_bytes(path, data)


def _same(one: Path, other: str | os.PathLike[str]) -> bool:
    """By device and inode, which see through links, `..` and a disk that ignores letter case."""
    try:
        return one.samefile(other)
    except OSError, ValueError:
        return False


def opening(path: Path, size: int) -> bytes:
    """A file's first `size` bytes."""
    with path.open("rb") as file:
        return file.read(size)


def json_document(path: Path) -> Any:
    """A JSON file's value. A huge file raises `ValueError` without being read to its end."""
    return json.loads(opening(path, _LARGEST_DOCUMENT))


def first_row(path: Path) -> Any:
    """The value on a JSON Lines file's first line."""
    with path.open("rb") as file:
        return json.loads(file.readline(_LARGEST_DOCUMENT))


def safetensors_header(path: Path) -> Any:
    """A safetensors file's table of tensors, with its metadata under `__metadata__`. It needs no torch."""
    size = int.from_bytes(opening(path, 8), "little")
    if size > _LARGEST_DOCUMENT:
        raise ValueError("not a safetensors file")
    return json.loads(opening(path, 8 + size)[8:])


def safetensors_kind(name: str, key: str) -> Kind:
    """Safetensors files whose metadata has `key`."""
    return Kind(name, lambda path: key in safetensors_header(path)["__metadata__"])


def exactly(name: str, data: bytes) -> Kind:
    """Files that hold these bytes and no others."""
    return Kind(name, lambda path: opening(path, len(data) + 1) == data)
