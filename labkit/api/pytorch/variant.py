"""All of a call that an operator's schema cannot hold, and the results that such a call gives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit import dtypes
from labkit.api.op import Op
from labkit.compiler.arguments import is_number
from labkit.errors import TraceError
from labkit.layout import Layout, Shape, dense_strides
from labkit.trace.exact import exact
from labkit.trace.fingerprint import fingerprint
from labkit.trace.nodes import Scalar, Traced, as_number, stand_ins
from labkit.trace.watch import Watch

_MOST_OUTCOMES = 4096
PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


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
        """For when a variable that it reads has another value, which may make no difference."""
        if self.outcome(earlier.specs, earlier.numbers).graph != earlier.graph:
            raise TraceError(
                f"to_torch({self.op.name}): a variable or a parameter that the op reads has changed since "
                f"{since}. Pass what changes as an input."
            )

    def _infer(self, specs: Sequence[TensorSpec], numbers: Sequence[Any]) -> Forward:
        require_one_device(self, specs)
        layouts = [Layout(dtypes.as_dtype(x.dtype), tuple(x.shape), dense_strides(x.shape)) for x in specs]
        holds = Watch(self.op, self.params).compiled()
        traced = stand_ins(self.inputs(layouts, numbers))
        roots = self.op.definition.trace(traced, self.params)
        return forward_of(traced, roots, specs, numbers, holds)


def forward_of(
    traced: Sequence[Traced],
    roots: Sequence[Traced],
    specs: Sequence[TensorSpec],
    numbers: Sequence[Any],
    holds: Callable[[], bool] | None,
) -> Forward:
    results = (TensorSpec(getattr(torch, np.dtype(x.dtype).name), x.shape, specs[0].device) for x in roots)
    scalars = (x for x in traced if isinstance(x, Scalar))
    pinned = tuple(i for i, x in enumerate(scalars) if x.pinned)
    return Forward(tuple(results), pinned, tuple(specs), numbers, fingerprint(traced, roots), holds)


def require_one_device(variant: Variant, tensors: Sequence[Any]) -> torch.device:
    device = tensors[0].device
    if any(each.device != device for each in tensors):
        named = zip(variant.tensor_names, tensors, strict=True)
        places = ", ".join(f"{name} on {x.device}" for name, x in named)
        raise ValueError(f"{variant.op.name}: the tensors are on different devices: {places}.")
    return device


def _restored(kind: type, number: Any) -> Any:
    return number if kind in dtypes.WEAK_TYPES or type(number) is kind else kind(number)


_by_key: dict[tuple[Any, ...], Variant] = {}
_by_name: dict[str, Variant] = {}
_lock = threading.Lock()


def split_call(
    op: Op, inputs: Sequence[Any], params: Mapping[str, Any]
) -> tuple[Variant, list[torch.Tensor], list[Any]]:
    """Into what the operator takes: all else, the tensors and the numbers."""
    tensors, numbers = [], []
    kinds: list[type] = []
    for name, value in zip(op.definition.signature.input_names, inputs, strict=True):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            kinds.append(torch.Tensor)
        else:
            number, kind = _number(op, name, value)
            numbers.append(number)
            kinds.append(kind)
    if not tensors:
        raise TypeError(f"to_torch({op.name}) needs a tensor among its inputs, to tell the device.")
    given = {name: _parameter(op, name, x) for name, x in params.items()}
    return _variant_of(op, tuple(kinds), given), tensors, numbers


def _number(op: Op, name: str, given: Any) -> tuple[Any, type]:
    """As the operator takes it, and its type."""
    if type(given) in SYMBOLS:
        return given, SYMBOLS[type(given)]
    if not is_number(given):
        kind = f"{type(given).__module__}.{type(given).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"to_torch({op.name}): {name} must be a tensor or a number, not {kind}. Use torch.as_tensor."
        )
    return given if type(given) in dtypes.WEAK_TYPES else as_number(given), type(given)


def _parameter(op: Op, name: str, value: Any) -> Any:
    if hasattr(value, "__dlpack__"):
        raise TypeError(
            f"to_torch({op.name}): {name} is a parameter, which is fixed at tracing and gets no gradient. "
            "Pass a Python value, not an array."
        )
    return fixed(value)


def fixed(value: Any) -> Any:
    """With the present value for each symbol. torch.compile then compiles again for another."""
    if type(value) in (tuple, list):
        return type(value)(map(fixed, value))
    return SYMBOLS[type(value)](value) if type(value) in SYMBOLS else value


def _variant_of(op: Op, kinds: tuple[type, ...], params: Mapping[str, Any]) -> Variant:
    keyed = tuple(map(exact, params.values()))
    key = (op, kinds, *params, keyed)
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
