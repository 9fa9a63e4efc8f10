"""Whether -inf in an input leaves results on which right kernels agree."""

import numpy as np

from labkit.api.op import Op
from labkit.cases.case import Case
from labkit.cases.drawing import draw_arrays
from labkit.reference.oracle import Oracle


def masks_cleanly(op: Op, case: Case) -> bool:
    """False if the reference gives NaN or +inf, as for a wholly masked softmax row or an infinite weight."""
    try:
        oracle = Oracle(op, case)
        results = oracle.unrounded(draw_arrays(np.random.default_rng(0), case, oracle.call.arrays))
    except Exception:  # the check will meet it too, and say why the case is skipped
        return True
    return all((x.real < np.inf).all() for x in results)
