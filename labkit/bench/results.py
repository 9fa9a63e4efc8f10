"""The results that an impl has made itself in a round: whether they are done, its own, and where they lie."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from labkit.backends import copy_of, is_array, is_device_array
from labkit.backends.base import Array
from labkit.bench.batch import Batch
from labkit.bench.buffer_sets import BufferSets
from labkit.checks.outcome import Outcome, failed
from labkit.frameworks import as_own, wait_for
from labkit.frameworks.plain import place_of
from labkit.numerics import ulp

# Why a result cannot be taken as it is. Each ends the sentence "It returns".
LAZY = "a lazy object, which may do its work only when it is read"
SHARED = "an array that is broadcast, or shares memory with an input or another result"


class Results:
    """`batches` has each output of all the calls, unless there is a `flaw` or a `failure`."""

    def __init__(self, sets: BufferSets, results: Sequence[Any], reused: Sequence[int]) -> None:
        """`reused`: the inputs in which a result may lie."""
        self._sets, self._trial, self._results, self._reused = sets, sets.trials[0], results, reused
        self._copies: list[list[Array]] = []
        self.batches: list[Batch] = []
        self.flaw = ""
        self.failure: Outcome | None = None
        if self._trial.call.returned:
            self._examine(results)

    def _examine(self, results: Sequence[Any]) -> None:
        rows = [[y for y in x if y is not None] if _is_plain_sequence(type(x)) else [x] for x in results]
        places = [[_place(x) for x in row] for row in rows]
        if not all(map(all, places)):
            self.flaw = LAZY
            return
        # Looking at a result takes longer than many a call does, so one stands for all that are like it.
        kinds = [tuple(place[1] for place in row if place) for row in places]
        arrays = [self._trial.returned(x) for x in dict(zip(kinds, results, strict=True)).values()]
        if failure := next((x for x in arrays if isinstance(x, Outcome)), None):
            self.failure = failure
            return
        backend, first = self._sets.backend, arrays[0]
        assert not isinstance(first, Outcome)
        addresses = np.array([[place[0] for place in row if place] for row in places], np.int64).T
        self.batches = [Batch.like(backend, x, own) for x, own in zip(first, addresses, strict=True)]
        if self._shares_memory():
            self.flaw = SHARED
        elif len(arrays) > 1 or not addresses.all() or any(_is_elsewhere(x, backend.name) for x in first):
            self._gather(results)

    def _shares_memory(self) -> bool:
        filled = [batch for batch in self.batches if batch.extent and batch.addresses.all()]
        if any(len(batch.extent) < prod(batch.shape) * batch.dtype.itemsize for batch in filled):
            return True
        addresses = np.concatenate([np.zeros(0, np.int64), *(batch.addresses for batch in filled)])
        return len(np.unique(addresses)) < len(addresses) or self._sets.holds(addresses, self._reused)

    def _gather(self, results: Sequence[Any]) -> None:
        """Dense copies on the back end."""
        backend = self._sets.backend
        for result in results:
            arrays = self._trial.returned(result)
            assert not isinstance(arrays, Outcome)
            self._copies.append([backend.upload(ulp.on_host(x)) for x in arrays])
        by_output = zip(*self._copies, strict=True)
        self.batches = [Batch.like(backend, own[0], list(map(backend.address, own))) for own in by_output]

    @property
    def are_copies(self) -> bool:
        return bool(self._copies)

    def rejection(self) -> Outcome | None:
        if self.flaw:
            return failed(self._trial.case, f"in some calls only, returns {self.flaw}")
        return self.failure


def finishing(call: Callable[[], Any], flaw: str) -> Callable[[], Any]:
    """The call, with the work that its caller would have to do before it could keep the result."""

    def finish(value: Any) -> Any:
        wait_for(value)
        if not is_array(array := as_own(value)):
            return array
        array = array.view(np.ndarray) if isinstance(array, np.ndarray) else array
        return copy_of(array, "K") if flaw == SHARED or not place_of(array) else array

    def finished() -> Any:
        result = call()
        return tuple(map(finish, result)) if isinstance(result, tuple | list) else finish(result)

    return finished


def _is_plain_sequence(kind: type) -> bool:
    """A named tuple is one, as reading it runs no code of an impl's."""
    return kind is list or getattr(kind, "__iter__", None) is tuple.__iter__


def _place(value: Any) -> tuple[int, Any] | None:
    """A NumPy scalar is done, but has no address."""
    return (0, type(value)) if isinstance(value, np.generic) else place_of(value)


def _is_elsewhere(array: Array, backend: str) -> bool:
    return is_device_array(array) != (backend == "cuda")
