"""What `check` found, as text and as a table."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from math import prod
from typing import Any

from labkit.checks.trial import Failure, Outcome
from labkit.checks.ulp import FARTHEST

# Each is called with every finished Verdict; a batch run keeps them this way.
observers: list[Callable[["Verdict"], None]] = []

_TRAIT_HINTS = {
    "stale": "it gave the result of the call before: something is cached by address or shape",
    "unwritten": "the wrong elements were never written",
    "subnormal": "only subnormals are wrong: something flushes them to zero (CuPy compiles with -ftz=true)",
}
_CASE_HINTS = {
    "only when misaligned": {"misaligned"},
    "only when an array is not dense: are strides ignored? If that is meant, say so with lk.dense_only": {"not dense"},
    "only when an operand is broadcast": {"broadcast"},
    "only with mixed dtypes": {"mixed dtypes"},
    "only with some scalars: do they pass through a narrower type?": {"scalar", "fill value"},
    "only on the case of over a million elements": {"large"},
    "only past 2^31 elements or bytes: an index is too narrow": {"huge"},
    "only when operands differ in shape, strides or type. If that is meant, say so with lk.dense_only": {
        *("not dense", "broadcast", "scalar", "mixed dtypes")
    },
}


@dataclass(repr=False)
class Verdict:
    op: str
    impl: str
    backend: str
    device: str
    outcomes: Sequence[Outcome]
    guarded: bool
    budgets: dict[str, int]  # by the name of the dtype
    atol: float
    call: str  # how the op and the impl are written in a call to `check`

    @property
    def failures(self) -> list[Failure]:
        """From the smallest case."""
        found = [outcome.failure for outcome in self.outcomes if outcome.failure]
        return sorted(found, key=lambda failure: _size(failure.case))

    @property
    def passed(self) -> int:
        return sum(not (outcome.failure or outcome.left_out) for outcome in self.outcomes)

    @property
    def left_out(self) -> Counter[str]:
        """How many cases were not run, by the reason."""
        return Counter(outcome.left_out for outcome in self.outcomes if outcome.left_out)

    @property
    def ok(self) -> bool:
        return self.passed > 0 and not self.failures

    @property
    def max_ulp(self) -> int:
        return max((outcome.max_ulp for outcome in self.outcomes), default=0)

    @property
    def hints(self) -> list[str]:
        failures = self.failures
        if not failures:
            return []
        hints = [hint for trait, hint in _TRAIT_HINTS.items() if all(trait in f.traits for f in failures)]
        # Tiny arrays can come out right by luck, and be stale by luck.
        if sum("stale" in f.traits for f in failures) > 0.8 * len(failures) > 0:
            hints = [_TRAIT_HINTS["stale"]]
        if all("tail" in f.traits for f in failures) and _size(failures[-1].case) > 4096:
            hints.append("only the tail is wrong, past the last whole vector or block")
        names = {failure.case.name for failure in failures}
        return hints + [hint for hint, kinds in _CASE_HINTS.items() if names <= kinds][:1] * (self.passed > 0)

    @property
    def replay(self) -> str:
        """A line that runs the smallest failing case again."""
        if not self.failures:
            return ""
        case = replace(self.failures[0].case, name="")
        return f"lk.check({self.call}, cases=[lk.{case!r}], backend={self.backend!r})"

    def __bool__(self) -> bool:
        return self.ok

    def require(self) -> "Verdict":
        """Raise AssertionError, with the whole text, unless the verdict is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))
        return self

    def record(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("op", "impl", "backend", "device", "ok", "passed", "max_ulp")}
        return named | {"failed": len(self.failures), "left_out": self.left_out.total(), "text": str(self)}

    def _headline(self) -> str:
        result = "PASSED" if self.ok else "FAILED" if self.failures else "NOTHING WAS CHECKED"
        where = self.device if self.backend == "host" else f"{self.backend}, {self.device}"
        return f"{result}: {self.impl} as {self.op}, on {where}"

    def _table(self) -> list[list[str]]:
        groups: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(group_of(outcome.case), []).append(outcome)
        rows = [["dtype", "passed", "failed", "left out", "max ULP", "budget"]]
        for name, outcomes in groups.items():
            part = replace(self, outcomes=outcomes)
            counts = [part.passed, len(part.failures), part.left_out.total()]
            worst = "NaN" if part.max_ulp == FARTHEST else part.max_ulp
            rows.append([name, *map(str, [*counts, worst, self.budgets.get(name, "")])])
        return rows

    def _notes(self) -> list[tuple[str, str]]:
        notes = []
        if failures := self.failures:
            notes += [("smallest failure", failures[0].case.key), ("", str(failures[0]))]
            notes += [*(("hint", hint) for hint in self.hints), ("replay", self.replay)]
        notes += [("left out", f"{count} cases, as {reason}") for reason, count in self.left_out.items()]
        if self.atol:
            notes.append(("allowance", f"an absolute error of {self.atol:g} passes at any ULP distance"))
        if overflowed := sum(outcome.overflowed for outcome in self.outcomes):
            notes.append(("overflow", f"{overflowed} results lie across the largest finite value, within the budget"))
        if not self.guarded:
            notes.append(("unguarded", "the impl takes no `out`, so stray writes and unwritten elements may pass"))
        return notes

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [self._headline()]
        for name, *cells in table:
            numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
            lines.append("  " + "  ".join([name.ljust(widths[0]), *numbers]))
        return "\n".join(lines + [f"{label}: {text}" if label else f"  {text}" for label, text in self._notes()])

    def _repr_html_(self) -> str:
        head, *body = self._table()
        rows = [_html_row("th", head), *(_html_row("td", row) for row in body)]
        colour = "#1a7f37" if self.ok else "#cf222e"
        notes = "".join(
            f"<div style='margin:.2em 0'>{f'<b>{label}:</b> ' if label else ''}"
            f"{f'<code>{escape(text)}</code>' if label in ('', 'replay', 'smallest failure') else escape(text)}</div>"
            for label, text in self._notes()
        )
        return (
            f"<div class='tex2jax_ignore mathjax_ignore'><b style='color:{colour}'>{escape(self._headline())}</b>"
            f"<table style='margin:.5em 0'>{''.join(rows)}</table>{notes}</div>"
        )


def group_of(case: Any) -> str:
    """The row of the table that a case counts in."""
    names = list(dict.fromkeys(x.dtype.name for x in case.arrays))
    numbers = [name for name in names if name != "bool"] or names
    return "mixed" if len(numbers) > 1 or case.name == "mixed dtypes" else numbers[0] if numbers else "scalars"


def _size(case: Any) -> int:
    return max((prod(x.shape) for x in case.arrays), default=0)


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def announce(verdict: Any) -> Any:
    for observer in observers:
        observer(verdict)
    return verdict
