"""POPE question files, and the prompts that their questions are put with."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ictlens.errors import InputError
from ictlens.images import image_in, require_folder
from ictlens.records import Record, read_records
from ictlens.samples import Photo, Question, located

PROMPTS = {
    "yes-no": " Please answer yes or no.",
    "llava": "\nAnswer the question using a single word or phrase.",
    "vcd": " Please answer this question with one word.",
    "ict-release": "Please answer this question in one word.",
    "none": "",
}
"""What follows a question, by name."""

_LABELS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_OBJECT = re.compile(r"is there (?:an? |any )?(.+?) in (?:the|this) (?:iman?ge|picture|photo)\b", re.IGNORECASE)


def load_pope(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> list[Question]:
    """The questions of a POPE file (JSON Lines or an array) about the images in a folder.

    Rows have `question_id`, `image`, `text` and `label`. The file's name becomes the benchmark's.
    """
    folder = require_folder(images)
    return [to_question(row, folder, Path(questions).stem) for row in unique_rows(questions)]


def unique_rows(questions: str | os.PathLike[str]) -> list[Record]:
    """The rows of a question file, whose ids must differ."""
    rows: dict[int | str, Record] = {}
    for row in read_records(questions):
        key = row.id("question_id", "id")
        if rows.setdefault(key, row) is not row:
            raise row.error(f"question_id {key!r} is already used in {rows[key].source}")
    return list(rows.values())


def to_question(row: Record, folder: Path, benchmark: str) -> Question:
    label = _LABELS.get(str(row.get("label", "answer")).strip().rstrip(".").lower())
    if label is None:
        raise row.error(f"the label must be yes or no, not {row.get('label', 'answer')!r}")
    name = row.text("image")
    with located(row.source):
        image = image_in(folder, name)
    return Question(row.id("question_id", "id"), image, row.text("text", "question"), label, benchmark, row.source)


def to_row(question: Question, image: str) -> dict[str, Any]:
    """A question as a row of a POPE file, in which its image is called `image`."""
    label = "yes" if question.label else "no"
    return {"question_id": question.id, "image": image, "text": question.text, "label": label}


def ask_about(name: str) -> str:
    """POPE's question about an object.

    >>> ask_about("umbrella")
    'Is there an umbrella in the image?'
    """
    return f"Is there {'an' if name[0].lower() in 'aeiou' else 'a'} {name} in the image?"


def with_prompt(text: str, prompt: str) -> str:
    """A question followed by the instruction named `prompt`, unless it ends in one of them already."""
    if prompt not in PROMPTS:
        raise InputError(f"unknown prompt {prompt!r}; choose from {', '.join(PROMPTS)}")
    if text.endswith(tuple(suffix.strip() for suffix in PROMPTS.values() if suffix)):
        return text
    return text + PROMPTS[prompt]


def photos_of(questions: Iterable[Question]) -> list[Photo]:
    """What POPE questions say about their photos: which objects are there and which are not, but not where."""
    known: dict[Path, dict[str, bool]] = {}
    sources: dict[Path, str] = {}
    for question in questions:
        sources.setdefault(question.image, question.source)
        with located(question.source):
            match = _OBJECT.match(question.text)
            if not match:
                raise InputError(f"fitting needs questions like {ask_about('cat')!r}, not {question.text!r}")
            name = match[1].lower()
            if known.setdefault(question.image, {}).setdefault(name, question.label) != question.label:
                raise InputError(f"{question.image.name} is labelled both with and without {name!r}")
    return [
        Photo(image, {name: () for name in labels if labels[name]}, frozenset(labels), sources[image])
        for image, labels in known.items()
    ]
