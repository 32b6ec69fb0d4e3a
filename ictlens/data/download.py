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

_WAITS = (0.0, 0.5, 2.0, 8.0, 30.0)  # seconds before each try
_TIMEOUT = 60
_WORTH_RETRYING = (408, 416, 429)


def download(url: str, path: Path, check: Callable[[Path], object]) -> None:
    """Fetch `url` unless `path` is there. `check` raises `InputError` if the bytes are not right."""
    if path.exists():
        return
    part = path.with_name(f".{path.name}.part")
    part.parent.mkdir(parents=True, exist_ok=True)
    for wait in _WAITS:
        time.sleep(wait)
        try:
            _continue(url, part)
            check(part)
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
            if error.code == 416:  # what we hold is no start of this file
                part.unlink()
            if error.code < 500 and error.code not in _WORTH_RETRYING:
                break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            cause = first_line(error)
        except InputError as error:
            cause = str(error)
            part.unlink()
        else:
            part.replace(path)
            return
    raise InputError(f"cannot fetch {url}: {cause}; the same command goes on from here")


def _continue(url: str, part: Path) -> None:
    held = part.stat().st_size if part.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
        with part.open("ab" if response.status == 206 else "wb") as file:
            shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError(f"the connection closed {response.length} bytes early")


def require_sha256(expected: str, path: Path) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != expected:
            raise InputError("its SHA-256 is not the published one")
