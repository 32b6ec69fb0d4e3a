"""HTML pages that open with no network. Each is a template that extends templates/base.html."""

import re
from pathlib import Path
from typing import Any

from ictlens.core.ownership import Kind, opening
from ictlens.core.tables import Table
from ictlens.core.templating import render

# How base.html begins, and how every release's pages began.
_OPENING = (
    r'<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*'
    r'<meta name="viewport" content="width=device-width">\s*<link rel="icon" href="data:,">\s*'
    r"<title>{title}</title>\s*<style>[^<]*\.ictlens ?\{{"
)


def page_kind(name: str, title: str) -> Kind:
    """The pages that `write_page` wrote with a title that matches the regular expression `title`."""
    pattern = re.compile(_OPENING.format(title=f"(?:{title})").encode(), re.DOTALL)
    return Kind(name, lambda path: pattern.match(opening(path, 20_000)))


_ANY_PAGE = page_kind("a page", ".*")


def write_page(path: Path, kind: Kind, template: str, /, *, title: str, **values: Any) -> None:
    """Fill a template in and write it. It replaces only an earlier page of this `kind`, which `title` must fit."""
    kind.write(path, render(template, title=title, **values).encode("utf-8", "replace"))


class Page:
    """A page whose parts are not known in advance, and are added as they come."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts: list[tuple[str, Any]] = []
        """The name of a macro in templates/parts.html, and its argument."""

    def heading(self, text: str) -> None:
        self._parts.append(("heading", text))

    def text(self, text: str, *, notice: bool = False) -> None:
        self._parts.append(("notice" if notice else "paragraph", text))

    def table(self, table: Table) -> None:
        self._parts.append(("table", table))

    def results(self, results: Any) -> None:
        self._parts.append(("results", results))

    def figure(self, figure: Any) -> None:
        self._parts.append(("figure", figure))

    def save(self, path: Path, kind: Kind = _ANY_PAGE) -> None:
        """Write the page. It replaces only an earlier page of this `kind`."""
        write_page(path, kind, "in_order.html", title=self._title, added=self._parts)
