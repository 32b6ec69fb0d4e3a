"""The table that an evaluation returns."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

lazy import pandas as pd

from ictlens.core.errors import InputError
from ictlens.core.records import read_json
from ictlens.core.shipped import or_shipped
from ictlens.core.tables import Table, notebook_html
from ictlens.evaluation.findings import best_settings, is_tested, standing
from ictlens.evaluation.rows import BASELINES, Group, Row, cell, comparable, lead_metric, method_label
from ictlens.evaluation.seconds import Seconds, read_seconds
from ictlens.methods.ict.old_results import upgraded

_COSTS = {"encodes": ".1f", "seconds": ".2g"}
_NEEDED = {"benchmark", "method", "n"}


@dataclass(frozen=True, repr=False)
class Results:
    """A flat row per benchmark and method. Fractions run from 0 to 1 in `rows`, and are printed as percentages."""

    rows: Sequence[Row]
    notes: Sequence[str] = ()
    """The caveats that are printed under the tables, each once: those given, and the lines of each row's `notes`."""
    answers: Mapping[tuple[str, str], Mapping[int | str, str]] = field(default_factory=dict)
    """Each reply, by (benchmark, method) and then by question id; of the first seed, if sampled."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What all its answers share, such as the model, as in a results folder's settings.json. Empty if unknown."""
    folder: Path | None = field(default=None, compare=False)
    """The folder that they were read from or written to, where a report finds the answers and the photos."""
    seconds: Seconds = field(default_factory=dict, compare=False)
    """The time per photo, by (benchmark, method). Methods that shared a pass share its time."""

    def __post_init__(self) -> None:
        given = (line for note in self.notes for line in note.splitlines())
        object.__setattr__(self, "notes", list(dict.fromkeys([*given, *_notes_of(self.rows)])))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Results:
        """The results in a folder or its results.json; or, by a shipped fit's name, those in docs/results.md."""
        file = Path(folder) if Path(folder).is_file() else or_shipped(folder, "results.json", inside=True)
        rows = read_json(file)
        if not (
            isinstance(rows, list) and rows and all(isinstance(row, dict) and row.keys() >= _NEEDED for row in rows)
        ):
            raise InputError(f"{file}: not results of ictlens, which are rows with {', '.join(sorted(_NEEDED))}")
        settings, seconds = _settings(file.with_name("settings.json")), read_seconds(file.parent)
        return cls([upgraded(row) for row in rows], settings=settings, folder=file.parent, seconds=seconds)

    def only(self, *, benchmarks: Collection[str] | None = None, methods: Collection[str] | None = None) -> Results:
        """The rows of these benchmarks and methods, without the notes that only other rows have."""
        given = {"benchmark": benchmarks, "method": methods}
        wanted = {key: [names] if isinstance(names, str) else names for key, names in given.items()}
        rows = [row for row in self.rows if all(names is None or row[key] in names for key, names in wanted.items())]
        if not rows:
            raise InputError(f"no row is of benchmarks {benchmarks} and methods {methods}")
        dropped = set(_notes_of(self.rows)) - set(_notes_of(rows))
        return replace(self, rows=rows, notes=[note for note in self.notes if note not in dropped])

    def row(self, method: str, benchmark: str | None = None) -> Row:
        """One method's row. The benchmark may be left out if there is only one."""
        found = [row for row in self.rows if row["method"] == method and benchmark in (None, row["benchmark"])]
        if len(found) != 1:
            known = [(row["method"], row["benchmark"]) for row in self.rows]
            raise InputError(f"{len(found)} rows match {method!r}; (method, benchmark) is one of {known}")
        return found[0]

    @property
    def _timed_rows(self) -> list[Row]:
        known = [self.seconds.get((row["benchmark"], row["method"])) for row in self.rows]
        return [row if each is None else {**row, "seconds": each} for row, each in zip(self.rows, known, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """The rows as a pandas table, with every column."""
        return pd.DataFrame(self._timed_rows)

    def tables(self) -> list[Table]:
        """A table per benchmark. Rows that another truth or another version of the scorer scored get their own."""
        return [_table(group) for group in comparable(self._timed_rows)]

    def verdicts(self) -> list[str]:
        """A sentence per benchmark and method on whether it is better or worse than plain decoding and the yes-bias.

        Baselines, controls, the rows of a sweep and rows without intervals get none.
        """
        sentences = []
        for group in comparable(self.rows):
            for row in filter(is_tested, group.rows):
                claims = [f"{words} {group.label(baseline)}" for baseline, words in standing(row).items()]
                if claims and (metric := lead_metric(row)):
                    sentences.append(f"{group.title}: {row['method']}'s {metric.label} is {', and '.join(claims)}.")
        return sentences

    def remarks(self) -> list[str]:
        """The lines under the tables: verdicts, a sweep's best setting, and caveats."""
        has_intervals = any(name.endswith("_low") for row in self.rows for name in row)
        legend = ["Brackets: 95% intervals, by a paired bootstrap over photos."] if has_intervals else []
        return [*self.verdicts(), *best_settings(self.rows), *self.notes, *legend]

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.tables()), "\n".join(self.remarks())]).rstrip()

    def markdown(self) -> str:
        return "\n\n".join([*(table.markdown() for table in self.tables()), *map(escape, self.remarks())])

    def _repr_html_(self) -> str:
        return notebook_html(self.tables(), self.remarks())


def _notes_of(rows: Iterable[Row]) -> list[str]:
    return [line for row in rows for line in str(row.get("notes") or "").splitlines() if line.strip()]


def _settings(file: Path) -> dict[str, Any]:
    """The contents of a settings.json that ictlens wrote; nothing if it is missing or another program's."""
    with suppress(InputError):
        if isinstance(settings := read_json(file), dict) and type(settings.get("format")) is int:
            return settings
    return {}


def _table(group: Group) -> Table:
    rows, lead = group.rows, lead_metric(group.rows[0])
    gaps = {
        name: f"vs {group.label(baseline)}"
        for suffix, baseline in BASELINES.items()
        if lead and (name := f"{lead.name}_{suffix}") in {column for row in rows for column in row}
    }
    metrics = [metric for metric in group.metrics if metric == lead or not (gaps and metric.minor)]
    costs = {name: form for name, form in _COSTS.items() if any(name in row for row in rows)}
    cells = [
        [
            method_label(row),
            *(cell(row, metric.name, interval=metric == lead) for metric in metrics),
            *(cell(row, name, sign="+", interval=True) for name in gaps),
            *(format(row[name], form) if name in row else "" for name, form in costs.items()),
        ]
        for row in rows
    ]
    photos = f" on {rows[0]['images']} photos" if "images" in rows[0] else ""
    title = f"{group.title}: {rows[0]['n']} questions{photos}"
    return Table(title, ["method", *(metric.label for metric in metrics), *gaps.values(), *costs], cells)
