"""Memory by its address alone, as `cuda/addresses.py` has it for a GPU."""

import ctypes
from collections.abc import Sequence

import numpy as np


def current_device() -> None:
    return None


def is_capturing(stream: int) -> bool:
    return False


def fill(address: int, nbytes: int, byte: int, stream: int = 0) -> None:
    ctypes.memset(address, byte, nbytes)


def read(addresses: Sequence[int], nbytes: int) -> np.ndarray:
    """A row of bytes from each address."""
    rows = b"".join(ctypes.string_at(address, nbytes) for address in addresses)
    return np.frombuffer(rows, np.uint8).reshape(-1, nbytes)
