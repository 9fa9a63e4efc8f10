"""The buffers that a case is timed on: a set for each call of a round, filled anew before each round."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes
from labkit.backends.base import Array
from labkit.bench import timer
from labkit.bench.batch import Batch, Perturbation
from labkit.cases.case import Case
from labkit.cases.values import PLAIN_RANGE
from labkit.checks.guarded import GuardedArray
from labkit.checks.impl import Impl
from labkit.checks.trial import Trial
from labkit.dtypes import DType
from labkit.graph.contract import CallOperand

_LOW_BITS = 3


class Contents(NamedTuple):
    """What the sets hold in one round."""

    picks: np.ndarray  # for each set, which of the two trials has its data
    perturbed: np.ndarray  # a bool for each set: its data are then unlike any other, and have no reference

    def first(self, count: int) -> "Contents":
        return Contents(self.picks[:count], self.perturbed[:count])

    @property
    def is_uniform(self) -> bool:
        return not (self.picks.any() or self.perturbed.any())


class BufferSets:
    """`trials` are two of one case, with different data, and `moved` the bytes that a call touches."""

    def __init__(self, trials: Sequence[Trial], moved: int) -> None:
        self.trials, self.backend, self._call = trials, trials[0].backend, trials[0].call
        first = trials[0]
        allocated = sum(x.pitch for x in first.arrays) + sum(x.nbytes for x in first.out_specs)
        self.count = timer.calls_in_a_round(self.backend, moved, allocated)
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

    def holds(self, addresses: np.ndarray) -> bool:
        """Whether any of these lies in an input."""
        offsets = ((addresses - self.backend.address(x.buffer), x.nbytes) for x in self.inputs)
        return any(((offset >= 0) & (offset < size)).any() for offset, size in offsets)

    def mixed(self, count: int) -> Contents:
        return Contents(self._rng.integers(0, 2, count), np.zeros(count, bool))

    def uniform(self, count: int) -> Contents:
        return Contents(np.zeros(count, int), np.zeros(count, bool))

    def unseen(self, count: int) -> Contents:
        """The second trial's data in one set, by which to judge the round, and perturbed data in the rest."""
        is_judged = np.arange(count) == self._rng.integers(count)
        return Contents(is_judged.astype(int), ~is_judged)

    def fill(self, contents: Contents) -> None:
        """The inputs of as many sets as `contents` has. None of them is left in the cache."""
        case, is_perturbed = self.trials[0].case, contents.perturbed.any()
        for memory, sources, operand in zip(self._memory, self._sources, self._call.arrays, strict=True):
            batch = memory.at(slice(len(contents.picks)))
            batch.copy_from(sources, contents.picks)
            if is_perturbed:
                how = _perturbation(case, operand, batch.dtype)
                batch.at(contents.perturbed).perturb(how, int(self._rng.integers(2**62)))
        self._flush()

    def _batch(self, array: GuardedArray, first: Array) -> Batch:
        addresses = self.backend.address(first) + array.pitch * np.arange(self.count)
        return Batch.like(self.backend, first, addresses)


def _perturbation(case: Case, operand: CallOperand, dtype: DType) -> Perturbation:
    """As far as leaves the data of the same kind: zeros, infinities and a user's own structure stay."""
    is_free = not (case.data or callable(operand.declared.values))
    part = dtypes.real_part(dtype)
    if part in dtypes.FLOATS:
        fraction = (1 << int(dtypes.finfo(part).nmant)) - 1
        if is_free and case.values == "plain":
            return Perturbation(fraction, *dtypes.bits(np.array(PLAIN_RANGE, part)).tolist())
        return Perturbation(_LOW_BITS, fraction + 1, int(dtypes.bits(np.array(np.inf, part))))
    if not is_free:
        return Perturbation()
    if operand.role == "index":
        return Perturbation(1, 0, operand.domain.size if operand.domain else 0)
    if dtype == dtypes.BOOL:
        return Perturbation(1, 0, 2)
    return Perturbation(_LOW_BITS, 1, 2**64 - 1)
