"""Pickling for another process."""

import gc
import io
import pickle
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import cloudpickle

from labkit.harness.triton_functions import reduce_triton_function

_CUPY_KERNELS = ("ufunc", "ElementwiseKernel", "ReductionKernel", "_SimpleReductionKernel", "Fusion")


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def call_saved(path: str) -> None:
    """A child's main function: the call that was pickled into this file."""
    function, arguments = pickle.loads(Path(path).read_bytes())
    function(*arguments)


def _reduce_cupy_kernel(value: Any) -> tuple[Any, ...] | None:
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


def _extension_of(value: Any) -> ModuleType | None:
    """The compiled module that `value` is or belongs to, if no import finds it, as with `load_inline`."""
    if isinstance(value, BuiltinFunctionType) and (name := value.__module__):
        modules = (
            x for x in gc.get_objects() if type(x) is ModuleType and getattr(x, "__name__", "") == name
        )
        value = sys.modules.get(name) or next(
            (x for x in modules if getattr(x, value.__name__, None) is value), None
        )
    if not isinstance(value, ModuleType) or not str(vars(value).get("__file__")).endswith(".so"):
        return None
    is_importable = "." in value.__name__ or PathFinder.find_spec(value.__name__)
    return None if is_importable else value


def _reduce_extension(value: Any) -> tuple[Any, ...] | None:
    if not (module := _extension_of(value)):
        return None
    if module is value:
        return _load_extension, (module.__name__, module.__file__)
    return getattr, (module, value.__name__)


@cache
def _load_extension(name: str, file: str) -> ModuleType:
    if find_spec("torch"):
        import_module("torch")  # whose libraries it may be linked against
    spec = ModuleSpec(name, loader := ExtensionFileLoader(name, file), origin=file)
    module = module_from_spec(spec)
    loader.exec_module(module)
    return module


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (
            _reduce_cupy_kernel(value)
            or reduce_triton_function(value)
            or _reduce_extension(value)
            or super().reducer_override(value)
        )
