"""On which cases with an infinity in an input right kernels agree."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from labkit.api.op import Op
from labkit.cases.case import Case, Tag
from labkit.cases.drawing import draw_arrays
from labkit.cases.hard_rows import hard_rows
from labkit.reference.oracle import Oracle

_SMALL = 1 << 12  # elements


def without_unfair_masks(op: Op, cases: Sequence[Case]) -> list[Case]:
    cases = [x for x in cases if not x.has(Tag.MAY_MASK_ALL) or _masks_cleanly(op, x)]
    cases = [x for x in cases if not x.has(Tag.MAY_SATURATE) or _saturates(op, x)]
    small = [x for x in cases if _is_masked(x) and max(prod(array.shape) for array in x.arrays) <= _SMALL]
    if small and all(_only_spoils(op, x) for x in small):
        return [x for x in cases if not _is_masked(x)]
    return cases


def _is_masked(case: Case) -> bool:
    rows = hard_rows(case.values)
    return bool(rows and rows.family in ("masked", "assorted"))


def _masks_cleanly(op: Op, case: Case) -> bool:
    """False if the reference gives NaN or +inf, as for a wholly masked softmax row or an infinite weight."""
    with suppress(Exception):  # the check will meet it too, and say why the case is skipped
        oracle, arrays = _drawn(op, case)
        return all((x.real < np.inf).all() for x in oracle.unrounded(arrays))
    return True


def _saturates(op: Op, case: Case) -> bool:
    """As a clamp or a tanh does. Otherwise a kernel's algebra decides between inf and NaN."""
    with suppress(Exception):
        oracle, arrays = _drawn(op, case)
        return all(np.isfinite(x).all() for x in oracle.unrounded(arrays))
    return False


def _only_spoils(op: Op, case: Case) -> bool:
    """Whether several computed results are lost just as to a NaN, as in an optimiser's step.

    Which of the two a kernel then gives depends on its algebra: b*m + (1-b)*g is -inf where a lerp is NaN.
    """
    with suppress(Exception):
        oracle, arrays = _drawn(op, case)
        if oracle.contract.broadcasts or sum(x.auto for x in oracle.call.outputs) < 2:
            return False
        with_nan = [np.where(x == -np.inf, np.nan, x).astype(x.dtype) for x in arrays]
        pairs = zip(oracle.unrounded(arrays), oracle.unrounded(with_nan), strict=True)
        return all(np.array_equal(np.isfinite(x), np.isfinite(y)) for x, y in pairs)
    return False


def _drawn(op: Op, case: Case) -> tuple[Oracle, list[np.ndarray]]:
    oracle = Oracle(op, case)
    return oracle, draw_arrays(np.random.default_rng(0), case, oracle.call.arrays)
