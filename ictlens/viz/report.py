"""A fit, results of any methods, or a comparison, as one HTML file that opens with no network and no Python."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ictlens import viz
from ictlens.core.errors import InputError
from ictlens.core.page import Page, page_kind
from ictlens.core.records import read_records
from ictlens.core.tables import Table
from ictlens.evaluation.belonging import require_made_with, with_caveats
from ictlens.evaluation.comparison import Comparison
from ictlens.evaluation.folder_files import ANSWERS, QUESTIONS, QUESTIONS_NAME
from ictlens.evaluation.results import Results, cell
from ictlens.methods.ict.fit import ICT
from ictlens.tasks.replies import to_answer
from ictlens.viz.grids import SHOWN

type _Path = str | os.PathLike[str]

REPORT = page_kind("a report", "(?:ICT on|Results of) .*")
COMPARISON = page_kind("a comparison page", "Shift vectors of .*")
SWEEP_PAGE = page_kind("a sweep's page", "Sweep")

_EXAMPLES = 8
_MOST_METHODS = 12  # more than these are a sweep, whose rows the curves show
_MATCHES = 10


def write_report(out: _Path, steering: ICT | Results | _Path | None, *results: Results | _Path) -> None:
    """Write the page for a fit (or steering file) and any number of results (or their folders).

    For methods that use no fit, leave it out or give None.

    A folder also gives examples: the questions on which its methods differ most. `out` must be a new file,
    or an earlier report. Results of another fit or model are refused.
    """
    REPORT.check(Path(out), [each for each in (steering, *results) if isinstance(each, str | os.PathLike)])
    if isinstance(steering, Results) or (
        isinstance(steering, str | os.PathLike) and Path(steering, "answers").is_dir()
    ):
        results = (steering, *results)
        steering = None
    if not (steering or results):
        raise InputError("a report needs steering, results or both (--steering, --results)")
    fit, loaded = ICT.given(steering) if steering else None, []
    for given in results:
        folder = None if isinstance(given, Results) else Path(given).parent if Path(given).is_file() else Path(given)
        each = given if isinstance(given, Results) else Results.load(given)
        if fit:
            require_made_with(each, fit, f"the results in {folder}" if folder else "the results")
        loaded.append((with_caveats(each, fit, folder) if fit and folder else each, folder))
    models = [each.settings.get("model") or each.rows[0].get("model", "an unnamed model") for each, _ in loaded]
    page = Page(f"ICT on {fit.model.name}" if fit else f"Results of {' and '.join(dict.fromkeys(models))}")
    if fit:
        page.verbatim(repr(fit))
    for (each, folder), model in zip(loaded, models, strict=True):
        page.heading((f"Results: {folder.name}" if folder else "Results") + f" ({model})" * (len(set(models)) > 1))
        _results(page, each)
        for table in _examples(folder) if folder else ():
            page.table(table)
    if fit:
        _heads(page, fit)
    page.save(Path(out), REPORT)


def _heads(page: Page, ict: ICT) -> None:
    page.heading("Heads")
    for show in SHOWN:
        page.figure(viz.head_heatmap(ict, show=show))
    page.figure(viz.head_activations(ict, ict.object.top_heads(1)[0]))
    trials = ict.tuning.trials
    if trials:
        page.heading("Tuning")
        rows = [
            [f"{row['alpha']:g}", str(row["top_k"]), *(cell(row, name) for name in ("accuracy", "auroc", "yes_ratio"))]
            for row in trials
        ]
        page.table(Table("Each setting on the held-back photos", ["alpha", "K", "accuracy", "AUROC", "yes"], rows))


def _results(page: Page, results: Results) -> None:
    swept = dict.fromkeys(row["benchmark"] for row in results.rows if row.get("swept"))
    for benchmark in swept:
        page.figure(viz.sweep_curves(results, benchmark=benchmark))
    for metric in () if swept else ("accuracy", "auroc", "chair_s"):
        with suppress(InputError):  # these results have no such interval
            page.figure(viz.method_gains(results, metric=metric))
    if any("accuracy_plus" in row for row in results.rows):
        page.figure(viz.mme_radar(results))
    page.results(results)


def _examples(folder: Path) -> Iterator[Table]:
    for questions in sorted(filter(QUESTIONS.owns, folder.glob(f"answers/*/{QUESTIONS_NAME}"))):
        files = sorted(filter(ANSWERS.owns, questions.parent.glob("*.jsonl")))
        if not 0 < len(files) <= _MOST_METHODS:
            continue
        replies = [{row.get("question_id"): to_answer(row).text for row in read_records(file)[1:]} for file in files]
        rows = [
            [f"{row.get('image')}\n{row.get('text')}", str(row.fields.get("label", ""))]
            + [each.get(row.get("question_id"), "") for each in replies]
            for row in read_records(questions)
        ]
        rows.sort(key=lambda row: -len({reply.lower().rstrip(".") for reply in row[2:]}))
        title = f"{questions.parent.name}: where the methods differ most"
        yield Table(title, ["question", "truth", *(file.stem for file in files)], rows[:_EXAMPLES], prose=True)


def write_comparison(out: _Path, comparison: Comparison) -> None:
    """Write the page for what `compare` returned. `out` must be a new file, or an earlier comparison."""
    COMPARISON.check(Path(out))
    page = Page(f"Shift vectors of {' and '.join(comparison.fits)}")
    page.text("Two models' heads share no basis, so every measure stands beside what chance alone gives.")
    for index, pair in enumerate(comparison.pairs):
        page.table(pair.table())
        if pair.cka is not None:
            page.figure(viz.cka_heatmap(comparison, pair=index))
            rows = [[str(first), str(second), f"{value:.3f}"] for first, second, value in pair.matches[:_MATCHES]]
            page.table(Table("The closest pairs of heads", [*pair.names, "CKA"], rows))
    page.figure(viz.depth_curves(comparison))
    page.figure(viz.shift_map(comparison))
    page.figure(viz.shift_map(comparison, method="pca"))
    page.save(Path(out), COMPARISON)


def write_sweep(out: _Path, results: Results) -> None:
    """Write the curves and the table of what `sweep` returned."""
    page = Page("Sweep")
    for benchmark in dict.fromkeys(row["benchmark"] for row in results.rows):
        page.figure(viz.sweep_curves(results, benchmark=benchmark))
    page.results(results)
    page.save(Path(out), SWEEP_PAGE)
