"""A row's entry in run.json: what results.csv cannot hold, and what shows whether that table was edited."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from labkit.runs.results_csv import as_read
from labkit.runs.rows import TIMED, Row, grouped, identity

EDITED, ALONE = "differs from run.json", "no run.json"  # in the column `unverified`

_IDENTITY = ("notebook", "sweep", "case", "impl")
# The columns on which a pass, a speed-up or a resumed run rests.
_WORDS = ("status", "peer", "backend", "device", "method", "warning", "key", "unverified")
_FIGURES = (
    *("time_us", "spread_pct", "host_us", "gbps", "copy_gbps", "pct_of_copy", "tflops"),
    *("elements", "bytes", "max_ulp"),
)
_PROFILE_NEEDS = ("time_us", "pct_of_copy", "bytes")  # columns that a user may delete


def entry_of(row: Row) -> Row:
    named = {name: row[name] for name in _IDENTITY if name in row}
    repeated = {name: row[name] for name in (*_WORDS, *_FIGURES) if row.get(name) not in (None, "")}
    return named | repeated | {name: row[name] for name in ("samples_us", "profile") if name in row}


def joined(rows: Sequence[Row], entries: Sequence[Row], meta: Mapping[str, Any]) -> tuple[list[Row], int]:
    """The table's rows in the run's order, as it may have been sorted, and how many of the run's it lacks."""
    is_measured = "timing" in meta
    waiting = grouped(rows, _identity)
    found: list[Row | None] = []
    for entry in entries:
        group = waiting.get(_identity(entry), [])
        agreeing = (index for index, row in enumerate(group) if _agrees(row, entry, is_measured))
        found.append(group.pop(next(agreeing, 0)) if group else None)

    # A spreadsheet turns the name 007 into 7, and a user may delete the column `sweep`.
    saved = set(map(_identity, entries))
    strays = [row for group in waiting.values() for row in group]
    renamed = grouped((row for row in strays if _identity(row) not in saved), lambda row: row["case"])
    for index, entry in enumerate(entries):
        candidates = [] if found[index] else renamed.get(as_read(entry["case"]), [])
        if row := next((row for row in candidates if _agrees(row, entry, is_measured)), None):
            candidates.remove(row)
            found[index] = row

    taken = set(map(id, found))
    matched = [_restored(row, entry, is_measured) for row, entry in zip(found, entries, strict=True) if row]
    foreign = [row | {"unverified": EDITED} for row in strays if id(row) not in taken]
    return matched + foreign, found.count(None)


def _identity(row: Row) -> tuple[str, ...]:
    return tuple(map(as_read, identity(row)))


def _agrees(row: Row, entry: Row, is_measured: bool) -> bool:
    """In the columns that the table still has."""
    if "status" in entry:
        words = (_letters(row[name]) == _letters(entry.get(name)) for name in _WORDS if name in row)
        figures = (_is_rounded(row[name], entry.get(name)) for name in _FIGURES if name in row)
        return all(words) and all(figures)
    # An older entry has only the samples, which a sweep gives to the rows that it timed together.
    if entry["samples_us"]:
        return row["status"] in TIMED and _is_rounded(row["time_us"], median(entry["samples_us"]))
    if row["status"] in TIMED:
        return bool(row["time_us"]) and (not is_measured or row.get("warning", "").startswith("timed alone"))
    return True


def _restored(row: Row, entry: Row, is_measured: bool) -> Row:
    if not _agrees(row, entry, is_measured):
        return row | {"unverified": EDITED}  # with no samples, which would overrule its time
    samples = [float(sample) for sample in entry["samples_us"]]
    row = row | {"samples_us": samples, "time_us": median(samples) if samples else row["time_us"]}
    row |= {name: entry[name] for name in (*_IDENTITY, *_WORDS, *_FIGURES) if name in entry}
    if "profile" in entry and all(row.get(name) is not None for name in _PROFILE_NEEDS):
        row["profile"] = entry["profile"]
    return row


def _letters(value: object) -> str:
    """What is left of a cell in any encoding, case and length."""
    return re.sub(r"[^a-z0-9]", "", str(value or "")[:1000].lower())[:200]


def _is_rounded(shown: float | None, exact: float | None) -> bool:
    """As a spreadsheet may: to three digits, or to a few decimals."""
    if shown is None or exact is None:
        return shown is exact
    to_decimals = (shown == round(shown, n) and abs(shown - exact) <= 0.5001 / 10**n for n in range(10))
    return math.isclose(shown, exact, rel_tol=5e-3) or any(to_decimals)
