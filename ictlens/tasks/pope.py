"""POPE (Li et al., arXiv 2305.10355), and any other file of yes/no questions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.image_files import require_folder
from ictlens.core.records import Record
from ictlens.data.hub import hub_rows
from ictlens.data.photos import Photo, located
from ictlens.tasks.question_files import id_of, image_of, unique_rows
from ictlens.tasks.yesno import Question, label_of

HUB_COPY = "lmms-lab-encoder/POPE"

_OBJECT = re.compile(r"is there (?:an? |any )?(.+?) in (?:the|this) (?:iman?ge|picture|photo)\b", re.IGNORECASE)


def load_pope(
    questions: str | os.PathLike[str] = HUB_COPY, images: str | os.PathLike[str] | None = None
) -> list[Question]:
    """Yes/no questions from a file (JSON Lines, a JSON array or CSV) about the images in a folder.

    Rows have `image`, `text` (or `question`), `label` (or `answer`) and perhaps `question_id`. The file's name
    becomes the benchmark's. Without `images`, `questions` names a hub copy, which brings its own.
    """
    if images is not None:
        folder, name = require_folder(images), Path(questions).stem
        return [to_question(key, row, image_of(row, folder), name) for key, row in unique_rows(questions).items()]
    if Path(questions).is_file():
        raise InputError(f"{questions}: give the folder of its images too")
    return [
        to_question(id_of(row), row, image, f"coco_pope_{row.text('category')}")
        for image, row in hub_rows(questions, lambda row: row.text("image_source"), split="test")
    ]


def to_question(key: int | str, row: Record, image: Path, benchmark: str) -> Question:
    return Question(key, image, row.text("text", "question"), label_of(row), benchmark=benchmark, source=row.source)


def ask_about(name: str) -> str:
    """POPE's question about an object.

    >>> ask_about("umbrella")
    'Is there an umbrella in the image?'
    """
    return f"Is there {with_article(name)} in the image?"


def with_article(name: str) -> str:
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def object_of(question: Question) -> str:
    """The inverse of `ask_about`."""
    match = _OBJECT.match(question.text)
    if not match:
        raise InputError(f"fitting needs questions like {ask_about('cat')!r}, not {question.text!r}")
    return match[1].lower()


def photos_of(questions: Iterable[Question]) -> list[Photo]:
    """What POPE questions say about their photos: which objects are there and which are not, but not where."""
    known: dict[Path, dict[str, bool]] = {}
    sources: dict[Path, str] = {}
    for question in questions:
        sources.setdefault(question.image, question.source)
        with located(question.source):
            name = object_of(question)
            if known.setdefault(question.image, {}).setdefault(name, question.label) != question.label:
                raise InputError(f"{question.image.name} is labelled both with and without {name!r}")
    return [
        Photo(image, {name: () for name in labels if labels[name]}, frozenset(labels), sources[image])
        for image, labels in known.items()
    ]
