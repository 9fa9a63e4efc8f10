"""Code and its differences, as HTML that suits light and dark themes."""

from html import escape
from typing import Any

_DIFF_COLOURS = {"+": "rgba(46,160,67,.2)", "-": "rgba(248,81,73,.2)", "@": "rgba(128,128,128,.15)"}


class Listing(str):
    """Code that shows its line breaks when it is a cell's result."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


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
