"""Writing a file whole or not at all. Whose file it replaces is for `ownership.Kind` to check."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ictlens.core.errors import InputError

TEMPORARY = ".ictlens-*.tmp"
"""The names of temporary files, which a killed run may leave."""

_FULL = "free some space there, then run the same command again"
_REMEDIES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.ENOTDIR: "a file stands where a folder is needed, so move it or write elsewhere",
    errno.ENAMETOOLONG: "choose a shorter name",
}


class WriteError(InputError, OSError):
    """A path that cannot be written."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that names `path` and the remedy."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "write to a folder in which you may write")
        raise WriteError(f"{path}: cannot be written ({error.strerror or error}); {remedy}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty temporary file that takes `path`'s place if the block succeeds. A symbolic link stays a link."""
    with writing(path):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(TEMPORARY.replace("*", uuid.uuid4().hex))
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Write to a temporary name, then rename. At a path that a user chose, call `Kind.write` instead."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def check_folder(folder: Path) -> None:
    """Raise unless files can be made in `folder`, which need not exist yet. Nothing is left on disk."""
    with writing(folder):
        target = folder.resolve()
        nearest = next(each for each in (target, *target.parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise WriteError(f"{nearest}: is a file, where a folder is needed; move it, or write elsewhere")
        tempfile.TemporaryFile(dir=nearest).close()
