"""Cases whose `out` is one of their inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from labkit import dtypes
from labkit.cases.calls import infer
from labkit.cases.case import IN_PLACE, Case, with_data
from labkit.layout import Shape
from labkit.spec.contract import REFUSALS, Contract


def in_place_cases(contract: Contract, groups: Sequence[Sequence[Case]]) -> list[Case]:
    """Each output on each input that is like it, in the first case of a group. A group is of one dtype."""
    cases = [
        replace(case, name="in place", out=out)
        for group in groups
        for out in _outs(contract, group[0])
        for case in group
    ]
    if not cases:
        raise ValueError(
            f"in_place cannot be tried: no output of {contract.name} has an input's dtype and shape."
        )
    return cases


def _outs(contract: Contract, case: Case) -> Iterator[str]:
    with suppress(*REFUSALS):
        call = infer(contract, case)
        inputs = [(x.name, spec) for x, spec in zip(call.arrays, case.arrays, strict=True)]
        free = [each for position, each in enumerate(inputs) if position not in call.overwritten]
        for number, output in enumerate(call.returned):
            shape = _shapes(contract, case)[number] if output.shape is None else output.shape
            for name, spec in free:
                if (output.dtype, shape) == (spec.dtype, spec.shape):
                    yield f"{IN_PLACE}{',' * number}{name}"


def _shapes(contract: Contract, case: Case) -> list[Shape]:
    """Of outputs that have no declared dimensions."""
    ones = with_data(case, [dtypes.widen(np.ones(x.shape, x.dtype)) for x in case.arrays])
    with np.errstate(all="ignore"):
        return [np.shape(x) for x in contract.apply_reference(*contract.bind(ones, case.params))]
