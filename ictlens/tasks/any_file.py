"""A file of labelled questions, of either kind."""

import os
from collections.abc import Sequence

from ictlens.core.records import read_records
from ictlens.tasks.base import Item
from ictlens.tasks.choice import load_choices
from ictlens.tasks.pope import load_pope


def load_questions(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> Sequence[Item]:
    """Multiple choice if the file has an `options` field, and else yes/no questions."""
    has_options = any(row.has("options") for row in read_records(questions))
    return load_choices(questions, images) if has_options else load_pope(questions, images)
