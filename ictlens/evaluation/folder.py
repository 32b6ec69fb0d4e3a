"""The folder that an evaluation writes to, and resumes from.

results.json                          a row per benchmark and method
BENCHMARK.csv                         the last run's replies, for a spreadsheet
BENCHMARK.html                        the same beside the photos, for replies that no scorer judges
settings.json                         what all its answers share
answers/BENCHMARK/_questions.jsonl    what was asked
answers/BENCHMARK/METHOD.jsonl        a line of settings, then a line per answer

Whether a file is ours is decided in folder_files.py. Here, our own files are compared with the present run.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.files import json_bytes, json_lines
from ictlens.core.lock import exclusive
from ictlens.core.ownership import Inputs, Kind
from ictlens.core.processes import is_main
from ictlens.core.records import Record, read_json
from ictlens.core.writing import writing
from ictlens.evaluation.folder_files import (
    ANSWERS,
    MARK,
    QUESTIONS,
    QUESTIONS_NAME,
    REPLIES_PAGE,
    RESULTS,
    SHEET,
    answers_folder,
    check_results_folder,
    file_name,
    inputs_of,
    settings_kind,
)
from ictlens.tasks.answer_files import to_answer
from ictlens.tasks.base import Item

FORMAT = 1

_REMEDY = "write to another folder, or delete this one"
_ROW_OPENING = b'{"question_id": '


class AnswerFile:
    """One method's answers to one benchmark. Without a path they stay in memory."""

    def __init__(self, path: Path | None, settings: Mapping[str, Any], inputs: Inputs = ()) -> None:
        self._path, self._settings = path, settings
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
        _require_same(path, head.get("settings"), settings)
        self.answers = {row.get("question_id"): to_answer(row) for row in rows}

    def add(self, answers: Sequence[tuple[int | str, str, Answer]]) -> None:
        """Append (id, prompt, answer) rows."""
        self.answers |= {key: answer for key, _, answer in answers}
        if self._path is None or not answers:
            return
        if not self._path.exists():
            ANSWERS.write(self._path, json_lines([{"settings": self._settings}]))
        rows = [
            {"question_id": key, "prompt": prompt, "answer": answer.text, "margin": answer.margin}
            for key, prompt, answer in answers
        ]
        with writing(self._path), self._path.open("ab") as file:
            if self._cut_at is not None:
                file.truncate(self._cut_at)
                self._cut_at = None
            file.write(json_lines(rows))


def _record(path: Path, row: int, line: bytes) -> Record:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise InputError(f"{path}, row {row}: not an answer that ictlens wrote; remove that line") from error
    return Record.of(value, f"{path}, row {row}")


class Folder:
    """Refuses to harm a file that is not its own, and to mix a run with an earlier one of other settings.

    Without a path it keeps nothing, and of several processes only the main one touches it.
    """

    def __init__(
        self, path: Path | None, benchmarks: Mapping[str, Sequence[Item]] = frozendict(), *, holds: str = "results"
    ) -> None:
        """`benchmarks` are those that will be scored into it. A "reproduction" keeps only its settings here."""
        self.path, self._holds = path if is_main() else None, holds
        self._inputs = inputs_of(benchmarks) if self.path else set()
        self._settings: dict[str, Any] = {}
        self._unwritten: dict[Path, tuple[Kind, bytes]] = {}
        if self.path and benchmarks:
            check_results_folder(self.path, benchmarks)

    @contextmanager
    def held(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out. A setting of None, such as no steering, goes with any value."""
        self._settings = {"format": FORMAT, **settings}
        if self.path is None:
            yield
            return
        file, kind = self.path / "settings.json", settings_kind(self._holds)
        with exclusive(self.path):
            kind.check(file, self._inputs)
            kept = {key: value for key, value in self._settings.items() if value is not None}
            if file.exists():
                earlier = read_json(file)
                _require_same(file, {key: earlier.get(key, kept[key]) for key in kept}, kept)
                kept = earlier | kept
            self._unwritten = {file: (kind, json.dumps({MARK: self._holds, **kept}, indent=1).encode())}
            yield

    def _under(self, benchmark: str, name: str) -> Path | None:
        return self.path and answers_folder(self.path, benchmark) / name

    def ask(self, benchmark: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Declare a benchmark's questions, which must be the ones that earlier answers are to."""
        if file := self._under(benchmark, QUESTIONS_NAME):
            self._unwritten[file] = QUESTIONS, (data := json_lines(rows))
            if file.exists() and file.read_bytes() != data:
                raise InputError(f"{file}: an earlier run asked other questions, or about other photos; {_REMEDY}")

    def answer_file(self, benchmark: str, name: str, settings: Mapping[str, Any]) -> AnswerFile:
        """The answers that method `name` has given so far. They must come from the same `settings`."""
        shared = {key: value for key, value in self._settings.items() if key != "steering"}
        return AnswerFile(self._under(benchmark, f"{name}.jsonl"), {**shared, **settings}, self._inputs)

    def begin(self) -> None:
        """Write what was declared. Until now a refusal has left the folder as it was."""
        for file, (kind, data) in self._unwritten.items():
            kind.write(file, data)

    def sheet(self, benchmark: str) -> Path:
        """Where a benchmark's CSV file goes, checked again because a file may have come during the run."""
        return self._checked(SHEET, f"{file_name(benchmark)}.csv")

    def page(self, benchmark: str) -> Path:
        """The same for its page of replies."""
        return self._checked(REPLIES_PAGE, f"{file_name(benchmark)}.html")

    def _checked(self, kind: Kind, name: str) -> Path:
        assert self.path
        kind.check(self.path / name, self._inputs)
        return self.path / name

    def write_results(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows to results.json. Earlier rows for other benchmarks or methods stay."""
        if self.path:
            file = self._checked(RESULTS, "results.json")
            earlier = read_json(file) if file.exists() else []
            merged = {(row["benchmark"], row["method"]): row for row in [*earlier, *rows]}
            RESULTS.write(file, json_bytes(list(merged.values())))


def _require_same(path: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key, value in json.loads(json.dumps(now)).items():
        # The weights identify the model, so it may be renamed or moved between runs.
        if key != "model" and earlier.get(key) != value:
            raise InputError(f"{path}: an earlier run had {key} {earlier.get(key)!r}, not {value!r}; {_REMEDY}")
