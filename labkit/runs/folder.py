"""A run on disk: results.csv, run.json, and while a batch is at work, journal.jsonl."""

import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TextIO

import numpy as np

from labkit.runs.results_csv import as_read, read_rows, write_rows
from labkit.runs.rows import MAX_ULP, Row, complete, identity

FORMAT_VERSION = 1
RESULTS, RECORD, JOURNAL = "results.csv", "run.json", "journal.jsonl"
REQUEST = "request.json"  # only a batch run has it
SPREADSHEET_LIMIT = 10**11  # from here on a spreadsheet saves an integer as 1.23457E+11

_PROFILE_NEEDS = ("time_us", "pct_of_copy", "bytes")  # columns that a user may delete


class Contents(NamedTuple):
    rows: list[Row]
    meta: dict[str, Any]
    verdicts: list[dict[str, Any]]


class Journal:
    """A batch run's record as it goes. What an `append_` method has returned from survives a kill."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.path = self.folder / JOURNAL

    def append_rows(self, rows: Iterable[Row]) -> None:
        """Add all of the rows or none. Each replaces an earlier one of its notebook, sweep, case and impl."""
        self._append(rows=[complete(row) for row in rows])

    def append_meta(self, meta: Mapping[str, Any]) -> None:
        self._append(meta=dict(meta))

    def append_verdict(self, record: Mapping[str, Any]) -> None:
        self._append(verdicts=[dict(record)])

    def finish(self, contents: Contents | None = None) -> None:
        """Replace the journal with results.csv and run.json: of all that it holds, or of `contents`."""
        contents = read_folder(self.folder) if contents is None else contents
        meta = {name: value for name, value in contents.meta.items() if name != "unfinished"}
        _write(self.folder, Contents(contents.rows, meta, contents.verdicts), replace=True)
        self.path.unlink(missing_ok=True)

    def replay(self, saved: Contents) -> Contents:
        """`saved`, brought up to date with the journal."""
        rows = {identity(row): row for row in saved.rows}
        meta, verdicts = dict(saved.meta), {_unmarked(verdict): verdict for verdict in saved.verdicts}
        for entry in self._entries():
            rows.update((identity(row), row) for row in entry.get("rows", ()))
            meta.update(entry.get("meta", {}))
            verdicts.update((_unmarked(verdict), verdict) for verdict in entry.get("verdicts", ()))
        return Contents(list(rows.values()), meta | {"unfinished": True}, list(verdicts.values()))

    def _append(self, **entry: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # The newline comes first, so that an entry never continues a line that a kill or a full disk tore.
        with _durable(self.path, "a") as file:
            file.write("\n" + _to_json({"format_version": FORMAT_VERSION, **entry}))

    def _entries(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                except ValueError:  # torn
                    continue
                _require_known_format(self.path, entry)
                yield entry


def _unmarked(verdict: Mapping[str, Any]) -> str:
    """What a verdict's record has in common with the one that `expect_failure` sends after it."""
    return _to_json({name: value for name, value in verdict.items() if name != "expected"})


def read_folder(folder: Path) -> Contents:
    journal = Journal(folder)
    if not journal.path.exists():
        if not (folder / RESULTS).exists():
            if (folder / RECORD).exists():
                _read_record(folder / RECORD)  # a newer format may keep its rows elsewhere
            raise FileNotFoundError(f"{folder} holds no run: it has neither {RESULTS} nor {JOURNAL}.")
        return read_results(folder / RESULTS)
    has_saved = (folder / RESULTS).exists() and (folder / RECORD).exists()
    return journal.replay(read_results(folder / RESULTS) if has_saved else Contents([], {}, []))


def read_results(path: Path) -> Contents:
    """A table of results. One named results.csv is joined with the run.json beside it, if there is one."""
    beside = path.with_name(RECORD)
    if path.name != RESULTS or not beside.exists():
        return Contents(read_rows(path), {}, [])
    record = _read_record(beside)
    rows = read_rows(path)
    try:
        meta = dict(record["meta"])
        if (missing := len(record["rows"]) - len(rows)) > 0:
            meta["missing_rows"] = meta.get("missing_rows", 0) + missing
        return Contents(_joined(rows, record["rows"]), meta, [dict(each) for each in record["verdicts"]])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(beside, f"{type(error).__name__}: {error}") from None


def write_folder(folder: Path, contents: Contents) -> None:
    """Save into a folder that holds no run, or only a part of this one."""
    occupied = _is_occupied(folder)
    require_no_other_run(folder, contents)
    _write(folder, contents, replace=occupied)


def require_no_other_run(folder: Path, contents: Contents) -> None:
    if _is_occupied(folder) and not _holds_part_of(folder, contents):
        raise FileExistsError(
            f"{folder} already holds another run. Save to a new folder, or delete that one."
        )


def _is_occupied(folder: Path) -> bool:
    return any((folder / name).exists() for name in (RESULTS, RECORD, JOURNAL))


def _holds_part_of(folder: Path, contents: Contents) -> bool:
    def cells(row: Row) -> str:
        filled = {
            name: str(value).split() for name, value in complete(row).items() if value not in (None, "")
        }
        return json.dumps(filled, sort_keys=True)

    try:
        held = read_folder(folder)
    except (OSError, ValueError):
        return False
    return (
        held.meta.get("created") == contents.meta.get("created")
        and set(map(cells, held.rows)) <= set(map(cells, contents.rows))
        and set(map(_to_json, held.verdicts)) <= set(map(_to_json, contents.verdicts))
    )


def _write(folder: Path, contents: Contents, replace: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        with _durable(Path(staging, RESULTS), "w") as file:
            write_rows(contents.rows, file)
        with _durable(Path(staging, RECORD), "w") as file:
            _write_record(contents, file)
        (folder / RESULTS).touch(exist_ok=replace)  # of two saves that race for a new folder, one fails here
        for name in (RESULTS, RECORD):
            os.replace(Path(staging, name), folder / name)


def _write_record(contents: Contents, file: TextIO) -> None:
    """JSON with one line for each verdict and row, so that it reads and diffs well."""

    def listed(items: Iterable[Any]) -> str:
        return "[" + ",".join(f"\n  {_to_json(item)}" for item in items) + "\n ]"

    file.write(
        f'{{\n "format_version": {FORMAT_VERSION},\n "meta": {_to_json(contents.meta)},\n'
        f' "verdicts": {listed(contents.verdicts)},\n "rows": {listed(map(_beyond_csv, contents.rows))}\n}}\n'
    )


def _beyond_csv(row: Row) -> Row:
    """The row's identity, and what a spreadsheet could not keep."""
    names = ("notebook", "sweep", "case", "impl", "samples_us", "profile")
    kept = {name: row[name] for name in names if name in row}
    return kept | ({"max_ulp": row["max_ulp"]} if (row["max_ulp"] or 0) >= SPREADSHEET_LIMIT else {})


def _joined(rows: Sequence[Row], entries: Iterable[Row]) -> list[Row]:
    """By identity, as the table may have been sorted or filtered, and in the order of the run itself."""
    waiting: defaultdict[tuple[Any, ...], deque[Row]] = defaultdict(deque)
    for row in rows:
        waiting[tuple(map(as_read, identity(row)))].append(row)
    joined = [
        _restored(queue.popleft(), entry)
        for entry in entries
        if (queue := waiting.get(tuple(map(as_read, identity(entry)))))
    ]
    return joined + [row for queue in waiting.values() for row in queue]


def _restored(row: Row, entry: Row) -> Row:
    row["impl"] = entry["impl"]
    if math.isclose(int(entry.get("max_ulp", -1)), row.get("max_ulp") or 0, rel_tol=1e-2):
        row["max_ulp"] = min(int(entry["max_ulp"]), MAX_ULP)
    samples = [float(sample) for sample in entry["samples_us"]]
    if samples and row["time_us"] and not _is_rounded(row["time_us"], median(samples)):
        return row  # the table is of another measurement, which these samples would overrule
    row["samples_us"] = samples
    if "profile" in entry and all(row.get(name) is not None for name in _PROFILE_NEEDS):
        row["profile"] = entry["profile"]
    return row


def _is_rounded(shown: float, exact: float) -> bool:
    """As a spreadsheet may: to three digits, or to a few decimals."""
    return math.isclose(shown, exact, rel_tol=5e-3) or shown in (round(exact, n) for n in range(3))


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    _require_known_format(path, record)
    return record


def _require_known_format(path: Path, record: Any) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int | float):
        raise _damaged(path, "it has no format_version number")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this labkit's {FORMAT_VERSION}. "
            "Upgrade labkit to open it."
        )


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path} is damaged ({cause}). Restore it, or move it away to load the rest without it."
    )


def _to_json(value: Any) -> str:
    return json.dumps(
        value, default=lambda v: v.tolist() if isinstance(v, np.generic | np.ndarray) else str(v)
    )


@contextmanager
def _durable(path: Path, mode: str) -> Iterator[Any]:
    with path.open(mode, encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
