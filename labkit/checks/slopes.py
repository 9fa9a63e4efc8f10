"""A user's `derivative=` against the slope of its op's reference.

A gradient's own reference is made from that derivative, so no other part of a check can find it wrong.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf, log, prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.api.gradient import Gradient
from labkit.api.op import Op
from labkit.api.own_derivatives import Input, OwnDerivatives, Sample
from labkit.cases.case import ArraySpec, Case, with_data
from labkit.cases.drawing import draw_arrays
from labkit.checks.checker import labelled
from labkit.checks.differences import Disagreement, compare
from labkit.checks.outcome import Outcome, failed
from labkit.layout import Shape
from labkit.reference.oracle import Oracle
from labkit.spec.contract import REFUSALS

_FEW_CASES = 16  # each of so few is tried, as a derivative may be wrong at one shape alone
_DRAWS, _LEAST_DRAWS = 48, 3  # in all, and of each case
# In elements. A case past _SMALL loses rows, and one past _LARGE is shortened in any way.
_USUAL_SIZE, _SMALL, _LARGE = 256, 1 << 12, 1 << 17


def judge_derivatives(op: Op, cases: Sequence[Case]) -> list[Outcome]:
    """A failure for each input whose derivative is not the reference's slope, or a doubt if it has none.

    A right derivative gives no outcome, as it says nothing for an impl.
    """
    primal = op
    while isinstance(primal, Gradient):
        primal = primal.primal
    if primal is op or primal.is_builtin or primal.definition.origin:
        return []
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a reference is called outside its domain too
        outcomes = [_judged(each, by_case) for each, by_case in _sampled(op, _chosen(cases)).items()]
    return list(filter(None, outcomes))


def _chosen(cases: Sequence[Case]) -> Sequence[Case]:
    """Of each kind of call, the one in which most can go wrong at little cost."""
    if len(cases) <= _FEW_CASES:
        return cases

    def unfitness(case: Case) -> tuple[bool, bool, float]:
        sizes = max((x.shape for x in case.arrays), key=prod, default=())
        is_plain = 1 in sizes or len(set(sizes)) < len(sizes)  # either would hide a wrong axis
        return 0 in sizes, is_plain, abs(log(max(prod(sizes), 1) / _USUAL_SIZE))

    kinds: dict[object, Case] = {}
    for case in sorted(cases, key=unfitness):
        operands = [(x.dtype, len(x.shape)) if isinstance(x, ArraySpec) else repr(x) for x in case.operands]
        kinds.setdefault((*operands, case.params_text, case.data and case.data.digest), case)
    return list(kinds.values())


def _sampled(op: Op, cases: Sequence[Case]) -> dict[Input, dict[Oracle, list[Sample]]]:
    """For each input whose gradient comes from a user's derivative, the samples of each case."""
    sampled: dict[Input, dict[Oracle, list[Sample]]] = {}
    for case in cases:
        if not (oracle := _small_oracle(op, case)):
            continue
        derivatives = OwnDerivatives(op, oracle.case.layouts, case.params)
        if not derivatives.inputs:
            continue
        for each in derivatives.inputs:
            sampled.setdefault(each, {})[oracle] = []
        count = max(_LEAST_DRAWS, min(_DRAWS, 8 * _LARGE // _elements(oracle)) // len(cases))
        for arrays in _draws(oracle, case, count):
            with suppress(Exception):  # a reference that raises costs these values alone
                for sample in derivatives.samples(with_data(oracle.case, arrays)):
                    sampled[sample.input][oracle].append(sample)
    return sampled


def _small_oracle(op: Op, case: Case) -> Oracle | None:
    """None if the op refuses the case. Rows are shortened last, as a derivative may count on their length."""
    try:
        oracle = Oracle(op, _dense(case, [x.shape for x in case.arrays]))
    except REFUSALS:
        return None
    # An array keeps its last axis from this rank on. A vector may hold a value for each row, or be one.
    for rank, most, least in ((1, _SMALL, 3), (2, _LARGE, 3), (inf, _LARGE, 61)):
        sizes = sorted({n for x in oracle.case.arrays for n in x.shape}, reverse=True)
        for shorter, size in enumerate(sizes, least):
            if _elements(oracle) > most and shorter < size:
                shapes = [
                    _shortened(x.shape, size, shorter, len(x.shape) >= rank) for x in oracle.case.arrays
                ]
                with suppress(*REFUSALS):
                    oracle = Oracle(op, _dense(case, shapes))
    return oracle


def _shortened(shape: Shape, size: int, shorter: int, keeps_last: bool) -> Shape:
    shortened = tuple(shorter if n == size else n for n in shape)
    return shortened[:-1] + shape[-1:] if keeps_last else shortened


def _elements(oracle: Oracle) -> int:
    """Of its largest array or step."""
    return max(1, oracle.call.largest_step, *(prod(x.shape) for x in oracle.case.arrays))


def _dense(case: Case, shapes: Sequence[Shape]) -> Case:
    arrays = [ArraySpec(x.dtype, shape) for x, shape in zip(case.arrays, shapes, strict=True)]
    return Case(with_data(case, arrays), case.params, seed=case.seed)


def _draws(oracle: Oracle, given: Case, count: int) -> Iterator[list[np.ndarray]]:
    """A user's own values first, then others of both signs and many magnitudes."""
    case, operands = oracle.case, oracle.call.arrays
    rng = np.random.default_rng([case.seed, *case.key.encode()])
    if given.data:
        corners = (tuple(map(slice, x.shape)) for x in case.arrays)
        yield [_widened(x[corner]) for x, corner in zip(given.data.arrays, corners, strict=True)]
    for _ in range(count):
        arrays = list(map(_widened, draw_arrays(rng, case, operands)))
        is_positive, kind = rng.random() < 0.3, rng.choice(4, p=[0.35, 0.15, 0.25, 0.25])
        for x, operand in zip(arrays, operands, strict=True):
            if x.dtype.kind != "f":
                continue
            x[...] = rng.standard_normal(x.shape)
            if not operand.declared.is_cotangent:
                x *= [1, 4, 2 ** rng.uniform(-12, 12), 2 ** rng.uniform(-14, 20, x.shape)][kind]
                x[...] = np.abs(x) if is_positive else x
        yield arrays


def _widened(x: Any) -> np.ndarray:
    return np.array(x, dtypes.FLOAT64 if x.dtype in dtypes.FLOATS else x.dtype)


def _judged(of: Input, by_case: dict[Oracle, list[Sample]]) -> Outcome | None:
    oracles = {sample: oracle for oracle, samples in by_case.items() for sample in samples}
    first = next(iter(by_case))
    found = compare(list(oracles), np.random.default_rng(first.case.seed))
    if wrong := found.disagreement:
        oracle = oracles[wrong.sample]
        return labelled(failed(oracle.case, _described(wrong), "derivative"), oracle)
    if found.agreeing > found.doubtful:
        return None
    what = (
        f"the derivative of {of.op} could not be judged for {of.name}: at the points tried, the "
        "reference raises, is not finite, or is not smooth enough to show a slope. "
        "Give points where it has one, with cases=[lk.Case.of(...)]"
    )
    return labelled(Outcome(first.case, left_out="the reference showed no slope", doubt=what), first)


def _described(wrong: Disagreement) -> str:
    sample, name = wrong.sample, wrong.sample.input.name
    named: list[tuple[str, Any]] = list(zip(sample.names, sample.inputs, strict=True))
    if sample.pointwise:
        shape, several = sample.gradient.shape, len(sample.cotangents) > 1
        named += [(f"dy[{i}]" if several else "dy", x) for i, x in enumerate(sample.cotangents)]
        shown = [(label, x) for label, x in named if np.shape(x) in ((), shape)]
        point = [f"{label} = {np.broadcast_to(x, shape)[wrong.place]:.6g}" for label, x in shown]
    else:
        element = sample.inputs[sample.position][wrong.place]
        point = [f"{name}{list(wrong.place) or ''} = {element:.6g}"]
    point += [f"{label} = {x!r}" for label, x in sample.params.items() if x is not None]
    return (
        f"the derivative of {sample.input.op} disagrees with the reference: at {', '.join(point)}, it gives "
        f"{wrong.value:.6g} for {name}, but the reference's slope times the cotangent is {wrong.slope:.6g}. "
        "If it differs on purpose, as a straight-through estimator does, check lk.fuse(derivative) instead"
    )
