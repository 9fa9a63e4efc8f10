"""Other libraries' arrays, streams and pools: an adapter for each."""

import importlib.util
import sys
from typing import Any

import numpy as np

from labkit.backends import get_backend, is_array
from labkit.frameworks.base import Adapter
from labkit.frameworks.cupy import CuPy, FusedCuPy, NumPy
from labkit.frameworks.jax import Jax
from labkit.frameworks.torch import CompiledTorch, Torch

ADAPTERS: dict[str, type[Adapter]] = {
    "numpy": NumPy,
    "cupy": CuPy,
    "cupy.fuse": FusedCuPy,
    "torch": Torch,
    "torch.compile": CompiledTorch,
    "jax": Jax,
}
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array"}
_DLPACK_CPU = (1, 3)  # ordinary and pinned memory


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library.partition(".")[0]) is not None


def in_use() -> list[type[Adapter]]:
    """The adapters of the libraries that this process has imported."""
    return [adapter for library, adapter in ADAPTERS.items() if sys.modules.get(library)]


def adapter_of(value: Any) -> type[Adapter]:
    for library, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(library), array_type, ())):
            return ADAPTERS[library]
    return Adapter


def adopt(value: Any) -> Any:
    """A NumPy or CuPy array over the same memory for any array; anything else as it is."""
    if is_array(value) or not hasattr(value, "__dlpack_device__"):
        return value
    if (adopted := adapter_of(value).adopt(value)) is not None:
        return adopted
    if value.__dlpack_device__()[0] in _DLPACK_CPU:
        return np.from_dlpack(value)
    return get_backend("cuda").xp.from_dlpack(value)  # orders it with the current stream


def require_writable(out: Any) -> None:
    if not (adapter := adapter_of(out)).writable:
        raise TypeError(f"A {adapter.__name__.upper()} array is immutable, so it cannot be `out`.")
