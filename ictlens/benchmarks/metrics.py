"""Reading yes/no replies, and POPE's metrics."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

_YES_OR_NO = re.compile(r"\b(yes|no)\b", re.IGNORECASE)
_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100


@dataclass(frozen=True)
class Answer:
    """A reply to a yes/no question."""

    text: str
    margin: float | None = None
    """log P(yes) - log P(no) at the first token, where known."""


def parse_answer(text: str) -> bool | None:
    """What a reply says: its first whole word that is yes or no, in any letter case; None if it has neither.

    >>> [parse_answer(text) for text in ("YES!", "There is no cat.", "A snowboard, I know.", "")]
    [True, False, None, None]
    """
    match = _YES_OR_NO.search(text)
    return match[1].lower() == "yes" if match else None


class Scorer:
    """The metrics of one list of answers, with yes as the positive class. An unparsed answer is wrong."""

    def __init__(self, labels: Sequence[bool], answers: Sequence[Answer]) -> None:
        said = [parse_answer(answer.text) for answer in answers]
        self._truth = np.array(labels, dtype=bool)
        self._yes = np.array([word is True for word in said])
        self._right = np.array([word == label for word, label in zip(said, labels, strict=True)])
        self._unparsed = said.count(None)
        margins = [answer.margin for answer in answers if answer.margin is not None]
        has_auroc = len(margins) == len(answers) and 0 < self._truth.sum() < len(answers)
        self._margins = np.array(margins) if has_auroc else None

    def row(self) -> dict[str, Any]:
        """Counts, and metrics as fractions."""
        n = len(self._truth)
        metrics = {name: float(values[0]) for name, values in self.weighted(np.ones((1, n))).items()}
        return {"n": n, **metrics, "parsed": 1 - self._unparsed / n, "unparsed": self._unparsed}

    def weighted(self, weights: Float[np.ndarray, "draw question"]) -> dict[str, Float[np.ndarray, "draw"]]:
        """The metrics when each question counts `weights` times."""
        total, positives, said_yes = weights.sum(1), weights @ self._truth, weights @ self._yes
        hits = weights @ (self._truth & self._yes)
        metrics = {
            "accuracy": weights @ self._right / total,
            "precision": hits / np.maximum(said_yes, 1),
            "recall": hits / np.maximum(positives, 1),
            "f1": 2 * hits / np.maximum(said_yes + positives, 1),
            "yes_ratio": said_yes / total,
        }
        if self._margins is not None:
            metrics["auroc"] = _auroc(self._margins, self._truth, weights)
        return metrics

    def bootstrap(self, images: Sequence[Hashable], *, seed: int = 0) -> dict[str, Float[np.ndarray, "draw"]]:
        """The metrics on resamples of whole images. The same images and seed give paired draws."""
        index = np.unique([str(image) for image in images], return_inverse=True)[1]
        count, rng = index.max() + 1, np.random.default_rng(seed)
        parts = [
            self.weighted(rng.multinomial(count, [1 / count] * count, _RESAMPLES_AT_ONCE).astype(float)[:, index])
            for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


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
