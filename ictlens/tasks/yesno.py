"""Yes/no questions: how they are put, how replies are read, and POPE's metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from ictlens.core.answers import Answer, Task, has_thinking, parse_answer
from ictlens.core.errors import InputError
from ictlens.core.records import Record
from ictlens.tasks.base import Item, Metrics, Scorer, Weights
from ictlens.tasks.metric import ACCURACY, PARSED, Metric

PROMPTS = {
    "yes-no": " Please answer yes or no.",
    "llava": "\nAnswer the question using a single word or phrase.",
    "vcd": " Please answer this question with one word.",
    "ict-release": "Please answer this question in one word.",
    "none": "",
}
"""What follows a question, by name."""

_LABELS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)


def check_prompt(prompt: str) -> None:
    if prompt not in PROMPTS:
        raise InputError(f"unknown prompt {prompt!r}; choose from {', '.join(PROMPTS)}")


def as_label(value: Any) -> bool | None:
    """True or False if a value is a bare label, such as "Yes", "n" or 1; else None."""
    return _LABELS.get(str(value).strip().rstrip(".").lower())


def label_of(row: Record) -> bool:
    """A row's true answer."""
    label = as_label(row.get("label", "answer"))
    if label is None:
        raise row.error(f"the label must be yes or no, not {row.get('label', 'answer')!r}")
    return label


class YesNoScorer(Scorer):
    """POPE's metrics, with yes as the positive class.

    A reply that is neither yes nor no counts as the wrong one of the two: a miss where the truth is yes, and a
    false alarm where it is no. `yes_ratio` is the share of replies that do say yes. AUROC reads no reply: it ranks
    every question by the margin at its first token, and is left out if that token belongs to a `<think>` block.
    """

    version: ClassVar[int] = 2
    metrics: ClassVar[tuple[Metric, ...]] = (
        ACCURACY,
        Metric("precision", scale=100, better="higher", minor=True),
        Metric("recall", scale=100, better="higher", minor=True),
        Metric("f1", "F1", scale=100, better="higher", headline=True),
        Metric("auroc", "AUROC", scale=100, better="higher", headline=True),
        Metric("yes_ratio", "yes", scale=100),
        PARSED,
    )
    parse = staticmethod(parse_answer)

    def __init__(self, items: Sequence[Question], answers: Sequence[Answer]) -> None:
        super().__init__(items, answers)
        said = [self.parse(answer.text) for answer in answers]
        self._truth = np.array([item.label for item in items], dtype=bool)
        self._yes = np.array([word is True for word in said])
        self._parsed = np.array([word is not None for word in said])
        self.right = self._parsed & (self._yes == self._truth)
        margins = [answer.margin for answer in answers if answer.margin is not None and not has_thinking(answer.text)]
        self._margins = np.array(margins) if len(margins) == self.n and 0 < self._truth.sum() < self.n else None

    def row(self) -> dict[str, Any]:
        return {**super().row(), "unparsed": int((~self._parsed).sum())}

    def weighted(self, weights: Weights) -> Metrics:
        total, positives = weights.sum(1), weights @ self._truth
        hits, false_alarms = weights @ (self._truth & self.right), weights @ (~self._truth & ~self.right)
        metrics = {
            "accuracy": weights @ self.right / total,
            "precision": hits / np.maximum(hits + false_alarms, 1),
            "recall": hits / np.maximum(positives, 1),
            "f1": 2 * hits / np.maximum(hits + false_alarms + positives, 1),
            "yes_ratio": weights @ self._yes / total,
            "parsed": weights @ self._parsed / total,
        }
        if self._margins is not None:
            metrics["auroc"] = _auroc(self._margins, self._truth, weights)
        return metrics


def _auroc(margins: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, "draw"]:
    """The chance that a yes question outscores a no question; NaN for a draw with only one kind."""
    order = np.argsort(margins[~truth])
    negatives = margins[~truth][order]
    below = np.pad(weights[:, ~truth][:, order].cumsum(1), ((0, 0), (1, 0)))
    beaten = below[:, negatives.searchsorted(margins[truth], "left")]
    not_ahead = below[:, negatives.searchsorted(margins[truth], "right")]
    wins = (weights[:, truth] * (beaten + not_ahead) / 2).sum(1)
    with np.errstate(invalid="ignore"):
        return wins / (weights[:, truth].sum(1) * below[:, -1])


@dataclass(frozen=True)
class Question(Item):
    """A yes/no question with its true answer."""

    task: ClassVar[Task] = Task(max_new_tokens=10, yes_no=True, noise_step=999)
    scorer: ClassVar[type[Scorer]] = YesNoScorer

    label: bool

    def prompt(self, instruction: str) -> str:
        """The question and the instruction, unless it ends in one of the known instructions already."""
        if self.text.endswith(tuple(words.strip() for words in PROMPTS.values() if words)):
            return self.text
        return self.text + PROMPTS[instruction]

    def row(self, image: str) -> dict[str, Any]:
        return {**super().row(image), "label": "yes" if self.label else "no"}


FIRST_TOKEN = replace(Question.task, max_new_tokens=1)
"""A yes or no, when only its margin is wanted."""
