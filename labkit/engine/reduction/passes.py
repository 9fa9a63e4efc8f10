"""A function of rows, and the passes over a row that it needs. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from labkit.dtypes import DType
from labkit.engine.function import Function, Step


class Result(NamedTuple):
    value: int
    varies: bool  # it has an element for each of the row's, and not one for the row
    dtype: DType  # which it is rounded to as it is stored
    is_summed: bool = False  # across rows: a block leaves the sum of its own


@dataclass(frozen=True)
class RowFunction:
    """Values are numbered as in `Function`: the operands, then the steps."""

    function: Function
    varying: frozenset[int]  # the operands that vary along a row
    results: tuple[Result, ...]

    def step(self, value: int) -> Step:
        return self.function.steps[value - len(self.function.operands)]

    @property
    def steps(self) -> range:
        first = len(self.function.operands)
        return range(first, first + len(self.function.steps))

    @property
    def sums_across(self) -> bool:
        return any(x.is_summed for x in self.results)

    @cached_property
    def ready(self) -> list[int]:
        """For each value, how many passes must have ended before it is known."""
        ready = [0] * len(self.function.operands)
        for step in self.function.steps:
            ready.append(max((ready[x.value] for x in step.arguments), default=0) + step.reduces)
        return ready

    @cached_property
    def varies(self) -> list[bool]:
        varies = [value in self.varying for value in range(len(self.function.operands))]
        for step in self.function.steps:
            varies.append(not step.reduces and any(varies[x.value] for x in step.arguments))
        return varies

    @cached_property
    def passes(self) -> int:
        """The last writes all the results that vary, so that they may take an input's place."""
        return max(*self.ready, *(self.ready[x.value] + x.varies for x in self.results))

    @cached_property
    def found_by(self) -> dict[int, int]:
        """Each maximum that needs no total of its own, with the ExpSum of the same terms."""
        steps = {x: self.step(x) for x in self.steps if self.step(x).reduces}
        exp_sums = {
            (f"Max<{y.compute}>", y.arguments[:1]): x
            for x, y in steps.items()
            if y.expression.startswith("ExpSum")
        }
        return {
            x: exp_sums[key] for x, y in steps.items() if (key := (y.expression, y.arguments)) in exp_sums
        }

    def reductions(self, number: int) -> list[int]:
        """Those that this pass keeps a total for."""
        own = (x for x in self.steps if self.step(x).reduces and x not in self.found_by)
        return [x for x in own if self.ready[x] == number + 1]

    def merges(self, together: bool) -> list[list[int]]:
        """The reductions of each exchange between a team's threads: a pass's together, or one by one."""
        by_pass = list(filter(None, map(self.reductions, range(self.passes))))
        return by_pass if together else [[value] for values in by_pass for value in values]

    def needed(self, number: int) -> list[int]:
        """The values that this pass loads or computes for each element, in order."""
        terms = [x.value for value in self.reductions(number) for x in self.step(value).arguments]
        written = [x.value for x in self.results if x.varies and number == self.passes - 1]
        return self._varying_behind([*terms, *written])

    @cached_property
    def reread(self) -> frozenset[int]:
        """The operands that more than one pass needs."""
        needed = [self.needed(number) for number in range(self.passes)]
        return frozenset(x for x in self.varying if sum(x in each for each in needed) > 1)

    def _varying_behind(self, values: Iterable[int]) -> list[int]:
        found = {value for value in values if self.varies[value]}
        for value in reversed(self.steps):
            if value in found:
                found.update(x.value for x in self.step(value).arguments if self.varies[x.value])
        return sorted(found)
