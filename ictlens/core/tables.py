"""Tables of text cells, for a terminal, Markdown or HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

STYLE = (
    ".ictlens{border-collapse:collapse;margin:.4em 0 1.2em;font-variant-numeric:tabular-nums}"
    ".ictlens caption{text-align:left;font-weight:600;padding:.3em 0;caption-side:top}"
    ".ictlens th,.ictlens td{padding:.25em .7em;text-align:right;white-space:nowrap;border-bottom:1px solid #8884}"
    ".ictlens th:first-child,.ictlens td:first-child{text-align:left}"
    ".ictlens.prose th,.ictlens.prose td{text-align:left;white-space:pre-wrap;vertical-align:top}"
)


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

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        return (
            f'<div style="overflow-x:auto"><table class="ictlens{" prose" * self.prose}">'
            f"<caption>{escape(self.title)}</caption><thead>{line('th', self.header)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in self.rows)}</tbody></table></div>"
        )
