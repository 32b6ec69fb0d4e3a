"""Files that ictlens keeps for itself, named by digests: its cache, and the checkpoints of unfinished work."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from ictlens.core.lock import LOCK, LOCK_NAME, exclusive
from ictlens.core.ownership import Kind, first_row, opening, safetensors_header, safetensors_kind
from ictlens.core.processes import from_main, is_main
from ictlens.core.writing import TEMPORARY, check_folder, write_bytes

_DIGEST = re.compile(r"[0-9a-f]{64}(\.[\w.]+)?")
_MARK = b"ictlens checkpoint\n"
_UNMARKED = (b'[[["', b'{"plain": [')  # how 0.2.0's tuning answers and timings begin; its activations are safetensors


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file in the cache or another folder of ictlens's own. It replaces whatever is there."""
    write_bytes(path, json_bytes(value))


def digest(*parts: Any) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def seed_from(*parts: Any) -> int:
    """A random seed that depends on these JSON values and nothing else."""
    return int(digest(*parts)[:15], 16)


def cache_folder(name: str) -> Path:
    """Where to keep what can be fetched or computed again: under ICTLENS_CACHE, or the user's cache."""
    return Path(os.environ.get("ICTLENS_CACHE") or platformdirs.user_cache_dir("ictlens")) / name


ROWS = safetensors_kind("a file of activations", "ictlens.rows")
ROW_LOG = Kind("a record of activations", lambda path: first_row(path)["ictlens"] == "activations")


def _is_checkpoint(path: Path) -> bool:
    if not _DIGEST.fullmatch(path.name):
        return False
    if opening(path, len(_MARK)).startswith((_MARK, *_UNMARKED)) or ROWS.owns(path) or ROW_LOG.owns(path):
        return True
    return any(name.startswith(("image.", "object.")) for name in safetensors_header(path))


_CHECKPOINT = Kind("a checkpoint", _is_checkpoint)
_HALF_WRITTEN = Kind("a checkpoint", lambda path: path.match(TEMPORARY) and opening(path, len(_MARK)) in (_MARK, b""))


def is_remembered(folder: Path | None, key: Any) -> bool:
    """Whether `remember` would read this key's value back, and not compute it."""
    return folder is not None and _CHECKPOINT.owns(folder.resolve() / digest(key))


def remember[T](folder: Path | None, key: Any, compute: Callable[[], T]) -> T:
    """`compute()`, kept in `folder` as JSON under `key`, and read from there the next time."""
    if folder is None:
        return compute()
    path = folder.resolve() / digest(key)
    if is_remembered(folder, key):
        return json.loads(path.read_bytes().removeprefix(_MARK))
    _CHECKPOINT.check(path)
    value = compute()
    _CHECKPOINT.write(path, _MARK + json.dumps(value).encode())
    return value


def check_checkpoints(folder: Path) -> None:
    """Raise now if `remember` could not use `folder`: it is not writable, or a foreign file has a digest's name."""
    check_folder(folder)
    for path in folder.resolve().glob("*"):
        if _DIGEST.fullmatch(path.name):
            _CHECKPOINT.check(path)


def check_resumable(result: Path) -> Path:
    """The folder that `resumable(result)` would use. Raises if it could not, and changes nothing on disk."""
    folder = result.with_name(f"{result.name}.partial")
    if is_main():
        check_checkpoints(folder)
        LOCK.check(folder / LOCK_NAME)
    return folder


@contextmanager
def resumable(result: Path) -> Iterator[Path]:
    """A locked folder beside `result` for `remember`. Its checkpoints stay if the block fails, and go if it succeeds.

    Any other file in the folder stays, and the folder with it.
    """
    folder = check_resumable(result)
    with exclusive(folder):
        yield folder
        from_main(lambda: _clear(folder))


def _clear(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if _CHECKPOINT.owns(path) or _HALF_WRITTEN.owns(path):
            with suppress(OSError):
                path.unlink()
    if [path.name for path in folder.iterdir()] == [LOCK_NAME]:
        with suppress(OSError):
            (folder / LOCK_NAME).unlink()
            folder.rmdir()
