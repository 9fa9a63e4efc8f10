"""A run: rows of results, the checker's verdicts, and where they came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit.runs.counters import counter_table
from labkit.runs.diagnosis import limit_of, summary_of
from labkit.runs.folder import JOURNAL, RECORD, RESULTS, Contents, read_folder, read_results, write_folder
from labkit.runs.pages import holds_report
from labkit.runs.rows import (
    KNOWN_COLUMNS,
    Row,
    case_id,
    column_names,
    complete,
    device_label,
    grouped,
    sweep_id,
)
from labkit.runs.standing import Standing
from labkit.text.markdown import escape, to_cell_output

if TYPE_CHECKING:
    import pandas as pd
    from ipywidgets import Widget
    from matplotlib.figure import Figure


# Nullable integers, since a float would round a distance of 2**64 - 1.
_PANDAS_DTYPES: dict[type | None, str] = {str: "str", bool: "bool", int: "Int64", float: "float64"}


class Run:
    """The result of a sweep, or of several added together: one row for each case and impl.

    `df` is its table, and `ok` whether all went well. `plot()` draws it, and `explore()` finds its losses.
    `save(folder)` keeps it for `lk.load`, and `report(folder)` writes its pages.
    """

    def __init__(
        self, rows: Iterable[Row], meta: Mapping[str, Any], verdicts: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self.rows = [complete(row) for row in rows]
        self.meta = dict(meta)
        self.verdicts = [dict(verdict) for verdict in verdicts]
        self._sources: dict[Path, str | None] = {}  # the folders that it was loaded from, with `created`

    @property
    def df(self) -> pd.DataFrame:
        """The rows as a new pandas table, without the samples."""
        import pandas as pd

        def column(name: str) -> pd.Series[Any]:
            kind = KNOWN_COLUMNS.get(name)
            values = [row.get(name, "" if kind is str else None) for row in self.rows]
            return pd.Series(values, dtype="UInt64" if name == "max_ulp" else _PANDAS_DTYPES.get(kind))

        return pd.DataFrame({name: column(name) for name in column_names(self.rows)})

    @property
    def ok(self) -> bool:
        """Whether it finished, each sweep timed an impl under test, nothing failed and no row was edited."""
        return standing(self).ok

    @property
    def finished(self) -> bool:
        """False if the run was interrupted or killed, or is still going."""
        return standing(self).finished

    @property
    def profiles(self) -> list[Profile]:
        """What each `lk.profile` in the run gave."""
        cases = grouped(self.rows, case_id).values()
        return [Profile(rows, self.meta) for rows in cases if any("profile" in row for row in rows)]

    def save(self, folder: str | Path) -> Path:
        """Write results.csv and run.json, without secrets and absolute paths.

        A folder that holds another run raises FileExistsError.
        """
        folder = Path(folder).expanduser()
        write_folder(folder, Contents(self.rows, self.meta, self.verdicts))
        if holds_report(folder):  # whose headline may no longer be true
            self.report(folder)
        return folder

    def report(self, folder: str | Path) -> Path:
        """Write index.html, summary.md and plots/ into `folder`, and return the path of the first.

        A folder that holds another run, or other files of those names, raises FileExistsError.
        """
        from labkit.report.page import report_into

        sources = [path for path, created in self._sources.items() if _still_holds(path, created)]
        return report_into(self, Path(folder).expanduser(), sources)

    def plot(self, kind: str | None = None) -> Figure:
        """One figure: "bandwidth", "speedup", "cases", "steps", "roofline" or "ulp", or all that suit."""
        from labkit.report.plots import plot_rows

        return plot_rows(self.rows, kind)

    def explore(self) -> Widget:
        """In a notebook: the losses, the worst layouts and a plot, under controls that narrow the cases."""
        from labkit.report.explorer import Explorer

        return Explorer(self).widget

    def __add__(self, other: Run) -> Run:
        if not isinstance(other, Run):
            return NotImplemented
        added = other.rows
        if not set(map(sweep_id, self.rows)).isdisjoint(map(sweep_id, added)):
            # Each sweep is judged alone, and only the rows of one are pairs.
            offset = 1 + max(row.get("sweep") or 0 for row in self.rows)
            added = [row | {"sweep": offset + (row.get("sweep") or 0)} for row in added]
        both = Run(self.rows + added, _joined_meta(self.meta, other.meta), self.verdicts + other.verdicts)
        both._sources = self._sources | other._sources
        return both

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(map(device_label, self.rows))) or "no device"
        statuses = Counter(row["status"] for row in self.rows)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "no rows"
        kind = "Run" if self.finished else "Unfinished run"
        return f"<{kind} of {len(set(map(case_id, self.rows)))} cases on {devices}: {counts}>"

    def _repr_html_(self) -> str:
        from labkit.report.render import run_html

        return run_html(self)


class Profile(Run):
    """A run of one case, with hardware counters. It is saved, and added to others, like any run.

    `limits` has each impl's diagnosis, and `to_markdown()` the table with those under it.
    """

    @property
    def limits(self) -> dict[str, str | None]:
        """The likeliest limit of each impl that was profiled. None if it is at the roof."""
        return {row["impl"]: limit_of(row) for row in self.rows if "profile" in row}

    def to_markdown(self) -> str:
        """The counters of each launch, and under them each impl's limit."""
        table = counter_table(self.rows)
        lines = (f"- **{escape(row['impl'])}** {escape(summary_of(row))}" for row in self.rows)
        blocks = [f"**{escape(self._title())}**", table.to_markdown() if table else "", "\n".join(lines)]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _title(self) -> str:
        return f"Profile of {self.rows[0]['case']}, on {device_label(self.rows[0])}"

    def __repr__(self) -> str:
        lines = (f"{row['impl']} {summary_of(row)}" for row in self.rows)
        return "\n".join([self._title(), counter_table(self.rows).to_text(), "", *lines])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        return to_cell_output(self.to_markdown())


def standing(run: Run) -> Standing:
    return Standing(run.rows, run.meta, run.verdicts)


def load(path: str | Path) -> Run:
    """A saved run. `path` is its folder, finished or not, or a results.csv alone."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"No run at {path}: there is no such folder or file.")
    is_outdated = path.name == RESULTS and path.with_name(JOURNAL).exists()  # by a resumed run
    if path.is_file() and (path.name in (RECORD, JOURNAL) or is_outdated):
        path = path.parent
    run = Run(*(read_folder(path) if path.is_dir() else read_results(path)))
    if path.is_dir() or path.name == RESULTS:
        run._sources[(path if path.is_dir() else path.parent).resolve()] = run.meta.get("created")
    return run


def _still_holds(folder: Path, created: str | None) -> bool:
    """Another run's notebooks would tell of other figures."""
    try:
        return bool(read_folder(folder).meta.get("created") == created)
    except (OSError, ValueError):
        return False


def _joined_meta(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The first run's provenance, and under "added" whatever differs in the runs added to it."""
    meta = second | first
    differences = {name: value for name, value in second.items() if name != "added" and meta[name] != value}
    added = [*first.get("added", ()), *filter(None, [differences]), *second.get("added", ())]
    # What is amiss in either run is amiss in their sum.
    for name in ("unfinished", "interrupted", "strict", "pending_notebooks", "failed_notebooks"):
        if second.get(name) and not first.get(name):
            meta[name] = second[name]
    if first.get("failed_notebooks") and second.get("failed_notebooks"):
        meta["failed_notebooks"] = second["failed_notebooks"] | first["failed_notebooks"]
    if missing := first.get("missing_rows", 0) + second.get("missing_rows", 0):
        meta["missing_rows"] = missing
    return meta | {"added": added} if added else meta
