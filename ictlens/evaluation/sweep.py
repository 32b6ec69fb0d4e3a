"""Scoring many settings of a method. Those of a shift take about one pass."""

from collections.abc import Iterable, Mapping
from typing import Any

from ictlens.core.errors import InputError
from ictlens.evaluation.evaluate import evaluate
from ictlens.evaluation.results import Results
from ictlens.methods.choosing import Fit, swept
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import by_benchmark


def sweep(
    model: HookedLVLM,
    questions: Iterable[Any],
    method: Any = None,
    *,
    steering: Fit | None = None,
    grid: Mapping[str, Iterable[Any]] = frozendict(),
    alphas: Iterable[Any] | None = None,
    betas: Iterable[Any] | None = None,
    top_ks: Iterable[Any] | None = None,
    **options: Any,
) -> Results:
    """A row for every setting of a method, beside plain decoding and the yes-bias, from each answer's first token.

    Printing the results names the best setting. It is flattered by being picked here, so report it on other photos.

    Args:
        model: The model, with no hooks on it.
        questions: Yes/no questions.
        method: An `ICT`; a method's name; a function from settings to a `Method` or to hooks; or a `Shift`, or a
            `Method` of one, whose setting is `alpha`.
        steering: The fit that a named method uses. By itself, it stands for `ict`.
        grid: The values to try for each setting. Those that it leaves out come from the method's own grid. ICT's
            has alphas from negative to as long as the heads' own output, and the Ks that `fit` tries.
        alphas: The same as `grid={"alpha": ...}`.
        betas: The same for `beta`. In ICT it otherwise equals alpha.
        top_ks: The same for `top_k`.
        options: They go to `evaluate`.
    """
    benchmarks = by_benchmark(questions)
    if not all(items[0].task.yes_no for items in benchmarks.values()):
        raise InputError("a sweep takes yes/no questions only")
    given = {"alpha": alphas, "beta": betas, "top_k": top_ks, **grid}
    lists = {name: _listed(values) for name, values in given.items() if values is not None}
    methods, steering = swept(method, steering, {k: v for k, v in lists.items() if v}, seed=options.get("seed", 0))
    options = {"controls": False, "max_new_tokens": 1, **options}
    return evaluate(model, benchmarks.values(), methods=["plain", "yes-bias", *methods], steering=steering, **options)


def _listed(values: Any) -> list[Any]:
    """One value or many, as a list of Python's own values."""
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return [each.tolist() if hasattr(each, "tolist") else each for each in values]
