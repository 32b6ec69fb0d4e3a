"""Choosing alpha, K and the yes-bias on photos that were held back from the fit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from ictlens.core.answers import Answer
from ictlens.core.files import remember
from ictlens.core.interventions import Intervention, Shift
from ictlens.core.photo_ids import ImageId
from ictlens.core.processes import shared_out
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.ict.levels import Setting, Tuning
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.yesno import Question, YesNoScorer

FIRST_TOKEN = replace(Question.task, max_new_tokens=1)

_KEPT = ("accuracy", "yes_ratio", "parsed", "auroc")


def tune(
    path: PrefixPath,
    questions: Sequence[Question],
    ids: Mapping[Path, ImageId],
    candidates: Mapping[Setting, Shift],
    *,
    plus: Plus | None = None,
    prompt: str,
    checkpoint: Path | None = None,
    progress: bool = False,
) -> tuple[Setting, Tuning, Plus | None]:
    """The most accurate candidate, judged by the first token of its answers. The earlier one wins a tie.

    The first candidate must be no steering. Another replaces it only with a gain that is unlikely to be
    luck, and its margins give the yes-bias. `plus` is not tuned, but comes back with its scores.
    """
    settings, shifts = list(candidates), list[Intervention](filter(None, [*candidates.values(), plus]))
    if not questions:
        return settings[0], Tuning(), plus
    by_image: defaultdict[Path, list[Question]] = defaultdict(list)
    for question in questions:
        by_image[question.image].append(question)

    def ask(image: Path, prompts: list[str]) -> list[list[tuple[str, float | None]]]:
        replies = Stepwise()(Scene(path, image, seed=0), prompts, shifts, FIRST_TOKEN)
        return [
            [(replies[which, index].text, replies[which, index].margin) for index in range(len(prompts))]
            for which in range(len(shifts))
        ]

    shared_key = [path.signature, [shift.digest for shift in shifts]]

    def one(image: Path) -> list[list[tuple[str, float | None]]]:
        prompts = [question.prompt(prompt) for question in by_image[image]]
        work = partial(path.within_memory, partial(ask, image, prompts))
        return remember(checkpoint, [shared_key, ids[image].digest, prompts], work)

    what = f"Tuning {len(settings)} settings"
    photos = shared_out(one, list(by_image), what, progress=progress)
    answers = [[Answer(*reply) for photo in replies for reply in photo] for replies in zip(*photos, strict=True)]
    asked = [question for group in by_image.values() for question in group]
    scorers = [YesNoScorer(asked, replies) for replies in answers]
    rows = [{name: value for name, value in scorer.row().items() if name in _KEPT} for scorer in scorers]
    if plus:
        plus, _ = replace(plus, held_back=rows.pop()), scorers.pop()
    trials = tuple({**asdict(setting), **row} for setting, row in zip(settings, rows, strict=True))
    bias = best_bias([answer.margin or 0.0 for answer in answers[0]], [question.label for question in asked])
    trusted = [index for index, scorer in enumerate(scorers) if _clearly_better(scorer.right, scorers[0].right)]
    best = max([0, *trusted], key=lambda index: rows[index]["accuracy"])
    return settings[best], Tuning(bias, len(asked), asked[0].benchmark, trials), plus


def _clearly_better(right: Bool[np.ndarray, "question"], baseline: Bool[np.ndarray, "question"]) -> bool:
    """A sign test at two standard errors. On few photos, one lucky answer could else pick a ruinous setting."""
    gained, lost = int((right & ~baseline).sum()), int((baseline & ~right).sum())
    return gained - lost > 2 * math.sqrt(gained + lost)


def best_bias(margins: Sequence[float], labels: Sequence[bool]) -> float:
    """The number b for which "yes if margin + b > 0" is most often right; the smallest such in size.

    >>> best_bias([-3.0, -2.0, -1.0, 1.0], [False, False, True, True])
    1.5
    """
    values, truth = np.array(margins), np.array(labels, dtype=bool)
    distinct = np.unique(values)
    thresholds = np.concatenate([[0, distinct[0] - 1, distinct[-1] + 1], (distinct[1:] + distinct[:-1]) / 2])
    thresholds = thresholds[np.abs(thresholds).argsort(kind="stable")]
    below = [np.sort(values[side]).searchsorted(thresholds, "right") for side in (~truth, truth)]
    return 0.0 - float(thresholds[(below[0] - below[1]).argmax()])
