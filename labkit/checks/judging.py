"""One output's values as an outcome: how close they came, or which element is wrong and in what way."""

from collections.abc import Mapping
from math import prod

import numpy as np

from labkit import dtypes
from labkit.cases.case import Case
from labkit.checks.contents import Sample
from labkit.checks.guarded import as_bytes
from labkit.checks.outcome import Failure, Outcome
from labkit.layout import Shape
from labkit.numerics import ulp
from labkit.numerics.closeness import beyond_rounding
from labkit.reference.expected import Expected
from labkit.spec.contract import AUTO
from labkit.spec.precision import Precision

_TAIL = 1024
_FAR, _ENOUGH_RESULTS = 0.025, 32


def judge_output(
    case: Case,
    expected: Expected,
    number: int,
    sample: Sample,
    shape: Shape,
    inputs: Mapping[str, np.ndarray],
    poison: int | None,
    is_elementwise: bool,
    precision: Precision,
) -> Outcome:
    """`inputs` are each element's operands, if it has such, and `poison` is what the output held before."""
    (result, places), output, size = sample, expected.outputs[number], prod(shape)
    judged = expected.judge(number, result, list(inputs.values()), precision)
    outcome = Outcome(
        case,
        max_ulp=int(judged.distance.max(initial=0)),
        overflowed=judged.overflowed,
        used=judged.used,
        unjudged=judged.unjudged,
        is_weak=judged.is_weak,
        budget=0 if judged.bound is None else AUTO,
        proofs={output.name: judged.proof},
        is_statistical=judged.is_statistical,
    )
    if not (wrong := int(judged.wrong.sum())):
        if judged.unjudged == result.size > 0:
            outcome.left_out = f"no element of {output.name or 'the result'} could be judged"
            outcome.is_beyond_reference = True
        return outcome

    got, wanted = result.ravel(), expected.wanted(number, result.shape)
    beyond = beyond_rounding(got, wanted, list(inputs.values()), judged, is_elementwise)
    unwritten = _still_poison(got, poison, judged.wrong, beyond)
    or_more = "" if places is None else " or more"
    what = f"{wrong:,}{or_more} of {size:,} elements {'is' if wrong == 1 and not or_more else 'are'} wrong"
    if missed := int(unwritten.sum()):
        outcome.max_ulp = int(judged.distance[~unwritten].max(initial=0))
        what = f"{missed:,}{or_more} of {size:,} elements {'was' if missed == 1 else 'were'} never written"
        if others := wrong - missed:
            what += f", and {others:,} more {'is' if others == 1 else 'are'} wrong"
    first = int((unwritten if missed else judged.wrong).argmax())
    place = first if places is None else int(places[first])
    auto_passes = expected.auto_would_pass(number, result, precision)
    # Whether it would be a fault on any values: a budget may have been chosen for some that do not cancel.
    telling = (beyond if output.ulp or output.atol else judged.wrong) & np.isfinite(wanted)
    tests = {
        **_value_tests(got[judged.wrong], wanted[judged.wrong], [x[judged.wrong] for x in inputs.values()]),
        "unwritten": missed,
        "tail": places is None and place >= size - (size % _TAIL or _TAIL),
        "long": size > 4 * _TAIL,
        "rounding": not beyond.any(),
        "auto": outcome.budget == AUTO,
        "auto passes": auto_passes,
        "far": _is_far(got, wanted),
        "products": expected.arithmetic.longest_product,
        "table": expected.arithmetic.has_table,
        "unwidened": judged.is_unwidened,
        "unseen ties": judged.has_unseen_ties,
        "gross": outcome.budget == AUTO or (telling.any() and not auto_passes),
    }
    outcome.failure = Failure(
        case,
        placed(what, expected, number),
        tuple(map(int, np.unravel_index(place, shape))),
        {name: values[first] for name, values in inputs.items()},
        got[first],
        wanted[first],
        None if got.dtype == dtypes.BOOL else int(judged.distance[first]),
        {trait for trait, holds in tests.items() if holds},
        number,
        None if judged.bound is None else float(judged.bound[first]),
    )
    return outcome


def placed(what: str, expected: Expected, number: int) -> str:
    """With the output's name, unless it is the only result."""
    output = expected.outputs[number]
    return f"in {output.name}, {what}" if len(expected.outputs) > 1 or not output.returned else what


@np.errstate(invalid="ignore")
def _value_tests(got: np.ndarray, wanted: np.ndarray, inputs: list[np.ndarray]) -> dict[str, np.bool_]:
    """What is true of every one of these wrong elements."""
    has_nan = np.any([x != x for x in (wanted, *inputs)], axis=0)
    is_test = got.dtype == dtypes.BOOL and len(inputs) == 2
    is_next = dtypes.kind(got.dtype) == "f" and ulp.distance(got, wanted) == 1
    tests = {
        "zero sign": ulp.wrong_zero(got, wanted),
        "subnormal": np.any([ulp.is_subnormal(x) for x in (wanted, *inputs)], axis=0),
        "nan": has_nan,
        "tie": is_test and has_nan | (inputs[0] == inputs[1]),
        "last bit": is_next & np.isfinite(got),
        "saturated": is_next & np.isinf(wanted),
    }
    return {trait: np.all(holds) for trait, holds in tests.items()}


@np.errstate(all="ignore")
def _is_far(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether the median error is past any precision's. Sums of one sign may lose more, in fp8's adder."""
    if got.dtype not in dtypes.FLOATS:
        return False
    is_finite = np.isfinite(got) & np.isfinite(wanted) & (wanted != 0)
    got, wanted = (x[is_finite].astype(dtypes.FLOAT64) for x in (got, wanted))
    has_both_signs = got.size >= _ENOUGH_RESULTS and wanted.min() < 0 < wanted.max()
    return bool(has_both_signs and np.median(np.abs(got / wanted - 1)) > _FAR)


def _still_poison(got: np.ndarray, poison: int | None, wrong: np.ndarray, beyond: np.ndarray) -> np.ndarray:
    """The wrong elements that were never written. A few among many wrong values look so by chance."""
    alike = wrong & (as_bytes(got).reshape(-1, got.itemsize) == poison).all(axis=1)
    if np.array_equal(alike, wrong):
        return alike
    alike &= beyond
    return alike & (int(alike.sum()) * 256**got.itemsize > 16 * int(beyond.sum()))
