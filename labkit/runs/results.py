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
    """The result of `lk.sweep`: one row for each case and impl, the verdicts, and the provenance.

    In a notebook it shows as a table and plots. `a + b` is a run with the rows of both, in which the `sweep`
    column tells them apart. None of its members needs a GPU. See docs/reference/run-format.md for the columns
    and statuses.

    Attributes:
        df: The rows, as a new pandas table each time.
        rows: The rows as dicts. These also have `samples_us`, the time of each round.
        verdicts: The verdicts of the run's checks, as dicts.
        meta: The provenance, such as the device and the command, as a dict.
        ok: Whether the run finished, each sweep timed an impl under test, no row is missing or edited, and no
            row, check or notebook failed.
        finished: False if the run was interrupted or killed, or is still going.
        profiles: The `lk.Profile` of each call of `lk.profile` in the run.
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
        """Write `results.csv` and `run.json` for `lk.load`, without secrets or absolute paths.

        Args:
            folder: Where to write them. If it holds a report, the report is rewritten.

        Raises:
            FileExistsError: The folder holds another run.
        """
        folder = Path(folder).expanduser()
        write_folder(folder, Contents(self.rows, self.meta, self.verdicts))
        if holds_report(folder):  # whose headline may no longer be true
            self.report(folder)
        return folder

    def report(self, folder: str | Path) -> Path:
        """Write the run's report, and return the path of its `index.html`.

        `labkit report` and `labkit run` write the same files. They hold no secrets or absolute paths.

        Args:
            folder: Where to write it. An earlier report there is replaced.

        Raises:
            FileExistsError: The folder holds another run, or other files with the report's names.

        Contents:
            - `index.html` has the summary, the verdicts, and a chapter for each sweep with its plots,
              sortable tables and profiles. It needs no other file and no network, and fits a phone.
            - `summary.md` and `plots/` have the summary and, for each sweep, the geometric mean, the worst
              case, the speed-up over each peer, and the losses.
            - The summary gives the outcome, what failed, and a line for each sweep. That line compares
              labkit's kernel, or else the last impl under test, with each case's fastest peer. A case is a
              loss if it is more than 1.5% slower, and a win if `lk.compare` would say `faster`. Losses on the
              host are counted but not listed.
            - The report of a batch run includes the images and Markdown of notebook cells tagged `report`. A
              loaded run takes them from the notebooks in its folder, or else from `summary.md`.
        """
        from labkit.report.page import report_into

        sources = [path for path, created in self._sources.items() if _still_holds(path, created)]
        return report_into(self, Path(folder).expanduser(), sources)

    def plot(self, kind: str | None = None) -> Figure:
        """Return one matplotlib figure of the run.

        Each device, notebook, suite and set of impls gets its own plots, so host rows never share a plot with
        a GPU's.

        Args:
            kind: One of the kinds below. By default it draws those that suit the rows. It includes `steps` if
                there are several impls and the first is not `labkit`, and then adds `ulp` only if some result
                is inexact.

        Kinds:
            - `bandwidth`: GB/s against bytes moved, with a line at copy speed. It has a panel for each op,
              layout, dtype and way to broadcast, up to 36. In a title, `*x*; *x1` is a matrix with a column.
            - `speedup`: the speed-up by shape and dtype, in up to 60 lines. The baseline is CuPy, or NumPy on
              the host, or the first correct impl if there is no peer.
            - `cases`: the percent of copy speed, or of the limit, for each impl on the worst 150 cases.
            - `steps`: each impl in the order given, with its gain over the one before.
            - `roofline`: TFLOP/s against flops per byte, with lines at copy speed and at each format's peak.
              It needs rows with flops (see docs/method/roofline.md).
            - `ulp`: the largest error by op, output dtype and impl, in up to 60 lines. It is in ULP, or a
              share of the derived bound.

        Reading a plot:
            - Plots and means use `pct_of_limit` if some row is bound by matrix products and every row has
              that figure. Otherwise they use `pct_of_copy`.
            - An impl's precision follows its name, as in `mine (tf32)`. In tables it has a column beside the
              times.
            - Means of several impls cover the cases in which all of them have a time. The report's scores
              also give each impl's mean over its own cases. A speed-up covers the cases that its two impls
              share.
            - If a case's baseline has no time, the plot gives the reason in place of the speed-up.
            - A plot that omits something says so under its title.
            - On the host the axes are logarithmic.
        """
        from labkit.report.plots import plot_rows

        return plot_rows(self.rows, kind)

    def explore(self) -> Widget:
        """In a notebook, return a widget that finds where an impl is slow.

        It opens on the cases in which the impl is more than 1.5% slower than the fastest peer, and on its
        speed for each kind of layout, the worst first. Layouts are rated on the cases of 64 MB or more, if
        there are any.

        The controls need a running notebook kernel, so run the cell again after you reopen a notebook. Until
        then it shows the saved view, if *Settings > Save Widget State Automatically* was on, as it is under
        `make lab`.

        Controls:
            Each control offers only the choices that have data under the other controls' settings.

            - `impl`: the impl to rate. It starts as labkit's kernel, or else the last impl under test.
            - `sweep` and `op`: one section of the report, and one op.
            - `dtype`: the cases in which any operand has this dtype.
            - `layout`: a case counts as the first of these that any of its arrays is: transposed (or
              permuted), strided (or reversed), cropped, misaligned. Otherwise it is broadcast, if an
              elementwise op's shapes differ, or dense.
            - `baseline`: each case's fastest peer, or any one impl.
            - `metric`: what to plot, for the worst 40 cases. Rows with flops also offer the percent of the
              limit, TFLOP/s and the roofline.
        """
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
    """The result of `lk.profile`: an `lk.Run` of one case, with hardware counters.

    It prints a column of counters for each launch, and a diagnosis for each impl. You can save it, report it
    and add it to other runs, and `labkit run` keeps the profiles that a notebook makes.
    `lk.load(folder).profiles` reads them back without a GPU.

    Attributes:
        limits: The likeliest bottleneck of each impl, by name. It is `None` for an impl that is already near
            the hardware's limit (see docs/method/roofline.md).
    """

    @property
    def limits(self) -> dict[str, str | None]:
        """The likeliest limit of each impl that was profiled. None if it is at the roof."""
        return {row["impl"]: limit_of(row) for row in self.rows if "profile" in row}

    def to_markdown(self) -> str:
        """Return the table of counters and the diagnoses, as Markdown."""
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
    """Open a saved run, and return it as an `lk.Run`.

    Args:
        path: The run's folder, whether or not the run finished. It may also be a `results.csv` alone, but
            such a run is never `ok`.
    """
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
