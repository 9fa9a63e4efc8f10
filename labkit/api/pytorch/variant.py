"""All of a call that an operator's schema cannot hold, and the results that such a call gives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit import dtypes
from labkit.api.op import Op
from labkit.errors import TraceError
from labkit.layout import Layout, Shape, dense_strides
from labkit.trace.exact import exact
from labkit.trace.fingerprint import fingerprint
from labkit.trace.nodes import Scalar, stand_ins
from labkit.trace.watch import Watch

_MOST_OUTCOMES = 4096


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    device: torch.device


class Forward(NamedTuple):
    results: tuple[TensorSpec, ...]
    pinned: tuple[int, ...]  # which of the numbers have shaped them
    specs: tuple[tuple[Any, ...], ...]  # of the call that was traced
    numbers: Sequence[Any]
    graph: object
    holds: Callable[[], bool] | None  # as a Program's


class Variant:
    """An op with its parameters, and the type of each input: Tensor, or that of a number."""

    def __init__(self, name: str, op: Op, kinds: tuple[type, ...], params: Mapping[str, Any]) -> None:
        self.name, self.op, self.params, self._kinds = name, op, params, kinds
        named = zip(op.definition.signature.input_names, kinds, strict=True)
        self.tensor_names = [name for name, kind in named if kind is torch.Tensor]
        self._outcomes: dict[tuple[Any, ...], Forward] = {}
        self.compiled: dict[str, Forward] = {}  # what compiled graphs count on, by their text of the results

    def inputs(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """In the op's order. A NumPy scalar or an enum travels as a plain number, and gets its type back."""
        next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__
        return [
            next_tensor() if kind is torch.Tensor else _restored(kind, next_number()) for kind in self._kinds
        ]

    def outcome(self, specs: tuple[tuple[Any, ...], ...], numbers: Sequence[Any]) -> Forward:
        """For tensors that are each given as the fields of a TensorSpec."""
        found = self._outcomes.get(specs) or self._outcomes.get((specs, *map(exact, numbers)))
        if found is None or (found.holds and not found.holds()):
            found = self._infer([TensorSpec(*each) for each in specs], numbers)
            self._outcomes.pop(specs, None)
            if len(self._outcomes) >= _MOST_OUTCOMES:
                self._outcomes.clear()
            self._outcomes[(specs, *map(exact, numbers)) if found.pinned else specs] = found
        return found

    def require_unchanged(self, earlier: Forward, since: str) -> None:
        if not earlier.holds or earlier.holds():
            return
        if self.outcome(earlier.specs, earlier.numbers).graph != earlier.graph:
            raise TraceError(
                f"to_torch({self.op.name}): a variable or a parameter that the op reads has changed since "
                f"{since}. Pass what changes as an input."
            )

    def _infer(self, specs: Sequence[TensorSpec], numbers: Sequence[Any]) -> Forward:
        device = specs[0].device
        if any(each.device != device for each in specs):
            named = zip(self.tensor_names, specs, strict=True)
            places = ", ".join(f"{name} on {x.device}" for name, x in named)
            raise ValueError(f"{self.op.name}: the tensors are on different devices: {places}.")
        layouts = [Layout(dtypes.as_dtype(x.dtype), tuple(x.shape), dense_strides(x.shape)) for x in specs]
        holds = Watch(self.op, self.params).compiled()
        traced = stand_ins(self.inputs(layouts, numbers))
        roots = self.op.definition.trace(traced, self.params)
        results = (TensorSpec(getattr(torch, np.dtype(x.dtype).name), x.shape, device) for x in roots)
        scalars = (x for x in traced if isinstance(x, Scalar))
        pinned = tuple(i for i, x in enumerate(scalars) if x.pinned)
        return Forward(tuple(results), pinned, tuple(specs), numbers, fingerprint(traced, roots), holds)


def _restored(kind: type, number: Any) -> Any:
    return number if kind in dtypes.WEAK_TYPES else kind(number)


_by_key: dict[tuple[Any, ...], Variant] = {}
_by_name: dict[str, Variant] = {}
_lock = threading.Lock()


def variant_of(op: Op, kinds: tuple[type, ...], params: Mapping[str, Any]) -> Variant:
    keyed = tuple(map(exact, params.values()))
    key = (op, kinds, keyed)
    found = _by_key.get(key)
    # A variant holds the objects of its first call, which may have been changed since.
    if found is None or tuple(map(exact, found.params.values())) != keyed:
        with _lock:
            name = _unused_name(op, kinds, params)
            _by_key[key] = _by_name[name] = Variant(name, op, kinds, params)
    return _by_key[key]


def _unused_name(op: Op, kinds: Sequence[type], params: Mapping[str, Any]) -> str:
    """It reads as the call, and is the same in the next process, where Inductor's cache then serves."""
    arguments = [*(kind.__name__ for kind in kinds), *(f"{name}={x!r}" for name, x in params.items())]
    spelt = f"{op.name}({', '.join(arguments)})"
    names = (f"{spelt} #{number}" if number > 1 else spelt for number in count(1))
    return next(name for name in names if name not in _by_name)


def variant_named(name: str) -> Variant:
    if name not in _by_name:
        raise LookupError(
            f"{name} was not traced in this process. A graph with labkit's ops cannot be saved."
        )
    return _by_name[name]
