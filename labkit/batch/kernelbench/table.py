"""What the judge has found of each solution, and the table of them all."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any, Self

from labkit.batch.kernelbench.pairs import Submission
from labkit.checks.verdict import Verdict
from labkit.runs.rows import TIMED, Row
from labkit.runs.speedup import Speedup, ratio_text, speedup
from labkit.spreadsheet import to_cell
from labkit.text import markdown
from labkit.text.table import Cell, Table, figure

PEERS = ("torch", "torch.compile")

_LONGEST_CAUSE = 200  # characters
_TELLING = re.compile(r"\w*error[:(].*", re.IGNORECASE)  # a compiler's line, or an exception's
_ADVICE = re.compile(r"\. (?=[A-Z])|: (?=[^:.]*\?)")  # where a hint turns from its finding to advice
_NO_CHECK: dict[str, Any] = {
    "op": "a solution",
    "device": "",
    "passed": 0,
    "failed": 0,
    "left_out": 0,
    "max_ulp": 0,
}
_AS_VERDICT = {"wrong": "wrong", "error": "inconclusive"}  # of a row's status. Others only leave it untimed


@dataclass
class Ruling:
    pair: Submission
    verdict: str = ""  # right, wrong, inconclusive, error, crashed, timeout or out_of_memory
    cause: str = ""
    details: str = ""  # all that is known
    at_own_shapes: bool | None = None
    check: Verdict | None = None
    time_us: float | None = None
    speedups: dict[str, Speedup] = field(default_factory=dict)  # by the peer

    def ended(self, verdict: str, text: str) -> Self:
        self.verdict, self.cause, self.details = verdict, _short(text), f"{text}\n{self.details}".strip()
        return self

    def faulted(self, status: str, text: str) -> None:
        """Once it is right at its own shapes, time or memory that runs out may as well be a peer's fault."""
        if self.at_own_shapes and status in ("timeout", "out_of_memory"):
            self.ended(self.verdict, f"Not timed: {text}")
        else:
            self.ended(status, text)

    def checked(self, check: Verdict) -> None:
        check = replace(check, impl=self.pair.name)
        self.check, self.details, self.at_own_shapes = check, str(check), check.right_at_examples
        self.verdict = "right" if check.ok else "wrong" if check.failures else "inconclusive"
        if failures := check.failures:
            counts = f"{len(failures)} of {len(failures) + check.passed} cases fail"
            smallest = _short(f"On {failures[0].case.arrays[0]}: {failures[0]}")
            hints = [_ADVICE.split(hint)[0] for hint in check.hints[:1]]
            self.cause = f"{', '.join([counts, *hints])}. {smallest}"
        elif check.doubts:
            self.cause = _short(check.doubts[0])

    def timed(self, rows: Sequence[Row]) -> None:
        (own,), peers = [row for row in rows if not row["peer"]], [row for row in rows if row["peer"]]
        if own["status"] != "ok":
            self.at_own_shapes = False if own["status"] == "wrong" else self.at_own_shapes
            self.ended(_AS_VERDICT.get(own["status"], "right"), f"Under the timer: {own['detail']}")
            return
        self.time_us, self.at_own_shapes = own["time_us"], True
        self.speedups = {row["impl"]: speedup(row, own) for row in peers if row["status"] in TIMED}
        notes = [f"No time for {row['impl']}: {row['detail']}" for row in peers if row["status"] not in TIMED]
        notes[:0] = [f"{row['impl']} ran with {row['precision']}." for row in rows if row["precision"]]
        self.ended("right", " ".join([*notes, own["warning"] or ""]).strip())

    def concluded(self) -> Self:
        """The generated cases may never reach the code that the problem's own shapes run."""
        if self.verdict == "right" and not self.at_own_shapes:
            self.ended("inconclusive", f"The problem's own shapes were not judged. {self.cause}".strip())
        return self

    def record(self, backend: str) -> dict[str, Any]:
        """As a check's, for `labkit run`. A fault counts as a failed case."""
        own = _NO_CHECK if self.check is None else self.check.record()
        has_headline = self.details == own.get("text")
        return {
            **own,
            "impl": self.pair.name,
            "backend": backend,
            "ok": self.verdict == "right",
            "failed": own["failed"] or int(self.verdict not in ("right", "inconclusive")),
            "text": self.details if has_headline else f"{self.pair.name}: {self.details}",
        }

    def is_faster(self, peer: str) -> bool:
        return self.verdict == "right" and peer in self.speedups and self.speedups[peer].verdict == "faster"


def _short(text: str) -> str:
    """Its first line, and the first that names an error."""
    first, *rest = text.strip().splitlines() or [""]
    telling = next((found[0] for found in map(_TELLING.search, rest) if found), "")
    whole = " ".join(f"{first[: _LONGEST_CAUSE // 2] if telling else first} {telling}".split())
    return whole if len(whole) <= _LONGEST_CAUSE else f"{whole[: _LONGEST_CAUSE - 1]}…"


@dataclass(repr=False)
class Judged:
    rows: list[Ruling]
    backend: str
    peers: Sequence[str]

    def _summary(self) -> list[str]:
        if not self.rows:
            return ["Nothing was judged: that needs PyTorch, which is not installed."]

        def share(count: int) -> str:
            return f"{count} of {len(self.rows)} ({count / len(self.rows):.0%})"

        lines = [f"Right: {share(sum(row.verdict == 'right' for row in self.rows))}."]
        for peer in self.peers:
            lines.append(f"Right and faster than {peer}: {share(sum(x.is_faster(peer) for x in self.rows))}.")
        device = next((f" They ran on {row.check.device}." for row in self.rows if row.check is not None), "")
        lines.append(f"TF32 was off for PyTorch's calls, unless a solution turned it on for its own.{device}")
        if self.backend == "host":
            lines.append("No GPU was used: Triton and CUDA cannot run, and the times say nothing of a GPU's.")
        if skipped := [peer for peer in PEERS if peer not in self.peers]:
            lines.append(f"Not timed, as not among `peers`: {' and '.join(skipped)}.")
        return lines

    def _table(self) -> Table:
        rows: list[list[Cell | str]] = []
        for row in self.rows:
            own = {True: "right", False: "wrong", None: "not shown"}[row.at_own_shapes]
            speedups = (_speedup_cell(row.speedups.get(peer)) for peer in self.peers)
            verdict = Cell(row.verdict, alarm=row.verdict != "right")
            rows.append([row.pair.name, verdict, own, figure(row.time_us), *speedups, row.cause])
        peers = (f"speed-up over {peer}" for peer in self.peers)
        return Table(["solution", "verdict", "at its own shapes", "µs", *peers, "cause"], rows)

    def save(self, file: str | os.PathLike[str]) -> None:
        """As CSV, with each verdict's whole text."""
        path = Path(file).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as opened:
            writer = csv.writer(opened)
            peers = [f"{what}_{peer}" for peer in self.peers for what in ("speedup", "against")]
            writer.writerow(
                ["solution", "verdict", "right_at_own_shapes", "time_us", *peers, "cause", "details"]
            )
            for row in self.rows:
                found = (row.speedups.get(peer) for peer in self.peers)
                speedups = [x for each in found for x in ((each.ratio, each.verdict) if each else ("", ""))]
                name, cause, details = map(to_cell, (row.pair.name, row.cause, row.details))
                writer.writerow(
                    [name, row.verdict, row.at_own_shapes, row.time_us, *speedups, cause, details]
                )

    def to_markdown(self) -> str:
        table = [self._table().to_markdown()] if self.rows else []
        return "\n\n".join([*table, *map(markdown.escape, self._summary())])

    _repr_markdown_ = to_markdown  # for the report of `labkit run`

    def __repr__(self) -> str:
        return "\n".join([self._table().to_text(), *self._summary()]).strip()

    def _repr_html_(self) -> str:
        summary = "".join(f"<p>{escape(line)}</p>" for line in self._summary())
        details = "".join(
            f"<details><summary>{escape(row.pair.name)}</summary><pre>{escape(row.details)}</pre></details>"
            for row in self.rows
        )
        return f"<div class='tex2jax_ignore mathjax_ignore'>{self._table().to_html()}{summary}{details}</div>"


def _speedup_cell(found: Speedup | None) -> Cell:
    return Cell(f"{ratio_text(found.ratio)}× {found.verdict}", found.ratio) if found else Cell("")
