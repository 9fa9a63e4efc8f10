"""What `check` found, as text and as a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from math import inf
from textwrap import indent
from typing import Any, ClassVar

from labkit.cases.case import Tag
from labkit.checks.coverage import WEAK_BOUND, doubts
from labkit.checks.grade import advice
from labkit.checks.hints import hints
from labkit.checks.naming import UNNAMED
from labkit.checks.outcome import Failure, Outcome, by_group, by_size
from labkit.dtypes import names_a_dtype
from labkit.harness import ambient
from labkit.numerics.ulp import FARTHEST
from labkit.spec.contract import AUTO
from labkit.spec.precision import FULL, Precision
from labkit.text.table import Cell, Table, whole

_AS_CODE = ("", "replay", "smallest failure")  # the notes that HTML sets in a fixed width
_NOTABLE_SHARE = 0.005


@dataclass(repr=False)
class Verdict:
    """The result of `lk.check`. It prints as a summary, and is true if it is `ok`.

    Attributes:
        ok: Whether nothing failed, on cases that would have shown a fault.
        inconclusive: Whether nothing failed, but the cases prove too little. See docs/method/checking.md.
        doubts: Why it is inconclusive, and what to change, as a list of sentences.
        passed: The number of cases that passed.
        left_out: The number of skipped cases, as a `Counter` by reason.
        failures: An `lk.Failure` for each failed case, the smallest case first.
        hints: What the failures have in common, if there is a clear pattern.
        replay: A line of Python that runs the smallest failed case again. It uses the names that the op and
            the impl have in your notebook or module.
        unnamed: A list on the class, `lk.Verdict.unnamed`. It keeps objects that `replay` needs and that have
            no name in your code, such as a lambda, until the process ends.
        max_ulp: The largest error of any element, in ULP.
        used: The largest share of the derived bound, or of `atol`, that any element needed.
        unjudged: The number of result elements that could not be judged, as a correct kernel may give any
            value there.
        precision: The `lk.Precision` that the impl declared.
        grade: After a failure, the narrowest `lk.Precision` under which the check would pass, or `None`.
        right_at_examples: For an op from PyTorch, whether the impl is right at the examples' own shapes. It
            is `None` if that was not shown.
        op: The op's name.
        impl: The impl's name.
        backend: The back end's name.
        device: The device's name.
    """

    op: str
    impl: str
    backend: str
    device: str
    outcomes: Sequence[Outcome]
    guarded: bool
    atol: float
    call: str  # the op and the impl, as the user's code names them
    package: str = field(default="lk", kw_only=True)  # labkit, likewise
    case: str = field(default="", kw_only=True)  # the smallest that failed, likewise
    sanitized: int = field(default=0, kw_only=True)  # the cases that compute-sanitizer has found clean
    untried: Sequence[str] = field(default=(), kw_only=True)  # what the cases could not cover
    overwrites: Sequence[str] = field(default=(), kw_only=True)  # the impl's scratch space
    needs_coverage: bool = field(default=False, kw_only=True)  # the cases were labkit's choice
    precision: Precision = field(default=FULL, kw_only=True)  # the impl's own
    grade: Precision | None = field(default=None, kw_only=True)
    _expected: bool = field(default=False, init=False, compare=False)
    unnamed: ClassVar[list[object]] = UNNAMED

    @property
    def failures(self) -> list[Failure]:
        """From the smallest case."""
        return by_size(self.outcomes)

    @property
    def passed(self) -> int:
        return sum(outcome.passed for outcome in self.outcomes)

    @property
    def left_out(self) -> Counter[str]:
        """How many cases were not run, by the reason."""
        return Counter(outcome.left_out for outcome in self.outcomes if outcome.left_out)

    @property
    def ok(self) -> bool:
        return not (self.failures or self.doubts)

    @property
    def inconclusive(self) -> bool:
        return bool(self.doubts)

    @property
    def doubts(self) -> list[str]:
        """Why a check with no failure proves too little."""
        return [] if self.failures else doubts(self.outcomes, self.needs_coverage, self.precision)

    @property
    def right_at_examples(self) -> bool | None:
        """At the shapes of the examples of an op from PyTorch. None if that was not shown."""
        own = [each for each in self.outcomes if each.case.has(Tag.EXAMPLE)]
        if any(each.failure for each in own):
            return False
        return True if own and all(each.passed and not doubts([each], False) for each in own) else None

    @property
    def max_ulp(self) -> int:
        return max((outcome.max_ulp for outcome in self.outcomes), default=0)

    @property
    def used(self) -> float:
        """The largest share of the derived bound, or of `atol`, that an element needed."""
        return max((outcome.used for outcome in self.outcomes), default=0)

    @property
    def unjudged(self) -> int:
        """Results for which a right kernel may give anything."""
        return sum(outcome.unjudged for outcome in self.outcomes)

    @property
    def budgets(self) -> dict[str, Any]:
        """The ULP allowed, or "auto", by the name of the dtype."""
        budgets = {
            name: [each.budget for each in outcomes] for name, outcomes in by_group(self.outcomes).items()
        }
        return {name: AUTO if AUTO in each else max(each) for name, each in budgets.items()}

    @property
    def hints(self) -> list[str]:
        return hints(self.outcomes)

    @property
    def replay(self) -> str:
        """A line that runs the smallest failing case again."""
        if not self.failures:
            return ""
        where = "sanitize=True" if "sanitizer" in self.failures[0].traits else f"backend={self.backend!r}"
        return f"{self.package}.check({self.call}, cases=[{self.case}], {where})"

    def __bool__(self) -> bool:
        return self.ok

    def require(self) -> "Verdict":
        """Raise `AssertionError` with the verdict's text unless it is `ok`. Return the verdict."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))
        return self

    def expect_failure(self) -> "Verdict":
        """Raise `AssertionError` unless the impl ran and was found wrong. Return the verdict.

        Use it for an impl that is wrong on purpose. `labkit run` then counts the failure as intended.
        """
        __tracebackhide__ = True
        if not self.failures:
            raise AssertionError(f"A failure was expected, and there was none.\n{self}")
        # A typo fails every case too, and shows nothing of the mistake. A kernel's own fault does.
        gave_nothing = (
            each.traits & {"raised", "no result"} and not each.traits & {"LaunchError", "TimeLimitError"}
            for each in self.failures
        )
        if not self.passed and all(gave_nothing):
            raise AssertionError(f"A failure was expected, but the impl never gave a result.\n{self}")
        if not self._expected:
            self._expected = True
            ambient.current().recorder.verdict(self.record())
        return self

    def record(self) -> dict[str, Any]:
        names = ("op", "impl", "backend", "device", "ok", "passed", "max_ulp")
        named = {name: getattr(self, name) for name in names} | {"expected": self._expected}
        named |= {"precision": self.precision.label, "grade": self.grade.label if self.grade else ""}
        named["bound_used"] = self.used if self._is_within_bound else None
        return named | {"failed": len(self.failures), "left_out": self.left_out.total(), "text": str(self)}

    @property
    def _is_within_bound(self) -> bool:
        """Then ULP mislead: a right sum that cancels is any number of them off."""
        return AUTO in self.budgets.values() and not self.failures

    def _headline(self) -> str:
        undecided = "INCONCLUSIVE" if self.passed else "NOTHING WAS CHECKED"
        result = "PASSED" if self.ok else "FAILED" if self.failures else undecided
        where = self.device if self.backend == "host" else f"{self.backend}, {self.device}"
        under = "" if self.precision == FULL else f", under {self.precision!r}"
        return "; ".join(
            [f"{result}: {self.impl} as {self.op}, on {where}{under}", *(self._gaps() if self.ok else ())]
        )

    def _gaps(self) -> Iterator[str]:
        """What a pass does not cover."""
        proofs = [proof for each in self.outcomes for proof in each.proofs.values()]
        free, results = sum(each.free for each in proofs), sum(each.results for each in proofs)
        if free >= _NOTABLE_SHARE * results > 0:
            yield f"{free / results:.0%} of the results were not judged"
        groups = by_group(self.outcomes)
        skipped = [name for name in groups if names_a_dtype(name) and not any(x.passed for x in groups[name])]
        if skipped:
            yield f"not checked in {', '.join(skipped)}"
        if self.right_at_examples is None and any(each.case.has(Tag.EXAMPLE) for each in self.outcomes):
            yield "not shown at the examples' shapes"
        if self.overwrites:
            yield f"it may overwrite {', '.join(self.overwrites)}"

    def _table(self) -> Table:
        rows: list[list[Cell | str]] = []
        for name, outcomes in by_group(self.outcomes).items():
            part = replace(self, outcomes=outcomes)
            counts = [part.passed, len(part.failures), part.left_out.total()]
            worst = "NaN vs number" if part.max_ulp == FARTHEST and "int" not in name else str(part.max_ulp)
            budget = AUTO if part.budgets[name] == AUTO else whole(part.budgets[name])
            used = Cell(_share_text(part.used), part.used)
            distance = Cell("") if part._is_within_bound else Cell(worst, part.max_ulp)
            rows.append([name, *map(whole, counts), distance, budget, used])
        header = ["dtype", "passed", "failed", "skipped", "max ULP", "budget"]
        if AUTO in self.budgets.values() or self.atol:
            header.append("bound used" if AUTO in self.budgets.values() else "allowance used")
        return Table(header, (row[: len(header)] for row in rows))

    def _notes(self) -> list[tuple[str, str]]:
        notes = [("inconclusive", doubt) for doubt in self.doubts]
        if failures := self.failures:
            notes += [("smallest failure", failures[0].case.key), ("", str(failures[0]))]
            notes += [("grade", advice(self.grade))] if self.grade else []
            notes += [*(("hint", hint) for hint in self.hints), ("replay", self.replay)]
        notes += [("examples' shapes", text) for text in self._at_examples()]
        for reason, count in self.left_out.items():
            notes.append(("skipped", f"{count} case{'s' * (count > 1)}, as {reason}"))
        notes += [*self._notes_on_tolerance(), *(("untried", text) for text in self.untried)]
        if count := sum(outcome.overflowed for outcome in self.outcomes):
            cause = "overflow where the reference does not, or the reverse, but are within the budget"
            notes.append(("overflow", f"{count} results {cause}"))
        if self.sanitized:
            notes.append(("sanitizer", f"memcheck and racecheck are clean on {self.sanitized} cases"))
        if not self.guarded:
            cause = "some results were not between guard bands"
            notes.append(("unguarded", f"{cause}, so stray writes and unwritten elements may pass"))
        return notes

    def _at_examples(self) -> Iterator[str]:
        for each in (each for each in self.outcomes if each.case.has(Tag.EXAMPLE)):
            cause = ""
            if each.failure:
                result = "it raised" if "raised" in each.failure.traits else "wrong"
                cause = f": {str(each.failure).splitlines()[0].removeprefix('raised ')}"
            elif each.left_out:
                result = f"skipped, as {each.left_out}"
            else:
                result = f"not shown, as {WEAK_BOUND}" if doubts([each], False) else "right"
            yield f"{result}, on {each.case.text}{cause}"

    def _notes_on_tolerance(self) -> Iterator[tuple[str, str]]:
        if self.precision.narrows_products:
            yield "precision", "its formats apply only to matrix products and convolutions"
        if self.atol:
            yield "allowance", f"an absolute error of {self.atol:g} passes at any ULP distance"
        if deep := sum(each.is_statistical for each in self.outcomes):
            cause = "judged by the spread of perturbed runs of the reference, as the worst case is too wide"
            yield "statistical bound", f"{deep} case{'s' * (deep > 1)}, {cause}"
        if self.unjudged:
            cause = "a step of the reference overflows, or a rounding error could flip a branch or hit a pole"
            yield "not judged", f"{self.unjudged:,} result{'s' * (self.unjudged > 1)}, where {cause}"
        if weak := [outcome.case for outcome in self.outcomes if outcome.is_weak and outcome.passed]:
            cause = "nearly all results are zero, not finite, smaller than their bound or not judged"
            yield "proves little", f"{len(weak)} of the passed cases, such as {weak[-1].key}: {cause}"

    def __repr__(self) -> str:
        notes = [f"{label}: {text}" if label else f"  {text}" for label, text in self._notes()]
        return "\n".join([self._headline(), indent(self._table().to_text(), "  "), *notes])

    def _repr_html_(self) -> str:
        colour = "#1a7f37" if self.ok else "#cf222e" if self.failures else "#9a6700"
        return (
            "<div class='tex2jax_ignore mathjax_ignore'>"
            f"<b style='color:{colour}'>{escape(self._headline())}</b>"
            f"<div style='margin:.5em 0;width:fit-content'>{self._table().to_html()}</div>"
            f"{''.join(_html_note(label, text) for label, text in self._notes())}</div>"
        )


def _share_text(share: float) -> str:
    if share == inf:  # a NaN, or any error in an element that must be exact
        return "exceeded"
    return f"{share:.0%}" if share < 10 else f"{share:.3g}×"


def _html_note(label: str, text: str) -> str:
    heading = f"<b>{label}:</b> " if label else ""
    body = f"<code>{escape(text)}</code>" if label in _AS_CODE else escape(text)
    return f"<div style='margin:.2em 0'>{heading}{body}</div>"
