"""Writing files so that an interruption never leaves half of one."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
lazy from filelock import FileLock, Timeout

from ictlens.core.errors import InputError
from ictlens.core.processes import from_main, is_main


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file; this adds one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_bytes(path: Path, data: bytes) -> None:
    """Write to a temporary name, then rename."""
    temporary = _beside(path)
    try:
        with naming(path), temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def check_writable(path: Path) -> None:
    """Fail now, not after a long run, if a file cannot be written here."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    try:
        temporary = _beside(path)
        temporary.touch()
        temporary.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Be the only run that writes to a folder. The lock ends with the process, however that ends."""
    if not is_main():  # which holds it for all the run's processes
        yield
        return
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder}: another run is writing here; wait for it, or use another folder") from None
    with lock:
        yield


@contextmanager
def resumable(result: Path) -> Iterator[Path]:
    """A folder beside `result` for work in progress, which stays if the work is interrupted and goes after it."""
    folder = result.with_name(f"{result.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder):
        try:
            yield folder
        except BaseException:
            if all(path.name == ".lock" for path in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)
            raise
    from_main(lambda: shutil.rmtree(folder, ignore_errors=True))


def digest(*parts: Any) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def seed_from(*parts: Any) -> int:
    """A random seed that depends on these JSON values and nothing else."""
    return int(digest(*parts)[:15], 16)


def cache_folder(name: str) -> Path:
    """Where to keep what can be fetched or computed again: under ICTLENS_CACHE, or the user's cache."""
    return Path(os.environ.get("ICTLENS_CACHE") or platformdirs.user_cache_dir("ictlens")) / name


def remember[T](
    folder: Path | None,
    key: Any,
    compute: Callable[[], T],
    *,
    dump: Callable[[T], bytes] = lambda value: json.dumps(value).encode(),
    load: Callable[[bytes], T] = json.loads,
) -> T:
    """`compute()`, kept in `folder` under `key` (as JSON, by default) and read from there the next time."""
    if folder is None:
        return compute()
    path = folder / digest(key)
    if path.exists():
        return load(path.read_bytes())
    value = compute()
    write_bytes(path, dump(value))
    return value
