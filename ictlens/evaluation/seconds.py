"""How long each method took for a photo. Times differ from run to run, so they have a file apart from the results."""

from collections.abc import Mapping
from pathlib import Path

from ictlens.core.files import json_bytes
from ictlens.core.ownership import Kind, json_document

type Seconds = Mapping[tuple[str, str], float]
"""By benchmark and method."""

SECONDS_NAME = "seconds.json"
SECONDS = Kind("a record of times", lambda path: json_document(path)["ictlens"] == "seconds per photo")


def read_seconds(folder: Path) -> Seconds:
    """Those in a results folder; none if it has no record of them."""
    rows = json_document(file)["rows"] if SECONDS.owns(file := folder / SECONDS_NAME) else []
    return {(benchmark, method): seconds for benchmark, method, seconds in rows}


def add_seconds(folder: Path, seconds: Seconds) -> Seconds:
    """Store these in place of earlier ones for the same rows, and return all that the folder then has."""
    merged = {**read_seconds(folder), **{key: float(f"{value:.3g}") for key, value in seconds.items()}}
    rows = [[*key, value] for key, value in merged.items()]
    SECONDS.write(folder / SECONDS_NAME, json_bytes({"ictlens": "seconds per photo", "rows": rows}))
    return merged
