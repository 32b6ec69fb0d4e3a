"""Keeping two runs from writing to one folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout

from ictlens.core.errors import InputError
from ictlens.core.ownership import exactly
from ictlens.core.processes import is_main
from ictlens.core.writing import writing

LOCK_NAME = ".lock"
LOCK = exactly("a lock file", b"")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Be the only run that writes to `folder`. The lock ends with the process, however that ends.

    The lock file and folders that were made for it go again if they are empty, so a refused run leaves no trace.
    """
    if not is_main():  # the main process holds the lock for all of them
        yield
        return
    file = folder / LOCK_NAME
    LOCK.check(file)
    new = [path for path in (file, *file.parents) if not path.resolve().exists()]
    with writing(file):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(file).acquire(timeout=0)
        except Timeout:
            raise InputError(f"{folder}: another run is writing here; wait for it, or use another folder") from None
    try:
        with lock:
            try:
                yield
            finally:
                if file in new:  # while it is held, or the next run could lock a file that is about to go
                    with suppress(OSError):
                        file.unlink()
    finally:
        for made in new:
            with suppress(OSError):
                made.rmdir()
