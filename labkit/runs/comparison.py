"""The outcome of `compare`, and its table for a pull request."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any, NamedTuple

from labkit.runs.redaction import redacted
from labkit.runs.rows import (
    Row,
    case_label,
    device_label,
    is_timed,
    limit_label,
    precisions_of,
    with_precision,
)
from labkit.runs.speedup import CONFIDENCE, PAIRED_FLOOR, UNPAIRED_FLOOR, Speedup
from labkit.text import markdown
from labkit.text.markdown import count, escape
from labkit.text.table import Cell, Table, figure

if TYPE_CHECKING:
    import pandas as pd

METHODS = {
    "graph": "CUDA graph over rotating buffers",
    "stream": "calls back to back on one stream",
    "wall": "wall clock",
}
INCOMPARABLE = "incomparable"
# The sweep says this of any impl in it. In a pair, only the other side's passes matter.
_ONE_PASS = re.compile(r"It runs only the backward pass, but the time of .* includes both passes\. ?")


class Pair(NamedTuple):
    """One case's two rows. Unless both were timed, for the same passes, there is no speed-up."""

    before: Row | None
    after: Row | None
    speedup: Speedup | None

    @property
    def rows(self) -> list[Row]:
        return [row for row in (self.before, self.after) if row]

    @property
    def warnings(self) -> list[str]:
        warnings = (_ONE_PASS.sub("", row["warning"]).strip() for row in self.rows)
        return list(dict.fromkeys(filter(None, warnings)))

    @property
    def verdict(self) -> str:
        """faster, slower, same or unclear; without a speed-up, what was in the way."""
        if self.speedup:
            return self.speedup.verdict
        sides = {"before": self.before, "after": self.after}
        untimed = (
            f"{row['status'] if row else 'missing'} {side}"
            for side, row in sides.items()
            if not (row and is_timed(row))
        )
        return ", ".join(untimed) or INCOMPARABLE

    @property
    def mixes_precisions(self) -> bool:
        return bool(self.speedup) and len({row["precision"] for row in self.rows}) > 1

    @property
    def is_broken(self) -> bool:
        """Not compared, for any reason but that the case was unsupported before."""
        if self.speedup:
            return False
        if not self.before or not self.after or self.before["status"] != "unsupported":
            return True
        return not is_timed(self.after) and self.after["status"] != "unsupported"


class Comparison:
    """The result of `lk.compare`: before against after, case by case.

    A speed-up is the median, over the rounds, of the time before divided by the time after. Above 1 is
    better. It may differ from the ratio of the two times shown, which are each a median. Two saved runs share
    no rounds, so there it is the ratio of the times, with allowance for each run's copy speed.

    Attributes:
        df: A pandas table with a row for each case. It has `before_us`, `after_us`, `speedup`, the interval
            from `low` to `high`, `before_precision`, `after_precision`, `verdict` and `warning`. The verdict
            is `faster`, `slower`, `same` or `unclear`, or says which side has no time, as in `wrong after`.
            It is `incomparable` if only one side's time includes the forward pass.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        names: tuple[str, str],
        metas: Sequence[Mapping[str, Any]],
        cautions: Sequence[str] = (),
        faults: Sequence[str] = (),
    ) -> None:
        self._pairs, self._names, self._metas, self._cautions = pairs, names, metas, cautions
        self._faults = list(dict.fromkeys(faults))  # of the runs, beyond the pairs' own
        self._paired = len(metas) == 1
        self._compared = [(pair, pair.speedup) for pair in pairs if pair.speedup]
        self._rows = [row for pair in pairs for row in pair.rows]
        self._names_impls = not self._paired and len({row["impl"] for row in self._rows}) > 1

    @property
    def df(self) -> pd.DataFrame:
        """One row for each case: both times, the speed-up with its interval, and the verdict."""
        import pandas as pd

        numbers = ("before_us", "after_us", "speedup", "low", "high")
        labels = ("case", "name", "op", "impl", "shape", "dtype", "layout")
        records = []
        for pair in self._pairs:
            record = {name: pair.rows[-1][name] for name in labels}
            record.update(
                zip(numbers, (*_figures(pair, "time_us"), *(pair.speedup or (None,) * 3)), strict=True)
            )
            for side, row in (("before", pair.before), ("after", pair.after)):
                record[f"{side}_precision"] = row["precision"] if row else ""
            records.append(record | {"verdict": pair.verdict, "warning": "; ".join(pair.warnings)})
        return pd.DataFrame(records).astype(dict.fromkeys(numbers, float))

    def slower_than(self, percent: float) -> bool:
        """Return True if the change should not be merged, because it is slower or something failed.

        `labkit compare --fail-if-slower PERCENT` applies the same test. An `unclear` case never fails it, so
        two saved runs cannot show a slowdown under 5%.

        Args:
            percent: How much a case's time may grow.

        When it is True:
            - A case's verdict is `slower`, and its time grew by more than `percent`. A good mean does not
              excuse it.
            - On either side, an impl is wrong, failed to run or is missing. That includes a case that only
              one of two runs has.
            - A case that was timed before is `unsupported` after.
            - A case is `incomparable`: one pass against two.
            - No case could be compared.
            - A row is unverified, because its table was edited (see docs/reference/run-format.md).
            - A run was cut short or is still going, or one of its notebooks stopped early.
            - A check in a run did not pass, and was not marked with `expect_failure()`.
            - One of two saved runs is not `ok`, as when a peer crashed.

            For every cause but a slowdown, the Markdown starts with **Not a pass** and the cause.
        """
        if not percent >= 0:
            raise ValueError(f"The allowed slowdown must be a percentage of 0 or more, not {percent!r}.")
        return (
            not self._compared
            or bool(self._objections())
            or any(s.verdict == "slower" and 100 * (1 / s.ratio - 1) > percent for _, s in self._compared)
        )

    def to_markdown(self, command: str | None = None) -> str:
        """Return a Markdown table for a pull request.

        It has the geometric mean, the worst case, a line for each case, what was checked, and the hardware,
        method and command.

        Args:
            command: The command to show, in place of the one that the run recorded.
        """
        commands = [command] if command else dict.fromkeys(chain(*self._recorded("command")))
        facts = {
            "Checked": self._checked(),
            "Hardware": escape(self._hardware()),
            "Method": escape(self._method()),
        }
        objections = "; ".join(self._objections())
        blocks = [
            *([f"**Not a pass:** {escape(objections)}."] if objections else []),
            self._headline(),
            *(f"> {caution}" for caution in self._all_cautions()),
            self._table(),
            "\n".join(f"- {name}: {text}" for name, text in facts.items()),
        ]
        if lines := "\n".join(filter(None, commands)):
            blocks.append(markdown.fenced(redacted(lines)))
        return "\n\n".join(blocks) + "\n"

    def __repr__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        return markdown.to_cell_output(self.to_markdown())

    def _label(self, pair: Pair) -> str:
        row = pair.rows[-1]
        return f"{case_label(row)} ({row['impl']})" if self._names_impls else case_label(row)

    def _objections(self) -> list[str]:
        """Why the gate fails, whatever the speed."""
        broken = Counter(pair.verdict for pair in self._pairs if pair.is_broken)
        return [*(f"{verdict} in {count(n, 'case')}" for verdict, n in broken.items()), *self._faults]

    def _headline(self) -> str:
        sides = ([pair.before for pair in self._pairs], [pair.after for pair in self._pairs])
        before, after = (
            escape(with_precision(name, precisions_of(filter(None, rows))))
            for name, rows in zip(self._names, sides, strict=True)
        )
        title = f"**Speed-up of {after} over {before}{'' if self._paired else ' (unpaired)'}:"
        tally = ", ".join(f"{n} {verdict}" for verdict, n in Counter(p.verdict for p in self._pairs).items())
        if not self._compared:
            return f"{title} no case could be compared.** {tally}."
        mean = geometric_mean(speedup.ratio for _, speedup in self._compared)
        if len(self._pairs) == 1:
            return (
                f"{title} {mean:.3f}×** on {escape(self._label(self._pairs[0]))}: {self._pairs[0].verdict}."
            )
        worst, lowest = min(self._compared, key=lambda compared: compared[1].ratio)
        return (
            f"{title} {mean:.3f}×**, geometric mean of {count(len(self._compared), 'case')}: {tally}. "
            f"Worst case: {lowest.ratio:.3f}× on {escape(self._label(worst))}."
        )

    def _all_cautions(self) -> Iterator[str]:
        yield from (f"**Caution:** {escape(caution)}" for caution in self._cautions)
        if unlike := sum(pair.mixes_precisions for pair in self._pairs):
            yield f"**Precision:** it differs in {count(unlike, 'case')}, so the sides do different work."
        if any(row["backend"] == "host" for row in self._rows):
            yield "**Host back end:** these are times on a CPU. They say nothing about a GPU."
        if warned := sum(bool(pair.warnings) for pair in self._pairs):
            yield f"**Warning:** the times of {count(warned, 'case')} may be off. The notes say why."

    def _notes(self, pair: Pair) -> str:
        notes = pair.warnings
        for name, row in zip(self._names, (pair.before, pair.after), strict=True):
            if row and pair.verdict == INCOMPARABLE:
                notes.append(
                    f"{name} runs {'both passes' if row['both_passes'] else 'only the backward pass'}"
                )
            if row and row["status"] == "inexact":
                notes.append(f"{name} is outside the budget: {row['max_ulp']} ULP")
            elif row and not is_timed(row) and row["detail"].strip():
                notes.append(f"{name}: {row['detail'].strip().splitlines()[0]}")
        if self._paired and pair.speedup and pair.speedup.low is None:
            notes.append(f"unpaired: too few rounds, so a change under {UNPAIRED_FLOOR:.0%} is unclear")
        return "; ".join(dict.fromkeys(filter(None, notes)))

    def _table(self) -> str:
        has_products = any(row["products"] for row in self._rows)  # else the limit is copy speed
        has_precision = any(row["precision"] for row in self._rows)

        def precision(row: Row | None) -> str:
            return row["precision"] or "full" if row and has_precision else ""

        def share(row: Row | None) -> Cell:
            if not (row and row["pct_of_limit"] and has_products):
                return Cell("")
            return Cell(f"{figure(row['pct_of_limit']).text} ({limit_label(row)})", row["pct_of_limit"])

        def cells(pair: Pair) -> list[Cell | str]:
            ratio, low, high = pair.speedup or (None, None, None)
            return [
                self._label(pair),
                *map(figure, _figures(pair, "time_us")),
                *map(precision, (pair.before, pair.after)),
                *map(figure, _figures(pair, "tflops")),
                *map(share, (pair.before, pair.after)),
                Cell(f"{ratio:.3f}×" if ratio else "", ratio),
                Cell(f"{low:.3f} to {high:.3f}" if low else "", low),
                pair.verdict,
                self._notes(pair),
            ]

        units = ("µs", "precision", "TFLOP/s", "% of limit")
        times = [f"{name}, {unit}" for unit in units for name in self._names]
        header = ["Case", *times, "Speed-up", f"{CONFIDENCE:.0%} interval", "Verdict", "Notes"]
        return Table(header, map(cells, self._pairs)).to_markdown()

    def _checked(self) -> str:
        """What stands behind the times. As Markdown."""
        sides: dict[str, dict[str, None]] = {}  # by what was checked
        unguarded: dict[str, None] = {}
        for pair in self._pairs:
            for name, row in zip(self._names, (pair.before, pair.after), strict=True):
                if row and is_timed(row):
                    side = name if self._paired else f"{name} {row['impl']}"
                    sides.setdefault(row["checked"] or "the details were not recorded", {})[side] = None
                    if not row["guarded"]:
                        unguarded[side] = None
        tried = [text if len(sides) == 1 else f"{text} ({', '.join(who)})" for text, who in sides.items()]
        said = (
            f"each timed case, against the reference: {' / '.join(tried)}." if sides else "nothing was timed."
        )
        if unguarded:
            said += f" Unguarded, so stray writes and unwritten elements may pass: {', '.join(unguarded)}."
        return f"{escape(said)} Edge cases are left to `lk.check`."

    def _recorded(self, name: str) -> Iterator[list[str]]:
        """An item of each run's provenance. A sum of runs may have several."""
        for meta in self._metas:
            parts = (meta, *meta.get("added", ()))
            yield list(dict.fromkeys(str(part[name]) for part in parts if part.get(name)))

    def _hardware(self) -> str:
        facts = [" and ".join(dict.fromkeys(map(device_label, self._rows))) or "not recorded"]
        for name in ("driver", "toolchain", "commit"):
            if values := dict.fromkeys(" and ".join(each) for each in self._recorded(name) if each):
                facts.append(f"{name} {' then '.join(values)}")
        return ", ".join(facts)

    def _method(self) -> str:
        methods = dict.fromkeys(
            METHODS.get(row["method"]) or str(row["method"]) for row in self._rows if row["method"]
        )
        timer = " or ".join(methods) or "timer not recorded"
        if not self._paired:
            return (
                f"{timer}. Unpaired: two separate runs, with allowance for each one's copy speed. "
                f"A change under {UNPAIRED_FLOOR:.0%} is unclear."
            )
        if self._compared and all(speedup.low is None for _, speedup in self._compared):
            return f"{timer}; ratio of the median times. A change under {UNPAIRED_FLOOR:.0%} is unclear."
        rounds = sorted({len(row["samples_us"]) for row in self._rows if is_timed(row)} - {0})
        return (
            f"{timer}; {' or '.join(map(str, rounds)) or 'several'} interleaved rounds. "
            "A time is their median. A speed-up is the median of the rounds' ratios, "
            "so it may differ from the ratio of the two times. "
            f"Faster or slower means a change above {PAIRED_FLOOR:.1%} whose interval excludes 1."
        )


def _figures(pair: Pair, column: str) -> list[float | None]:
    return [row[column] if row and is_timed(row) else None for row in (pair.before, pair.after)]
