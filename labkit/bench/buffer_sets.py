"""The buffers that a case is timed on: a set for each call of a round, filled anew before each round."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from labkit.backends.base import Array
from labkit.bench import timer
from labkit.bench.batch import Batch, Perturbation
from labkit.bench.perturbation import perturbations
from labkit.checks.guarded import GuardedArray
from labkit.checks.trial import Trial
from labkit.impls.impl import Impl

_LARGE_BYTES = 2 << 30  # in one set


class RoundData(NamedTuple):
    """What the sets hold in one round."""

    picks: np.ndarray  # for each set, which of the two trials has its data
    perturbed: np.ndarray  # a bool for each set: its data are then unlike any other, and have no reference

    def first(self, count: int) -> "RoundData":
        """For a shorter run beside the round. It must not show an impl data that the round holds as new."""
        if self.perturbed.any():
            return RoundData(np.zeros(count, int), np.ones(count, bool))
        return RoundData(self.picks[:count], self.perturbed[:count])

    @property
    def is_uniform(self) -> bool:
        return not (self.picks.any() or self.perturbed.any())


class BufferSets:
    """`trials` are two of one case, with different data, and `moved` the bytes that a call touches."""

    def __init__(self, trials: Sequence[Trial], moved: int, method: str) -> None:
        self.trials, self.backend, self._call = trials, trials[0].backend, trials[0].call
        first = trials[0]
        allocated = sum(x.pitch for x in first.arrays) + sum(x.nbytes for x in first.out_specs)
        self.count = timer.calls_in_a_round(self.backend, method, moved, allocated)
        self.is_large = allocated > _LARGE_BYTES
        self.inputs = [GuardedArray(self.backend, x.spec, self.count) for x in first.arrays]
        self._memory = [self._batch(x, x.memory) for x in self.inputs]
        by_input = zip(*(trial.arrays for trial in trials), strict=True)
        self._sources = [[self.backend.address(x.memory) for x in pair] for pair in by_input]
        self._flush = timer.cache_flusher(self.backend)
        self._rng = np.random.default_rng()  # no seed, so that no impl can know what comes next

    @cached_property
    def _outs(self) -> list[GuardedArray]:
        return [GuardedArray(self.backend, spec, self.count) for spec in self.trials[0].out_specs]

    def calls(self, impl: Impl, with_out: bool, count: int) -> list[Callable[[], Any]]:
        bind = self.trials[0].binder(impl)
        return [
            bind([x.arrays[i] for x in self.inputs], [x.arrays[i] for x in self._outs] if with_out else None)
            for i in range(count)
        ]

    @cached_property
    def outs(self) -> list[Batch]:
        """Where an impl that takes `out` writes the op's results."""
        own = iter(self._outs)
        places = (
            next(own) if x.written_to is None else self.inputs[x.written_to] for x in self._call.returned
        )
        return [self._batch(x, x.arrays[0]) for x in places]

    @cached_property
    def mutated(self) -> list[Batch]:
        return [self._batch(self.inputs[i], self.inputs[i].arrays[0]) for i in self._call.mutated]

    def holds(self, addresses: np.ndarray, but: Collection[int]) -> bool:
        """Whether any of these lies in an input, other than those at these positions."""
        inputs = (x for position, x in enumerate(self.inputs) if position not in but)
        offsets = ((addresses - self.backend.address(x.buffer), x.nbytes) for x in inputs)
        return any(((offset >= 0) & (offset < size)).any() for offset, size in offsets)

    def mixed(self, count: int) -> RoundData:
        return RoundData(self._rng.integers(0, 2, count), np.zeros(count, bool))

    def uniform(self, count: int) -> RoundData:
        return RoundData(np.zeros(count, int), np.zeros(count, bool))

    def unseen(self, count: int) -> RoundData:
        """The second trial's data in one set, by which to judge the round, and perturbed data in the rest."""
        is_judged = np.arange(count) == self._rng.integers(count)
        return RoundData(is_judged.astype(int), ~is_judged)

    def fill(self, contents: RoundData) -> None:
        """The inputs of as many sets as `contents` has. None of them is left in the cache."""
        for position, memory in enumerate(self._memory):
            batch = memory.at(slice(len(contents.picks)))
            batch.copy_from(self._sources[position], contents.picks)
            if contents.perturbed.any() and position in self._perturbations:
                seed = int(self._rng.integers(2**62))
                batch.at(contents.perturbed).perturb(self._perturbations[position], seed)
        self._flush()

    def is_changed(self, position: int, contents: RoundData) -> bool:
        """Whether that input no longer holds what `fill` gave it."""
        batch = self._memory[position].at(slice(len(contents.picks)))
        return bool(batch.differences(self._sources[position], contents.picks).any())

    def changed_input(self, contents: RoundData, scratch: Collection[int]) -> str:
        """The name of one that is changed, though the op does not mutate it and it is no scratch space."""
        for position, operand in enumerate(self._call.arrays):
            if position not in (*self._call.overwritten, *scratch) and self.is_changed(position, contents):
                return operand.name
        return ""

    @cached_property
    def _perturbations(self) -> dict[int, Perturbation]:
        return perturbations(self.trials[0])

    def _batch(self, array: GuardedArray, first: Array) -> Batch:
        addresses = self.backend.address(first) + array.pitch * np.arange(self.count)
        return Batch.like(self.backend, first, addresses)
