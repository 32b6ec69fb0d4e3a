"""Scoring a file of answers against a file of questions."""

import os
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.image_files import require_folder
from ictlens.core.records import Record, read_records
from ictlens.tasks.pope import to_question
from ictlens.tasks.question_files import id_of, unique_rows
from ictlens.tasks.yesno import YesNoScorer

type _Path = str | os.PathLike[str]


def score_files(questions: _Path, answers: _Path, *, labels: _Path | None = None) -> list[dict[str, Any]]:
    """One row of metrics per split (the questions' `category`, or else the whole file).

    Answers meet questions by `question_id`. `labels` is for LLaVA's layout: a folder with one POPE file
    per split, named `..._{category}.json`, whose rows meet the split's questions by order.
    """
    rows = unique_rows(questions)
    replies = _match(rows, answers)
    splits: defaultdict[str, dict[int | str, Record]] = defaultdict(dict)
    for key, row in rows.items():
        splits[str(row.fields.get("category") or Path(questions).stem)][key] = row
    scores, unused = [], Path()
    for split, asked in splits.items():
        labelled = list(asked.values())
        if labels is not None:
            labelled = _label_rows(labelled, require_folder(labels), split)
        truth = [to_question(key, row, unused, split) for key, row in zip(asked, labelled, strict=True)]
        scorer = YesNoScorer(truth, [replies[key] for key in asked])
        scores.append({"benchmark": split, "method": Path(answers).stem, **scorer.row()})
    return scores


def answer_rows(answers: _Path) -> list[Record]:
    """The rows of an answer file, without the line of settings that ictlens's own begin with."""
    return [row for row in read_records(answers) if list(row.fields) != ["settings"]]


def to_answer(row: Record) -> Answer:
    text, margin = row.get("answer", "text", "caption"), row.number("margin") if row.has("margin") else None
    if not isinstance(text, str):
        raise row.error(f"the answer must be text, not {text!r}")
    return Answer(text, margin)


def _match(asked: dict[int | str, Record], answers: _Path) -> dict[int | str, Answer]:
    replies: dict[int | str, Answer] = {}
    for row in answer_rows(answers):
        key, answer = id_of(row), to_answer(row)
        if key not in asked:
            raise row.error(f"question_id {key!r} is not among the questions")
        prompt = row.fields.get("prompt") or row.fields.get("question")
        if isinstance(prompt, str) and not _same_question(asked[key], prompt):
            raise row.error(f"answers {prompt!r}, which is not the question in {asked[key].source}")
        if replies.setdefault(key, answer).text != answer.text:
            raise row.error(f"question_id {key!r} was already answered {replies[key].text!r}")
    missing = [row for key, row in asked.items() if key not in replies]
    if missing:
        raise missing[0].error(f"has no answer in {answers} ({len(missing)} of {len(asked)} are missing)")
    return replies


def _same_question(row: Record, prompt: str) -> bool:
    """Whether `prompt` holds the row's question, whatever instruction follows either."""
    return _squeezed(row.text("text", "question").partition("?")[0]) in _squeezed(prompt)


@lru_cache(maxsize=1024)
def _squeezed(text: str) -> str:
    return "".join(text.lower().replace("imange", "image").split())  # some copies of POPE spell it so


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
        if not (same_image and _same_question(label, question.text("text", "question"))):
            raise label.error(f"labels another question than {question.source}, which it meets by order")
    return rows
