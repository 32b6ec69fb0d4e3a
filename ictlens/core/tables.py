"""Tables of text cells, for a terminal, Markdown or HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ictlens.core.templating import render


@dataclass(frozen=True)
class Table:
    """`str()` gives aligned text. Every cell stays text in every form."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: bool = False
    """Whether the cells hold sentences, which may wrap, and not numbers."""

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)]).rstrip()
            for line in lines
        ]
        return "\n".join([self.title, text[0], "-" * len(text[0]), *text[1:]])

    def markdown(self) -> str:
        lines = [self.header, ["---", *["---:"] * (len(self.header) - 1)], *self.rows]
        cells = ([escape(cell, quote=False).replace("|", "\\|") for cell in line] for line in lines)
        return "\n".join([f"**{escape(self.title, quote=False)}**", "", *(f"| {' | '.join(line)} |" for line in cells)])


def notebook_html(tables: Sequence[Table], remarks: Sequence[str] = ()) -> str:
    """Tables and the lines under them, as a notebook shows them."""
    return render("notebook_tables.html", tables=tables, remarks=remarks)
