"""Open questions, as in LLaVA-Bench: the replies are shown side by side and not judged."""

import os
from pathlib import Path

from ictlens.core.image_files import require_folder
from ictlens.tasks.base import Item
from ictlens.tasks.question_files import image_of, unique_rows


def load_open(questions: str | os.PathLike[str], images: str | os.PathLike[str]) -> list[Item]:
    """From a file with `image` and `text` in each row."""
    folder = require_folder(images)
    return [
        Item(
            key,
            image_of(row, folder),
            row.text("text", "question"),
            benchmark=Path(questions).stem,
            source=row.source,
        )
        for key, row in unique_rows(questions).items()
    ]
