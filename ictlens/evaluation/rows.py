"""What a flat row of results says: its metrics, how they print, and which other rows it can stand beside."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ictlens.core.errors import InputError
from ictlens.tasks.base import Scorer
from ictlens.tasks.chair import ChairScorer
from ictlens.tasks.choice import ChoiceScorer
from ictlens.tasks.metric import Metric
from ictlens.tasks.mme import MMEScorer

type Row = Mapping[str, Any]

BASELINES = {"vs_plain": "plain", "vs_yes_bias": "yes-bias"}
"""The methods that the others are measured against, by the suffix of the columns that hold the differences."""

_BUILT_IN = {
    metric.name: metric
    for scorer in (MMEScorer, ChoiceScorer, ChairScorer, Scorer)
    for metric in scorer.metrics
    if scorer is Scorer or metric not in Scorer.metrics  # inherited ones come last
}
_DERIVED = re.compile(rf"(_({'|'.join(BASELINES)}))?(_low|_high|_std)?$")
_RESERVED = {
    *("benchmark", "method", "n", "images", "seeds", "scorer_version", "truth", "metrics", "notes"),
    *("control", "cross_fitted", "own_bias", "encodes", "seconds", "swept", "swept_method", "swept_over"),
}


def declaration(scorer: Scorer) -> dict[str, str]:
    """The column `metrics`, which holds a scorer's declarations as JSON text; nothing if all are built-in ones."""
    kind, given = type(scorer), scorer.weighted(np.ones((1, scorer.n)))
    if taken := sorted(_RESERVED & set(given)):
        raise InputError(f"{kind.__name__} gives a metric {taken[0]!r}, which is a column of every row; rename it")
    declared = {metric.name: metric for metric in kind.metrics if metric.name in given}
    declared |= {name: _BUILT_IN.get(name, Metric(name)) for name in given if name not in declared}
    metrics = [replace(metric, headline=name in kind.headline) for name, metric in declared.items()]
    if metrics == [metric for name, metric in _BUILT_IN.items() if name in given]:
        return {}
    return {"metrics": json.dumps([asdict(metric) for metric in metrics])}


def metrics_of(row: Row) -> list[Metric]:
    """A row's metrics, in the order of a table's columns."""
    if "metrics" in row:
        try:
            metrics = [Metric(**each) for each in json.loads(row["metrics"])]
        except (TypeError, ValueError) as error:
            raise InputError(f"the 'metrics' of row {row['method']!r} were not written by ictlens ({error})") from error
        return [metric for metric in metrics if metric.name in row]
    known, names = [metric for name, metric in _BUILT_IN.items() if name in row], list(row)
    # In rows that were stored with no declarations, all that the scorer gave stands between these two columns.
    if {"n", "images"} <= row.keys():
        names = names[names.index("n") : names.index("images")]
    elif known:
        return known
    own = [name for name in names if isinstance(row[name], float) and _DERIVED.sub("", name) == name]
    others = {*_BUILT_IN, "unparsed"}  # that count is a float in a mean over seeds
    return known + [Metric(name, headline=f"{name}_low" in row) for name in own if name not in others]


def lead_metric(row: Row) -> Metric | None:
    """The metric that a row is judged by: its first with an interval, else its first headline, else its first."""
    return max(metrics_of(row), key=lambda metric: (f"{metric.name}_low" in row, metric.headline), default=None)


def cell(row: Row, name: str, *, sign: str = "", interval: bool = False) -> str:
    """A metric, or a difference such as `f1_vs_plain`, as printed: with its spread over seeds, or its interval."""
    if name not in row:
        return ""
    metrics = _BUILT_IN | {metric.name: metric for metric in metrics_of(row)}
    metric = metrics.get(name) or metrics.get(_DERIVED.sub("", name)) or Metric(name)

    def shown(key: str) -> str:
        return metric.format(row[key], sign=sign)

    text = shown(name) + (f"±{shown(f'{name}_std')}" if f"{name}_std" in row else "")
    return f"{text} [{shown(f'{name}_low')}, {shown(f'{name}_high')}]" if interval and f"{name}_low" in row else text


def method_label(row: Row) -> str:
    """What tables and figures call a row's method."""
    return f"{row['method']} (cross-fitted)" if row.get("cross_fitted") or row.get("own_bias") else str(row["method"])


@dataclass(frozen=True)
class Group:
    """The rows of one benchmark that one version of its scorer scored against one truth."""

    benchmark: str
    version: int
    rows: Sequence[Row]
    mark: str
    """What tells it from the benchmark's other groups, to put after a name; empty if there are none."""

    @property
    def title(self) -> str:
        return self.benchmark + self.mark

    @property
    def metrics(self) -> list[Metric]:
        """The metrics that any of its rows has."""
        fullest_first = sorted(map(metrics_of, self.rows), key=len, reverse=True)
        return list({metric.name: metric for metrics in fullest_first for metric in metrics}.values())

    def label(self, method: str) -> str:
        """What tables and figures call one of its methods."""
        return next((method_label(row) for row in self.rows if row["method"] == method), method)


def comparable(rows: Iterable[Row]) -> list[Group]:
    """Rows in the groups within which their numbers can be compared. A row with no version has version 1."""
    found: defaultdict[tuple[str, int, str], list[Row]] = defaultdict(list)
    for row in rows:
        found[row["benchmark"], row.get("scorer_version", 1), row.get("truth", "not recorded")].append(row)
    benchmarks = [key[0] for key in found]
    return [
        Group(name, version, own, f" (scorer version {version}, truth {truth})" * (benchmarks.count(name) > 1))
        for (name, version, truth), own in found.items()
    ]
