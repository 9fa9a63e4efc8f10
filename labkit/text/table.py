"""The one table, as text, Markdown and HTML."""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from labkit.text import markdown

_LONG = 40  # characters, from which a cell may wrap


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what it sorts by. A column that has one is aligned to the right
    alarm: bool = False


class Table:
    """Columns that are empty throughout are dropped. A table with no rows is false."""

    def __init__(self, header: Sequence[str], rows: Iterable[Sequence[Cell | str]]) -> None:
        cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
        kept = [index for index in range(len(header)) if any(row[index].text for row in cells)]
        self.header = [header[index] for index in kept]
        self.rows = [[row[index] for index in kept] for row in cells]
        self._numeric = [any(row[index].number is not None for row in cells) for index in kept]

    def __len__(self) -> int:
        return len(self.rows)

    def to_text(self) -> str:
        lines = self._texts(None)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [
            f"{'>' if right else '<'}{width}" for right, width in zip(self._numeric, widths, strict=True)
        ]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def to_markdown(self, limit: int | None = None) -> str:
        top, *body = ("| " + " | ".join(map(markdown.escape, line)) + " |" for line in self._texts(limit))
        rule = "|" + "".join("--:|" if right else "---|" for right in self._numeric)
        text = "\n".join([top, rule, *body])
        hidden = len(self) - len(body)
        return f"{text}\n\nAnd {hidden:,} more, in index.html." if hidden else text

    def to_html(self, limit: int | None = None) -> str:
        head = "".join(
            f'<th class="n">{html.escape(name)}</th>' if right else f"<th>{html.escape(name)}</th>"
            for name, right in zip(self.header, self._numeric, strict=True)
        )
        body = "\n".join(
            f"<tr>{''.join(map(_html_cell, row, self.header))}</tr>" for row in self.rows[:limit]
        )
        return f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"

    def _texts(self, limit: int | None) -> list[list[str]]:
        return [self.header, *([cell.text for cell in row] for row in self.rows[:limit])]


def _html_cell(cell: Cell, heading: str) -> str:
    number = "" if cell.number is None else f' data-n="{cell.number:.6g}"'
    kind = ' class="alarm"' if cell.alarm else ' class="long"' if len(cell.text) > _LONG else ""
    return f'<td data-of="{html.escape(heading)}"{number}{kind}>{html.escape(cell.text)}</td>'


def figure(value: float | None) -> Cell:
    """Three significant digits, or all of the whole ones."""
    if value is None:
        return Cell("")
    return Cell(f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}", value)


def whole(value: int | None) -> Cell:
    return Cell("" if value is None else f"{value:,}", value)
