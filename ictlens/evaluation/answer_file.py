"""One method's answers to one benchmark: a line of settings, then a line per answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer, Checked, Window
from ictlens.core.errors import InputError
from ictlens.core.files import json_lines
from ictlens.core.ownership import Inputs
from ictlens.core.records import Record
from ictlens.core.runner import RESUME_REMEDY
from ictlens.core.writing import writing
from ictlens.evaluation.folder_files import ANSWERS
from ictlens.tasks.replies import to_answer

NO_DIGEST = "hooks"
"""Stands in a file's settings for steering that is arbitrary code."""

_OPTIONAL = ("log_prob", "window", "checks", "draft", "encodes")
_ROW_OPENING = b'{"question_id": '
_FORMAT_1_SETTINGS = {"format", "model", "weights", "processor", "preprocessing", "prompt", "seed", "method"}
_FORMAT_1_SETTINGS |= {"decoding", "max_new_tokens", "yes_no", "noise_step", "steering"}


class AnswerFile:
    """Without a path, the answers stay in memory. With `settings`, the stored ones must come from the same."""

    def __init__(self, path: Path | None, settings: Mapping[str, Any] = frozendict(), inputs: Inputs = ()) -> None:
        self.path, self.settings = path, settings
        self._cut_at: int | None = None
        self.answers: dict[int | str, Answer] = {}
        if path is None:
            return
        ANSWERS.check(path, inputs)
        if not path.exists():
            return
        data = path.read_bytes()
        whole, newline, last = data.rpartition(b"\n")
        if newline and last and _ROW_OPENING.startswith(last.rstrip(b"\0")[: len(_ROW_OPENING)]):
            data, self._cut_at = whole, len(whole) + 1  # a killed run's last line, which the next answer replaces
        head, *rows = (_record(path, row, line) for row, line in enumerate(data.splitlines(), 1) if line.strip())
        self.settings = _upgraded(head.get("settings"))
        # The folder's provenance stands for the model. In format 1, the details are among the settings too.
        skipped = ("format", "model", "weights", *(["details"] if self.settings["format"] == 1 else []))
        require_same(path, self.settings, {key: value for key, value in settings.items() if key not in skipped})
        self.answers = {row.get("question_id"): stored_answer(row) for row in rows}

    def add(self, answers: Sequence[tuple[int | str, str, Answer]]) -> None:
        """Append (id, prompt, answer) rows."""
        self.answers |= {key: answer for key, _, answer in answers}
        if self.path is None or not answers:
            return
        if not self.path.exists():
            ANSWERS.write(self.path, json_lines([{"settings": self.settings}]))
        rows = [
            {"question_id": key, "prompt": prompt, "answer": answer.text, "margin": answer.margin} | _optional(answer)
            for key, prompt, answer in answers
        ]
        with writing(self.path), self.path.open("ab") as file:
            if self._cut_at is not None:
                file.truncate(self._cut_at)
                self._cut_at = None
            file.write(json_lines(rows))


def _optional(answer: Answer) -> dict[str, Any]:
    values = {name: getattr(answer, name) for name in _OPTIONAL} | {"checks": tuple(map(asdict, answer.checks))}
    return {name: value for name, value in values.items() if value not in (None, ())}


def stored_answer(row: Record) -> Answer:
    """The answer in a row that `AnswerFile.add` wrote."""
    given: dict[str, Any] = {name: row.fields[name] for name in _OPTIONAL if name in row.fields}
    checks = [Record.of(each, row.source) for each in given.get("checks", ())]
    given["checks"] = tuple(Checked(each.text("name"), each.number("margin"), _window(each)) for each in checks)
    given["window"] = _window(row)
    return replace(to_answer(row), **given)


def _window(row: Record) -> Window | None:
    if (given := row.fields.get("window")) is None:
        return None
    if not (isinstance(given, list) and len(given) == 4):
        raise row.error(f"a window is x0, y0, x1, y1, not {given!r}")
    return tuple(min(1.0, max(0.0, row.as_number("window", each))) for each in given)


def _record(path: Path, row: int, line: bytes) -> Record:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise InputError(f"{path}, row {row}: not an answer that ictlens wrote; remove that line") from error
    return Record.of(value, f"{path}, row {row}")


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a file in format 1, in today's terms."""
    if settings["format"] > 1:
        return settings
    details = {key: value for key, value in settings.items() if key not in _FORMAT_1_SETTINGS and value is not None}
    return {"version": 1, **settings, "decoding": settings["decoding"].replace("vcd=", "rule="), "details": details}


def require_same(path: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on from an earlier run that had another value for one of the settings that both have."""
    for key, value in json.loads(json.dumps(now)).items():
        if earlier.get(key, value) != value:
            raise InputError(f"{path}: an earlier run had {key} {earlier[key]!r}, not {value!r}; {RESUME_REMEDY}")
