"""A row's entry in run.json: what results.csv cannot hold, and what shows whether that table was edited."""

import math
import re
from collections.abc import Callable, Sequence

from labkit.runs.results_csv import as_read
from labkit.runs.rows import Row, grouped, identity

EDITED, ALONE = "differs from run.json", "no run.json"  # in the column `unverified`

_IDENTITY = ("notebook", "sweep", "case", "impl")
# The columns on which a pass, a speed-up or a resumed run rests.
_WORDS = (
    *("status", "peer", "backend", "device", "method", "warning", "key", "unverified"),
    *("precision", "products", "limit"),
)
_FIGURES = (
    *("time_us", "spread_pct", "host_us", "gbps", "copy_gbps", "pct_of_copy", "tflops"),
    *("elements", "bytes", "max_ulp", "bound_used", "flops", "peak_tflops", "pct_of_limit"),
)
_PROFILE_NEEDS = ("time_us", "pct_of_copy", "bytes")  # columns that a user may delete


def entry_of(row: Row) -> Row:
    named = {name: row[name] for name in _IDENTITY if name in row}
    repeated = {name: row[name] for name in (*_WORDS, *_FIGURES) if row.get(name) not in (None, "")}
    return named | repeated | {name: row[name] for name in ("samples_us", "profile") if name in row}


def joined(rows: Sequence[Row], entries: Sequence[Row]) -> tuple[list[Row], int]:
    """The table's rows in the run's order, as it may have been sorted, and how many of the run's it lacks."""
    found = matched(rows, entries, _agrees)
    taken = set(map(id, found))
    own = [_restored(row, entry) for row, entry in zip(found, entries, strict=True) if row]
    foreign = [row | {"unverified": EDITED} for row in rows if id(row) not in taken]
    return own + foreign, found.count(None)


def matched(
    rows: Sequence[Row], entries: Sequence[Row], agrees: Callable[[Row, Row], bool]
) -> list[Row | None]:
    """Each entry's row in the table, if it has one."""
    waiting = grouped(rows, _identity)
    found: list[Row | None] = []
    for entry in entries:
        group = waiting.get(_identity(entry), [])
        agreeing = (index for index, row in enumerate(group) if agrees(row, entry))
        found.append(group.pop(next(agreeing, 0)) if group else None)

    # A spreadsheet turns the name 007 into 7, and a user may delete the column `sweep`.
    saved = set(map(_identity, entries))
    renamed = grouped((row for row in rows if _identity(row) not in saved), lambda row: row["case"])
    for index, entry in enumerate(entries):
        candidates = [] if found[index] else renamed.get(as_read(entry["case"]), [])
        if row := next((row for row in candidates if agrees(row, entry)), None):
            candidates.remove(row)
            found[index] = row
    return found


def _identity(row: Row) -> tuple[str, ...]:
    return tuple(map(as_read, identity(row)))


def _agrees(row: Row, entry: Row) -> bool:
    """In the columns that the table still has."""
    words = (_letters(row[name]) == _letters(entry.get(name)) for name in _WORDS if name in row)
    figures = (is_rounded(row[name], entry.get(name)) for name in _FIGURES if name in row)
    return all(words) and all(figures)


def _restored(row: Row, entry: Row) -> Row:
    if not _agrees(row, entry):
        return row | {"unverified": EDITED}  # with no samples, which would overrule its time
    row = row | {name: entry[name] for name in (*_IDENTITY, *_WORDS, *_FIGURES) if name in entry}
    row["samples_us"] = [float(sample) for sample in entry["samples_us"]]
    if "profile" in entry and all(row.get(name) is not None for name in _PROFILE_NEEDS):
        row["profile"] = entry["profile"]
    return row


def _letters(value: object) -> str:
    """What is left of a cell in any encoding, case and length."""
    return re.sub(r"[^a-z0-9]", "", str(value or "")[:1000].lower())[:200]


def is_rounded(shown: float | None, exact: float | None) -> bool:
    """As a spreadsheet may: to three digits, or to a few decimals."""
    if shown is None or exact is None:
        return shown is exact
    to_decimals = (shown == round(shown, n) and abs(shown - exact) <= 0.5001 / 10**n for n in range(10))
    return math.isclose(shown, exact, rel_tol=5e-3) or any(to_decimals)
