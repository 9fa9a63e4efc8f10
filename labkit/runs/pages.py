"""The pages of a report in a folder, and how to tell them from a user's files of the same names."""

import re
from pathlib import Path

_OPENINGS = {
    "summary.md": re.compile(rb"# labkit report"),
    "index.html": re.compile(rb"\s*<!doctype html>.{0,1000}<title>labkit report", re.DOTALL),
}
PAGES = tuple(_OPENINGS)


def foreign_pages(folder: Path) -> list[Path]:
    texts = {page: page.read_bytes() for page in _pages(folder)}
    return [page for page, text in texts.items() if text and not _OPENINGS[page.name].match(text)]


def holds_report(folder: Path) -> bool:
    return any(page.stat().st_size for page in _pages(folder)) and not foreign_pages(folder)


def remove_report(folder: Path) -> None:
    """Take away the pages, whose headline is about to be out of date."""
    for page in _pages(folder):
        page.unlink()


def _pages(folder: Path) -> list[Path]:
    return [folder / name for name in PAGES if (folder / name).exists()]
