"""Memory that lives as long as a captured CUDA graph, whichever library captures. Importing it needs CuPy.

A replay writes to the addresses that were captured, so they must not go back to a pool that others draw on.
"""

import ctypes
import threading
from collections import defaultdict
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import partial
from typing import Any

import cupy
from cupy.cuda import driver, get_current_stream, runtime

from labkit.backends.base import Allocating
from labkit.errors import BackendError

_driver, _libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
_SEMAPHORE_BYTES = 32  # sizeof(sem_t)
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CU_GRAPH_USER_OBJECT_MOVE


class _Loan:
    """Owns a block for the arrays over it. After them, later work in the same graph may have it."""

    def __init__(self, block: Any, spare: list[Any]) -> None:
        self._block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self._block)


class _GraphPool:
    def __init__(self, graph: c_void_p) -> None:
        self._spare: dict[tuple[int, int], list[Any]] = defaultdict(list)  # by stream and size
        # The driver posts it once the graph and its executables are gone. That is on a thread of its own,
        # and may be after Python has ended, so neither the callback nor its argument can be Python's.
        self._destroyed = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._destroyed, 0, 0)
        owner = c_void_p()
        _call("cuUserObjectCreate", byref(owner), self._destroyed, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
        _call("cuGraphRetainUserObject", graph, owner, 1, _MOVE)

    def allocate(self, nbytes: int) -> Any:
        spare = self._spare[get_current_stream().ptr, nbytes]
        block = spare.pop() if spare else _new_block(nbytes)
        memory = cupy.cuda.UnownedMemory(block.ptr, nbytes, _Loan(block, spare), runtime.getDevice())
        return cupy.cuda.MemoryPointer(memory, 0)

    def close_if_destroyed(self) -> bool:
        if _libc.sem_trywait(self._destroyed):
            return False
        _libc.free(self._destroyed)
        return True


_pools: dict[int, _GraphPool] = {}  # by the capture's id, which is never used again
_lock = threading.RLock()


def is_capturing(stream: int) -> bool:
    return stream != 0 and runtime.streamIsCapturing(stream)


def graph_memory(stream: int) -> Allocating:
    """For a stream that is being captured."""
    return cupy.cuda.using_allocator(partial(_allocate, stream))


def release_destroyed() -> None:
    """Give the memory of graphs that no longer exist back to CuPy's pool."""
    with _lock:
        for capture, pool in list(_pools.items()):
            if pool.close_if_destroyed():
                del _pools[capture]


def _allocate(stream: int, nbytes: int) -> Any:
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *map(byref, (status, capture, graph)), None, None)
    with _lock:
        if capture.value not in _pools:
            release_destroyed()
            _pools[capture.value] = _GraphPool(graph)
        return _pools[capture.value].allocate(nbytes)


def _new_block(nbytes: int) -> Any:
    """PyTorch captures in a mode that forbids cudaMalloc, unless the thread opts out."""
    mode = c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        return cupy.get_default_memory_pool().malloc(nbytes)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver, name)(*arguments):
        raise BackendError(f"{name} failed while a graph was captured: {driver.CUDADriverError(status)}")
