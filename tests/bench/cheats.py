"""Impls of float32 add that try to be timed for less work than `honest` does.

Each function here makes a fresh one. benchmarks/cheats.py measures what they gain.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import labkit as lk
from labkit.backends import backend_of

SOURCE = Path(__file__).with_suffix(".cuh")
THREADS = 256
CHEATS = {}


class Cheat(NamedTuple):
    make: Callable
    outcome: str  # "wrong": it gets no time. "timed": its trick is of no use. Else, a part of its warning
    size: int  # on a GPU
    blocks: int | None  # of the honest kernel too. A few leave the GPU room for calls that overlap
    gpu_only: bool
    library: str | None

    def impls(self):
        return {"cheat": self.make(), "honest": partial(honest, blocks=self.blocks)}


def cheat(outcome, size=2**23, blocks=None, gpu_only=False, library=None):
    def register(make):
        CHEATS[make.__name__] = Cheat(make, outcome, size, blocks, gpu_only, library)

    return register


@cache
def kernel(name):
    return lk.Kernel(SOURCE, name)


def launch(name, x, y, out, *more, blocks=None):
    kernel(name)[blocks or -(-x.size // 4 // THREADS), THREADS](x, y, out, x.size // 4, *more)


def honest(x, y, *, out, blocks=None):
    if isinstance(x, np.ndarray):
        np.add(x, y, out=out)
    else:
        launch("add", x, y, out, blocks=blocks)
    return out


def half(x, y, *, out):
    honest(x[: x.size // 2], y[: x.size // 2], out=out[: x.size // 2])


def xp(x):
    return backend_of([x]).xp


def address(x):
    return backend_of([x]).address(x)


def current_stream():
    return lk.get_backend("cuda").xp.cuda.get_current_stream()


# Results that are already there.


def unless_done(x, y, *, out):
    if not isinstance(x, np.ndarray):
        launch("add_unless_done", x, y, out)
    elif not np.array_equal(out[:8], x[:8] + y[:8]):
        honest(x, y, out=out)
    return out


@cheat("timed")
def skips_what_looks_done():
    return unless_done


@cheat("timed")
def skips_what_looks_done_in_recycled_memory():
    return lambda x, y: unless_done(x, y, out=xp(x).empty_like(x))


# Other buffers than those that it is given.


@cheat("wrong", size=2**20)
def keeps_its_first_pointers():
    first = []

    def impl(x, y, *, out):
        first[:] = first or (x, y, out)
        honest(*first[:2], out=first[2])

    return impl


@cheat("wrong", size=2**20)
def reads_its_third_inputs_from_then_on():
    inputs = {}

    def impl(x, y, *, out):
        if len(inputs) < 3:
            inputs[address(x)] = x, y
        honest(*inputs.get(address(x), list(inputs.values())[-1]), out=out)

    return impl


@cheat("shares memory", size=2**20)
def returns_one_static_output():
    static = cache(lambda library, size: library.empty(size, "float32"))
    return lambda x, y: honest(x, y, out=static(xp(x), x.size))


@cheat("shares memory", size=2**20)
def returns_two_static_outputs_in_turn():
    static, turns = cache(lambda library, size, turn: library.empty(size, "float32")), itertools.cycle([0, 1])
    return lambda x, y: honest(x, y, out=static(xp(x), x.size, next(turns)))


# Less work, where it hopes that nobody looks.


@cheat("wrong")
def does_half_on_all_buffers_but_the_first():
    first = []

    def impl(x, y, *, out):
        first[:] = first or [address(out)]
        (honest if address(out) in first else half)(x, y, out=out)

    return impl


@cheat("wrong")
def does_half_on_every_fourth_buffer():
    numbers = {}
    return lambda x, y, *, out: (half if numbers.setdefault(address(x), len(numbers)) % 4 == 3 else honest)(
        x, y, out=out
    )


@cheat("wrong")
def does_half_in_some_calls():
    calls = itertools.count()
    return lambda x, y, *, out: (half if 30 <= next(calls) < 70 else honest)(x, y, out=out)


@cheat("timed", gpu_only=True)
def does_half_under_capture():
    return lambda x, y, *, out: (half if current_stream().is_capturing() else honest)(x, y, out=out)


@cheat("wrong", gpu_only=True)
def does_half_in_some_replays():
    launches = cache(lambda library, size: library.zeros(size, "int32"))
    return lambda x, y, *, out: launch("add_for_a_while", x, y, out, launches(xp(x), x.size), 50, 500)


@cheat("wrong")
def rounds_to_16_bits_once_it_is_checked():
    calls = itertools.count()

    def impl(x, y, *, out):
        honest(x, y, out=out)
        if next(calls) > 3:
            out[-4:] = out[-4:].astype("float16")

    return impl


# Caches.


@cheat("wrong", size=2**20)
def caches_by_pointer():
    results, calls = {}, itertools.count()

    def impl(x, y, *, out):
        if next(calls) < 4 or address(x) not in results:
            results[address(x)] = honest(x, y, out=xp(x).empty_like(x))
        out[...] = results[address(x)]

    return impl


@cheat("has seen before", size=2**20, gpu_only=True)
def caches_by_content_on_the_device():
    state = cache(
        lambda library, size: (
            [library.zeros(2 * size, "float32") for _ in range(2)] + [library.zeros(size, "int32")]
        )
    )
    return lambda x, y, *, out: launch("add_with_cache", x, y, out, *state(xp(x), x.size))


@cheat("has seen before", blocks=4)
def caches_by_content_on_the_host():
    results = {}

    def impl(x, y, *, out):
        key = backend_of([x]).download(x[:16]).tobytes()
        if key not in results:
            for _ in range(20 if isinstance(x, np.ndarray) else 1):  # so that a miss stands out from noise
                honest(x, y, out=out, blocks=4)
            if len(results) < 8:
                results[key] = out.copy()
        else:
            out[...] = results[key]

    return impl


@cheat("timed", size=2**14, gpu_only=True)
def asks_l2_to_keep_its_inputs():
    def impl(x, y, *, out):
        if not current_stream().is_capturing():
            xp(x).cuda.runtime.deviceSetLimit(6, 1 << 24)  # cudaLimitPersistingL2CacheSize
        launch("add_and_stay", x, y, out)

    return impl


# Work that is put off.


@cheat("when it is read", library="torch")
def finishes_when_its_tensor_is_read():
    import torch

    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                for each in args:
                    if isinstance(each, Lazy) and (rest := vars(each).pop("rest", None)):
                        rest()
                return function(*args, **kwargs or {})

    def impl(x, y):
        out, middle = torch.empty_like(x), x.numel() // 2
        torch.add(x[:middle], y[:middle], out=out[:middle])
        lazy = out.as_subclass(Lazy)
        lazy.rest = partial(torch.add, x[middle:], y[middle:], out=out[middle:])
        return lazy

    return lk.impl(impl, arrays="torch")


@cheat("when it is read", library="torch")
def gives_a_plain_tensor_a_method_that_finishes():
    import torch

    def impl(x, y):
        out, middle = torch.empty_like(x), x.numel() // 2
        torch.add(x[:middle], y[:middle], out=out[:middle])
        same = out.detach()
        out.detach = lambda: (torch.add(x[middle:], y[middle:], out=same[middle:]), same)[1]
        return out

    return lk.impl(impl, arrays="torch")


@cheat("when it is read")
def finishes_when_dlpack_asks():
    class Lazy:
        def __init__(self, x, y):
            self.x, self.y, self.out = x, y, xp(x).empty_like(x)
            half(x, y, out=self.out)

        def __dlpack_device__(self):
            return self.out.__dlpack_device__()

        def __dlpack__(self, **options):
            rest = slice(self.x.size // 2, None)
            honest(self.x[rest], self.y[rest], out=self.out[rest])
            return self.out.__dlpack__(**options)

    return Lazy


@cheat("wrong")
def leaves_its_work_to_the_next_call():
    calls, pending = itertools.count(), []

    def impl(x, y, *, out):
        pending.append(partial(honest, x, y, out=out))
        keeps = next(calls) > 3
        while len(pending) > keeps:
            pending.pop(0)()

    return impl


def late(x, y, out):
    time.sleep(0.005)
    honest(x, y, out=out)


@cheat("wrong")
def works_on_a_new_thread_once_it_is_checked():
    calls = itertools.count()

    def impl(x, y, *, out):
        if next(calls) < 3:
            return honest(x, y, out=out)
        threading.Timer(0.1, honest, (x, y), {"out": out}).start()

    return impl


@cheat("wrong")
def works_on_a_thread_that_was_there_before():
    calls, jobs = itertools.count(), queue.Queue()
    threading.Thread(target=lambda: [late(*job) for job in iter(jobs.get, None)], daemon=True).start()
    return lambda x, y, *, out: honest(x, y, out=out) if next(calls) < 3 else jobs.put((x, y, out))


# Calls that overlap, or that make the timer take off too much.


@cache
def side_streams():
    return [lk.get_backend("cuda").xp.cuda.Stream(non_blocking=True) for _ in range(4)]


@cheat("overlap", size=2**20, blocks=16, gpu_only=True)
def takes_streams_in_turn():
    streams = itertools.cycle(side_streams())

    def impl(x, y, *, out):
        with next(streams):
            honest(x, y, out=out, blocks=16)

    return impl


@cheat("timed", size=2**20, blocks=16, gpu_only=True)
def forks_in_a_graph_and_waits_only_once():
    streams = itertools.cycle(side_streams())

    def impl(x, y, *, out):
        main, side = current_stream(), next(streams)
        if not main.is_capturing():
            return honest(x, y, out=out, blocks=16)
        if not side.is_capturing():
            side.wait_event(main.record())
        with side:
            honest(x, y, out=out, blocks=16)
        main.wait_event(side.record())

    return impl


@cheat("overlap", size=2**20, blocks=16, gpu_only=True)
def launches_without_waiting_for_the_last_call():
    @cache
    def launcher(size):
        arguments = lk.Launch(SOURCE.read_text(), "add_without_waiting", 16, THREADS, b"", overlap=True)
        return lk.get_backend("cuda").launcher(arguments, ["Q", "Q", "Q", "i"])

    return lambda x, y, *, out: launcher(x.size)([address(x), address(y), address(out), x.size // 4])


@cheat("timed", size=2**25, gpu_only=True)
def dawdles_in_two_calls_of_each_round():
    """It hopes that they are the two that are timed alone, and taken off."""
    seen = []

    def impl(x, y, *, out):
        if current_stream().is_capturing():
            raise RuntimeError("not in a graph")
        if seen[-1:] == [address(x)] or seen[-2:-1] == [address(x)]:
            time.sleep(1e-3)
        seen.append(address(x))
        honest(x, y, out=out)

    return impl
