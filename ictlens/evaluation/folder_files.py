"""The files of a results folder, and how to tell each from a file of the user's with the same name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.lock import LOCK, LOCK_NAME
from ictlens.core.ownership import Inputs, Kind, first_row, json_document, opening
from ictlens.core.page import page_kind
from ictlens.core.processes import is_main
from ictlens.evaluation.seconds import SECONDS, SECONDS_NAME
from ictlens.tasks.base import Item

QUESTIONS_NAME = "_questions.jsonl"
PHOTO_FOLDERS_NAME = "photo-folders.json"
MARK = "ictlens"
"""The key in settings.json that says what the folder holds: "results" or "reproduction"."""

_UNMARKED = {"results": "prompt", "reproduction": "detector"}  # the key that tells them apart in 0.1.0 and 0.2.0
_SHEET_OPENING = '\ufeff"question_id","image","text",'.encode()


def settings_kind(holds: str) -> Kind:
    """The settings.json of a folder that holds "results" or a "reproduction"."""

    def recognise(path: Path) -> bool:
        settings = json_document(path)
        if MARK in settings:
            return settings[MARK] == holds and "format" in settings
        return settings["format"] == 1 and settings.keys() >= {"weights", "processor", "seed", _UNMARKED[holds]}

    return Kind(f"the settings of a {holds} folder", recognise)


def _is_results(path: Path) -> bool:
    rows = json_document(path)
    shaped = bool(rows) and all(row.keys() >= {"benchmark", "method", "n"} for row in rows)
    return shaped and settings_kind("results").owns(path.with_name("settings.json"))


def _is_answers(path: Path) -> bool:
    head = first_row(path)
    return list(head) == ["settings"] and head["settings"].keys() >= {"format", "method"}


def _is_sheet(path: Path) -> bool:
    was_asked = QUESTIONS.owns(answers_folder(path.parent, path.stem) / QUESTIONS_NAME)
    return was_asked and opening(path, len(_SHEET_OPENING)) == _SHEET_OPENING


RESULTS = Kind("a table of results", _is_results)
QUESTIONS = Kind("a record of questions", lambda path: first_row(path).keys() >= {"question_id", "image", "sha256"})
ANSWERS = Kind("an answer file", _is_answers)
PHOTO_FOLDERS = Kind("a list of photo folders", lambda path: json_document(path)[MARK] == "photo folders")
SHEET = Kind("a sheet of replies", _is_sheet)
REPLIES_PAGE = page_kind("a page of replies", ".*: the replies side by side")


def file_name(benchmark: str) -> str:
    return re.sub(r"[^\w-]+", "_", benchmark)


def answers_folder(folder: Path, benchmark: str) -> Path:
    return folder / "answers" / file_name(benchmark)


def inputs_of(benchmarks: Mapping[str, Sequence[Item]]) -> set[str | Path]:
    """The images of these items, and the files that they were read from."""
    items = [item for items in benchmarks.values() for item in items]
    return {*(item.image for item in items), *(re.sub(r", (\w+ )?row \d+$", "", item.source) for item in items)}


def check_results_folder(
    folder: Path, benchmarks: Mapping[str, Sequence[Item]], *, methods: Iterable[str] = (), inputs: Inputs = ()
) -> None:
    """Raise if scoring these benchmarks into `folder` would harm a file. It needs no model and changes nothing.

    `methods` are names, or patterns such as `alpha=*`. `inputs` are files besides the items' own.
    """
    if not is_main():
        return
    inputs, patterns, names = [*inputs, *inputs_of(benchmarks)], [name.lower() for name in methods], set[str]()
    settings_kind("results").check(folder / "settings.json", inputs)
    RESULTS.check(folder / "results.json", inputs)
    PHOTO_FOLDERS.check(folder / PHOTO_FOLDERS_NAME, inputs)
    SECONDS.check(folder / SECONDS_NAME, inputs)
    LOCK.check(folder / LOCK_NAME, inputs)
    for benchmark, items in benchmarks.items():
        name, answers = file_name(benchmark), answers_folder(folder, benchmark)
        if name.casefold() in names:  # many disks ignore letter case
            raise InputError(f"two benchmarks would share {answers}; rename one")
        names.add(name.casefold())
        QUESTIONS.check(answers / QUESTIONS_NAME, inputs)
        SHEET.check(folder / f"{name}.csv", inputs)
        if not items[0].scorer.headline:
            REPLIES_PAGE.check(folder / f"{name}.html", inputs)
        for file in sorted(answers.resolve().glob("*.jsonl")):
            method = file.stem.partition("#")[0].lower()
            if file.name != QUESTIONS_NAME and any(fnmatchcase(method, pattern) for pattern in patterns):
                ANSWERS.check(answers / file.name, inputs)
