"""From a benchmark's answers to its rows of results. All rows of one table are scored together, by one truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.runner import RESUME_REMEDY
from ictlens.evaluation.controls import cross_fitted
from ictlens.evaluation.folder import Folder
from ictlens.evaluation.intervals import score
from ictlens.evaluation.rows import Row
from ictlens.tasks.base import Item, scored_by


@dataclass(frozen=True)
class Entrant:
    """One method on one benchmark."""

    answers: Sequence[Mapping[int | str, Answer]]
    """By question id, for each sampling seed. Empty for a yes-bias that is still to be cross-fitted."""
    columns: Mapping[str, Any]
    """What its row holds besides the scores."""


def earlier_entrants(folder: Folder, items: Sequence[Item], running: Sequence[str]) -> dict[str, Entrant]:
    """The other methods that the folder has rows for, to be scored again beside those now `running`.

    A row whose answers are gone stays as it is if the same truth scored it, and is otherwise refused.
    """
    benchmark, entrants = items[0].benchmark, {}
    for row in (row for row in folder.rows() if row["benchmark"] == benchmark and row["method"] not in running):
        files = folder.stored(benchmark, row["method"])
        kept = {key: row[key] for key in _MARKS if key in row}
        if row.get("cross_fitted"):
            entrants[row["method"]] = Entrant([], kept)
        elif files and all(item.id in file.answers for file in files for item in items):
            entrants[row["method"]] = Entrant([file.answers for file in files], files[0].settings["details"] | kept)
        elif not scored_by(items).items() <= row.items():
            raise InputError(
                f"{folder.path}: an earlier run scored {row['method']!r} on {benchmark} by another truth or scorer, "
                f"and its answers are gone; run that method too, or {RESUME_REMEDY}"
            )
    return entrants


_MARKS = ("model", "version", "control", "cross_fitted", "swept", "swept_method", "swept_over", "notes")


def score_all(
    items: Sequence[Item], photos: Sequence[str], entrants: Mapping[str, Entrant]
) -> tuple[dict[str, Row], dict[str, list[Answer]]]:
    """Each method's row, and its answers in the items' order. `photos` names each item's photo."""
    answers = {name: [[each[item.id] for item in items] for each in it.answers] for name, it in entrants.items()}
    labels = [cast(Any, item).label for item in items] if all(hasattr(item, "label") for item in items) else []
    for name, repeats in list(answers.items()):
        if repeats and not (labels and items[0].task.yes_no and entrants[name].columns.get("own_bias")):
            continue
        source = repeats or answers.get("plain")
        if derived := source and cross_fitted(source[0], labels, photos):
            answers[name] = [derived]
        elif not repeats:
            del answers[name]
    rows: dict[str, Row] = {}
    for name, scores in score(items, photos, answers).items():
        row, columns = {"benchmark": items[0].benchmark, "method": name, **scores}, entrants[name].columns
        costs = [answer.encodes for answer in dict(zip(photos, answers[name][0], strict=True)).values()]
        if None not in costs:  # as in answers that an earlier version stored
            row["encodes"] = fmean(cast(list[float], costs))
        # A setting that is named like a score must not take its place.
        renamed = {key: f"setting_{key}" for key in columns if key in row}
        row |= {renamed.get(key, key): value for key, value in columns.items()}
        if "swept_over" in row:
            row["swept_over"] = ",".join(renamed.get(key, key) for key in row["swept_over"].split(","))
        rows[name] = row
    return rows, {name: repeats[0] for name, repeats in answers.items()}
