"""Rows of results: declared metrics, which rows stand together, verdicts, notes and the spreadsheet."""

import csv
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from ictlens import InputError, Question, Results, viz
from ictlens.core.answers import Answer
from ictlens.data.lexicon import Lexicon
from ictlens.evaluation.intervals import score
from ictlens.evaluation.side_by_side import write_sheet
from ictlens.tasks.base import Item, Scorer, scored_by
from ictlens.tasks.chair import Caption
from ictlens.tasks.choice import Choice
from ictlens.tasks.metric import Metric
from ictlens.tasks.yesno import YesNoScorer

QUESTIONS = [Question(n, Path(f"{n}.jpg"), "Is there a cat?", True) for n in range(8)]
CAPTIONS = [Caption(n, Path(f"{n}.jpg"), "Describe.", frozenset({"dog"}), Lexicon.load()) for n in range(8)]


def rows_of(items, replies):
    """Each method gives the same reply to every item."""
    answers = {method: [[Answer(text)] * len(items)] for method, text in replies.items()}
    scored = score(items, [item.image.name for item in items], answers)
    return [{"benchmark": "b", "method": method, **row} for method, row in scored.items()]


def stored(rows, folder):
    assert all(isinstance(value, str | int | float) for row in rows for value in row.values())
    (folder / "results.json").write_text(json.dumps(rows))
    return Results.load(folder)


def with_letters(parent, **attributes):
    """Questions whose scorer also gives `letters`, a thousandth of the replies' mean length."""

    class Letters(parent):
        def __init__(self, items, answers):
            super().__init__(items, answers)
            self.lengths = np.array([len(answer.text) / 1000 for answer in answers])

        def weighted(self, weights):
            known = {} if parent is Scorer else super().weighted(weights)
            return {**known, "letters": weights @ self.lengths / weights.sum(1)}

    kind = type("Own", (Question,), {"scorer": type("Declaring", (Letters,), attributes)})
    return [kind(each.id, each.image, each.text, each.label) for each in QUESTIONS]


@pytest.mark.parametrize("parent", [Scorer, YesNoScorer])
def test_an_undeclared_metric_is_printed_alone_or_beside_known_ones(parent, tmp_path):
    (table,) = stored(rows_of(with_letters(parent), {"plain": "Yes"}), tmp_path).tables()
    assert (table.header[-1], table.rows[0][-1]) == ("letters", "0.003")
    assert ("accuracy" in table.header) == (parent is YesNoScorer)


def test_a_headline_tuple_gives_intervals_and_a_verdict_with_no_direction(tmp_path):
    rows = rows_of(with_letters(Scorer, headline=("letters",)), {"plain": "Yes", "mine": "No"})
    old = [{k: v for k, v in row.items() if k not in ("metrics", "truth", "scorer_version")} for row in rows]
    for results in (stored(rows, tmp_path), stored(old, tmp_path)):
        assert results.tables()[0].rows[1] == ["mine", "0.002 [0.002, 0.002]", "-0.001 [-0.001, -0.001]"]
        assert results.verdicts() == ["b: mine's letters is below plain."]


def test_a_declaration_survives_the_file_and_decides_table_verdict_and_figure(tmp_path):
    letters = Metric("letters", "Letters", scale=1000, better="lower", headline=True, decimals=0)
    results = stored(rows_of(with_letters(YesNoScorer, metrics=(letters,)), {"plain": "Yes", "mine": "No"}), tmp_path)
    (table,) = results.tables()
    assert table.header == ["method", "Letters", "accuracy", "F1", "yes", "parsed", "vs plain"]
    assert table.rows[1] == ["mine", "2 [2, 2]", "0.0", "0.0", "0.0", "100.0", "-1 [-1, -1]"]
    assert results.verdicts() == ["b: mine's Letters is better than plain."]
    assert viz.method_gains(results, metric="letters").data[0].x == pytest.approx([-1])
    assert results.row("mine")["f1_vs_plain"] == -1


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Metric("x", better="more"), "choose 'higher'"),
        (lambda: with_letters(Scorer, metrics=("letters",)), "must be a tuple such as"),
        (lambda: rows_of(with_letters(Scorer, weighted=lambda _, w: {"truth": w.sum(1)}), {"a": ""}), "rename it"),
    ],
)
def test_a_bad_declaration_names_its_cause(attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt()


def test_built_in_metrics_need_no_declaration_in_the_row_and_keep_their_order():
    assert not any("metrics" in rows_of(items, {"plain": "Yes"})[0] for items in (QUESTIONS, CAPTIONS))
    (table,) = Results.load("smolvlm-256m").only(benchmarks="chair").tables()
    assert table.header == ["method", "CHAIRs", "CHAIRi", "recall", "words", "vs plain"]


def test_every_method_but_baselines_controls_and_sweeps_gets_a_verdict():
    rows = rows_of(CAPTIONS, {"plain": "A cat.", "mine": "A dog.", "luck": "A dog.", "step": "A dog."})
    rows[2]["control"] = rows[3]["swept"] = True
    assert Results(rows).verdicts() == ["b: mine's CHAIRs is better than plain."]
    rows = rows_of(QUESTIONS, {"plain": "No", "mine": "No", "yes-bias": "Yes"})
    rows[2]["cross_fitted"] = True
    verdict = "b: mine's accuracy is not distinguishable from plain, and worse than yes-bias (cross-fitted)."
    assert Results(rows).verdicts() == [verdict]
    assert Results(rows).tables()[0].rows[2][0] == "yes-bias (cross-fitted)"


def test_old_controls_and_sweeps_are_known_by_name_and_new_ones_are_not(tmp_path):
    names = ["plain", "random-shift", "transfer-random", "alpha=1,beta=1,top_k=2", "transfer"]
    rows = [{**row, "alpha": 1, "beta": 1, "top_k": 2} for row in rows_of(QUESTIONS, dict.fromkeys(names, "Yes"))]
    assert len(stored(rows, tmp_path).verdicts()) == 4
    old = stored([{k: v for k, v in row.items() if k != "scorer_version"} for row in rows], tmp_path)
    assert old.verdicts() == ["b: transfer's accuracy is not distinguishable from plain."]
    assert viz.sweep_curves(old).data[0].x == (1,)


@dataclass(frozen=True)
class Tagged(Item):
    tags: frozenset


@pytest.mark.parametrize(
    ("item", "change"),
    [
        (QUESTIONS[0], {"label": False}),
        (QUESTIONS[0], {"text": "Is there a dog?"}),
        (CAPTIONS[0], {"truth": frozenset({"dog", "cat"})}),
        (CAPTIONS[0], {"lexicon": Lexicon({"dog": "dog"})}),
        (Choice(0, Path(), "", ("a", "b"), "A"), {"options": ("b", "a")}),
        (Choice(0, Path(), "", ("a", "b"), "A"), {"answer": "B"}),
        (Tagged(0, Path(), "", frozenset("ab")), {"tags": frozenset("a")}),
    ],
)
def test_the_truth_follows_what_scores_an_item_and_not_its_place(item, change):
    other = replace(item, id=1)
    assert scored_by([item, other]) == scored_by([other, replace(item, image=Path("moved"), source="elsewhere")])
    assert scored_by([item, other])["truth"] != scored_by([replace(item, **change), other])["truth"]


def test_rows_of_another_truth_or_version_get_their_own_table_and_series():
    first = rows_of(CAPTIONS, {"plain": "A cat.", "a": "A dog."})
    wider = [replace(item, truth=frozenset({"dog", "cat"})) for item in CAPTIONS]
    older = [{**row, "scorer_version": 1} for row in first]
    results = Results([*first, *rows_of(wider, {"plain": "A cat.", "b": "A dog."}), *older])
    tables = results.tables()
    assert [[row[0] for row in table.rows] for table in tables] == [["plain", "a"], ["plain", "b"], ["plain", "a"]]
    assert len({table.title for table in tables}) == 3
    assert [list(series.x) for series in viz.method_gains(results, metric="chair_s").data] == [[-100], [0], [-100]]


def test_notes_stay_with_their_rows_and_are_shown_once(tmp_path):
    rows = rows_of(QUESTIONS, {"plain": "Yes", "mine": "No"})
    rows[0]["notes"], rows[1]["notes"] = "Both.", "Both.\nOnly mine."
    results = stored(rows, tmp_path)
    for shown in (str(results), results.markdown(), results._repr_html_()):
        assert (shown.count("Both."), shown.count("Only mine.")) == (1, 1)
    assert Results(rows, ["Given.", "Only mine."]).only(methods="plain").notes == ["Given.", "Both."]


@pytest.mark.parametrize(
    ("text", "ours"),
    [('{"format": 1, "model": "m"}', True), ('{"format": "A4"}', False), ("[1]", False), ("// x", False)],
)
def test_settings_come_from_our_own_file_only(text, ours, tmp_path):
    assert stored(rows_of(QUESTIONS, {"plain": "Yes"}), tmp_path).settings == {}
    (tmp_path / "settings.json").write_text(text)
    assert Results.load(tmp_path / "results.json").settings == (json.loads(text) if ours else {})


@pytest.mark.parametrize("item", [QUESTIONS[0], Choice(0, Path("a.jpg"), "Which?", ("a", "b"), "A")])
@pytest.mark.parametrize("name", ["label", "Label", "text", "image", "question_id", "Question ID", "answer", "options"])
def test_no_method_takes_a_questions_column(item, name, tmp_path):
    write_sheet(tmp_path / "b.csv", [item], {name: {0: "mine"}, "plain": {0: "theirs"}})
    (row,) = csv.DictReader((tmp_path / "b.csv").read_text("utf-8-sig").splitlines())
    asked = {key: str(value) for key, value in item.row(item.image.name).items()}
    assert row == {**asked, f"{name} (method)": "mine", "plain": "theirs"}
