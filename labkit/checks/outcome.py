"""How one case went, and what the wrong elements have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases.case import Case
from labkit.numerics import ulp
from labkit.numerics.closeness import Judgement


@dataclass
class Failure:
    """`what` went wrong in one `case`, which `check(..., cases=[failure.case])` runs again.

    For a wrong value: its `index`, the `inputs` there, what was `got` and `wanted`, and their `ulp` apart.
    """

    case: Case
    what: str
    index: tuple[int, ...] | None = None  # of the first wrong element, if the failure is about values
    inputs: dict[str, Any] = field(default_factory=dict)
    got: Any = None
    wanted: Any = None
    ulp: int | None = None
    traits: set[str] = field(default_factory=set)  # hints.py puts them into words
    output: int = 0  # which of the op's outputs `index` is in
    bound: float | None = None  # on that element, under ulp="auto"

    def __str__(self) -> str:
        if self.index is None:
            return self.what
        values = [f"{name} = {ulp.show(value)}" for name, value in self.inputs.items()]
        if "unwritten" in self.traits:  # `got` is the poison, and no result
            return f"{self.what}; at {self.index}: {', '.join([*values, f'wanted {ulp.show(self.wanted)}'])}"
        values += [f"got {ulp.show(self.got)}", f"wanted {ulp.show(self.wanted)}"]
        gap = "" if self.ulp is None else f" ({ulp.show_distance(self.ulp, self.got.dtype)})"
        if self.bound and np.isfinite(self.got) and np.isfinite(self.wanted):
            gap = f"{gap[:-1]}; the bound before rounding is {self.bound:.2g})"
        advice = '; ulp="auto" would pass it' if "auto passes" in self.traits else ""
        return f"{self.what}; at {self.index}: {', '.join(values)}{gap}{advice}"


@dataclass
class Outcome:
    case: Case
    failure: Failure | None = None
    left_out: str = ""  # the reason
    max_ulp: int = 0
    overflowed: int = 0
    used: float = 0
    unjudged: int = 0
    is_weak: bool = False
    excused: int = 0
    budget: int | str = 0
    group: str = ""  # the row of the verdict's table that it counts in

    @property
    def passed(self) -> bool:
        return not (self.failure or self.left_out)


def by_size(outcomes: Sequence[Outcome]) -> list[Failure]:
    """The failures, from the smallest case."""
    found = [outcome.failure for outcome in outcomes if outcome.failure]
    return sorted(found, key=lambda failure: max((prod(x.shape) for x in failure.case.arrays), default=0))


def merged(outcomes: Sequence[Outcome]) -> Outcome:
    """Of one case's outputs, or its calls. The failure is the first that rounding does not explain."""

    def mildness(failure: Failure) -> tuple[bool, bool]:
        return "auto passes" in failure.traits, "rounding" in failure.traits

    failure = min((each.failure for each in outcomes if each.failure), key=mildness, default=None)
    return Outcome(
        outcomes[0].case,
        failure,
        "" if failure else next((each.left_out for each in outcomes if each.left_out), ""),
        max_ulp=max(each.max_ulp for each in outcomes),
        overflowed=sum(each.overflowed for each in outcomes),
        used=max(each.used for each in outcomes),
        unjudged=sum(each.unjudged for each in outcomes),
        is_weak=any(each.is_weak for each in outcomes),
        excused=sum(each.excused for each in outcomes),
    )


def failed(case: Case, what: str, *traits: str) -> Outcome:
    """An outcome that is not about the values."""
    return Outcome(case, Failure(case, what, traits=set(traits)))


def wrong_values(
    case: Case,
    got: np.ndarray,
    wanted: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    judged: Judgement,
    first: int | None = None,
) -> Failure:
    """The failure of one-dimensional results, some of which are wrong. `first` is the one to show."""
    wrong = np.flatnonzero(judged.wrong)
    first = int(wrong[0]) if first is None else first
    return Failure(
        case,
        f"{len(wrong):,} of {got.size:,} elements {'is' if len(wrong) == 1 else 'are'} wrong",
        (first,),
        {name: values[first] for name, values in inputs.items()},
        got[first],
        wanted[first],
        None if got.dtype == dtypes.BOOL else int(judged.distance[first]),
        _traits(got[wrong], wanted[wrong], [values[wrong] for values in inputs.values()]),
        bound=None if judged.bound is None else float(judged.bound[first]),
    )


@np.errstate(invalid="ignore")
def _traits(got: np.ndarray, wanted: np.ndarray, inputs: list[np.ndarray]) -> set[str]:
    """What is true of every one of these wrong elements."""
    has_nan = np.any([x != x for x in (wanted, *inputs)], axis=0)
    is_test = got.dtype == dtypes.BOOL and len(inputs) == 2
    tests = {
        "zero sign": ulp.wrong_zero(got, wanted),
        "subnormal": np.any([ulp.is_subnormal(x) for x in (wanted, *inputs)], axis=0),
        "nan": has_nan,
        "tie": is_test and has_nan | (inputs[0] == inputs[1]),
        "last bit": dtypes.kind(got.dtype) == "f" and ulp.distance(got, wanted) == 1,
    }
    return {trait for trait, holds in tests.items() if np.all(holds)}
