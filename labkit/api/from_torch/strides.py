"""References run on dense tensors. A call is refused if PyTorch would do something else at its strides."""

from collections.abc import Callable, Sequence

import numpy as np

from labkit import dtypes
from labkit.api.from_torch.reference import TorchReference
from labkit.layout import Layout
from labkit.spec.call import Params

_MOST_TRIED = 1 << 20  # elements


def is_refused_view(error: Exception) -> bool:
    return "view size is not compatible" in str(error)


def require_strides(
    reference: TorchReference, inputs: Sequence[Layout], params: Params, writes: bool
) -> None:
    """`writes`: the function has an in-place op."""
    if all(x.is_dense for x in inputs) or any(x.size > _MOST_TRIED or not x.size for x in inputs):
        return
    try:
        reference.ran([_strided(x, np.zeros) for x in inputs], params)
    except Exception as error:
        if is_refused_view(error):
            raise ValueError("the reference calls `view`, which does not take these strides") from None
    if writes and _depends_on_strides(reference, inputs, params):
        raise ValueError("the reference writes through a `reshape` or the like, which copies at some strides")


def _depends_on_strides(reference: TorchReference, inputs: Sequence[Layout], params: Params) -> bool:
    rng = np.random.default_rng(0)
    arrays = [_strided(x, lambda count: rng.uniform(0.25, 2, count)) for x in inputs]
    try:
        pairs = zip(reference(arrays, params), reference([x.copy() for x in arrays], params), strict=True)
    except Exception:  # out of its domain
        return False
    return not all(np.allclose(strided, dense, equal_nan=True) for strided, dense in pairs)


def _strided(layout: Layout, values: Callable[[int], np.ndarray]) -> np.ndarray:
    dtype = dtypes.FLOAT64 if layout.dtype in dtypes.FLOATS else layout.dtype
    low, high = layout.reach()
    strides = [abs(stride) * dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, dtype, values(high - low).astype(dtype), strides=strides)
