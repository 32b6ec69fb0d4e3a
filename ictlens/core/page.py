"""Self-contained HTML pages."""

import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image

from ictlens.core.images import data_uri, shrunk
from ictlens.core.ownership import Kind, opening
from ictlens.core.tables import STYLE, Table

_STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;max-width:68em;margin:2em auto;padding:0 1em;color:#1c2330}"
    "h2{margin-top:1.8em}figure{display:inline-block;margin:0 .8em .8em 0;font-size:.85em;vertical-align:top}"
    "figure img{display:block;max-width:100%;border-radius:4px}table{font-size:.9em}"
    "pre{white-space:pre-wrap;background:#f3f5f8;padding:.8em;font-size:.85em}"
    ".notice{background:#fff4d6;border-left:4px solid #e69f00;padding:.6em 1em}"
)
_OPENING = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<link rel="icon" href="data:,"><title>'
)


def page_kind(name: str, title: str) -> Kind:
    """The pages that `Page.save` wrote with a title that matches the regular expression `title`."""
    pattern = re.compile(rf"{re.escape(_OPENING)}{title}</title><style>[^<]*\.ictlens\{{".encode(), re.DOTALL)
    return Kind(name, lambda path: pattern.match(opening(path, 20_000)))


_ANY_PAGE = page_kind("a page", ".*")


class Page:
    """A page that opens with no network. Whatever is added as text is escaped."""

    def __init__(self, title: str) -> None:
        self._title, self._parts, self._has_plotly = title, [f"<h1>{escape(title)}</h1>"], False

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str, *, notice: bool = False) -> None:
        self._parts.append(f'<p class="{"notice" * notice}">{escape(text)}</p>')

    def verbatim(self, text: str) -> None:
        self._parts.append(f"<pre>{escape(text)}</pre>")

    def table(self, table: Table) -> None:
        self._parts.append(table.html())

    def results(self, results: Any) -> None:
        self._parts.append(results._repr_html_())

    def figure(self, figure: Any) -> None:
        """A plotly figure. The first brings plotly's script with it."""
        self._parts.append(figure.to_html(full_html=False, include_plotlyjs=not self._has_plotly))
        self._has_plotly = True

    def pictures(self, pictures: Iterable[tuple[Image.Image, str]], side: int = 240) -> None:
        """A row of images, each with its caption."""
        self._parts.append("<div>")
        for image, caption in pictures:
            source = data_uri(shrunk(image, side))
            self._parts.append(
                f'<figure><img src="{source}" alt="{escape(caption)}">'
                f"<figcaption>{escape(caption)}</figcaption></figure>"
            )
        self._parts.append("</div>")

    def save(self, path: Path, kind: Kind = _ANY_PAGE) -> None:
        """Write the page. It replaces only an earlier page of this `kind`."""
        head = f"{_OPENING}{escape(self._title)}</title><style>{_STYLE}{STYLE}</style></head>"
        kind.write(path, f"{head}<body>{''.join(self._parts)}".encode())
