"""What `tune` found, and how it shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from labkit.runs.compare import compare
from labkit.runs.results import Run
from labkit.runs.rows import device_label, is_timed
from labkit.text import markdown
from labkit.text.markdown import count, escape
from labkit.text.table import Cell, Table, figure

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_CAUSE = 200  # characters; a compiler's log is in `df`


@dataclass
class Candidate:
    choice: dict[str, Any]
    impl: Callable[..., Any] | None = None
    status: str = "ok"
    detail: str = ""
    time_us: float | None = None  # the geometric mean over the cases
    precision: str = ""

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.choice.items())

    def reject(self, status: str, detail: str) -> None:
        self.status, self.detail, self.time_us = status, detail, None


class Tuned:
    """The result of `lk.tune`. It prints as a table of the candidates.

    Attributes:
        best: The winning combination, as a dict.
        impl: The winner's impl.
        df: A pandas table of the candidates, the fastest first. It has the grid's names, `status`, `time_us`
            and `detail`, and `precision` if any candidate declares one.
        run: An `lk.Run` with the final times of the winner and its baseline, for `lk.compare` and plots.
    """

    def __init__(self, candidates: Sequence[Candidate], winner: Candidate, run: Run) -> None:
        assert winner.impl is not None
        self.best, self.impl, self.run = winner.choice, winner.impl, run
        self._candidates = sorted(candidates, key=lambda each: each.time_us or float("inf"))
        self._winner = winner

    @property
    def df(self) -> pd.DataFrame:
        """The search: a row for each candidate, from the fastest. One that was rejected has no time."""
        import pandas as pd

        has_precision = any(each.precision for each in self._candidates)
        return pd.DataFrame(
            each.choice
            | {"status": each.status, "time_us": each.time_us, "detail": each.detail}
            | ({"precision": each.precision} if has_precision else {})
            for each in self._candidates
        )

    def __repr__(self) -> str:
        rejected = sum(each.status != "ok" for each in self._candidates)
        tally = f"{count(len(self._candidates), 'candidate')}, {rejected or 'none'} rejected"
        where = escape(device_label(self.run.rows[0])) if self.run.rows else "this device"
        headline = f"**Best: {escape(self._winner.label)}** on {where}; {tally}."
        return f"{headline}\n\n{self._table()}\n\n{self._fresh_times()}"

    def _repr_markdown_(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        return markdown.to_cell_output(repr(self))

    def _table(self) -> str:
        best = self._winner.time_us or 1

        def cells(each: Candidate) -> list[Cell | str]:
            behind = Cell(f"{each.time_us / best - 1:+.1%}", each.time_us) if each.time_us else ""
            cause = " ".join(each.detail.split())
            cause = f"{cause[:_LONGEST_CAUSE]}…" if len(cause) > _LONGEST_CAUSE else cause
            status = f"{each.status}: {cause}" if cause else each.status
            return [*map(str, each.choice.values()), figure(each.time_us), each.precision, behind, status]

        header = [*self.best, "Search, µs", "Precision", "Over the best", "Status"]
        return Table(header, map(cells, self._candidates)).to_markdown()

    def _fresh_times(self) -> str:
        baseline = self.run.rows[0]["impl"] if self.run.rows else self._winner.label
        if baseline != self._winner.label:
            return f"Timed afresh:\n\n{compare(self.run, baseline, self._winner.label).to_markdown()}"
        times: list[list[Cell | str]] = [
            [row["case"], figure(row["time_us"]) if is_timed(row) else row["status"], row["precision"]]
            for row in self.run.rows
        ]
        table = Table(["Case", "µs", "Precision"], times).to_markdown()
        return f"No candidate beat the first that was right. Timed afresh:\n\n{table}\n"
