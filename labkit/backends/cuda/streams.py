"""Order between CuPy's current stream and another library's. Importing it needs CuPy."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import cupy
from cupy.cuda import get_current_stream, runtime

from labkit.backends.cuda.capture import graph_memory, is_capturing

_ONE_GPU = runtime.getDeviceCount() == 1
_keeper = ThreadPoolExecutor(1, "labkit-keep-alive")


class _Events(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, Any] = defaultdict(partial(cupy.cuda.Event, disable_timing=True))


_events = _Events()


def run_between(stream: int, device: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """`work(*arguments)` on the current stream, after all that `stream` holds and before all that it gets.

    If `stream` is being captured, the work goes into its graph, and takes memory that lives as long.
    """
    own = get_current_stream(device).ptr
    if own == stream:
        if not is_capturing(stream):
            return work(*arguments)
        with graph_memory(stream):
            return work(*arguments)
    if not _ONE_GPU and runtime.getDevice() != device:
        with cupy.cuda.Device(device):
            return run_between(stream, device, work, *arguments)
    if is_capturing(stream):
        captured = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        with captured, graph_memory(stream):
            return work(*arguments)
    if is_capturing(own):  # a graph cannot wait for work outside it
        return work(*arguments)
    event = _events.by_device[device].ptr
    runtime.eventRecord(event, stream)
    runtime.streamWaitEvent(own, event)
    result = work(*arguments)
    runtime.eventRecord(event, own)
    runtime.streamWaitEvent(stream, event)
    return result


def is_default(device: int) -> bool:
    """Whether CuPy's current stream is the legacy or the per-thread default."""
    return get_current_stream(device).ptr <= 2


def keep_alive(arrays: Any, device: int) -> None:
    """Hold `arrays` until the work so far on the current stream is done, without waiting for that."""
    with cupy.cuda.Device(device):
        if not is_capturing(get_current_stream().ptr):
            done = cupy.cuda.Event(block=True, disable_timing=True)
            done.record()
            _keeper.submit(_wait, done, device, arrays)


def _wait(done: Any, device: int, held: Any) -> None:
    with cupy.cuda.Device(device):
        done.synchronize()
