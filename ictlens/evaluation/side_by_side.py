"""A page with every method's reply to each open question."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ictlens.benchmarks.base import Item
from ictlens.images import open_image
from ictlens.page import Page
from ictlens.tables import Table


def write_side_by_side(path: Path, items: Sequence[Item], replies: Mapping[str, Mapping[int | str, str]]) -> None:
    page, shown = Page(f"{items[0].benchmark}: the replies side by side"), None
    page.text("No judge has rated these replies.")
    for item in items:
        if item.image != shown:
            page.pictures([(open_image(item.image), item.image.name)], side=360)
            shown = item.image
        page.table(Table(item.text, list(replies), [[each[item.id] for each in replies.values()]], prose=True))
    page.save(path)
