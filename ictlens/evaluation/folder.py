"""The folder that an evaluation writes to, and resumes from.

results.json                          a row per benchmark and method
BENCHMARK.csv                         the last run's replies, for a spreadsheet
settings.json                         what all its answers share
answers/BENCHMARK/_questions.jsonl    what was asked
answers/BENCHMARK/METHOD.jsonl        a line of settings, then a line per answer
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.files import check_writable, exclusive, json_lines, naming, write_bytes, write_json
from ictlens.core.processes import is_main
from ictlens.core.records import read_json, read_records
from ictlens.tasks.answer_files import to_answer

FORMAT = 1

_REMEDY = "write to another folder, or delete this one"


class AnswerFile:
    """One method's answers to one benchmark. Without a path they stay in memory."""

    def __init__(self, path: Path | None, settings: Mapping[str, Any]) -> None:
        self._path, self._settings = path, settings
        self.answers: dict[int | str, Answer] = {}
        if path is None or not path.exists():
            return
        data = path.read_bytes()
        if not data.endswith(b"\n"):  # a killed run's last line
            write_bytes(path, data[: data.rfind(b"\n") + 1])
        head, *rows = read_records(path)
        _require_same(path, head.get("settings"), settings)
        self.answers = {row.get("question_id"): to_answer(row) for row in rows}

    def add(self, answers: Sequence[tuple[int | str, str, Answer]]) -> None:
        """Append (id, prompt, answer) rows."""
        self.answers |= {key: answer for key, _, answer in answers}
        if self._path is None or not answers:
            return
        if not self._path.exists():
            write_bytes(self._path, json_lines([{"settings": self._settings}]))
        rows = [
            {"question_id": key, "prompt": prompt, "answer": answer.text, "margin": answer.margin}
            for key, prompt, answer in answers
        ]
        with naming(self._path), self._path.open("ab") as file:
            file.write(json_lines(rows))


class Folder:
    """Refuses to mix a run with what an earlier one of other settings left.

    Without a path it keeps nothing, and of several processes only the main one touches it.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path if is_main() else None
        self._settings: dict[str, Any] = {}
        self._unwritten: dict[Path, bytes] = {}

    @contextmanager
    def held(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out. A setting of None, such as no steering, goes with any value."""
        self._settings = {"format": FORMAT, **settings}
        if self.path is None:
            yield
            return
        check_writable(self.path / "results.json")
        with exclusive(self.path):
            file, kept = (
                self.path / "settings.json",
                {k: v for k, v in self._settings.items() if v is not None},
            )
            if file.exists():
                earlier = read_json(file)
                _require_same(file, {key: earlier.get(key, kept[key]) for key in kept}, kept)
                kept = earlier | kept
            elif (self.path / "results.json").exists():
                raise InputError(f"{self.path}: holds a results.json that ictlens did not write; {_REMEDY}")
            self._unwritten = {file: json.dumps(kept, indent=1).encode()}
            yield

    def _under(self, benchmark: str, name: str) -> Path | None:
        return self.path and self.path / "answers" / file_name(benchmark) / name

    def ask(self, benchmark: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Declare a benchmark's questions, which must be the ones that earlier answers are to."""
        if file := self._under(benchmark, "_questions.jsonl"):
            if self._unwritten.setdefault(file, json_lines(rows)) != json_lines(rows):
                raise InputError(f"two benchmarks would share {file.parent}; rename one")
            if file.exists() and file.read_bytes() != self._unwritten[file]:
                raise InputError(f"{file}: an earlier run asked other questions, or about other photos; {_REMEDY}")

    def answer_file(self, benchmark: str, name: str, settings: Mapping[str, Any]) -> AnswerFile:
        shared = {key: value for key, value in self._settings.items() if key != "steering"}
        return AnswerFile(self._under(benchmark, f"{name}.jsonl"), {**shared, **settings})

    def begin(self) -> None:
        """Write what was declared. Until now a refusal has left the folder as it was."""
        for file, data in self._unwritten.items():
            write_bytes(file, data)

    def write_results(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows to results.json. Earlier rows for other benchmarks or methods stay."""
        if self.path:
            file = self.path / "results.json"
            earlier = read_json(file) if file.exists() else []
            write_json(file, list({(row["benchmark"], row["method"]): row for row in [*earlier, *rows]}.values()))


def file_name(benchmark: str) -> str:
    return re.sub(r"[^\w-]+", "_", benchmark)


def _require_same(path: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key, value in json.loads(json.dumps(now)).items():
        # The weights identify the model, so it may be renamed or moved between runs.
        if key != "model" and earlier.get(key) != value:
            raise InputError(f"{path}: an earlier run had {key} {earlier.get(key)!r}, not {value!r}; {_REMEDY}")
