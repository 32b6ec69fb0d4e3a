"""Writing files so that an interruption never leaves half of one."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ictlens.errors import InputError

T = TypeVar("T")


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_bytes(path: Path, data: bytes) -> None:
    """Write to a temporary name, then rename."""
    temporary = _beside(path)
    try:
        with temporary.open("wb") as file:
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


def digest(*parts: Any) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def seed_from(*parts: Any) -> int:
    """A random seed that depends on these JSON values and nothing else."""
    return int(digest(*parts)[:15], 16)


def remember(
    folder: Path | None,
    key: Any,
    compute: Callable[[], T],
    *,
    dump: Callable[[T], bytes],
    load: Callable[[bytes], T],
) -> T:
    """`compute()`, kept in `folder` under `key` and read from there the next time."""
    if folder is None:
        return compute()
    path = folder / digest(key)
    if path.exists():
        return load(path.read_bytes())
    value = compute()
    write_bytes(path, dump(value))
    return value
