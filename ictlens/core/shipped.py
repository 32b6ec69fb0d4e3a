"""Fits and results that come with the package. `benchmarks/remake_shipped.sh` makes them."""

import os
from pathlib import Path

SHIPPED = ("smolvlm-256m", "smolvlm-500m")
FOLDER = Path(__file__).parents[1] / "shipped"


def or_shipped(given: str | os.PathLike[str], file: str, *, inside: bool = False) -> Path:
    """The path `given`, or with `inside` the `file` in that folder.

    If no such file exists and `given` is a shipped fit's name, that fit's `file` comes back.
    """
    path, name = Path(given, file) if inside else Path(given), os.fspath(given).lower()
    return FOLDER / name / file if name in SHIPPED and not path.is_file() else path
