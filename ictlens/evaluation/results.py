"""The table that an evaluation returns."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

lazy import pandas as pd

from ictlens.core.errors import InputError
from ictlens.core.records import read_json
from ictlens.core.shipped import or_shipped
from ictlens.core.tables import STYLE, Table

type Row = Mapping[str, Any]

COLUMNS = {
    "score": "score",
    "accuracy": "accuracy",
    "accuracy_plus": "acc+",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "chair_s": "CHAIRs",
    "chair_i": "CHAIRi",
    "object_recall": "recall",
    "auroc": "AUROC",
    "yes_ratio": "yes",
    "parsed": "parsed",
    "length": "words",
}
_NEEDED = {"benchmark", "method", "n"}
_NOT_FRACTIONS = ("score", "length")
BASELINES = {"vs_plain": "plain", "vs_yes_bias": "yes-bias"}


@dataclass(frozen=True, repr=False)
class Results:
    """A flat row per benchmark and method. Fractions run from 0 to 1 in `rows`, and are printed as percentages."""

    rows: Sequence[Row]
    notes: Sequence[str] = ()
    answers: Mapping[tuple[str, str], Mapping[int | str, str]] = field(default_factory=dict)
    """Each reply, by (benchmark, method) and then by question id; of the first seed, if sampled."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Results:
        """The rows in a folder's results.json; or, by a shipped fit's name, those that docs/results.md reports."""
        file = or_shipped(folder, "results.json", inside=True)
        rows = read_json(file)
        if not (
            isinstance(rows, list) and rows and all(isinstance(row, dict) and row.keys() >= _NEEDED for row in rows)
        ):
            raise InputError(f"{file}: not results of ictlens, which are rows with {', '.join(sorted(_NEEDED))}")
        return cls(rows)

    def only(self, *, benchmarks: Collection[str] | None = None, methods: Collection[str] | None = None) -> Results:
        """The rows of these benchmarks and methods."""
        given = {"benchmark": benchmarks, "method": methods}
        wanted = {key: [names] if isinstance(names, str) else names for key, names in given.items()}
        rows = [row for row in self.rows if all(names is None or row[key] in names for key, names in wanted.items())]
        if not rows:
            raise InputError(f"no row is of benchmarks {benchmarks} and methods {methods}")
        return replace(self, rows=rows)

    def row(self, method: str, benchmark: str | None = None) -> Row:
        """One method's row. The benchmark may be left out if there is only one."""
        found = [row for row in self.rows if row["method"] == method and benchmark in (None, row["benchmark"])]
        if len(found) != 1:
            known = [(row["method"], row["benchmark"]) for row in self.rows]
            raise InputError(f"{len(found)} rows match {method!r}; (method, benchmark) is one of {known}")
        return found[0]

    def to_frame(self) -> pd.DataFrame:
        """The rows as a pandas table, with every column."""
        return pd.DataFrame(self.rows)

    def tables(self) -> list[Table]:
        """One table per benchmark."""
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row["benchmark"]].append(row)
        return [_table(name, rows) for name, rows in groups.items()]

    def verdicts(self) -> list[str]:
        """In words, whether ICT differs from plain decoding and from the yes-bias."""
        sentences = []
        for row in self.rows:
            metric = _lead(row)
            claims = [
                f"{_direction(row, f'{metric}_{suffix}')} {baseline}"
                for suffix, baseline in BASELINES.items()
                if f"{metric}_{suffix}" in row
            ]
            if row["method"] in ("ict", "ict-plus") and claims:
                sentences.append(f"{row['benchmark']}: {row['method']}'s {COLUMNS[metric]} is {', and '.join(claims)}.")
        return sentences

    def _remarks(self) -> list[str]:
        has_intervals = any(name.endswith("_low") for row in self.rows for name in row)
        legend = ["Brackets: 95% intervals, by a paired bootstrap over photos."] if has_intervals else []
        return [*self.verdicts(), *self.notes, *legend]

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.tables()), "\n".join(self._remarks())]).rstrip()

    def markdown(self) -> str:
        return "\n\n".join([*(table.markdown() for table in self.tables()), *map(escape, self._remarks())])

    def _repr_html_(self) -> str:
        remarks = "<br>".join(map(escape, self._remarks()))
        return f"<style>{STYLE}</style>{''.join(table.html() for table in self.tables())}<p>{remarks}</p>"


def _lead(row: Row) -> str:
    """The metric that a row is judged by."""
    return next(name for name in COLUMNS if name in row)


def _direction(row: Row, difference: str) -> str:
    if row[f"{difference}_low"] > 0:
        return "above"
    return "below" if row[f"{difference}_high"] < 0 else "not distinguishable from"


def cell(row: Row, name: str, *, sign: str = "", interval: bool = False) -> str:
    """A metric as it is printed: a fraction in percent, with its spread over seeds or its interval."""
    if name not in row:
        return ""
    scale = 1 if name.startswith(_NOT_FRACTIONS) else 100

    def shown(key: str) -> str:
        return f"{round(row[key] * scale, 1) + 0.0:{sign}.1f}"

    text = shown(name) + (f"±{shown(f'{name}_std')}" if f"{name}_std" in row else "")
    return f"{text} [{shown(f'{name}_low')}, {shown(f'{name}_high')}]" if interval and f"{name}_low" in row else text


def _table(benchmark: str, rows: list[Row]) -> Table:
    lead = _lead(rows[0])
    metrics = [name for name in COLUMNS if any(name in row for row in rows)]
    gaps = {f"{lead}_{suffix}": f"vs {baseline}" for suffix, baseline in BASELINES.items()}
    gaps = {name: title for name, title in gaps.items() if any(name in row for row in rows)}
    if gaps:  # to keep the table narrow enough for a terminal
        metrics = [name for name in metrics if name not in ("precision", "recall")]
    cells = [
        [
            row["method"],
            *(cell(row, name, interval=name == lead) for name in metrics),
            *(cell(row, name, sign="+", interval=True) for name in gaps),
        ]
        for row in rows
    ]
    photos = f" on {rows[0]['images']} photos" if "images" in rows[0] else ""
    title = f"{benchmark}: {rows[0]['n']} questions{photos}"
    return Table(title, ["method", *(COLUMNS[name] for name in metrics), *gaps.values()], cells)
