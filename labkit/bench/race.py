"""The impls of one case, timed side by side.

The rounds use two sets of data, whose results are known, so that every call can be judged. A cache could gain
from that, and so could calls that overlap. Control rounds give neither a chance, and set a floor to the time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import nan
from statistics import median

from labkit.bench import timer
from labkit.bench.audit import Audit
from labkit.bench.buffer_sets import BufferSets
from labkit.bench.perturbation import free_inputs
from labkit.bench.rounds import (
    SINGLE_CALLS,
    Calls,
    Excused,
    GraphRounds,
    NotCaptured,
    Rejected,
    Rounds,
    StreamRounds,
    WallRounds,
    capture,
)
from labkit.checks.outcome import Outcome
from labkit.impls.impl import Impl
from labkit.interrupts import doing
from labkit.spec.contract import REFUSALS

_CONTROL_ROUNDS = 5  # at most. Noise only slows a round, so one that is as quick as the others ends them
_NOISE = {"graph": 1.02, "stream": 1.04, "wall": 1.25}
_SINGLE_CALL_NOISE_US = 2


@dataclass
class Timing:
    samples: list[float]
    host_us: float = nan
    kernels: frozenset[int] = frozenset()  # that a call launches, where it could be captured
    warnings: list[str] = field(default_factory=list)

    def raise_to(self, time: float, cause: str) -> None:
        """All samples alike, so that they can still be paired with another impl's."""
        factor = time / median(self.samples)
        self.samples = [sample * factor for sample in self.samples]
        self.warnings.append(cause.format(factor=f"{factor:.2f}") + ", and the longer time is reported.")


class Race:
    """`make_sets` takes the method. `record` notes an impl's outcome, and says if it is still to be timed."""

    def __init__(
        self,
        impls: Mapping[str, Impl],
        case_label: str,
        make_sets: Callable[[str], BufferSets],
        audit: Audit,
        record: Callable[[str, Outcome], bool],
    ) -> None:
        self._impls, self._make_sets, self._audit, self._record = dict(impls), make_sets, audit, record
        self._case_label = case_label
        self._calls: dict[str, Calls] = {}
        self._rounds: dict[str, Rounds] = {}
        self._timings: dict[str, Timing] = {}
        self._is_shifted = False
        self.method = ""

    def run(self, method: str, rounds: int, seed: int) -> dict[str, Timing]:
        """Of the impls that were right throughout."""
        self.method = method if method != "graph" or self._capture_all() else "stream"
        if self.method != "graph":
            self._bind_all(self.method)
            kind = StreamRounds if self.method == "stream" else WallRounds
            self._rounds = {name: kind(self._calls[name]) for name in self._impls}
        names = list(self._impls)
        samples = timer.interleave([partial(self._sample, name) for name in names], rounds, seed)
        self._timings = dict(zip(names, map(Timing, samples), strict=True))
        self._control_caches()
        # No graph is replayed from here on, so a library may free what one writes to.
        for name in list(self._impls):
            with self._turn_of(name):
                self._control_overlap(name)
                self._describe(name)
        return {name: self._timings[name] for name in self._impls}

    @contextmanager
    def _turn_of(self, name: str) -> Iterator[None]:
        try:
            with doing(f"timing {name} on {self._case_label}"):
                yield
        except Rejected:
            del self._impls[name]

    def _bind_all(self, method: str) -> None:
        self._calls, self._rounds = {}, {}
        vars(self).pop("_sets", None)  # before the next take their memory
        self._sets = sets = self._make_sets(method)
        self._pool = sets.backend.xp.cuda.MemoryPool() if method != "wall" else None
        for name, impl in list(self._impls.items()):
            with self._turn_of(name):
                self._calls[name] = self._bind(name, impl.takes_out, sets.count)

    def _bind(self, name: str, with_out: bool, count: int) -> Calls:
        record = partial(self._record, name)
        return Calls(name, self._impls[name], with_out, self._sets, self._audit, record, count)

    def _sample(self, name: str) -> float:
        if name in self._impls:
            with self._turn_of(name):
                return self._rounds[name].sample()
        return nan

    def _capture_all(self) -> bool:
        """False if an impl is right, but not in a graph. One that is wrong either way costs nobody theirs."""
        if not all(impl.adapter.capturable for impl in self._impls.values()):
            return False
        self._bind_all("graph")
        if self._sets.is_large:  # the graphs' pool cannot draw on what the usual one has cached
            self._sets.backend.release()
        for name in list(self._impls):
            with self._turn_of(name):
                if not self._capture(name):
                    StreamRounds(self._calls[name]).sample()
                    return False
        return True

    def _capture(self, name: str) -> bool:
        """Work that went to another stream ran at once, was not captured, and would seem to be free."""
        calls = self._calls[name]

        def record(outcome: Outcome) -> bool:
            failure = outcome.failure
            if failure and not (calls.impl.baseline and "rounding" in failure.traits):
                raise NotCaptured
            return calls.record(outcome)

        try:
            self._rounds[name] = graphs = GraphRounds(calls, self._pool)
            graphs.sample(record)
        except NotCaptured:
            return False
        return True

    def _describe(self, name: str) -> None:
        impl, calls = self._impls[name], self._calls[name]
        rounds, timing = self._rounds[name], self._timings[name]
        for flaw in calls.flaws:
            timing.warnings.append(f"It returns {flaw}, so its time includes making a plain array.")
        if isinstance(rounds, WallRounds):
            timing.host_us = median(timing.samples)
            return
        if isinstance(rounds, StreamRounds) and rounds.count <= timer.LEADING_CALLS:
            timing.warnings.append("Free memory is short, so its time includes starting a call and waiting.")
        if isinstance(rounds, GraphRounds):
            timing.kernels = rounds.kernels
        elif impl.adapter.capturable and not all(each.is_labkits for each in self._impls.values()):
            with suppress(NotCaptured):
                timing.kernels = capture(calls, 1, self._pool).kernels
        if impl.takes_out and not impl.needs_out and self._sets.trials[0].case.out == "dense":
            calls = self._bind(name, False, min(calls.count, SINGLE_CALLS))  # with the result's allocation
        timing.host_us = calls.host_time()

    def _control_overlap(self, name: str) -> None:
        """Calls on several streams, or that do each other's work, gain from being made back to back."""
        impl, timing = self._impls[name], self._timings[name]
        if self.method == "wall" or impl.is_labkits or not impl.adapter.writable:  # JAX has one stream
            return
        usual, times = median(timing.samples) * _NOISE["stream"] + _SINGLE_CALL_NOISE_US, []
        for _ in range(_CONTROL_ROUNDS):
            times.append(self._calls[name].serial_time())
            if times[-1] <= usual:
                return
        timing.raise_to(
            min(times) + _SINGLE_CALL_NOISE_US,
            "Its calls overlap. One at a time they take {factor} times as long",
        )

    def _control_caches(self) -> None:
        """Rounds on data that no impl has seen, each after one on data that all have, in case of drift."""
        noise = _NOISE[self.method]
        suspects: dict[str, list[tuple[float, float]]] = {
            name: [] for name, impl in self._impls.items() if not impl.is_labkits
        }
        for _ in range(_CONTROL_ROUNDS):
            if suspects:
                self._reload_second()
            for name in list(suspects):
                pairs, rounds = suspects.pop(name), self._rounds[name]
                with self._turn_of(name), suppress(Excused):
                    seen = rounds.time(self._sets.uniform(rounds.count))
                    unseen = rounds.time(self._sets.unseen(rounds.count), partial(self._record_unseen, name))
                    if unseen > noise * median(self._timings[name].samples):
                        suspects[name] = [*pairs, (seen, unseen)]
        for name, pairs in suspects.items():
            timing, (seen, unseen) = self._timings[name], map(min, zip(*pairs, strict=True))
            if unseen > noise * seen:
                usual = median(timing.samples)
                cause = "It is faster on data it has seen before. On new data it takes {factor} times as long"
                timing.raise_to(usual * unseen / max(seen, usual), cause)

    def _reload_second(self) -> None:
        """A user's own data cannot be drawn again, so they are shifted, once."""
        if not self._is_shifted:
            self._is_shifted = bool(self._sets.trials[1].case.data)
            try:
                self._audit.load(1, varied=self._is_shifted)
            except REFUSALS:
                self._audit.load(1)

    def _record_unseen(self, name: str, outcome: Outcome) -> bool:
        """To change a user's own data may break what the impl counts on, so only a cache is looked for."""
        traits = outcome.failure.traits if outcome.failure else set()
        declines = "raised" in traits or outcome.left_out
        if (self._is_shifted and "stale" not in traits) or (
            declines and not free_inputs(self._sets.trials[0])
        ):
            return True
        return self._record(name, outcome)
