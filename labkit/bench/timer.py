"""Three ways to time a call. Each gives a function that takes one round's sample, in µs a call.

graph:  a CUDA graph of many calls between two events. It sees the device alone.
stream: calls back to back between two synchronisations, less one call alone. For a case in which some
        contender cannot be captured.
wall:   the same on the host back end.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import cycle
from math import ceil
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from labkit import frameworks
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.layout import ceil_div

Call = Callable[[], Any]
Sampler = Callable[[], float]

ROTATION = 4  # the buffers of a case span this many times L2, so that no call finds its operands there
_MOST_CALLS = 256
_MOST_ALLOCATED = 4 << 30
_ONE_TURN_BYTES = 1 << 30  # where a round can use each set only once, so that starting it still costs little
_BYTES_A_ROUND = {"graph": 4 << 30, "stream": 16 << 30, "wall": 4 << 20}
# Two graphs of one kernel differ a little in every replay. Several turn that bias into spread.
_GRAPHS = 4
_HOST_CACHE_BYTES = 8 << 20
_HOST_ROUND_S = 1e-3  # an emulated kernel may take this long on a few thousand elements


def cache_bytes(backend: Backend) -> int:
    if backend.name == "host":
        return _HOST_CACHE_BYTES
    return int(backend.xp.cuda.Device().attributes["L2CacheSize"])


def copies_for(backend: Backend, nbytes: int, allocated: int, overwrites: bool = False) -> int:
    """Sets of buffers to rotate through. Tiny cases stop short, and rely on the flush before each round."""
    most = _MOST_CALLS if backend.name == "cuda" else 4
    most = min(most, ceil_div(_MOST_ALLOCATED, max(allocated, 1)))  # a gather moves little of its table
    span = _ONE_TURN_BYTES if overwrites else ROTATION * cache_bytes(backend)
    return min(most, ceil_div(span, max(nbytes, 1)))


def schedule(calls: Sequence[Call], method: str, nbytes: int) -> list[Call]:
    """One round: whole turns through the sets of buffers, long enough to hide the cost of starting."""
    wanted = min(_MOST_CALLS if method != "wall" else 16, ceil_div(_BYTES_A_ROUND[method], max(nbytes, 1)))
    return list(calls) * max(1, round(wanted / len(calls)))


def _run(calls: Sequence[Call], keep: int) -> deque[Any]:
    """Results stay alive for a whole turn, or the pool would hand back one block that stays in L2."""
    return deque((call() for call in calls), maxlen=keep)


def clocked(backend: Backend, calls: Sequence[Call], keep: int, reset: Call | None = None) -> Sampler:
    """`reset` puts back what the calls overwrite, before the clock starts."""

    def seconds(some: Sequence[Call]) -> float:
        if reset:
            reset()
        backend.synchronize()
        start = perf_counter()
        last = _run(some, keep)[-1]
        frameworks.wait_for(last)
        backend.synchronize()
        return perf_counter() - start

    def sample() -> float:
        # Starting and waiting cost up to 150 µs. One call alone pays that too, and is taken off.
        alone = min(seconds(calls[-2:-1] or calls), seconds(calls[-1:]))
        timed = calls if reset else [*calls, calls[0]]
        together = seconds(timed)
        if len(timed) == 1:
            return together * 1e6
        return max(together - alone, together / 2) / (len(timed) - 1) * 1e6

    return sample if backend.name == "cuda" else _briefly(seconds, calls, keep)


def _briefly(seconds: Callable[[Sequence[Call]], float], calls: Sequence[Call], turn: int) -> Sampler:
    """A round on the host takes only as many turns through the buffers as it needs to be long enough."""
    count = turn

    def sample() -> float:
        nonlocal count
        some = calls[:count]
        each = seconds(some) / len(some)
        count = turn * ceil(_HOST_ROUND_S / max(each * turn, 1e-9))
        return each * 1e6

    return sample


def host_time(backend: Backend, calls: Sequence[Call], reset: Call | None = None) -> float:
    """µs that a call takes to return, with the device's queue never full."""
    batch, times = calls[:64], []
    for _ in range(5 if len(batch) > 16 else 3):
        if reset:
            reset()
        backend.synchronize()
        start = perf_counter()
        for call in batch:
            last = call()
        times.append((perf_counter() - start) / len(batch) * 1e6)
        frameworks.wait_for(last)
    backend.synchronize()
    return median(times)


@cache
def _stream(cupy: Any, device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def timing_stream(backend: Backend) -> Iterator[None]:
    """A stream that can be captured, made current for every library."""
    backend.synchronize()
    with ExitStack() as stack:
        if backend.name == "cuda":
            device = backend.xp.cuda.Device().id
            stream = stack.enter_context(_stream(backend.xp, device))
            for adapter in frameworks.in_use():
                stack.enter_context(adapter.on_stream(stream.ptr, device))
        yield
    backend.synchronize()


class Graphs:
    """A contender's calls, captured on the current stream. Raises if they cannot be."""

    def __init__(self, backend: Backend, calls: Sequence[Call], keep: int, reset: Call | None = None) -> None:
        self._cuda = cuda = backend.xp.cuda
        self._reset = reset
        self._stream, self._count = cuda.get_current_stream(), len(calls)
        self._flush = backend.buffer(2 * cache_bytes(backend))
        self._backend = backend
        # Replays go on writing to temporaries that were freed long ago, so nobody else may be given those.
        self._pool = cuda.MemoryPool()
        self.results: deque[Any] = deque()
        self._graphs = [self._capture(calls, keep) for _ in range(_GRAPHS)]
        self._turns = cycle(self._graphs)
        for graph in self._graphs:
            graph.upload(self._stream)

    def _capture(self, calls: Sequence[Call], keep: int) -> Any:
        self.results.clear()
        with self._cuda.using_allocator(self._pool.malloc):
            self._stream.begin_capture()
            try:
                self.results = _run(calls, keep)
            finally:
                graph = self._stream.end_capture()
        return graph

    def replay(self) -> None:
        """The graph whose outputs `results` holds."""
        self._graphs[-1].launch(self._stream)

    def __call__(self) -> float:
        start, stop = self._cuda.Event(), self._cuda.Event()
        if self._reset:
            self._reset()
        # This also keeps the device busy while the graph is queued, so that the launch is not timed.
        self._backend.fill(self._flush, 0)
        start.record(self._stream)
        next(self._turns).launch(self._stream)
        stop.record(self._stream)
        stop.synchronize()
        return float(self._cuda.get_elapsed_time(start, stop)) / self._count * 1e3


def interleave(samplers: Sequence[Sampler], rounds: int, seed: int) -> list[list[float]]:
    """Each sampler's rounds. The order is shuffled, so that drift and the neighbour's wake favour nobody."""
    rng = np.random.default_rng(seed)
    samples: list[list[float]] = [[] for _ in samplers]
    for sampler in samplers:
        sampler()
    for _ in range(rounds):
        for i in rng.permutation(len(samplers)):
            samples[i].append(samplers[i]())
    return samples


def unreachable_gbps(backend: Backend, ceiling: float) -> float:
    """A speed that no real work has. A GPU's is from its specification: a busy one measures a low ceiling."""
    if backend.name == "host":
        return 100 * ceiling  # a CPU's caches hold whole cases
    gpu = backend.xp.cuda.Device().attributes
    peak = 2 * gpu.get("MemoryClockRate", 0) * gpu["GlobalMemoryBusWidth"] / 8 / 1e6
    return 2 * max(peak, ceiling)  # L2 absorbs some of the writes


@cache
def copy_gbps(backend: str, device: int) -> float:
    """The ceiling of the sweep in progress."""
    return copy_speed(get_backend(backend))


def copy_speed(backend: Backend) -> float:
    """GB/s, read plus written, of the platform's own copy between buffers far larger than the cache.

    On the host they span only as much as a case's do: larger ones would take longer than most sweeps.
    """
    size = (8 if backend.name == "cuda" else ROTATION // 2) * cache_bytes(backend)
    source, target = backend.buffer(size), backend.buffer(size)
    backend.fill(source, 0x5A)
    if backend.name == "cuda":
        calls = [lambda: target.data.copy_from_device_async(source.data, size)] * 40
    else:
        calls = [lambda: np.copyto(target, source)]
    (samples,) = interleave([clocked(backend, calls, 1)], 5, 0)
    return 2 * size / median(samples) / 1e3
