"""Scoring many settings of alpha, beta and K in about one pass."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ictlens.core.errors import InputError
from ictlens.evaluation.evaluate import evaluate
from ictlens.evaluation.results import Results
from ictlens.methods.ict.fit import ICT
from ictlens.methods.registry import Method
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import by_benchmark

_STRENGTHS = (-1 / 2, -1 / 4, 0, 1 / 8, 1 / 4, 1 / 2, 1)


def sweep(
    model: HookedLVLM,
    questions: Iterable[Any],
    steering: ICT,
    *,
    alphas: Iterable[Any] | None = None,
    betas: Iterable[Any] | None = None,
    top_ks: Iterable[Any] | None = None,
    transfer: bool = False,
    **options: Any,
) -> Results:
    """A row for every alpha x beta x K, beside plain decoding and the yes-bias, from each answer's first token.

    Without `betas`, beta equals alpha. The default alphas run from negative to as long as the heads' own
    output, and the default Ks are the ones that `fit` tries. `options` go to `evaluate`. A setting picked
    from these rows is flattered by them, so report the one that `fit` tuned.
    """
    benchmarks = by_benchmark(questions)
    if not all(items[0].task.yes_no for items in benchmarks.values()):
        raise InputError("a sweep takes yes/no questions only")
    top_ks, alphas, betas = ([] if given is None else list(given) for given in (top_ks, alphas, betas))
    top_ks = top_ks or steering.image.head_counts
    alphas = alphas or [steering.alpha_for(strength, top_ks[len(top_ks) // 2]) for strength in _STRENGTHS]
    variants = {
        f"alpha={alpha:g},beta={beta:g},top_k={top_k}": steering.at(alpha, beta, top_k)
        for top_k in top_ks
        for alpha in alphas
        for beta in betas or [alpha]
    }
    methods = [
        Method(name, ict.shift(transfer=transfer), details=asdict(ict.setting)) for name, ict in variants.items()
    ]
    return evaluate(
        model,
        benchmarks.values(),
        methods=["plain", "yes-bias", *methods],
        steering=steering,
        transfer=transfer,
        max_new_tokens=1,
        **options,
    )
