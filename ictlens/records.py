"""Rows of JSON and JSON Lines files, each knowing where it came from."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ictlens.errors import InputError


@dataclass(frozen=True)
class Record:
    """One JSON object, with keys in lower case."""

    fields: dict[str, Any]
    source: str

    @classmethod
    def of(cls, value: Any, source: str) -> "Record":
        if not isinstance(value, dict):
            raise InputError(f"{source}: expected a JSON object, found {json.dumps(value)[:40]}")
        return cls({key.strip().lower(): item for key, item in value.items()}, source)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}: {cause}")

    def get(self, *names: str) -> Any:
        """The value of the first of these fields that has one."""
        for name in names:
            if self.fields.get(name) is not None:
                return self.fields[name]
        raise self.error(f"no {' or '.join(map(repr, names))} field (it has {list(self.fields)[:8]})")

    def text(self, *names: str) -> str:
        """A field that must hold some text."""
        value = self.get(*names)
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{names[0]!r} must be text, not {value!r}")
        return value.strip()

    def id(self, *names: str) -> int | str:
        """An identifier. 7, 7.0 and "7" are the same one."""
        value = self.get(*names)
        if isinstance(value, float) and value.is_integer():
            return int(value)
        if isinstance(value, int) and not isinstance(value, bool):
            return value
        text = self.text(*names)
        return int(text) if text.isdecimal() else text


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def parse_json(text: str, path: str | os.PathLike[str], first_row: int = 1) -> Any:
    """The JSON value in `text`, which starts at `first_row` of the file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        row = first_row + error.lineno - 1
        raise InputError(f"{path}, row {row}: not valid JSON ({error.msg}, column {error.colno})") from error


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """The objects in a JSON Lines file or a JSON array. Rows count from 1; empty lines are passed over."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = list(enumerate(parse_json(text, path), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        rows = [(row, parse_json(line, path, row)) for row, line in lines if line.strip()]
    if not rows:
        raise InputError(f"{path}: the file has no rows")
    return [Record.of(value, f"{path}, row {row}") for row, value in rows]
