"""Judges every output of every timed call, in about the time that it takes to read them.

NumPy could not keep up. So a kernel compares each output with a baseline: one that was judged right on the
same data. A call that differs from it by much more than that impl's right calls did goes to NumPy.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from labkit.backends import is_device_array
from labkit.backends.base import Array
from labkit.bench.batch import Batch
from labkit.bench.buffer_sets import RoundData
from labkit.checks.outcome import Outcome, failed
from labkit.checks.trial import Trial

_SLACK = 2  # atomic additions give other last bits in every call

# Notes an impl's outcome in its row, and says whether the impl is still to be timed.
Record = Callable[[Outcome], bool]


class Audit:
    def __init__(self, trials: Sequence[Trial], peers: Collection[str]) -> None:
        self._trials, self._peers = trials, peers
        # For each trial, by the kind of outputs.
        self._baselines: list[dict[Any, list[Array]]] = [{}, {}]
        # For each trial, by impl and kind: the largest differences in a call that was judged right.
        self._accepted: list[dict[Any, Any]] = [defaultdict(float), defaultdict(float)]

    def forget(self, pick: int) -> None:
        """That trial has other data now."""
        self._baselines[pick].clear()
        self._accepted[pick].clear()

    def accept(self, name: str, arrays: Sequence[Array]) -> None:
        """The outputs of one call, which was judged right on the first trial's data."""
        backend = self._trials[0].backend
        if any(is_device_array(x) != (backend.name == "cuda") for x in arrays):
            return
        outputs = [Batch.of(backend, x) for x in arrays]
        if self._kind(name, outputs) in self._baselines[0]:
            self._allow(name, 0, outputs, self._differences(name, outputs, np.zeros(1, int))[0])
        else:
            self._baselines[0][self._kind(name, outputs)] = [batch.copy_of(0) for batch in outputs]

    def passes(self, name: str, outputs: Sequence[Batch], contents: RoundData, record: Record) -> bool:
        known = np.flatnonzero(~contents.perturbed)
        if not known.size:
            return True
        outputs, picks = [batch.at(known) for batch in outputs], contents.picks[known]
        for pick in set(picks.tolist()):
            if self._kind(name, outputs) not in self._baselines[pick]:
                last = int(np.flatnonzero(picks == pick)[-1])
                copies = [batch.copy_of(last) for batch in outputs]
                if not record(self._trials[pick].judge(copies, guarded=True)):
                    return False
                self._baselines[pick][self._kind(name, outputs)] = copies
        differences = self._differences(name, outputs, picks)
        while (call := self._most_suspect(name, outputs, picks, differences)) is not None:
            pick = int(picks[call])
            trial, copies = self._trials[pick], [batch.copy_of(call) for batch in outputs]
            if not record(trial.judge(copies, guarded=True)):
                return False
            judged = [Batch.of(trial.backend, x) for x in copies]
            if (self._differences(name, judged, picks[[call]])[0] != differences[call]).any():
                return record(failed(trial.case, "was still writing its result after it had returned"))
            self._allow(name, pick, outputs, differences[call])
        return True

    def _differences(self, name: str, outputs: Sequence[Batch], picks: np.ndarray) -> np.ndarray:
        """A row for each call."""
        baselines = [each.get(self._kind(name, outputs)) for each in self._baselines]
        return np.hstack(
            [
                batch.differences([batch.backend.address(x[i]) if x else 0 for x in baselines], picks)
                for i, batch in enumerate(outputs)
            ]
        )

    def _most_suspect(
        self, name: str, outputs: Sequence[Batch], picks: np.ndarray, differences: np.ndarray
    ) -> int | None:
        accepted = np.zeros((2, differences.shape[1]))
        accepted[0], accepted[1] = (each[name, self._kind(name, outputs)] for each in self._accepted)
        beyond = np.where(differences / _SLACK > accepted[picks], differences, 0)
        columns = np.flatnonzero(beyond.any(axis=0))
        return int(beyond[:, columns[-1]].argmax()) if columns.size else None

    def _allow(self, name: str, pick: int, outputs: Sequence[Batch], differences: np.ndarray) -> None:
        key = name, self._kind(name, outputs)
        self._accepted[pick][key] = np.maximum(self._accepted[pick][key], differences)

    def _kind(self, name: str, outputs: Sequence[Batch]) -> Any:
        """Outputs of one kind share a baseline. A peer's may be inexact, which a user's may not."""
        return name in self._peers, *(batch.strides for batch in outputs)
