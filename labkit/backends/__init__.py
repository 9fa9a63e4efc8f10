"""Back ends compile, allocate and launch: cuda on a GPU, host on the CPU."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from labkit.backends.base import Array, Backend
from labkit.dtypes import BFLOAT16
from labkit.errors import BackendError, unknown_name

_DLPACK_CPU = (1, 3)  # ordinary and pinned memory


@functools.cache
def _probe() -> tuple[int, str]:
    """The number of GPUs, and why there are none."""
    try:
        import cupy
    except Exception as error:  # conda's CuPy raises TypeError outside its environment
        cause = str(error).strip().partition("\n")[0]
        return (
            0,
            f"CuPy did not import ({cause}). Install cupy-cuda13x or cupy-cuda12x",
        )
    try:
        return cupy.cuda.runtime.getDeviceCount(), "no GPU is visible. See CUDA_VISIBLE_DEVICES"
    except RuntimeError as error:
        return 0, f"there is no usable NVIDIA driver or GPU ({error}). Install or update the driver"


def gpu_count() -> int:
    return _probe()[0]


def get_backend(name: str | None = None) -> Backend:
    """The back end of that name. With none, cuda where there is a GPU, else host."""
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
            f"The cuda back end cannot run: {_probe()[1]}, or use backend='host'. `labkit doctor` tells more."
        )
    from labkit.backends.cuda.backend import CudaBackend

    return CudaBackend()


def is_device_array(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_device_array(value)


def adopt(value: Any) -> Any:
    """A NumPy or CuPy array over the same memory for any array; anything else as it is."""
    if is_array(value) or not hasattr(value, "__dlpack_device__"):
        return value
    if hasattr(value, "is_neg") and value.is_neg():  # DLPack would drop the sign
        raise TypeError("A tensor's negation is still pending. Pass its `resolve_neg()`.")
    if value.__dlpack_device__()[0] not in _DLPACK_CPU:
        return get_backend("cuda").xp.from_dlpack(value)  # orders it with the current stream
    if str(value.dtype) == "torch.bfloat16":  # NumPy's DLPack has no bfloat16
        return np.from_dlpack(value.view(sys.modules["torch"].int16)).view(BFLOAT16)
    return np.asarray(value) if value.dtype == BFLOAT16 else np.from_dlpack(value)


def backend_of(arrays: Iterable[Array], requested: str | None = None) -> Backend:
    """The back end that holds these arrays. Values that are no arrays are passed over."""
    asked = get_backend(requested) if requested else None
    arrays = [array for array in arrays if is_array(array)]
    devices = {array.data.device_id for array in arrays if is_device_array(array)}
    if devices and any(isinstance(array, np.ndarray) for array in arrays):
        raise TypeError(
            "Host (NumPy) and device (CuPy) arrays are mixed, and labkit never copies between them. "
            "Move them to one side with cupy.asarray or cupy.asnumpy."
        )
    if len(devices) > 1:
        raise ValueError(f"The arrays are on different GPUs, {sorted(devices)}. Copy them to one.")
    found = get_backend("cuda" if devices else "host")
    if asked and arrays and asked is not found:
        move = "cupy.asnumpy" if devices else "cupy.asarray"
        raise TypeError(
            f"backend={requested!r} was asked for, but these are {found.name} arrays. Use {move}."
        )
    return asked or found
