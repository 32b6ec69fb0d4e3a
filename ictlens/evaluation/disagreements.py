"""The questions of a results folder on which its methods differ."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ictlens.core.answers import Answer, Window, parse_answer
from ictlens.core.records import Record, read_records
from ictlens.evaluation.answer_file import stored_answer
from ictlens.evaluation.controls import cross_fitted
from ictlens.evaluation.findings import PLAIN, best_rows, points_of
from ictlens.evaluation.folder_files import ANSWERS, QUESTIONS, QUESTIONS_NAME, answers_folder
from ictlens.evaluation.rows import Group
from ictlens.tasks.choice_replies import parse_choice
from ictlens.tasks.mme import MMEScorer
from ictlens.tasks.yesno import as_label


@dataclass(frozen=True)
class Reply:
    """One method's answer to one question."""

    text: str
    meaning: object
    """What the scorer reads in it. Replies that mean the same do not differ."""
    right: bool | None
    """None if the question has no one right answer."""
    window: Window | None


@dataclass(frozen=True)
class Disagreement:
    """A question, and the replies to it by method."""

    image: str
    digest: str
    text: str
    options: Sequence[str]
    truth: str | None
    replies: Mapping[str, Reply]

    def sides(self) -> list[tuple[Reply, list[str]]]:
        """Each different reply, and the methods that gave it."""
        found: dict[object, tuple[Reply, list[str]]] = {}
        for method, reply in self.replies.items():
            found.setdefault(reply.meaning, (reply, []))[1].append(method)
        return list(found.values())

    def windows(self) -> dict[Window, list[str]]:
        """Each part of the photo that was looked at again, and by which methods."""
        found: dict[Window, list[str]] = {}
        for method, reply in self.replies.items():
            if reply.window:
                found.setdefault(reply.window, []).append(method)
        return found

    def changes(self, reference: str) -> dict[str, str]:
        """Each method that differs from `reference`, and whether it `fixes`, `breaks` or only `changes` the reply."""
        before = self.replies[reference]
        return {
            method: "fixes" if reply.right else "breaks" if before.right else "changes"
            for method, reply in self.replies.items()
            if reply.meaning != before.meaning
        }


def disagreements(folder: Path, group: Group) -> list[Disagreement] | None:
    """All of a benchmark's, in the order asked. None if the folder does not hold two of the group's methods.

    Of a sweep, only the best setting takes part. A sampled method takes part once for each seed.
    """
    file = answers_folder(folder, group.benchmark) / QUESTIONS_NAME
    if not QUESTIONS.owns(file):
        return None
    questions = read_records(file)
    stored = _stored(file.parent, group, questions)
    if len(stored) < 2:
        return None
    yes_no = all(row.fields.get("label") in ("yes", "no") for row in questions)
    parse = MMEScorer.parse if any("accuracy_plus" in row for row in group.rows) else parse_answer
    found = []
    for index, row in enumerate(questions):
        options, truth = row.fields.get("options"), row.fields.get("label", row.fields.get("answer"))
        options = list(map(str, options)) if isinstance(options, list) else []
        replies = {}
        for method, answers in stored.items():
            answer = answers[index]
            meaning: object
            if yes_no:
                right = (meaning := parse(answer.text)) == (truth == "yes")
            elif options and truth:
                right = (meaning := parse_choice(answer.text, options)) == truth
            else:  # open replies, or a scorer of the user's own, whose reading of them is not stored
                right, meaning = None, answer.text.strip().rstrip(".").casefold()
            replies[method] = Reply(answer.text, meaning, right, answer.window)
        if len({reply.meaning for reply in replies.values()}) > 1:
            asked = row.text("image"), row.text("sha256"), str(row.fields.get("text", ""))
            found.append(Disagreement(*asked, options, None if truth is None else str(truth), replies))
    return found


def _stored(folder: Path, group: Group, questions: Sequence[Record]) -> dict[str, list[Answer]]:
    """Each method's answers in the questions' order, plain's first."""
    points, ids = points_of(group), [row.get("question_id") for row in questions]
    methods = {
        row["method"]: row for row in [*(row for row in group.rows if row not in points), *best_rows(points)[:1]]
    }
    files, found = sorted(folder.glob("*.jsonl")), dict[str, list[Answer]]()
    labels = [bool(as_label(row.fields.get("label"))) for row in questions]
    photos = [row.text("sha256") for row in questions]
    for method in sorted(methods, key=lambda name: name != PLAIN):
        if methods[method].get("cross_fitted"):  # its answers are worked out from plain's, and not stored
            if derived := found.get(PLAIN) and cross_fitted(found[PLAIN], labels, photos):
                found[method] = derived
            continue
        for file in (file for file in files if file.stem.partition("#")[0] == method and ANSWERS.owns(file)):
            rows = _answer_rows(file)
            if all(key in rows for key in ids):
                answers = [stored_answer(rows[key]) for key in ids]
                biased = methods[method].get("own_bias") and cross_fitted(answers, labels, photos)
                found[file.stem.replace("#", ", draw ")] = biased or answers
    return found


def _answer_rows(file: Path) -> dict[int | str, Record]:
    rows = {}
    for number, line in enumerate(file.read_bytes().splitlines()[1:], 2):
        with suppress(json.JSONDecodeError, UnicodeDecodeError):  # a run that is killed leaves half a line
            row = Record.of(json.loads(line), f"{file}, row {number}")
            rows[row.get("question_id")] = row
    return rows
