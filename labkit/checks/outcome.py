"""How one case went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from labkit.cases.case import Case
from labkit.numerics import ulp
from labkit.numerics.evidence import Proof

OVERWROTE = "overwrote "  # with an input's name, the trait of a failure in which only its elements changed


@dataclass
class Failure:
    """One failed case of an `lk.Verdict`.

    `index`, `inputs`, `got`, `wanted` and `ulp` are set only if the failure is about wrong values.

    Attributes:
        case: The `lk.Case`. `lk.check(op, impl, cases=[failure.case])` runs it again.
        what: What went wrong, in words.
        index: The index of the first wrong element.
        inputs: The inputs' values at that element, by name.
        got: The value that the impl gave.
        wanted: The value that the reference gave.
        ulp: The distance between the two, in ULP.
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
            gap = (
                f"{gap[:-1]}; an error of {self.bound:.2g} is allowed, plus the rounding to {self.got.dtype})"
            )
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
    guarded: bool = False  # whether all the results of a call lay between guard bands
    budget: int | str = 0
    group: str = ""  # the row of the verdict's table that it counts in
    proofs: Mapping[str, Proof] = field(default_factory=dict)  # by the output's name
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the case's dimensions
    is_statistical: bool = False  # perturbed runs gave the bound
    is_translated: bool = False  # the reference is PyTorch's
    is_beyond_reference: bool = False  # it was skipped, and not for the impl's sake
    doubt: str = ""  # with it, no other case can make the verdict pass

    @property
    def passed(self) -> bool:
        return not (self.failure or self.left_out)


def by_size(outcomes: Sequence[Outcome]) -> list[Failure]:
    """The failures, from the smallest case."""
    found = [outcome.failure for outcome in outcomes if outcome.failure]
    return sorted(found, key=lambda failure: max((prod(x.shape) for x in failure.case.arrays), default=0))


def by_group(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome.group, []).append(outcome)
    return groups


def merged(outcomes: Sequence[Outcome]) -> Outcome:
    """Of one case's outputs, or its calls. The failure is the first that rounding does not explain."""

    def mildness(failure: Failure) -> tuple[bool, ...]:
        traits = failure.traits
        is_of_values = failure.index is not None
        return is_of_values and "gross" not in traits, "auto passes" in traits, "rounding" in traits

    failure = min((each.failure for each in outcomes if each.failure), key=mildness, default=None)
    outputs = dict.fromkeys(name for each in outcomes for name in each.proofs)
    return Outcome(
        outcomes[0].case,
        failure,
        "" if failure else next((each.left_out for each in outcomes if each.left_out), ""),
        max_ulp=max(each.max_ulp for each in outcomes),
        overflowed=sum(each.overflowed for each in outcomes),
        used=max(each.used for each in outcomes),
        unjudged=sum(each.unjudged for each in outcomes),
        is_weak=any(each.is_weak for each in outcomes),
        guarded=any(each.guarded for each in outcomes),
        budget=next((each.budget for each in outcomes if each.budget), 0),
        proofs={name: max(each.proofs[name] for each in outcomes if name in each.proofs) for name in outputs},
        is_statistical=any(each.is_statistical for each in outcomes),
        is_beyond_reference=any(each.is_beyond_reference for each in outcomes),
    )


def beyond_reference(case: Case, reason: str) -> Outcome:
    return Outcome(case, left_out=reason, is_beyond_reference=True)


def failed(case: Case, what: str, *traits: str) -> Outcome:
    """An outcome that is not about the values."""
    return Outcome(case, Failure(case, what, traits=set(traits)))
