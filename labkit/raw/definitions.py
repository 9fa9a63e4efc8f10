"""Whether the source of a kernel from a cell or a file is still the one that the user sees."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from labkit.backends.cache import digest
from labkit.backends.includes import read_source
from labkit.errors import LaunchError


@dataclass(eq=False)
class Definition:
    """One version of a kernel's source. All copies of the kernel share it, so they go stale together."""

    key: str
    files: Mapping[Path, str] = field(default_factory=dict)  # the digest of each, as it was read
    is_replaced: bool = False
    edited_file: Path | None = None

    def require_current(self, name: str) -> None:
        if self.is_replaced:
            raise LaunchError(
                f"This {name} is stale: its %%cuda cell was replaced. Run again the cells that kept it, "
                "as by specialize(), [grid, block] or another name. To keep two versions, name them apart."
            )
        if self.edited_file:
            raise LaunchError(
                f"This {name} is stale: {self.edited_file} was edited after it was read. "
                "Run again the cell that made the kernel, and those that kept it."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.key, self.is_replaced, self.edited_file)


_definitions: dict[str, Definition] = {}


def define(key: str, files: Mapping[Path, str]) -> Definition:
    """Mark a source that was just read as current. After an undo, that revives the kernels of old."""
    digests = {path: digest(text) for path, text in files.items()}
    key = digest(key, digests)
    definition = _definitions.setdefault(key, Definition(key, digests))
    definition.is_replaced = False
    definition.edited_file = None
    if files:
        _watch_files()
    return definition


def _unpickle(key: str, is_replaced: bool, edited_file: Path | None) -> Definition:
    """A worker sees no cells, so it takes the sender's word."""
    if is_replaced or edited_file or key not in _definitions:
        return Definition(key, {}, is_replaced, edited_file)
    return _definitions[key]


def _watch_files() -> None:
    """Between cells: a launch has no time to ask the disk, and an edit should not break a running sweep."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell and _look_for_edits not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _look_for_edits)


def _look_for_edits(info: object) -> None:
    digest_now = cache(_digest_of_file)
    for definition in list(_definitions.values()):
        for path, as_read in definition.files.items():
            # A file that is gone, as a temporary one soon is, changes nothing.
            now = digest_now(path)
            if now != as_read and (now or path == definition.edited_file):
                definition.edited_file = path
                break
        else:
            definition.edited_file = None


def _digest_of_file(path: Path) -> str | None:
    try:
        return digest(read_source(path))
    except (OSError, ValueError):
        return None
