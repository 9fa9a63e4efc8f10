"""What right results prove: would zeros have failed here, and a result that is 10% off?"""

from enum import IntEnum
from typing import Any

import numpy as np

from labkit import dtypes

_VISIBLE = 0.09  # of a result. With its rounding, an error of a tenth then shows


class Evidence(IntEnum):
    ZEROS = 0  # nothing else is right, or there is no result
    NOT_FINITE = 1  # or such zeros
    WEAK = 2  # both would have passed, or one of them
    STRONG = 3


@np.errstate(all="ignore")
def evidence_of(wanted: np.ndarray, unrounded: np.ndarray, allowed: Any, relative: float = 0) -> Evidence:
    """A result may be off by `allowed`, which is inf where it is not judged, or by that share of itself."""
    size = np.abs(dtypes.widen(wanted) * 1.0)
    is_finite = np.isfinite(size)
    if relative < _VISIBLE and (is_finite & (allowed < _VISIBLE * size)).any():
        return Evidence.STRONG
    if (np.isinf(allowed) | (is_finite & ((allowed > 0) | (unrounded != 0)))).any():
        return Evidence.WEAK
    return Evidence.ZEROS if is_finite.all() else Evidence.NOT_FINITE


def is_conclusive(found: set[Evidence], least: Evidence) -> bool:
    """Of one output, over several cases. Up to `least`, results that can only be one thing will do."""
    return Evidence.STRONG in found or max(found, default=Evidence.ZEROS) <= least
