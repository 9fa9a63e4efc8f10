"""What it is for a fault to be rejected for its own reason."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import labkit as lk
from labkit.cases.calls import infer
from labkit.cases.hard_rows import hard_rows
from labkit.checks.check import generate
from labkit.impls.fitting import reason_to_skip
from tests.zoo.launchers import FIXED, Launcher

CHEAP = 40_000
FEW = 3


def described(op, case):
    """What the table's conditions see of a case: each dimension's size by its name, and these."""
    rows, call = hard_rows(case.values), infer(op, case)
    ranks = {x.name: len(spec.shape) for x, spec in zip(call.arrays, case.arrays, strict=True)}
    if rows and rows.operand and ranks[rows.operand] < max(ranks.values()):
        rows = None  # they are in a weight, and the rows themselves are ordinary
    return SimpleNamespace(
        name=case.name,
        values=case.values,
        family=rows and rows.family,
        along=rows and rows.dim,
        layouts=[x.layout for x in case.arrays],
        out=case.out,
        params=case.params,
        axis=case.params.get("axis"),
        **{name: prod(size) for name, size in call.sizes.items()},
    )


def _cost(case):
    """On the host, a row costs far more than an element."""
    return max(prod(x.shape) + 30 * prod(x.shape[:-1]) for x in case.arrays)


def _a_few(cases):
    """The cheapest, and some cheap ones from there up."""
    cases = sorted(cases, key=_cost)
    cheap = [case for case in cases if _cost(case) <= CHEAP]
    return cheap[:: -(-len(cheap) // FEW)] if cheap else cases[:1]


@cache
def _default_cases(launcher, dtype):
    """Those that the impl takes, with their descriptions. Empty ones tell no fault from another."""
    op, impl = launcher.op, launcher.impl()
    return [
        (case, described(op, case))
        for case in generate(op, impl, dtype, None, 0)[0]
        if not _is_empty(case)
        and not reason_to_skip(impl, op.contract(case.params), case, infer(op, case), ())
    ]


def _is_empty(case):
    return any(0 in x.shape for x in case.arrays)


class Twin(NamedTuple):
    launcher: Launcher
    dtype: str
    huge: bool = False

    def __str__(self):
        return f"{self.launcher.name}-{self.dtype}{'-huge' * self.huge}"

    def case_to_time(self):
        """One past a tile, unless the op has so many dimensions that it would take long."""
        cases = [case for case, _ in _default_cases(self.launcher, self.dtype)]
        tiled = [case for case in cases if case.name == "tiles" and _cost(case) <= CHEAP]
        return replace(tiled[0] if tiled else _a_few(cases)[-1], values="plain")

    def check(self, backend, seed=0, switch=FIXED):
        """The whole check, as a user would run it."""
        op, impl = self.launcher.op, self.launcher.impl(switch)
        return lk.check(op, impl, dtypes=self.dtype, seed=seed, backend=backend, huge=self.huge)


class Fault(NamedTuple):
    launcher: Launcher
    switch: str
    dtype: str
    fails: Callable  # every case like this must fail
    passes: Callable | None = None  # and every one like this must pass
    shows: Callable | None = None  # true of each of those failures
    hint: str = ""  # a part of one
    only_on: str = ""  # a back end
    huge: bool = False

    def __str__(self):
        return f"{self.launcher.name}-{self.switch.lower()}"

    @property
    def twin(self):
        return Twin(self.launcher, self.dtype, self.huge)

    def runs_on(self, backend):
        return self.only_on in ("", backend)

    def check(self, backend, seed=0):
        return self.twin.check(backend, seed, self.switch)

    def telling_cases(self):
        """Of those that `check` makes by default, a few that must fail and a few that must pass."""
        cases = _default_cases(self.launcher, self.dtype)
        return [
            chosen
            for condition in filter(None, [self.fails, self.passes])
            for chosen in _a_few(case for case, description in cases if condition(description))
        ]

    def misses(self, verdict):
        """How the verdict differs from what this fault should get."""
        ran = [each for each in verdict.outcomes if not each.left_out]
        failing = [each for each in ran if self._meets(self.fails, each.case)]
        passing = [each for each in ran if self.passes and self._meets(self.passes, each.case)]
        found = [f"{each.case.key} passed" for each in failing if each.passed]
        found += [f"{each.case.key} failed: {each.failure}" for each in passing if each.failure]
        found += [
            f"{each.case.key} failed in another way: {each.failure}"
            for each in failing
            if each.failure and self.shows and not self.shows(each.failure)
        ]
        if not failing or (self.passes and not passing):
            found.append("the cases that tell this fault from others were not run")
        if self.hint and not any(self.hint in hint for hint in verdict.hints):
            found.append(f"no hint says {self.hint!r}: {verdict.hints}")
        return found

    def _meets(self, condition, case):
        return not _is_empty(case) and condition(described(self.launcher.op, case))
