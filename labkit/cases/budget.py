"""The cases that would make a check take minutes: those of many dimensions, or of a reference that loops."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

from labkit.cases.builder import Builder
from labkit.cases.case import Case, Tag
from labkit.cases.hard_rows import hard_rows
from labkit.spec.contract import REFUSALS

_BUDGET = 400e6  # elements of the reference's steps, in the long cases of one dtype
_LEAST_CASES = 8  # that share it
_SHORT = 128  # a case with no longer dimension is always run, unless it is a whole layer's and not cheap
_CHEAP = 2e6
_WARP = 32


def within_budget(b: Builder, cases: Sequence[Case]) -> Iterator[Case]:
    """The cases, with Tag.COSTLY on those that are past it."""
    cost = b.contract.cost
    if cost is None or not (len(b.names) > 2 or b.rules.listed or cost.loops or b.contract.origin):
        yield from cases
        return
    passes = 2 if b.cotangents else 1
    long = []
    shown: set[object] = {None}
    for number, case in enumerate(cases):
        with suppress(*REFUSALS):
            forward = replace(case, operands=case.operands[len(b.cotangents) :])
            sizes = {name: prod(size) for name, size in b.maker.sizes_in(forward).items()}
            if case.has(Tag.HUGE) or case.has(Tag.EXAMPLE):
                continue
            if not (names := _long_names(b, sizes)) and (rows := _hard_rows_shown(case, sizes)) not in shown:
                shown.add(rows)
            elif names or (b.contract.origin and cost.at(sizes) > _CHEAP):
                calls = 1 if case.has(Tag.ONE_CALL) else 2
                long.append((calls * passes * cost.at(sizes), (case.name, names), number))
    # Each further case of a kind along the same dimensions shows less, so a few long ones are still run.
    seen: Counter[object] = Counter()
    by_worth = []
    for work, group, number in sorted(long, reverse=True):
        if work <= _BUDGET / _LEAST_CASES:
            seen[group] += 1
            by_worth.append((work * seen[group], work, number))
    spent, costly = 0.0, {number for _, _, number in long}
    for _, work, number in sorted(by_worth):
        if spent + work <= _BUDGET:
            spent += work
            costly.remove(number)
    for number, case in enumerate(cases):
        tags = case.kind.tags | (Tag.COSTLY if number in costly else Tag.NONE)
        yield replace(case, kind=case.kind._replace(tags=tags))


def _hard_rows_shown(case: Case, sizes: Mapping[str, int]) -> object:
    """A verdict needs each kind of them along each dimension, on rows that are not short."""
    rows = hard_rows(case.values)
    return (rows.family, rows.dim) if rows and sizes.get(rows.dim or "", _WARP) >= _WARP else None


def _long_names(b: Builder, sizes: Mapping[str, int]) -> tuple[str, ...]:
    steps = b.rules.steps(sizes)
    return tuple(name for name, step in steps.items() if sizes[name] > max(_SHORT, 2 * step))
