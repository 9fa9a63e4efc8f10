"""Back ends compile, allocate and launch: cuda on a GPU, host on the CPU."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from labkit.backends.base import Array, Backend
from labkit.backends.cuda.devices import gpu_count, probe
from labkit.dtypes import fp8_as_bytes
from labkit.errors import BackendError, unknown_name


def get_backend(name: str | None = None) -> Backend:
    """Return an `lk.Backend`, so that one notebook can run with or without a GPU.

    Args:
        name: `"cuda"` or `"host"`. The default is cuda if there is a GPU, and otherwise host.

    Raises:
        BackendError: That back end cannot run on this machine.
    """
    return _backend(name or ("cuda" if gpu_count() else "host"))


@functools.cache
def _backend(name: str) -> Backend:
    if name == "host":
        from labkit.backends.host.backend import HostBackend

        return HostBackend()
    if name != "cuda":
        raise unknown_name("back end", name, ["cuda", "host"])
    if not gpu_count():
        raise BackendError(
            f"The cuda back end cannot run: {probe()[1]}, or use backend='host'. `labkit doctor` tells more."
        )
    from labkit.backends.cuda.backend import CudaBackend

    return CudaBackend()


def is_device_array(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_device_array(value)


def copy_of(array: Array, order: str = "C") -> Array:
    """`array.copy(order)`, which CuPy refuses for fp8."""
    return fp8_as_bytes(array).copy(order).view(array.dtype)


def device_of(values: Iterable[Any]) -> int | None:
    """The GPU that holds the device arrays among `values`. None if there are none."""
    array_type: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
    device = of_empty = None
    for value in values:
        if not isinstance(value, array_type):
            continue
        own = value.data.device_id
        if own == device:
            continue
        if not value.size:  # it has no memory, and so may claim any device
            of_empty = own
        elif device is None:
            device = own
        else:
            raise ValueError(f"The arrays are on different GPUs, {sorted([device, own])}. Copy them to one.")
    return of_empty if device is None else device


def backend_of(arrays: Iterable[Array], requested: str | None = None) -> Backend:
    """The back end that holds these arrays. Values that are no arrays are passed over."""
    asked = get_backend(requested) if requested else None
    arrays = [array for array in arrays if is_array(array)]
    on_gpu = device_of(arrays) is not None
    if on_gpu and any(isinstance(array, np.ndarray) for array in arrays):
        raise TypeError(
            "Host (NumPy) and device (CuPy) arrays are mixed, and labkit never copies between them. "
            "Move them to one side with cupy.asarray or cupy.asnumpy."
        )
    found = get_backend("cuda" if on_gpu else "host")
    if asked and arrays and asked is not found:
        move = "cupy.asnumpy" if on_gpu else "cupy.asarray"
        raise TypeError(
            f"backend={requested!r} was asked for, but these are {found.name} arrays. Use {move}."
        )
    return asked or found
