"""MME (Fu et al., arXiv 2306.13394): two yes/no questions per image, in fourteen categories."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ictlens.core.answers import Answer, Task, after_thinking
from ictlens.core.errors import InputError
from ictlens.core.image_files import images_in
from ictlens.core.records import Record, read_text
from ictlens.data.hub import hub_rows, is_hub_copy
from ictlens.tasks.base import Metrics, Scorer, Weights
from ictlens.tasks.metric import ACCURACY, Metric
from ictlens.tasks.yesno import Question, YesNoScorer, label_of

PERCEPTION = (
    "existence",
    "count",
    "position",
    "color",
    "posters",
    "celebrity",
    "scene",
    "landmark",
    "artwork",
    "OCR",
)
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
PRESETS = {
    "all": PERCEPTION + COGNITION,
    "paper": (*PERCEPTION[:4], COGNITION[0]),
    "perception": PERCEPTION,
    "cognition": COGNITION,
}
HUB_COPY = "lmms-lab-encoder/MME"


class MMEScorer(YesNoScorer):
    """MME's score is 100 x (accuracy + the share of images with both answers right)."""

    version: ClassVar[int] = 2
    metrics: ClassVar[tuple[Metric, ...]] = (
        Metric("score", better="higher", headline=True, decimals=1),
        ACCURACY,
        Metric("accuracy_plus", "acc+", scale=100, better="higher"),
    )

    @staticmethod
    def parse(text: str) -> bool | None:
        """MME's own rule: yes, or else no, anywhere in the first four characters after any `<think>` block."""
        start = after_thinking(text).lower()[:4]
        return True if "yes" in start else False if "no" in start else None

    def __init__(self, items: Sequence[Question], answers: Sequence[Answer]) -> None:
        super().__init__(items, answers)
        require_pairs(items)
        missed = {item.image for item, right in zip(items, self.right, strict=True) if not right}
        self._both = np.array([item.image not in missed for item in items])

    def weighted(self, weights: Weights) -> Metrics:
        metrics, both = super().weighted(weights), weights @ self._both / weights.sum(1)
        return {"score": 100 * (metrics["accuracy"] + both), "accuracy_plus": both, **metrics}


@dataclass(frozen=True)
class MMEQuestion(Question):
    task: ClassVar[Task] = replace(Question.task, noise_step=500)
    scorer: ClassVar[type[Scorer]] = MMEScorer

    @classmethod
    def check(cls, items: Sequence[Question]) -> None:
        require_pairs(items)


def require_pairs(items: Sequence[Question]) -> None:
    counts = Counter((item.benchmark, item.image) for item in items)
    for item in items:
        if (count := counts[item.benchmark, item.image]) != 2:
            raise InputError(f"{item.source}: MME needs two questions per image, but {item.image.name} has {count}")


def load_mme(source: str | os.PathLike[str] = HUB_COPY, *, categories: str | Iterable[str] = "all") -> list[Question]:
    """MME's questions, from its folder or its hub copy. Each category is a benchmark, named like `mme-color`.

    `categories` is a list, or `all`, `paper` (the five in the ICT paper), `perception` or `cognition`. `all`
    takes whichever categories are there.
    """
    known = {name.lower(): name for name in PRESETS["all"]}
    names = PRESETS.get(categories, categories.split(",")) if isinstance(categories, str) else list(categories)
    if unknown := [name for name in names if name.strip().lower() not in known]:
        raise InputError(f"unknown MME category {unknown[0]!r}; choose from {', '.join([*PRESETS, *known.values()])}")
    wanted = [name.strip().lower() for name in names]

    found: defaultdict[str, list[tuple[Path, Record]]] = defaultdict(list)
    if not is_hub_copy(source):
        for folder in Path(source).iterdir():
            if folder.is_dir() and folder.name.lower() in wanted:
                found[folder.name.lower()] = _read_category(folder)
    else:
        for image, row in hub_rows(source, lambda row: row.text("question_id"), split="test"):
            found[row.text("category").lower()].append((image, row))
    missing = [name for name in wanted if not found[name]]
    if missing and (categories != "all" or missing == wanted):
        raise InputError(f"{source}: has no MME category {known[missing[0]]!r}")
    questions: list[Question] = [
        MMEQuestion(
            number,
            image,
            row.text("question"),
            label_of(row),
            benchmark=f"mme-{known[name]}",
            source=row.source,
        )
        for name in wanted
        for number, (image, row) in enumerate(found[name], 1)
    ]
    require_pairs(questions)
    return questions


def _read_category(folder: Path) -> list[tuple[Path, Record]]:
    """Text files lie beside their images, or in questions_answers_YN/ beside images/."""
    images = {image.stem: image for image in images_in(folder)}
    rows = []
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() != ".txt" or file.name.startswith("."):
            continue
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if not line.strip():
                continue
            question, tab, answer = line.strip().rpartition("\t")
            row = Record({"question": question, "answer": answer}, f"{file}, row {number}")
            if not tab:
                raise row.error("expected a question, a tab, and Yes or No")
            if file.stem not in images:
                raise row.error(f"no image named {file.stem} is under {folder}")
            rows.append((images[file.stem], row))
    return rows
