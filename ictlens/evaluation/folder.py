"""The folder that an evaluation writes to, and resumes from.

results.json                          a row per benchmark and method
BENCHMARK.csv                         the last run's replies, for a spreadsheet
BENCHMARK.html                        the same beside the photos, for replies that no scorer judges
seconds.json                          how long each took for a photo
settings.json                         what all its answers share
photo-folders.json                    where the photos were, for reports
answers/BENCHMARK/_questions.jsonl    what was asked
answers/BENCHMARK/METHOD.jsonl        a line of settings, then a line per answer

Whether a file is ours is decided in folder_files.py. Here, our own files are compared with the present run.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.files import digest, json_bytes, json_lines
from ictlens.core.lock import exclusive
from ictlens.core.ownership import Kind, first_row
from ictlens.core.processes import is_main
from ictlens.core.provenance import Provenance
from ictlens.core.records import read_json
from ictlens.core.runner import RESUME_REMEDY
from ictlens.engine.prefix import PrefixPath
from ictlens.evaluation.answer_file import AnswerFile, require_same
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
from ictlens.evaluation.photo_folders import record_photo_folders
from ictlens.evaluation.results import Results
from ictlens.evaluation.rows import Row
from ictlens.evaluation.seconds import Seconds, add_seconds
from ictlens.models.identity import format_1_checksum
from ictlens.tasks.base import Item

FORMAT = 2

_FORMAT_1_SIGNATURE = ("weights", "processor", "preprocessing")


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
        self._photos = [item.image for items in benchmarks.values() for item in items]
        self.settings: dict[str, Any] = {}
        self.vouched = True
        """False while the folder is of format 1, whose hash may have missed what this model differs in."""
        self._unwritten: dict[Path, tuple[Kind, bytes]] = {}
        if self.path and benchmarks:
            check_results_folder(self.path, benchmarks)

    @contextmanager
    def held(self, path: PrefixPath, prompt: str | None, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out, and refuse an earlier one's folder unless it had this model and these settings.

        A setting of None, such as no steering, goes with any value.
        """
        now = replace(path.provenance if self.path else path.host.provenance, prompt=prompt)
        kept = {key: value for key, value in {"prompt": prompt, **settings}.items() if value is not None}
        own = {"format": FORMAT, "model": path.host.name, "provenance": now.to_json()}
        self.settings = {**kept, **own}
        self._shared = {"format": FORMAT, "model": path.host.name, "weights": now.exact.get("weights hash")}
        self._shared |= {"prompt": prompt, "seed": settings.get("seed")}
        if self.path is None:
            yield
            return
        file, kind = self.path / "settings.json", settings_kind(self._holds)
        with exclusive(self.path):
            kind.check(file, self._inputs)
            earlier = read_json(file) if file.exists() else {}
            if earlier.get("format", 0) > FORMAT:
                raise InputError(f"{self.path}: was written by a newer ictlens; upgrade it")
            if "provenance" in earlier:
                before = Provenance.from_json(earlier["provenance"])
                before.require(now, f"{self.path}: an earlier run", exact=True, remedy=RESUME_REMEDY)
            elif earlier:
                require_same(file, earlier, _format_1_signature(path))
                self.vouched = _is_ordinary(now)
            require_same(file, earlier, kept)
            kept = {key: value for key, value in earlier.items() if key not in _FORMAT_1_SIGNATURE} | kept
            self._unwritten = {file: (kind, json_bytes({MARK: self._holds, **kept, **own}))}
            yield

    def _under(self, benchmark: str, name: str) -> Path | None:
        return self.path and answers_folder(self.path, benchmark) / name

    def ask(self, benchmark: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Declare a benchmark's questions, which must be the ones that earlier answers are to."""
        if file := self._under(benchmark, QUESTIONS_NAME):
            self._unwritten[file] = QUESTIONS, (data := json_lines(rows))
            if file.exists() and file.read_bytes() != data:
                raise InputError(
                    f"{file}: an earlier run asked other questions, or about other photos; {RESUME_REMEDY}"
                )

    def answer_file(self, benchmark: str, name: str, settings: Mapping[str, Any]) -> AnswerFile:
        """The answers that method `name` has given so far. They must come from the same `settings`.

        On the folder's other benchmarks too, that name must stand for the same method.
        """
        for file in filter(ANSWERS.owns, self.path.glob(f"answers/*/{name}.jsonl")) if self.path else ():
            same = {key: settings[key] for key in ("version", "steering")}
            require_same(file, {"version": 1, **first_row(file)["settings"]}, same)
        return AnswerFile(self._under(benchmark, f"{name}.jsonl"), {**settings, **self._shared}, self._inputs)

    def stored(self, benchmark: str, method: str) -> list[AnswerFile]:
        """A method's answer files as they are: one, one for each sampling seed, or none."""
        paths = (self._under(benchmark, f"{method}{mark}.jsonl") for mark in chain([""], map("#{}".format, count())))
        alone = next(paths)
        found = [alone] if alone and ANSWERS.owns(alone) else takewhile(lambda path: path and ANSWERS.owns(path), paths)
        return list(map(AnswerFile, found))

    def shifts(self) -> dict[str, str | None]:
        """The digest of the shift behind each method that has answers here."""
        files = filter(ANSWERS.owns, self.path.glob("answers/*/*.jsonl")) if self.path else ()
        return {head["method"]: head.get("steering") for head in (first_row(file)["settings"] for file in files)}

    def rows(self) -> list[Row]:
        """The rows that results.json holds."""
        file = self.path and self._checked(RESULTS, "results.json")
        return list(Results.load(file).rows) if file and file.exists() else []

    def begin(self) -> None:
        """Write settings.json and the question records. Nothing is written earlier, so a refusal changes nothing."""
        if not self.vouched:
            raise InputError(
                f"{self.path}: an earlier run, by ictlens 0.2 or before, recorded too little to tell whether it had "
                f"this quantised, adapted or hooked model; ask one of its benchmarks again, or {RESUME_REMEDY}"
            )
        for file, (kind, data) in self._unwritten.items():
            kind.write(file, data)
        if self.path and self._photos:
            record_photo_folders(self.path, self._photos)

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
            merged = {(row["benchmark"], row["method"]): row for row in [*self.rows(), *rows]}
            RESULTS.write(self.path / "results.json", json_bytes(list(merged.values())))

    def write_seconds(self, seconds: Seconds) -> Seconds:
        """Add this run's times to those of earlier runs, and return them all."""
        return add_seconds(self.path, seconds) if self.path else seconds


def _format_1_signature(path: PrefixPath) -> dict[str, Any]:
    """All that format 1 recorded of a model."""
    processor = digest(path.prompter.chat("", 1), path.prompter.processor.image_processor.to_json_string())[:16]
    values = (format_1_checksum(path.model.parts.full), processor, path.prompter.preprocessing)
    return dict(zip(_FORMAT_1_SIGNATURE, values, strict=True))


def _is_ordinary(now: Provenance) -> bool:
    """Whether a model is no more than its floating-point weights, which is all that format 1 hashed."""
    assert now.model
    quantised = any(sketch.precision == "quantised" for sketch in now.model.weights.values())
    return not (quantised or now.model.adapters or now.exact["torch hooks"])
