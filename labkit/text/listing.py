"""Inspections as text and as HTML that suits light and dark themes."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_DIFF_COLOURS = {"+": "rgba(46,160,67,.2)", "-": "rgba(248,81,73,.2)", "@": "rgba(128,128,128,.15)"}


class Listing(str):
    """Code that shows its line breaks when it is a cell's result."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def text_table(columns: Sequence[Mapping[str, str]]) -> str:
    rows = _rows(columns)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(columns: Sequence[Mapping[str, str]]) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts)

    head, *body = _rows(columns)
    rows = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in body)
    return f'<table style="margin-left:0"><thead><tr>{cells("th", head)}</tr></thead>{rows}</table>'


def html_listing(title: str, text: str) -> str:
    return _folded(title, escape(text), is_open=False)


def html_diff(title: str, diff: str) -> str:
    lines = (
        f'<div style="background:{_DIFF_COLOURS.get(line[:1], "none")}">{escape(line)}</div>'
        for line in diff.splitlines()
    )
    return _folded(title, "".join(lines), is_open=True)


def _folded(title: str, content: str, is_open: bool) -> str:
    return (
        f"<details{' open' * is_open}><summary>{title}</summary>"
        f'<pre style="max-height:30em;overflow:auto;margin:.5em 0">{content}</pre></details>'
    )


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    labels = dict.fromkeys(label for column in columns for label in column)
    return [[label, *(column.get(label, "none") for column in columns)] for label in labels]
