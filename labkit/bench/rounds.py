"""One impl's rounds, by one of three methods. In each, every call has its own buffers and is judged.

graph:  a CUDA graph of the calls between two events. It sees the device alone.
stream: calls back to back on the host's clock, less the first two alone. For a case in which some impl
        cannot be captured.
wall:   calls back to back on the host back end.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any, NoReturn, TypeVar

import numpy as np

from labkit.bench import timer
from labkit.bench.audit import Audit, Record
from labkit.bench.batch import Batch, device_id
from labkit.bench.buffer_sets import BufferSets, RoundData
from labkit.bench.results import SHARED, Results, finishing
from labkit.checks.outcome import Outcome, failed
from labkit.checks.trial import LARGE_POISON
from labkit.impls.impl import Impl

Times = TypeVar("Times")
Clock = Callable[[Sequence[timer.Call]], tuple[Times, list[Any]]]

# Two graphs of one kernel differ a little in every replay. Several turn that bias into spread.
_GRAPHS = 4
_HOST_ROUND_US = 1000  # an emulated kernel may take this long on a few thousand elements
_LEAST_HOST_CALLS = 4
_WARM_CALLS = 8
# By which the first call may take the host longer than the others, in the best of several tries.
_COLD_START_US = 200
SINGLE_CALLS = 32  # few enough that the device's queue is never full


class Rejected(Exception):
    """The impl gets no time, and its row has been told why."""


class Excused(Exception):
    """The impl raised, and the caller's `record` did not hold that against it."""


class NotCaptured(Exception):
    """A graph would not hold the impl's work, or not in order."""


class Calls:
    """An impl bound to each set of buffers. Whatever runs them may raise Rejected."""

    def __init__(
        self,
        name: str,
        impl: Impl,
        with_out: bool,
        sets: BufferSets,
        audit: Audit,
        record: Record,
        count: int,
    ) -> None:
        self.name, self.impl, self.with_out, self.sets, self.count = name, impl, with_out, sets, count
        self.backend, self.record, self._audit, self._trial = sets.backend, record, audit, sets.trials[0]
        # Such calls hold copies of the data, or what was computed from them, and are slow to make.
        self._holds_data = impl.adapter.saves_values or not impl.adapter.writable
        self.flaws: list[str] = []  # of its results, for which each call is followed by more work
        self._scratch = self._trial.scratch(impl)
        self.reused: list[int] = []  # of those inputs, the ones that it does write, and so may return
        self._fill()
        self.calls = self._bind(count)
        while not with_out and (flaw := self._find_flaw()):
            if flaw in self.flaws:
                self._reject(failed(self._trial.case, f"returns {flaw}"))
            self.flaws.append(flaw)
            self.calls = [finishing(call, flaw) for call in self.calls]

    def usual_contents(self, count: int) -> RoundData:
        return self.sets.uniform(count) if self._holds_data else self.sets.mixed(count)

    def _fill(self) -> None:
        """Even under a capture, work on another stream runs and reads the inputs."""
        self.sets.fill(self.sets.uniform(self.count))
        self.backend.synchronize()

    def _bind(self, count: int) -> list[timer.Call]:
        calls = self._safely(partial(self.sets.calls, self.impl, self.with_out, count))
        for flaw in self.flaws:
            calls = [finishing(call, flaw) for call in calls]
        return calls

    def _find_flaw(self) -> str:
        """This also has the pools grow, before any round."""
        _, results = self._safely(partial(timer.back_to_back, self.backend, self.calls))
        # To hand back an input as it came is no work, whatever the impl may overwrite.
        self.reused = [i for i in self._scratch if self.sets.is_changed(i, self.sets.uniform(self.count))]
        found = self._safely(partial(Results, self.sets, results, self.reused))
        if not self.impl.adapter.writable and not found.flaw:
            # Immutable arrays are never poisoned, so a result that is remembered would stay right.
            again = self._safely(self.calls[0])
            if Results(self.sets, [results[0], again], self.reused).flaw == SHARED:
                self._reject(failed(self._trial.case, "gave the same array twice, so it does no work"))
        self.settle()
        self._discard(found)
        if self._scratch:
            self._fill()
        return found.flaw

    def run(self, clock: Clock[Times], contents: RoundData, record: Record | None = None) -> Times:
        """As many calls as `contents` has sets."""
        count = len(contents.picks)
        outs = [batch.at(slice(count)) for batch in self.sets.outs] if self.with_out else []
        self.prepare(outs, contents)
        calls = self._bind(count) if self._holds_data and not contents.is_uniform else self.calls[:count]
        times, results = self._safely(partial(clock, calls), record)
        if self.with_out:
            self.judge(outs, contents, record)
            return times
        made = Results(self.sets, results, self.reused)
        if rejection := made.rejection():
            self._reject(rejection)
        self.judge(made.batches, contents, record)
        self._discard(made)
        return times

    def _discard(self, results: Results) -> None:
        """Or the pool would hand a later call a right answer."""
        for batch in results.batches if self.impl.adapter.writable and not results.flaw else ():
            batch.poison(LARGE_POISON)
        self.backend.synchronize()

    def prepare(self, outputs: Sequence[Batch], contents: RoundData) -> None:
        for batch in outputs:
            batch.poison(LARGE_POISON)
        self.sets.fill(contents)

    def judge(self, returned: Sequence[Batch], contents: RoundData, record: Record | None) -> None:
        passes = self._audit.passes(
            self.name, [*returned, *self.sets.mutated], contents, record or self.record
        )
        self.settle()
        if not passes:
            raise Rejected
        # It takes as long as the round did, so only the few rounds on one set of data are held to it.
        is_examined = contents.is_uniform and not self.impl.is_labkits
        if is_examined and (name := self.sets.changed_input(contents, self._scratch)):
            self._reject(failed(self._trial.case, f"changed its input `{name}`"))

    def settle(self) -> None:
        if (outcome := self._trial.settled(self.impl, Outcome(self._trial.case))).failure:
            self._reject(outcome)

    def _safely(self, work: Callable[[], Times], record: Record | None = None) -> Times:
        try:
            result: Times = self.impl.isolated(self.backend, work)
        except Exception as error:
            outcome = self._trial.settled(self.impl, self._trial.raised(error))
            raise Excused if (record or self.record)(outcome) else Rejected from None
        return result

    def _reject(self, outcome: Outcome) -> NoReturn:
        self.record(outcome)
        raise Rejected

    def host_time(self) -> float:
        """The µs that a call takes to return. The first few are slow, and so some go before."""
        count = min(self.count, SINGLE_CALLS)
        turns = 1 if self._trial.call.overwritten or self._scratch else ceil(_WARM_CALLS / count)

        def clock(calls: Sequence[timer.Call]) -> tuple[np.ndarray, list[Any]]:
            self.backend.synchronize()
            for call in list(calls) * (turns - 1):
                call()
            return timer.call_by_call(self.backend, calls, waits=False)

        return float(np.median(self.run(clock, self.sets.uniform(count))[:, 0]))

    def serial_time(self) -> float:
        """The least µs that a call takes the device, when it has ended before the next begins."""
        clock = partial(timer.call_by_call, self.backend, waits=True)
        times = self.run(clock, self.sets.uniform(min(self.count, SINGLE_CALLS)))
        host = np.median(times[:, 0])
        cold_start = min(times[0, 0] - host, _COLD_START_US)
        return float((times.sum() - cold_start) / len(times) - host) - timer.launch_latency(self.backend)


class Rounds(ABC):
    def __init__(self, calls: Calls) -> None:
        self.calls, self.count = calls, calls.count

    @abstractmethod
    def time(self, contents: RoundData, record: Record | None = None) -> float:
        """One round of `count` calls, in µs a call. `record` stands in for the impl's own."""

    def sample(self, record: Record | None = None) -> float:
        return self.time(self.calls.usual_contents(self.count), record)


class StreamRounds(Rounds):
    def time(self, contents: RoundData, record: Record | None = None) -> float:
        """Starting and waiting cost up to 150 µs. The leading calls alone pay that too, and are taken off."""
        count, leading, backend = self.count, timer.LEADING_CALLS, self.calls.backend
        if count <= leading:  # the memory holds no more
            return self.calls.run(partial(timer.back_to_back, backend), contents, record) / count
        # In any order, or an impl could tell when to be slow.
        laps = {
            len(each.picks): self.calls.run(partial(timer.once_warm, backend), each, record)
            for each in random.SystemRandom().sample([contents.first(leading), contents], 2)
        }
        time = (laps[count].after_second - laps[leading].after_second) / (count - leading)
        # The floor is for an impl that does the later calls' work in the leading ones.
        return max(time, laps[count].whole / count / 2)


class WallRounds(Rounds):
    """A round takes only as many of the sets as it needs to be long enough."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls)
        self.count = min(calls.count, _LEAST_HOST_CALLS)

    def time(self, contents: RoundData, record: Record | None = None) -> float:
        each = self.calls.run(partial(timer.back_to_back, self.calls.backend), contents, record) / self.count
        self.count = min(self.calls.count, max(_LEAST_HOST_CALLS, ceil(_HOST_ROUND_US / each)))
        return each


class GraphRounds(Rounds):
    """`pool` is for the graphs alone: their replays go on writing to arrays that were freed long ago."""

    def __init__(self, calls: Calls, pool: Any) -> None:
        super().__init__(calls)
        self._pool, backend = pool, calls.backend
        self._overhead = timer.graph_overhead(backend, device_id(backend))
        self._graphs = cycle([self._capture() for _ in range(_GRAPHS)])

    def _capture(self) -> tuple[Any, list[Batch]]:
        calls = self.calls
        captured = capture(calls, calls.count, self._pool)
        self.kernels = captured.kernels
        captured.graph.upload()
        if calls.with_out:
            return captured.graph, calls.sets.outs
        made = Results(calls.sets, captured.results, calls.reused)
        if made.rejection() or made.are_copies:
            raise NotCaptured
        return captured.graph, made.batches

    def time(self, contents: RoundData, record: Record | None = None) -> float:
        graph, outputs = next(self._graphs)
        self.calls.prepare(outputs, contents)
        time = timer.between_events(self.calls.backend, graph)
        self.calls.judge(outputs, contents, record)
        return max(time - self._overhead, time / 2) / self.count


def capture(calls: Calls, count: int, pool: Any) -> Any:
    """The first `count` calls, on the current stream."""
    from labkit.backends.cuda.graph import Capture  # imports CuPy

    cuda = calls.backend.xp.cuda
    stream = cuda.get_current_stream()

    def work() -> Capture:
        with cuda.using_allocator(pool.malloc):
            return Capture(stream, calls.calls[:count])

    try:
        captured = calls.impl.isolated(calls.backend, work)
    except MemoryError:
        raise
    except Exception as error:  # it synchronises, or copies to the host
        raise NotCaptured from error
    finally:
        calls.backend.synchronize()
        calls.settle()
    if not captured.is_serial:
        raise NotCaptured
    return captured
