"""Choosing alpha, K and the yes-bias on photos that were held back from the fit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from jaxtyping import Bool

from ictlens.core.answers import Answer
from ictlens.core.interventions import Intervention
from ictlens.core.photo_ids import ImageId
from ictlens.core.runner import JsonStore
from ictlens.core.shift import Shift
from ictlens.engine.decoder import Request
from ictlens.engine.pools import Prepared, run_pooled
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reading import Asked
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.baselines import best_bias
from ictlens.methods.ict.levels import Setting, Tuning
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.yesno import FIRST_TOKEN, Question, YesNoScorer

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
    luck, and its margins give the yes-bias. `plus` comes back with that, and with its scores.
    """
    settings = list(candidates)
    if not questions:
        return settings[0], Tuning(), plus
    first_seen = {image: at for at, image in enumerate(dict.fromkeys(question.image for question in questions))}
    asked = sorted(questions, key=lambda question: first_seen[question.image])
    answers_under = partial(_answers, path, asked, ids, prompt=prompt, checkpoint=checkpoint, progress=progress)
    answers = answers_under(list(candidates.values()), f"Tuning {len(settings)} settings")
    scorers = [YesNoScorer(asked, replies) for replies in answers]
    rows = list(map(_row, scorers))
    trials = tuple({**asdict(setting), **row} for setting, row in zip(settings, rows, strict=True))
    bias = best_bias([answer.margin or 0.0 for answer in answers[0]], [question.label for question in asked])
    if plus:
        plus = replace(plus, yes_bias=bias)
        plus = replace(plus, held_back=_row(YesNoScorer(asked, *answers_under([plus], "Scoring ict-plus"))))
    trusted = [index for index, scorer in enumerate(scorers) if _clearly_better(scorer.right, scorers[0].right)]
    best = max([0, *trusted], key=lambda index: rows[index]["accuracy"])
    return settings[best], Tuning(bias, len(asked), asked[0].benchmark, trials), plus


def _row(scorer: YesNoScorer) -> dict[str, float]:
    return {name: value for name, value in scorer.row().items() if name in _KEPT}


def _answers(
    path: PrefixPath,
    questions: Sequence[Question],
    ids: Mapping[Path, ImageId],
    shifts: Sequence[Intervention],
    what: str,
    *,
    prompt: str,
    checkpoint: Path | None,
    progress: bool,
) -> list[list[Answer]]:
    """For each shift, the first token of its answer to each question. A photo's questions must stand together."""
    by_image: defaultdict[Path, list[Question]] = defaultdict(list)
    for question in questions:
        by_image[question.image].append(question)

    def prepare(image: Path) -> Prepared[Request]:
        scene = Scene(path, image, seed=0)
        need = Asked(scene.clean, list(map(path.suffix, prompts[image])), shifts).need()
        return Prepared(Request(scene, prompts[image], shifts), need, scene.nbytes)

    def ask(requests: list[Request]) -> list[list[list[tuple[str, float | None]]]]:
        return [
            [
                [(replies[which, index].text, replies[which, index].margin) for index in range(len(request.prompts))]
                for which in range(len(shifts))
            ]
            for request, replies in zip(requests, Stepwise().together(requests, FIRST_TOKEN), strict=True)
        ]

    prompts = {image: [question.prompt(prompt) for question in group] for image, group in by_image.items()}
    shared = [path.provenance.exact_digest, [cast(Any, shift).digest for shift in shifts]]
    store = JsonStore(checkpoint, [[shared, ids[image].digest, texts] for image, texts in prompts.items()])
    run_pooled(path, list(prompts), prepare, ask, store, what, progress=progress)
    photos = store.results()
    return [[Answer(*reply) for photo in replies for reply in photo] for replies in zip(*photos, strict=True)]


def _clearly_better(right: Bool[np.ndarray, "question"], baseline: Bool[np.ndarray, "question"]) -> bool:
    """A sign test at two standard errors. On few photos, one lucky answer could else pick a ruinous setting."""
    gained, lost = int((right & ~baseline).sum()), int((baseline & ~right).sum())
    return gained - lost > 2 * math.sqrt(gained + lost)
