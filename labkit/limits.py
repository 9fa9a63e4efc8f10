"""Limits on what a user may ask for. They lie far above real use, and turn a typo into a quick refusal."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

CASES = 100_000  # in one sweep, range or table
RANK = 32
SIZE = 2**48  # of one dimension
FILE_BYTES = 4 * 2**20  # of a parameter file, a table of cases, or one parameter's text
VALUES = 1_000_000  # in a parameter file, once YAML's aliases are expanded
NESTING = 32  # of lists and mappings
CACHE_BYTES = 2**30  # of compiled kernels on disk


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"Too many {what}: {count:,}, where the limit is {limit:,}.")


def listed(items: Iterable[Item], what: str) -> list[Item]:
    """Takes no more than a sweep could hold: a range or a generator may be endless."""
    taken = list(islice(items, CASES + 1))
    if len(taken) > CASES:
        raise ValueError(f"Too many {what}: the limit is {CASES:,}.")
    return taken


def small_file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    require_within(path.stat().st_size, FILE_BYTES, f"bytes in {path}")
    return path
