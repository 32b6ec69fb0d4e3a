"""A fit, results of any methods, or a sweep, as one HTML file that opens with no network and no Python."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from ictlens import viz
from ictlens.core.album import Album, Folders
from ictlens.core.errors import InputError
from ictlens.core.page import page_kind, write_page
from ictlens.core.tables import Table
from ictlens.evaluation.belonging import require_made_with, with_caveats
from ictlens.evaluation.disagreements import disagreements
from ictlens.evaluation.findings import best_settings, finding, is_tested, points_of
from ictlens.evaluation.photo_folders import photo_folders
from ictlens.evaluation.results import Results
from ictlens.evaluation.rows import BASELINES, Group, cell, comparable, lead_metric
from ictlens.evaluation.selection import FLATTERED
from ictlens.methods.ict.fit import ICT
from ictlens.viz.grids import SHOWN

type _Path = str | os.PathLike[str]

REPORT = page_kind("a report", "(?:ICT on|Results of) .*")
SWEEP_PAGE = page_kind("a sweep's page", "Sweep")


def write_report(
    out: _Path, steering: ICT | Results | _Path | None, *results: Results | _Path, images: Folders = None
) -> None:
    """Write the page for a fit and any number of results, with every question on which their methods differ.

    Args:
        out: A new file, or an earlier report.
        steering: A fit, or its file. For methods that use no fit, leave it out or give None.
        results: Results, their folders, or their results.json files. Those of another fit or model are refused.
        images: A folder of the photos, or several, if they are no longer where they were evaluated. Photos are
            matched by their bytes, and one that is not found is shown by its name.
    """
    REPORT.check(Path(out), [each for each in (steering, *results) if isinstance(each, str | os.PathLike)])
    if isinstance(steering, Results) or (isinstance(steering, str | os.PathLike) and _holds_results(Path(steering))):
        results = (steering, *results)
        steering = None
    if not (steering or results):
        raise InputError("a report needs steering, results or both (--steering, --results)")
    fit, loaded = ICT.given(steering) if steering else None, []
    for given in results:
        each = given if isinstance(given, Results) else Results.load(given)
        if fit:
            require_made_with(each, fit, "the results" if each is given else f"the results in {given}")
        loaded.append(with_caveats(each, fit, each.folder) if fit and each.folder else each)
    album = Album(images, [folder for each in loaded if each.folder for folder in photo_folders(each.folder)])
    runs = [_run(each, album) for each in loaded]
    models = " and ".join(dict.fromkeys(run["model"] for run in runs))
    groups = [group for each in loaded for group in comparable(each.rows)]
    write_page(
        Path(out),
        REPORT,
        "report.html",
        title=f"ICT on {fit.model.name}" if fit else f"Results of {models}",
        finding=finding(groups) if groups else None,
        warnings=_warnings(loaded),
        runs=runs,
        photos=_photos(runs),
        fit=fit and _fit(fit),
    )


def write_sweep(out: _Path, results: Results) -> None:
    """Write the best setting, the curves and the table of each benchmark that was swept."""
    swept = results.only(benchmarks={row["benchmark"] for row in results.rows if row.get("swept")})
    values = {"findings": best_settings(swept.rows), "warnings": _warnings([swept]), "run": _run(swept, None)}
    write_page(Path(out), SWEEP_PAGE, "sweep.html", title="Sweep", **values)


def benchmarks_of(results: Results) -> list[dict[str, Any]]:
    """What templates/scores.html needs to show each table with its own caveats."""
    groups = comparable(results.rows)
    return [
        {
            "group": group,
            "table": table,
            "lead": lead_metric(group.rows[0]),
            "has_intervals": any(name.endswith("_low") for row in group.rows for name in row),
            "caveats": _caveats(results, group),
        }
        for group, table in zip(groups, results.tables(), strict=True)
    ]


def _holds_results(path: Path) -> bool:
    return (path / "answers").is_dir() or (path / "results.json").is_file() or path.suffix.lower() == ".json"


def _warnings(results: Sequence[Results]) -> list[str]:
    """The caveats without which a finding would mislead."""
    return list(dict.fromkeys(note for each in results for note in each.notes if FLATTERED in note))


def _caveats(results: Results, group: Group) -> list[str]:
    """The notes on one table. One that holds for only some of its rows names them."""
    of_rows = Results(results.rows).notes
    others = tuple(f"{row['benchmark']}: " for row in results.rows if row["benchmark"] != group.benchmark)
    found = [note for note in results.notes if note not in of_rows and not note.startswith(others)]
    for note in Results(group.rows).notes:
        methods = [row["method"] for row in group.rows if note in str(row.get("notes")).splitlines()]
        found.append(note if len(methods) == len(group.rows) else f"For {', '.join(methods)}: {note}")
    return found


def _run(results: Results, album: Album | None) -> dict[str, Any]:
    """One set of results. Without an album, its answers are left out."""
    benchmarks, drawn = benchmarks_of(results), set[str]()
    for each in benchmarks:
        group, swept = each["group"], points_of(each["group"])
        each["findings"] = [finding([group])] * any(map(is_tested, group.rows)) + best_settings(group.rows)
        each["curves"] = None
        if swept and group.benchmark not in drawn:
            each["curves"] = viz.sweep_curves(results, benchmark=group.benchmark)
            drawn.add(group.benchmark)
        each["differing"] = _differing(results.folder, group, album) if album and results.folder else None
    return {
        "name": results.folder.resolve().name if results.folder else "",
        "model": results.settings.get("model") or results.rows[0].get("model", "an unnamed model"),
        "benchmarks": benchmarks,
        "figures": list(_figures(results)),
    }


def _figures(results: Results) -> Iterator[go.Figure]:
    """Each lead metric, and AUROC, against the baselines."""
    unswept = replace(results, rows=[row for row in results.rows if not row.get("swept")])
    leads = dict.fromkeys(lead.name for row in unswept.rows if is_tested(row) and (lead := lead_metric(row)))
    wanted = [(metric, against) for metric in leads for against in BASELINES.values()]
    for metric, against in dict.fromkeys([*wanted, ("auroc", "plain")] if leads else []):
        with suppress(InputError):  # these results have no such interval
            yield viz.method_gains(unswept, metric=metric, against=against)
    if any("accuracy_plus" in row for row in unswept.rows):
        yield viz.mme_radar(unswept)


def _differing(folder: Path, group: Group, album: Album) -> dict[str, Any] | None:
    found = disagreements(folder, group)
    if found is None:
        return None
    methods = list(found[0].replies) if found else [""]
    cards = [
        {"question": each, "changes": each.changes(methods[0]), "photo": album.thumbnail(each.image, each.digest)}
        for each in found
    ]
    counts = Counter(pair for each in found for pair in each.changes(methods[0]).items())
    return {"cards": cards, "reference": methods[0], "methods": methods[1:], "counts": counts}


def _photos(runs: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Each photo once, by its digest."""
    lists = [each["differing"]["cards"] for run in runs for each in run["benchmarks"] if each["differing"]]
    return {card["question"].digest: card["photo"].source for cards in lists for card in cards if card["photo"]}


def _fit(fit: ICT) -> dict[str, Any]:
    rows = [
        [f"{row['alpha']:g}", str(row["top_k"]), *(cell(row, name) for name in ("accuracy", "auroc", "yes_ratio"))]
        for row in fit.tuning.trials
    ]
    figures = [viz.head_heatmap(fit, show=show) for show in SHOWN]
    return {
        "steering": fit,
        "figures": [*figures, viz.head_activations(fit, fit.object.top_heads(1)[0])],
        "tuning": Table("Each setting on the held-back photos", ["alpha", "K", "accuracy", "AUROC", "yes"], rows),
    }
