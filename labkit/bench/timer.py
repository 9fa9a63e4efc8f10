"""The clocks: how long a round is, what it costs to start one, and the speed of the memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from labkit import frameworks
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.bench.batch import MOST_CALLS, device_id, empty_launch
from labkit.layout import ceil_div

Call = Callable[[], Any]
Sampler = Callable[[], float]  # one round, in µs a call

ROTATION = 4  # a round's buffers span at least this many times the cache, unless they are tiny
# So many that what stays in L2 at the end is about 1%. The host's clock is less steady than the device's.
_ROUND_BYTES = {"graph": 7 << 28, "stream": 4 << 30}
_MOST_ALLOCATED = 4 << 30
_SHARE_OF_FREE_MEMORY = 4  # the rest is for results, and for the copies that a peer may need
# JAX's calls end with a jitter of 100 µs, so large cases get this many too, within a share of free memory.
_STREAM_CALLS, _SHARE_FOR_STREAM_CALLS = 16, 8
LEADING_CALLS = 2  # of a round under `stream`, which are taken off
_LONGEST_COLD_START_US = 1000
_HOST_CACHE_BYTES = 8 << 20
_MOST_HOST_CALLS, _MOST_TINY_HOST_CALLS, _TINY_BYTES = 4, 16, 64 << 10


def cache_bytes(backend: Backend) -> int:
    if backend.name == "host":
        return _HOST_CACHE_BYTES
    return int(backend.xp.cuda.Device().attributes["L2CacheSize"])


def calls_in_a_round(backend: Backend, method: str, moved: int, allocated: int) -> int:
    """Each has buffers of `allocated` bytes to itself, and moves `moved`: of a gather's table, very few."""
    moved, allocated = max(moved, 1), max(allocated, 1)
    wanted = ceil_div(ROTATION * cache_bytes(backend), moved)
    if backend.name == "host":
        most = _MOST_TINY_HOST_CALLS if moved <= _TINY_BYTES else _MOST_HOST_CALLS
        return min(wanted, most, ceil_div(_MOST_ALLOCATED, allocated))
    free = backend.xp.cuda.Device().mem_info[0] + backend.xp.get_default_memory_pool().free_bytes()
    wanted = min(max(wanted, round(_ROUND_BYTES[method] / moved)), ceil_div(_MOST_ALLOCATED, allocated))
    if method == "stream":
        affordable = ceil_div(free // _SHARE_FOR_STREAM_CALLS, allocated)
        wanted = max(wanted, min(_STREAM_CALLS, affordable), LEADING_CALLS + 1)
    return min(wanted, MOST_CALLS, ceil_div(free // _SHARE_OF_FREE_MEMORY + 1, allocated))


def cache_flusher(backend: Backend) -> Callable[[], None]:
    """It also keeps the device busy while a graph is queued, so that the launch is not timed."""
    if backend.name == "host":
        return lambda: None
    return partial(backend.fill, backend.buffer(2 * cache_bytes(backend)), 0)


def back_to_back(backend: Backend, calls: Sequence[Call]) -> tuple[float, list[Any]]:
    """The µs between two synchronisations, and the results."""
    backend.synchronize()
    start = perf_counter()
    results = [call() for call in calls]
    frameworks.wait_for(results[-1])
    backend.synchronize()
    return (perf_counter() - start) * 1e6, results


class Laps(NamedTuple):
    """The µs until the device is idle."""

    whole: float  # less the host's cold start
    after_second: float  # from the second call's return


def once_warm(backend: Backend, calls: Sequence[Call]) -> tuple[Laps, list[Any]]:
    """The first call runs alone, as after other work its time on the host is long and never the same."""
    results: list[Any] = []

    def lap(leader: Call, *others: Call) -> tuple[float, float]:
        start = perf_counter()
        results.append(leader())
        returned = perf_counter()
        results.extend([call() for call in others])
        frameworks.wait_for(results[-1])
        backend.synchronize()
        return (returned - start) * 1e6, (perf_counter() - returned) * 1e6

    backend.synchronize()
    first_on_host, first_on_device = lap(calls[0])
    second_on_host, rest = lap(*calls[1:])
    first = max(first_on_host - _LONGEST_COLD_START_US, 0) + first_on_device
    return Laps(first + second_on_host + rest, rest), results


def call_by_call(backend: Backend, calls: Sequence[Call], waits: bool) -> tuple[np.ndarray, list[Any]]:
    """For each call, the µs until it returns and, if `waits`, from there until the device is idle."""
    times, results = [], []
    if waits:
        backend.synchronize()
    for call in calls:
        start = perf_counter()
        results.append(call())
        returned = perf_counter()
        if waits:
            backend.synchronize()
        times.append((returned - start, perf_counter() - returned))
    frameworks.wait_for(results[-1])
    backend.synchronize()
    return np.array(times) * 1e6, results


def launch_latency(backend: Backend) -> float:
    """The µs from the return of an empty launch until the device is seen to be idle."""
    times, _ = call_by_call(backend, [empty_launch(backend)] * 32, waits=True)
    return float(np.median(times[:, 1]))


def between_events(backend: Backend, graph: Any) -> float:
    """The µs that a graph takes on the current stream."""
    cuda = backend.xp.cuda
    start, stop = cuda.Event(), cuda.Event()
    start.record()
    graph.launch()
    stop.record()
    stop.synchronize()
    return float(cuda.runtime.eventElapsedTime(start.ptr, stop.ptr)) * 1e3


@cache
def graph_overhead(backend: Backend, device: int) -> float:
    """The µs of those that a graph takes whatever it holds: from a short and a long one of empty launches."""
    from labkit.backends.cuda.graph import Capture  # imports CuPy

    tiny, flush = empty_launch(backend), cache_flusher(backend)

    def time(count: int) -> float:
        graph = Capture(backend.xp.cuda.get_current_stream(), [tiny] * count).graph
        times = []
        for _ in range(15):
            flush()
            times.append(between_events(backend, graph))
        return median(times)

    short, long = time(4), time(8)
    return max(0.0, 2 * short - long)


@cache
def _stream(cupy: Any, device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def timing_stream(backend: Backend) -> Iterator[None]:
    """A stream that can be captured, made current for every library."""
    backend.synchronize()
    with ExitStack() as stack:
        if backend.name == "cuda":
            device = device_id(backend)
            stream = stack.enter_context(_stream(backend.xp, device))
            for adapter in frameworks.in_use():
                stack.enter_context(adapter.on_stream(stream.ptr, device))
        yield
    backend.synchronize()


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

    def sample() -> float:
        if backend.name == "host":
            return back_to_back(backend, [partial(np.copyto, target, source)])[0]
        copy = partial(target.data.copy_from_device_async, source.data, size)
        alone = min(back_to_back(backend, [copy])[0] for _ in range(2))
        return (back_to_back(backend, [copy] * 41)[0] - alone) / 40

    (samples,) = interleave([sample], 5, 0)
    return 2 * size / median(samples) / 1e3
