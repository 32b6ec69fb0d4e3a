"""One download: resumed where it broke off, retried, and checked before it gets its name."""

import hashlib
import http.client
import shutil
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from ictlens.core.errors import InputError, first_line
from ictlens.core.ownership import Kind, opening
from ictlens.core.writing import WriteError, replacing, writing

_WAITS = (0.0, 0.5, 2.0, 8.0, 30.0)  # seconds before each try
_TIMEOUT = 60
_WORTH_RETRYING = (408, 416, 429)
_CHUNK = 1 << 16

# Nothing in half a photo says who fetched it, so an unfinished download begins with a line that does.
_MARK = b"ictlens download\n"
_UNFINISHED = Kind("an unfinished download", lambda path: opening(path, len(_MARK)) == _MARK)


def check_downloads(folder: Path) -> None:
    """Raise if a foreign file in `folder` has the name of an unfinished download."""
    for part in folder.resolve().glob(".*.download"):
        _UNFINISHED.check(part)


def download(url: str, path: Path, check: Callable[[Path], object]) -> None:
    """Fetch `url` unless `path` is there. `check` raises `InputError` if the bytes are not right."""
    if path.resolve().exists():
        return
    part = path.with_name(f".{path.name}.download")
    _UNFINISHED.check(part)
    for wait in _WAITS:
        time.sleep(wait)
        try:
            _continue(url, part)
            with replacing(path) as whole:
                with part.open("rb") as source, whole.open("wb") as target:
                    source.seek(len(_MARK))
                    shutil.copyfileobj(source, target)
                check(whole)
        except WriteError:
            raise
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
            if error.code == 416:  # what we hold is no start of this file
                part.unlink(missing_ok=True)
            if error.code < 500 and error.code not in _WORTH_RETRYING:
                break
        except (OSError, http.client.HTTPException) as error:
            cause = first_line(error)
        except InputError as error:
            cause = str(error)
            part.unlink()
        else:
            part.unlink()
            return
    raise InputError(f"cannot fetch {url}: {cause}; the same command goes on from here")


def _continue(url: str, part: Path) -> None:
    held = part.stat().st_size - len(_MARK) if part.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
        if not held or response.status != 206:
            _UNFINISHED.write(part, _MARK)
        while chunk := response.read(_CHUNK):
            with writing(part), part.open("ab") as file:
                file.write(chunk)
        if response.length:
            raise ConnectionError(f"the connection closed {response.length} bytes early")


def require_sha256(expected: str, path: Path) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != expected:
            raise InputError("its SHA-256 is not the published one")
