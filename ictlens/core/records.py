"""Rows of JSON, JSON Lines and CSV files, each knowing where it came from."""

import csv
import io
import json
import math
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError

MAX_BYTES = 2_000_000_000
"""Four times COCO's largest annotation file."""

_IMAGE_COLUMNS = {"photo", "picture", "file", "filename", "file_name", "image_name", "image_file"}
_ANCHORS = {"image", "image_1", "question_id", "image_id", "id"}
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Record:
    """One JSON object, with keys in lower case."""

    fields: dict[str, Any]
    source: str

    @classmethod
    def of(cls, value: Any, source: str) -> Record:
        if not isinstance(value, dict):
            raise InputError(f"{source}: expected a JSON object, found {json.dumps(value)[:40]}")
        return cls({field_name(key): item for key, item in value.items()}, source)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}: {cause}")

    def has(self, *names: str) -> bool:
        return any(self.fields.get(name) not in (None, "") for name in names)

    def get(self, *names: str) -> Any:
        """The value of the first of these fields that has one."""
        for name in names:
            if self.fields.get(name) is not None:
                return self.fields[name]
        if empty := [name for name in names if name in self.fields]:
            raise self.error(f"{empty[0]!r} has no value")
        raise self.error(f"no {' or '.join(map(repr, names))} field (it has {list(self.fields)[:8]})")

    def text(self, *names: str) -> str:
        """A field that must hold some text."""
        value = self.get(*names)
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{names[0]!r} must be text, not {value!r}")
        return value.replace("\xa0", " ").strip()  # pasted text brings no-break spaces, which tokenise otherwise

    def number(self, name: str) -> float:
        """A field that must hold a finite number, perhaps as text."""
        return self.as_number(name, self.get(name))

    def as_number(self, name: str, value: Any) -> float:
        """The same for a value within a field."""
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"{name!r} must be a number, not {value!r}")
        return number

    def id(self, *names: str) -> int | str:
        """An identifier. 7, 7.0 and "7" are the same one."""
        value = self.get(*names)
        text = str(value) if type(value) in (int, float) else self.text(*names)
        whole = re.fullmatch(r"(-?[0-9]+)(\.0*)?", text)
        return int(whole[1]) if whole else text


@lru_cache(maxsize=256)
def field_name(name: str) -> str:
    """A column's or key's name as a `Record` has it: "Question ID" is `question_id`."""
    return "_".join(name.lower().split())


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: a spreadsheet's own format; save it as CSV UTF-8")
    try:
        if (size := Path(path).stat().st_size) > MAX_BYTES:
            raise InputError(f"{path}: {size:,} bytes is over the limit of {MAX_BYTES:,}")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _parse_json(text: str, path: str | os.PathLike[str], first_row: int = 1) -> Any:
    """The JSON value in `text`, which starts at `first_row` of the file."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{path}, row {first_row}: the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        row = first_row + error.lineno - 1
        raise InputError(f"{path}, row {row}: not valid JSON ({error.msg}, column {error.colno})") from error


def read_json(path: str | os.PathLike[str]) -> Any:
    return _parse_json(read_text(path), path)


def _header(cells: list[str]) -> list[str]:
    """Column names. Where there is no `image` column, another word for one stands in."""
    names = list(map(field_name, cells))
    return names if "image" in names else ["image" if name in _IMAGE_COLUMNS else name for name in names]


def _csv_rows(text: str, path: str | os.PathLike[str]) -> list[tuple[int, dict[str, str]]]:
    """The header is the first line with a column that every such file has; it also gives the separator."""
    lines = io.StringIO(text).readlines()
    headers = (
        (start, separator, _header(next(csv.reader([line[:10_000]], delimiter=separator))))
        for start, line in enumerate(lines[:_LINES_ABOVE_HEADER])
        for separator in ",;\t|"
    )
    found = next((each for each in headers if len(each[2]) > 1 and _ANCHORS & set(each[2])), None)
    if found is None:
        raise InputError(f"{path}: neither JSON nor a table with an 'image' or 'question_id' column")
    start, separator, header = found
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise InputError(f"{path}, row {start + 1}: two columns have the same name")
    reader, rows = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True), []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than columns; put quotes round a text with {separator!r} in it")
            if any(cell.strip() for cell in cells):
                rows.append((start + 1 + reader.line_num, dict(zip(header, cells, strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}, row {start + 1 + reader.line_num}: {error}") from error
    return rows


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """The rows of a JSON Lines file, a JSON array or a CSV file. They count from 1; empty lines are passed over."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = list(enumerate(_parse_json(text, path), 1))
    elif text.strip() and not text.lstrip().startswith("{"):
        rows = _csv_rows(text, path)
    else:
        lines = enumerate(text.split("\n"), 1)
        rows = [(row, _parse_json(line, path, row)) for row, line in lines if line.strip()]
    if not rows:
        raise InputError(f"{path}: the file has no rows")
    return [Record.of(value, f"{path}, row {row}") for row, value in rows]
