"""A file of labelled questions, of either kind."""

import os
from collections.abc import Sequence

from ictlens.benchmarks.base import Item
from ictlens.benchmarks.choice import load_choices
from ictlens.benchmarks.pope import load_pope
from ictlens.records import read_records


def load_questions(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> Sequence[Item]:
    """Multiple choice if the file has an `options` field, and else yes/no questions."""
    has_options = any(row.has("options") for row in read_records(questions))
    return load_choices(questions, images) if has_options else load_pope(questions, images)
