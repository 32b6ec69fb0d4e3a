"""Finding the model's replies in an answer file, whichever program wrote it.

Programs disagree on names: `text` may be the question or the reply, and `answer` the reply or the truth. So what
a field holds is decided from the whole file, by comparing it with the questions and their labels.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ictlens.core.answers import Answer, after_thinking, parse_answer
from ictlens.core.records import Record, read_records
from ictlens.tasks.base import Item
from ictlens.tasks.yesno import PROMPTS, Question, as_label

_REPLY_FIELDS = (
    *("answer", "text", "caption", "reply", "response", "output", "prediction", "pred"),
    *("model_answer", "model_output", "model_response", "pred_answer", "generated_text"),
)
_TRUTH_FIELDS = ("label", "truth", "ground_truth", "gt", "gt_answer", "target")
_REPLY_BEGINS = re.compile(r"\bassistant\b:?|\[/INST\]|\banswer:", re.IGNORECASE)
_YES_OR_NO_FIRST = re.compile(r"\W*(yes|no)\b(?! or no\b)", re.IGNORECASE)


def answer_rows(answers: str | os.PathLike[str]) -> list[Record]:
    """The rows of an answer file, without the line of settings that ictlens's own begin with."""
    rows = [row for row in read_records(answers) if list(row.fields) != ["settings"]]
    return [_from_lmms_eval(row) if "filtered_resps" in row.fields else row for row in rows]


def _from_lmms_eval(row: Record) -> Record:
    """lmms-eval logs the reply in a list, and the question's id inside `doc` or inside each metric."""
    nested = [each for each in (row.fields, *row.fields.values()) if isinstance(each, dict)]
    ids = {name: each[name] for each in reversed(nested) for name in ("question_id", "image_id") if name in each}
    reply = row.get("filtered_resps")
    while isinstance(reply, list) and len(reply) == 1:
        (reply,) = reply
    return replace(row, fields=ids | {"prompt": row.fields.get("input"), "reply": reply}) if ids else row


def to_answer(row: Record, field: str = "answer") -> Answer:
    """The reply in a row's `field`, with the row's margin if it has one."""
    if not isinstance(text := row.get(field), str):
        raise row.error(f"the answer must be text, not {text!r}")
    return Answer(text, row.number("margin") if row.has("margin") else None)


def find_replies(rows: Sequence[Record], items: Sequence[Item]) -> list[Answer]:
    """The reply in each row, where row i answers item i. Raises where the file does not show which field that is."""
    pairs, other = list(zip(rows, items, strict=True)), {}
    if _text_is_the_question(pairs):
        other["text"] = "the questions"
    if _answer_is_the_truth(pairs, [name for name in _REPLY_FIELDS if name not in other]):
        other["answer"] = "the true labels"
    replies = []
    for row, item in pairs:
        if isinstance(item, Question):
            prompt = row.fields.get("prompt") or row.fields.get("question") or ("text" in other and row.get("text"))
            if isinstance(prompt, str) and not holds_question(prompt, item.text):
                raise row.error(f"answers {prompt!r}, which is not the question in {item.source}")
        names = [name for name in _REPLY_FIELDS if name not in other and row.fields.get(name) is not None]
        if not names:
            found = "".join(f"; {name!r} holds {what}" for name, what in other.items())
            raise row.error(
                f"has no reply (its fields are {list(row.fields)[:12]}{found}). Give the file of the model's "
                f"answers; if this is it, name the field or column with the replies 'reply'"
            )
        answers = [_without_prompt(to_answer(row, name), item) for name in names]
        if len({parse_answer(each.text) if isinstance(item, Question) else each.text for each in answers}) > 1:
            raise row.error(
                f"{' and '.join(map(repr, names))} differ, and either could be the model's reply; "
                f"keep the reply, and remove the other or rename it (the truth to 'label', the question to 'prompt')"
            )
        replies.append(answers[0])
    return replies


def _text_is_the_question(pairs: Sequence[tuple[Record, Item]]) -> bool:
    """Whether every `text` is its item's question, or a question with no reply after it."""
    texts = [(row, item, text) for row, item in pairs if isinstance(text := row.fields.get("text"), str)]
    constant = len(texts) > 1 and len({text for *_, text in texts}) == 1

    def asks(row: Record, item: Item, text: str) -> bool:
        has_rival, said = row.has(*set(_REPLY_FIELDS) - {"text"}), after_thinking(text)
        if _squeezed(text) == _squeezed(item.text):
            return True
        if not isinstance(item, Question):  # a caption's prompt is not known, but is the same for every photo
            return has_rival and constant
        return ("?" in said or (has_rival and holds_question(said, item.text))) and not _after_prompt(said)

    return bool(texts) and all(asks(*each) for each in texts)


def _answer_is_the_truth(pairs: Sequence[tuple[Record, Item]], candidates: Sequence[str]) -> bool:
    """Whether `answer` is the bare label in every row, while another field could be the reply."""
    rows = [(row, item) for row, item in pairs if "answer" in row.fields]
    return any(name != "answer" and name in row.fields for row, _ in rows for name in candidates) and all(
        isinstance(item, Question) and as_label(row.fields["answer"]) == item.label for row, item in rows
    )


def is_question_row(row: Record, labelled: Record) -> bool:
    """Whether a row has only what a question file's has: a question, and in `answer` the label, letter for letter."""
    question = row.fields.get("question") or row.fields.get("text")
    return (
        question is not None
        and not any(row.fields.get(name) not in (None, question) for name in _REPLY_FIELDS if name != "answer")
        and not row.has(*_TRUTH_FIELDS, "margin")
        and holds_question(str(question), labelled.text("question", "text"))
        and row.fields.get("answer") == labelled.get("label", "answer")
    )


def _without_prompt(answer: Answer, item: Item) -> Answer:
    """Some scripts save the prompt with the reply, and the "yes" of "answer yes or no" would be read as the answer."""
    text = after_thinking(answer.text)
    repeats = "?" in text and holds_question(text.partition("?")[0], item.text)
    return replace(answer, text=_after_prompt(text)) if repeats and isinstance(item, Question) else answer


def _after_prompt(text: str) -> str:
    """The reply within a text that has a question in it; empty if none can be made out."""
    if _YES_OR_NO_FIRST.match(text):
        return text
    rest = text.partition("?")[2].strip()
    if begins := _REPLY_BEGINS.search(rest):
        return rest[begins.end() :].strip()
    for instruction in PROMPTS.values():
        rest = rest.removeprefix(instruction.strip())
    return rest if _YES_OR_NO_FIRST.match(rest) else ""


def holds_question(prompt: str, question: str) -> bool:
    """Whether `prompt` holds `question`, whatever instruction follows either."""
    return _squeezed(question.partition("?")[0]) in _squeezed(prompt)


@lru_cache(maxsize=1024)
def _squeezed(text: str) -> str:
    return "".join(text.lower().replace("imange", "image").split())  # some copies of POPE spell it so
