"""What a reference costs at some sizes, from recordings of smaller calls.

The primes of one recording cannot show a loop in Python, or a step whose shape depends on the data.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from statistics import geometric_mean

import numpy as np

from labkit.api.examples import Examples

_STEP = 2000  # elements that take as long as the start of one step
_INPUT = 3  # steps that take as long as drawing, copying and comparing an input
_UNIT = 6
_LONG = 4 * _UNIT


class ReferenceCost:
    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._measured: dict[tuple[tuple[str, int], ...], tuple[int, int] | None] = {}

    @cached_property
    def loops(self) -> bool:
        names = self._examples.rules.names
        short, long = (self._measure(dict.fromkeys(names, size)) for size in (_UNIT, 2 * _UNIT))
        return bool(short and long and long[0] > short[0])

    def at(self, sizes: Mapping[str, int]) -> float:
        """In elements of all its steps. 0 if the reference takes no smaller call."""
        steps = self._examples.rules.steps(sizes)
        long = {name: sizes[name] / step for name, step in steps.items() if sizes[name] > _LONG * step}
        units = {name: max(1, round(_UNIT * size / max(long.values()))) for name, size in long.items()}
        costs = []
        for times in range(1, 2 + 3 * (len(long) > 1) + 2 * (len(long) == 1)):
            if not (found := self._measure({**sizes, **{n: units[n] * steps[n] * times for n in long}})):
                return 0
            costs.append(_STEP * found[0] + found[1])
        # Newton's polynomial through those, without the terms that fall: they are noise.
        times_needed = geometric_mean([long[name] / units[name] for name in long] or [1])
        total, weight = 0.0, 1.0
        for order in range(len(costs)):
            total += max(0, np.diff(costs, order)[0]) * weight
            weight *= (times_needed - 1 - order) / (order + 1)
        return total

    def _measure(self, sizes: Mapping[str, int]) -> tuple[int, int] | None:
        """The number of steps, and their elements with the inputs'."""
        fitted = self._examples.rules.fit(sizes, sizes)
        if (key := tuple(fitted.items())) not in self._measured:
            self._measured[key] = None
            with suppress(Exception):  # a user's reference may raise anything
                run = self._examples.record(fitted)
                self._measured[key] = run.steps, run.elements + _INPUT * run.input_elements
        return self._measured[key]
