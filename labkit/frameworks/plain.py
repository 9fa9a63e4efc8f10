"""Where an array lies, found without running any code that an impl may have given it."""

import sys
from typing import Any

import numpy as np


def place_of(value: Any) -> tuple[int, Any] | None:
    """Its address, and what tells its layout from another's. None if reading it may still do work."""
    kind = type(value)
    if kind is np.ndarray:
        return value.ctypes.data, (kind, value.dtype, value.shape, value.strides)
    if (cupy := sys.modules.get("cupy")) and kind is cupy.ndarray:
        return value.data.ptr, (kind, value.dtype, value.shape, value.strides)
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
        if any(map(callable, vars(value).values())) or value.is_neg() or value.is_conj():
            return None
        return value.data_ptr(), (value.device, value.dtype, value.shape, value.stride())
    if kind.__module__.startswith("jaxlib."):
        return value.unsafe_buffer_pointer(), (kind, value.dtype, value.shape)
    return None
