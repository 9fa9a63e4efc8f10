"""The pattern in a check's failures, where it is plain."""

from collections.abc import Sequence
from itertools import combinations
from math import inf

from labkit.cases.alignment import MOST_ALIGNED, alignment
from labkit.cases.case import IN_PLACE, ArraySpec, Case, Tag
from labkit.cases.hard_rows import hard_rows
from labkit.checks.outcome import OVERWROTE, Failure, Outcome
from labkit.dtypes import NARROW_FLOATS, UINT8
from labkit.numerics.ulp import FARTHEST

_STALE = "it gave the result of the call before: something is cached by address or shape"
_UNWRITTEN = "some elements were never written"
_TAIL = "only the tail is wrong, past the last whole vector or block"
_RACE = (
    "the result depends on the order of threads or blocks: a race. "
    "Is an atomic or a barrier missing, or is shared memory read before it is written?"
)
_ROUNDS_AGAIN = (
    "the errors have the size of another rounding to 16 bits, or to TF32: is an accumulator or an "
    "intermediate stored in such a format? If an intermediate is meant to be, {} in the reference"
)
_SLIGHT = (
    "the errors are small, but more than rounding explains: is a function approximated, is a constant "
    "slightly off, or is a step computed in a narrower format, such as TF32?"
)
_TABLE = (
    "the reference computes a table that depends on no input, so a kernel must match it to the last bits. "
    "Computing it in float32 loses more, as with RoPE's angles at long positions. To allow that, make the "
    "positions an input, or start from np.zeros_like(x, shape=n) + np.arange(n)"
)
_UNWIDENED = (
    "its precision could not widen the budget, as no bound can be derived from this op's reference. "
    'Allow for it in `ulp` and `atol`, or give the op a reference that ulp="auto" can follow'
)
_ROWS_MISALIGNED = (
    "an access is misaligned though the arrays are aligned: does the kernel need the row length to be a "
    "multiple of its vector width? If that is meant, say so with lk.impl(f, multiples=...)"
)
_NO_INFINITY = ". If an input is never infinite, say so where the op is made, with values={name: 'finite'}"
_ORDINARY_SIZE = 4097

# By what every wrong element has in common. The first that applies is given.
_BY_TRAIT = {
    "zero sign": "only the sign of zero is wrong",
    "subnormal": "only subnormals are wrong: something flushes them to zero (CuPy compiles with -ftz=true)",
    "nan": "only results that involve NaN are wrong",
    "tie": "only ties and NaN are wrong: is a comparison negated, as in !(x >= y) for x < y?",
    "saturated": (
        "it gives the largest finite number for an infinity: does a maximum start from -FLT_MAX, or does a "
        "cast saturate?"
    ),
    "last bit": "only the last bit is wrong: is a value rounded twice, truncated or approximated?",
    "unseen ties": (
        "every failed case has ties in an argsort whose indices the op does not return, so a kernel must "
        "break them as the reference does. Return the indices too, or use a stable sort in the reference if "
        "the kernel takes the first"
    ),
}
# By a tag that failed cases of several kinds share, while others pass.
_BY_TAG = {
    Tag.TILED: "only when several dimensions are each larger than a tile",
    Tag.IRREGULAR: (
        "only when operands differ in shape, strides or type. If that is meant, say so with lk.dense_only"
    ),
}


def hints(outcomes: Sequence[Outcome]) -> list[str]:
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    if not failures:
        return []
    # Threads also collide where an index is wrong, which then leaves elements unwritten.
    if any(failure.traits & {"race", "unwritten"} == {"race"} for failure in failures):
        return [_RACE]
    found = [about(failures) for about in (_about_inputs, _about_values, _about_tables)]
    found += [_about_tolerance(failures) or _about_rounding(failures, outcomes), _about_place(failures)]
    if hint := _about_alignment(failures, outcomes):
        found.append(hint)
    elif any(outcome.passed for outcome in outcomes):
        found.append(_about_equal_sizes(outcomes) or _about_cases(failures, outcomes))
    return [hint for hint in found if hint]


def _about_inputs(failures: Sequence[Failure]) -> str:
    traits = {trait for failure in failures for trait in failure.traits if trait.startswith(OVERWROTE)}
    names = " ".join(sorted(trait.removeprefix(OVERWROTE) for trait in traits))
    if not names:
        return ""
    return f'it writes to its inputs. If that is meant, say so with lk.impl(f, overwrites="{names}")'


def _about_values(failures: Sequence[Failure]) -> str:
    # Most, not all: a cache may also serve one case the result of another.
    if sum("stale" in failure.traits for failure in failures) > 0.8 * len(failures):
        return _STALE
    # Any, not all: a kernel that drops elements may also round the others differently.
    if any("unwritten" in failure.traits for failure in failures):
        return _UNWRITTEN
    shared = set.intersection(*(failure.traits for failure in failures))
    return next((hint for trait, hint in _BY_TRAIT.items() if trait in shared), "")


def _about_tolerance(failures: Sequence[Failure]) -> str:
    if any("unwidened" in failure.traits for failure in failures):
        return _UNWIDENED
    if passes := sum("auto passes" in failure.traits for failure in failures):
        which = (
            "every failed case"
            if passes == len(failures)
            else f"{passes} of the {len(failures)} failed cases"
        )
        return f'ulp="auto" would pass {which}: a correct kernel may have that much rounding error'
    return ""


def _about_rounding(failures: Sequence[Failure], outcomes: Sequence[Outcome]) -> str:
    # One more rounding shows on ordinary values too. Hard rows magnify it, but never to a NaN.
    usual = [each for each in failures if not hard_rows(each.case.values)]
    slight = [x for x in usual if x.traits & {"auto", "rounding", "saturated"} == {"auto", "rounding"}]
    is_broken = any("unwritten" in each.traits or each.ulp == FARTHEST for each in failures)
    if is_broken or len(slight) <= 0.75 * len(usual):
        return ""
    # In float32 that size spans thousands of ULP, which many faults fit.
    if not any(x.dtype in NARROW_FLOATS for each in slight for x in (each.got, *each.case.arrays)):
        return _SLIGHT
    is_pytorch = any(each.is_translated for each in outcomes)
    return _ROUNDS_AGAIN.format("cast it to that dtype" if is_pytorch else "mark it with lk.rounded")


def _about_tables(failures: Sequence[Failure]) -> str:
    slight = sum({"auto", "table", "rounding"} <= each.traits for each in failures)
    return _TABLE if 2 * slight > len(failures) else ""


def _about_place(failures: Sequence[Failure]) -> str:
    # A short array is all tail, and shows nothing.
    telling = any("long" in failure.traits for failure in failures)
    return _TAIL if telling and all("tail" in failure.traits for failure in failures) else ""


def _about_alignment(failures: Sequence[Failure], outcomes: Sequence[Outcome]) -> str:
    """A fault may end the check at the first misaligned case, so one failure is enough."""
    best = max(_alignment(each.case) for each in failures)
    faulted = any("misaligned" in each.what for each in failures)
    # A pitch alone may as well point to ignored strides.
    layouts = [
        layout for x in failures for layout in (x.case.out, *(array.layout for array in x.case.arrays))
    ]
    is_offset = any(layout.startswith("offset") for layout in layouts)
    others_pass = any(each.passed and _alignment(each.case) > best for each in outcomes)
    if best < MOST_ALIGNED and (faulted or (is_offset and others_pass)):
        return f"only when misaligned. If that is meant, say so with lk.impl(f, aligned={max(16, 2 * best)})"
    return _ROWS_MISALIGNED if faulted else ""


def _alignment(case: Case) -> int:
    """The outputs are taken to be bytes in the first input's shape."""
    outs = (
        []
        if case.out.startswith(IN_PLACE)
        else [ArraySpec(UINT8, x.shape, case.out) for x in case.arrays[:1]]
    )
    return alignment([*case.arrays, *outs])


def _about_equal_sizes(outcomes: Sequence[Outcome]) -> str:
    """A reference may take what its author never meant it to, as keys of another length than the queries."""
    example = next((each.sizes for each in outcomes if each.case.has(Tag.EXAMPLE) and each.passed), {})
    pairs = [(a, b) for a, b in combinations(example, 2) if example[a] == example[b]]
    apart = [
        {(a, b) for a, b in pairs if each.sizes.get(a) != each.sizes.get(b)}
        for each in outcomes
        if each.failure
    ]
    if not all(apart):
        return ""
    which = " or ".join(f"{a} differs from {b}" for a, b in sorted(set.intersection(*apart)) or pairs)
    return f"only when {which}, unlike in the examples. If they must be equal, give them one name in `inputs`"


def _about_cases(failures: Sequence[Failure], outcomes: Sequence[Outcome]) -> str:
    def rank(each: Failure | Outcome) -> int:
        return max((len(x.shape) for x in each.case.arrays), default=0)

    lowest = min(map(rank, failures))
    if lowest > 2 and not any(each.passed and rank(each) >= lowest for each in outcomes):
        return f"only with {lowest} or more dimensions"
    own = {failure.case.kind.hint for failure in failures}
    shared = [hint for tag, hint in _BY_TAG.items() if all(failure.case.has(tag) for failure in failures)]
    if hint := next(filter(None, [*own, *shared] if len(own) == 1 else shared), ""):
        return hint
    shortest = min(max((n for x in each.case.arrays for n in x.shape), default=0) for each in failures)
    if shortest > _ORDINARY_SIZE:
        return f"only when a dimension is {shortest:,} or more: is the code for long dimensions correct?"
    rows = [hard_rows(failure.case.values) for failure in failures]
    families = list(dict.fromkeys(each.family for each in rows if each))
    families = [name for name in families if name != "assorted"] or families
    is_infinite = all(each.index is not None and each.wanted in (inf, -inf) for each in failures)
    needs_infinity = set(families) <= {"infinite", "masked"} and (is_infinite or "infinite" in families)
    advice = _NO_INFINITY if needs_infinity else ""
    return f"only on these kinds of rows: {', '.join(families)}{advice}" if all(rows) else ""
