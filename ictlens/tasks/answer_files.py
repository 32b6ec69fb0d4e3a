"""Scoring a file of answers against a file of questions."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.image_files import require_folder
from ictlens.core.records import Record, read_records
from ictlens.tasks.base import scored_by
from ictlens.tasks.question_files import id_of, unique_rows
from ictlens.tasks.replies import answer_rows, find_replies, holds_question, is_question_row
from ictlens.tasks.yesno import Question, YesNoScorer, label_of

type _Path = str | os.PathLike[str]
type _Id = int | str


def score_files(questions: _Path, answers: _Path, *, labels: _Path | None = None) -> list[dict[str, Any]]:
    """One row of metrics per split (the questions' `category`, or else the whole file).

    Answers meet questions by `question_id`. `labels` is for LLaVA's layout: a folder with one POPE file
    per split, named `..._{category}.json`, whose rows meet the split's questions by order.
    """
    splits: defaultdict[str, dict[_Id, Record]] = defaultdict(dict)
    asked = unique_rows(questions)
    for key, row in asked.items():
        splits[str(row.fields.get("category") or Path(questions).stem)][key] = row
    labelled: dict[_Id, Record] = {}
    items: dict[_Id, Question] = {}
    for split, rows in splits.items():
        own = list(rows.values())
        labelled |= zip(rows, own if labels is None else _label_rows(own, require_folder(labels), split), strict=True)
        for key, row in rows.items():
            items[key] = Question(key, Path(), row.text("question", "text"), label_of(labelled[key]), source=row.source)
    replies, scores = _match(items, labelled, answers), []
    for split, rows in splits.items():
        truth = [items[key] for key in rows]
        scorer = YesNoScorer(truth, [replies[key] for key in rows])
        scores.append({"benchmark": split, "method": Path(answers).stem, **scorer.row(), **scored_by(truth)})
    return scores


def _match(items: dict[_Id, Question], labelled: dict[_Id, Record], answers: _Path) -> dict[_Id, Answer]:
    """Each question's reply, by id."""
    rows = answer_rows(answers)
    keys = [id_of(row) for row in rows]
    for key, row in zip(keys, rows, strict=True):
        if key not in items:
            raise row.error(f"question_id {key!r} is not among the questions")
    if rows and all(is_question_row(row, labelled[key]) for key, row in zip(keys, rows, strict=True)):
        raise InputError(
            f"{answers}: looks like a question file, since every 'answer' is the true label. Give the file of the "
            f"model's answers; if this is it, rename 'answer' to 'reply'"
        )
    replies: dict[_Id, Answer] = {}
    for key, row, answer in zip(keys, rows, find_replies(rows, [items[key] for key in keys]), strict=True):
        if replies.setdefault(key, answer).text != answer.text:
            raise row.error(f"question_id {key!r} was already answered {replies[key].text!r}")
    if missing := [item for key, item in items.items() if key not in replies]:
        raise InputError(
            f"{missing[0].source}: has no answer in {answers} ({len(missing)} of {len(items)} are missing)"
        )
    return replies


def _label_rows(asked: list[Record], folder: Path, split: str) -> list[Record]:
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".json", ".jsonl")
        and not path.name.startswith(".")
        and f"_{path.stem}".lower().endswith(f"_{split.lower()}")
    ]
    if len(files) != 1:
        raise InputError(f"{folder}: expected one label file named ..._{split}.json, found {len(files)}")
    rows = read_records(files[0])
    if len(rows) != len(asked):
        raise InputError(f"{files[0]}: {len(rows)} labels for the {len(asked)} questions of split {split!r}")
    for label, question in zip(rows, asked, strict=True):
        same_image = label.text("image") == question.fields.get("image", label.text("image"))
        if not (same_image and holds_question(question.text("text", "question"), label.text("text", "question"))):
            raise label.error(f"labels another question than {question.source}, which it meets by order")
    return rows
