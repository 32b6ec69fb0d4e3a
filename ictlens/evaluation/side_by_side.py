"""Every method's reply to each question, side by side: as a spreadsheet, and as a page."""

import csv
import io
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from ictlens.core.album import Thumbnail
from ictlens.core.files import write_bytes
from ictlens.core.page import write_page
from ictlens.core.records import field_name
from ictlens.evaluation.folder_files import REPLIES_PAGE
from ictlens.tasks.base import Item

type Replies = Mapping[str, Mapping[int | str, str]]
"""By method, then by question id."""

# A column of replies under one of these names would be read as part of the question.
_QUESTION_FIELDS = ("id", "question", "label", "answer", "options", "category")


def write_sheet(path: Path, items: Sequence[Item], replies: Replies) -> None:
    """A CSV file with a row per question and a column per method, headed "NAME (method)" if its name is taken."""
    asked = [item.row(item.image.name) for item in items]
    columns = list(dict.fromkeys(name for row in asked for name in row))
    taken = {*map(field_name, columns), *_QUESTION_FIELDS}
    lines = [[*columns, *(f"{name} (method)" if field_name(name) in taken else name for name in replies)]]
    for item, row in zip(items, asked, strict=True):
        lines.append([*(row.get(name, "") for name in columns), *(each[item.id] for each in replies.values())])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([_inert(str(cell)) for cell in line] for line in lines)
    write_bytes(path, text.getvalue().encode("utf-8-sig", "replace"))  # without the mark, Excel guesses the encoding


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_replies(path: Path, items: Sequence[Item], replies: Replies) -> None:
    """An HTML page with each photo, its questions and every method's replies, for replies that no scorer judges."""
    photos = [(Thumbnail.of(image), list(asked)) for image, asked in groupby(items, lambda item: item.image)]
    title = f"{items[0].benchmark}: the replies side by side"
    write_page(path, REPLIES_PAGE, "replies.html", title=title, photos=photos, replies=replies)
