"""Fits and results that come with the package. `benchmarks/remake_shipped.sh` makes them."""

import os
from pathlib import Path

SHIPPED = ("smolvlm-256m", "smolvlm-500m")


def or_shipped(given: str | os.PathLike[str], file: str, *, inside: bool = False) -> Path:
    """The path `given`, or `file` `inside` it. If there is none, a shipped fit's name stands for its `file`."""
    path, name = Path(given, file) if inside else Path(given), os.fspath(given).lower()
    return Path(__file__).parents[1] / "shipped" / name / file if name in SHIPPED and not path.is_file() else path
