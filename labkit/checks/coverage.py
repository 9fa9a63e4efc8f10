"""Why the cases that passed may prove nothing: the bound was too weak, or too few were judged."""

from collections.abc import Iterator, Sequence
from math import prod

from labkit.cases.case import Tag
from labkit.cases.hard_rows import hard_rows
from labkit.checks.outcome import Outcome, by_group
from labkit.numerics.evidence import Evidence, is_conclusive
from labkit.spec.precision import FULL, Precision

_JUDGED_ELEMENTS = 65  # more than two warps' work, in some case
_PROVED_ELEMENTS = 1024  # a block's work, if the impl takes as much. A bound weakens with size
_LENGTH = 32  # a warp's, along each dimension
_SIZES = "Say which sizes the op or the impl takes, with `sizes=`"
WEAK_BOUND = "zeros, or a result that is 10% off, would have passed too"
BETTER_VALUES = "Give the inputs realistic values with `values=`, or tighten `ulp` and `atol`"


def doubts(outcomes: Sequence[Outcome], are_generated: bool, precision: Precision = FULL) -> list[str]:
    """Each with what to give. Cases that the user has chosen need no coverage."""
    if not any(each.passed for each in outcomes):
        reasons = [each.left_out for each in outcomes if each.left_out]
        return [
            f"no case was judged, as {max(set(reasons), key=reasons.count)}" if reasons else "no case ran"
        ]
    found: dict[str, list[str]] = {}
    for dtype, group in by_group(outcomes).items():
        needs_coverage = are_generated and dtype != "mixed"
        if doubt := next(_doubts(group, needs_coverage, precision), ""):
            found.setdefault(doubt, []).append(dtype)
    own = [each.doubt for each in outcomes if each.doubt]
    return own + [f"in {', '.join(dtypes)}, {doubt}" for doubt, dtypes in found.items()]


def _doubts(group: Sequence[Outcome], needs_coverage: bool, precision: Precision) -> Iterator[str]:
    passed = [each for each in group if each.passed]
    if not passed:  # an impl may decline a whole dtype
        if 2 * sum(each.is_beyond_reference for each in group) > len(group):
            yield "the reference could judge no case"
        return
    if needs_coverage:
        yield from (
            f"no case {gap} was judged. {_SIZES}" for gap in _missing_sizes(group, passed, _JUDGED_ELEMENTS)
        )
        yield from _missing_rows(group)
    is_narrow = precision.narrows_products
    remedy = f"{precision!r} may allow too much. {BETTER_VALUES}" if is_narrow else BETTER_VALUES
    for output in dict.fromkeys(name for each in passed for name in each.proofs):
        found = {each.proofs[output].evidence for each in passed}
        weak = f"{WEAK_BOUND}{f' for {output}' * bool(output)}"
        if not is_conclusive(found, Evidence.ZEROS if needs_coverage else Evidence.NOT_FINITE):
            yield f"{weak}. {remedy}"
        elif needs_coverage and Evidence.STRONG in found:
            strong = [each for each in passed if each.proofs[output].evidence == Evidence.STRONG]
            if is_narrow:  # a few hard rows fit any format, and so say nothing of how the others are cut
                strong = [each for each in strong if not hard_rows(each.case.values)]
            yield from (
                f"{weak}, in every case {gap}. {remedy}"
                for gap in _missing_sizes(passed, strong, _PROVED_ELEMENTS)
            )


def _missing_sizes(offered: Sequence[Outcome], judged: Sequence[Outcome], elements: int) -> Iterator[str]:
    judged = [each for each in judged if _elements(each)]
    wanted = min(elements, max(map(_elements, offered)))
    if max(map(_elements, judged), default=0) < wanted:
        yield f"of {wanted:,} elements or more"
    for name in dict.fromkeys(name for each in offered for name in each.sizes):
        wanted = min(_LENGTH, max(each.sizes.get(name, 0) for each in offered))
        if max((each.sizes.get(name, 0) for each in judged), default=0) < wanted:
            yield f"with {name} at {wanted} or more"


def _missing_rows(group: Sequence[Outcome]) -> Iterator[str]:
    """Half of the kinds must be judged along each dimension, on rows that are not short."""
    along: dict[str | None, list[tuple[str, Outcome]]] = {}
    for each in group:
        # Those of the whole array exist at one size alone.
        if (rows := hard_rows(each.case.values)) and (rows.dim or not each.case.has(Tag.COSTLY)):
            along.setdefault(rows.dim, []).append((rows.family, each))
    for dim, cases in along.items():
        wanted = min(_LENGTH, max(each.sizes.get(dim or "", 0) for _, each in cases))
        offered = {family for family, _ in cases}
        judged = {family for family, each in cases if each.passed and each.sizes.get(dim or "", 0) >= wanted}
        if 2 * len(judged) < len(offered):
            where = f" along {dim}" if dim else ""
            yield (
                f"only {len(judged)} of {len(offered)} kinds of hard rows{where} were judged. {_SIZES}, and "
                "which values it takes, with `values=`"
            )


def _elements(outcome: Outcome) -> int:
    """Of the largest input. A case with an empty one does no work."""
    counts = [prod(x.shape) for x in outcome.case.arrays]
    return max(counts, default=0) if all(counts) else 0
