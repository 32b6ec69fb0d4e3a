"""Multiple-choice questions, put and read as in MMMU (Yue et al., arXiv 2311.16502)."""

import ast
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, ClassVar

import numpy as np

from ictlens.core.answers import Answer, Task
from ictlens.core.image_files import require_folder
from ictlens.core.records import Record
from ictlens.data.hub import hub_rows
from ictlens.tasks.base import Item, Metrics, Scorer, Weights
from ictlens.tasks.choice_replies import parse_choice
from ictlens.tasks.metric import ACCURACY, PARSED, Metric
from ictlens.tasks.question_files import image_of, unique_rows

_INSTRUCTION = "Answer with the option's letter from the given choices directly."


class ChoiceScorer(Scorer):
    """A reply that picks no option is wrong."""

    version: ClassVar[int] = 2
    metrics: ClassVar[tuple[Metric, ...]] = (ACCURACY, PARSED)

    def __init__(self, items: Sequence[Choice], answers: Sequence[Answer]) -> None:
        super().__init__(items, answers)
        picked = [parse_choice(answer.text, item.options) for item, answer in zip(items, answers, strict=True)]
        self._right = np.array([letter == item.answer for item, letter in zip(items, picked, strict=True)])
        self._parsed = np.array([letter is not None for letter in picked])

    def weighted(self, weights: Weights) -> Metrics:
        return {
            "accuracy": weights @ self._right / weights.sum(1),
            "parsed": weights @ self._parsed / weights.sum(1),
        }


@dataclass(frozen=True)
class Choice(Item):
    """A question with options, and the right one's letter."""

    task: ClassVar[Task] = Task(max_new_tokens=128)
    scorer: ClassVar[type[Scorer]] = ChoiceScorer

    options: tuple[str, ...]
    answer: str

    def prompt(self, instruction: str) -> str:
        options = "".join(
            f"({letter}) {option}\n" for letter, option in zip(ascii_uppercase, self.options, strict=False)
        )
        return f"{self.text}\n\n{options}\n{_INSTRUCTION}"

    def row(self, image: str) -> dict[str, Any]:
        return {**super().row(image), "options": self.options, "answer": self.answer}


def load_choices(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> list[Choice]:
    """From a file with `image`, `question`, `options` (a list) and `answer` (a letter) in each row."""
    folder = require_folder(images)
    rows = {key: row for key, row in unique_rows(questions).items() if not _is_open(row)}
    return [to_choice(key, row, image_of(row, folder), Path(questions).stem) for key, row in rows.items()]


def load_mmmu(subject: str, *, source: str | os.PathLike[str] = "MMMU/MMMU", split: str = "validation") -> list[Choice]:
    """One subject of MMMU's hub copy: its multiple-choice questions, each with its first image."""
    rows = hub_rows(source, lambda row: str(row.id("id")), column="image_1", name=subject, split=split)
    return [to_choice(row.id("id"), row, image, f"mmmu-{subject}") for image, row in rows if not _is_open(row)]


def _is_open(row: Record) -> bool:
    return row.fields.get("question_type") == "open"


def to_choice(key: int | str, row: Record, image: Path, benchmark: str) -> Choice:
    options = row.get("options")
    if isinstance(options, str):  # MMMU stores the text of a Python list
        with suppress(ValueError, SyntaxError):
            options = ast.literal_eval(options)
    if not isinstance(options, list) or not 2 <= len(options) <= len(ascii_uppercase):
        raise row.error(f'options must be a list of 2 to 26, like ["a cat", "a dog"], not {options!r}')
    answer, letters = row.text("answer", "label").strip("().").upper(), ascii_uppercase[: len(options)]
    if answer not in list(letters):
        raise row.error(f"the answer must be a letter from A to {letters[-1]}, not {answer!r}")
    text = row.text("question", "text")
    return Choice(key, image, text, tuple(map(str, options)), answer, benchmark=benchmark, source=row.source)
