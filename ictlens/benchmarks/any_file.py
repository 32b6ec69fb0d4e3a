"""A question file of any kind."""

import os
from collections.abc import Sequence

from ictlens.benchmarks.base import Item
from ictlens.benchmarks.choice import load_choices
from ictlens.benchmarks.open_ended import load_open
from ictlens.benchmarks.pope import load_pope
from ictlens.records import read_records


def load_questions(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> Sequence[Item]:
    """Multiple choice if the file has `options`, yes/no if it has a `label` or `answer`, and else open questions."""
    rows = read_records(questions)
    if any(row.has("options") for row in rows):
        return load_choices(questions, images)
    if any(name in row.fields for row in rows for name in ("label", "answer")):
        return load_pope(questions, images)
    for row in rows:
        for name, value in row.fields.items():
            if str(value).strip().lower() in ("yes", "no"):
                raise row.error(f"{name!r} looks like a yes/no label; call it 'label' to have the answers scored")
    return load_open(questions, images)
