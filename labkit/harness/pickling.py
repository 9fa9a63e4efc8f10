"""Pickling for another process."""

import io
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

_CUPY_KERNELS = ("ufunc", "ElementwiseKernel", "ReductionKernel", "_SimpleReductionKernel", "Fusion")


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def call_saved(path: str) -> None:
    """A child's main function: the call that was pickled into this file."""
    function, arguments = pickle.loads(Path(path).read_bytes())
    function(*arguments)


def reduce_cupy_kernel(value: Any) -> tuple[Any, ...] | None:
    """A CuPy kernel's pickle recipe without its caches, or None for anything else.

    Once called, a kernel holds handles into this process's CUDA context, which CuPy would pickle as numbers.
    """
    kind = type(value)
    if kind.__name__ not in _CUPY_KERNELS or not kind.__module__.startswith("cupy."):
        return None
    rebuild, arguments, state, *_ = value.__reduce_ex__(4)
    if kind.__name__ == "Fusion":
        return rebuild, arguments, state | {"_memo": {}, "new_fusion": None}
    return rebuild, arguments, tuple({} if _is_cache(part) else part for part in state)


def _is_cache(part: Any) -> bool:
    """CuPy's caches are keyed by dtypes and devices, its options by name."""
    return isinstance(part, dict) and not all(isinstance(key, str) for key in part)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_cupy_kernel(value) or super().reducer_override(value)
