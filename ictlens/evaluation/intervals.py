"""Rows of results, with intervals from a paired bootstrap over images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ictlens.core.answers import Answer
from ictlens.core.resampling import FEWEST_IMAGES
from ictlens.evaluation.rows import BASELINES, declaration
from ictlens.tasks.base import Item, scored_by


def score(
    items: Sequence[Item], images: Sequence[str], answers: Mapping[str, Sequence[Sequence[Answer]]]
) -> dict[str, dict[str, Any]]:
    """A row for each method, from one list of answers per sampling seed.

    Each headline metric M gets its 95% interval as M_low and M_high, and its difference from each baseline
    that is present as M_vs_plain or M_vs_yes_bias, also with _low and _high. Every row has `scorer_version` and
    `truth`, and `metrics` if the scorer has metrics of its own. `images` names each item's photo.
    """
    kind, origin = items[0].scorer, scored_by(items)
    rows: dict[str, dict[str, Any]] = {}
    draws: dict[str, dict[str, np.ndarray]] = {}
    for method, repeats in answers.items():
        scorers = [kind(items, replies) for replies in repeats]
        each = [scorer.row() for scorer in scorers]
        common = {name: value for name, value in each[0].items() if all(name in one for one in each)}
        rows[method] = row = {**common, "images": len(set(images)), **origin, **declaration(scorers[0])}
        if len(each) > 1:
            row |= {name: float(np.mean([one[name] for one in each])) for name in common if name != "n"}
            row |= {
                f"{name}_std": float(np.std([one[name] for one in each], ddof=1))
                for name in kind.headline
                if name in row
            }
            row["seeds"] = len(each)
        enough = kind.headline and row["images"] >= FEWEST_IMAGES
        resampled = [scorer.bootstrap(images) for scorer in scorers] if enough else []
        names = [name for name in kind.headline if resampled and name in row]
        draws[method] = {name: np.mean([one[name] for one in resampled], axis=0) for name in names}

    for method, row in rows.items():
        for name, values in draws[method].items():
            row |= _interval(name, values)
            for suffix, baseline in BASELINES.items():
                if baseline != method and name in draws.get(baseline, {}):
                    row[f"{name}_{suffix}"] = row[name] - rows[baseline][name]
                    row |= _interval(f"{name}_{suffix}", values - draws[baseline][name])
    return rows


def _interval(name: str, values: np.ndarray) -> dict[str, float]:
    low, high = np.nanquantile(values, [0.025, 0.975]).tolist()
    return {f"{name}_low": low, f"{name}_high": high}
