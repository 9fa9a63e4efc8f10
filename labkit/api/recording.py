"""One run of a NumPy reference on small arrays, with every step noted. It resolves a declared op's contract.

Each dimension has a prime for its size, so a step's shape tells which dimensions it spans.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from labkit import dtypes
from labkit.api import roundings
from labkit.api.roundings import History, Roundings
from labkit.numerics.bounds.rounding import rounded
from labkit.spec.call import Call
from labkit.spec.dimensions import Dim, Dims


class Recording:
    """`sizes` are by dimension. Raises whatever the reference does.

    `watch` is told each step's function, its plain arguments and keywords, and each array that it makes.
    """

    def __init__(
        self,
        reference: Callable[[list[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        sizes: Mapping[str, int],
        watch: Callable[..., None] = lambda *step: None,
    ) -> None:
        self._sizes, self._watch = sizes, watch
        self._counts: set[int] = set()  # of each step's elements
        self.steps = self.elements = 0  # of all steps, views apart
        self.input_elements = sum(map(np.size, inputs))
        self.has_fp8 = False
        self._has_branched = False
        # What has gone into plain arrays, where the steps are not seen.
        self._escaped: list[np.ndarray] = []
        self._escaped_history = History()
        given = [_Recorded(self, x.copy(), History()) if isinstance(x, np.ndarray) else x for x in inputs]
        for x, copy in zip(inputs, given, strict=True):
            if isinstance(copy, _Recorded):
                watch(np.copy, [x], {}, copy._value)
        with np.errstate(all="ignore"):
            self._results = reference(given)

    @property
    def output_sizes(self) -> list[int]:
        return [np.size(_plain(x)) for x in self._results]

    def dims(self, output: int, known: Sequence[Dim]) -> Dims | None:
        """Of an output, if each of its sizes is 1 or that of a dimension. `known` are the inputs'."""
        by_size = {dim.size(self._sizes): dim for dim in known}
        by_size |= {size: Dim(name) for name, size in self._sizes.items()} | {1: Dim("1")}
        shape = np.shape(_plain(self._results[output]))
        return tuple(by_size[size] for size in shape) if by_size.keys() >= set(shape) else None

    def is_exact(self, output: int, call: Call) -> bool:
        """Whether in that call it is the inputs moved or cast, and added, subtracted or multiplied once."""
        history = self.history(output)
        is_cut = history.roundings == Roundings.ONE and not _is_float(self._results[output])
        dtype = call.outputs[output].dtype
        return not (self._has_branched or is_cut) and history.is_exact(dtype, call.numbers)

    @np.errstate(all="ignore")
    def history(self, output: int) -> History:
        result = self._results[output]
        return self._history(result if isinstance(result, _Recorded) else np.asarray(result))

    def largest_step(self, sizes: Mapping[str, int]) -> int:
        """In elements, at these sizes."""

        def scaled(count: int) -> int:
            factor = 1
            for name, size in sorted(self._sizes.items(), key=lambda each: -each[1]):
                while size > 1 and count % size == 0:
                    count, factor = count // size, factor * sizes.get(name, size)
            return count * factor

        return max(map(scaled, self._counts - {0}), default=0)

    def call(self, function: Any, *args: Any, **keywords: Any) -> Any:
        result = function(*_plain(args), **{name: _plain(x) for name, x in keywords.items()})
        if type(result) is float:  # as from item()
            self.branch()
        outs = list(_data([keywords.pop("out", None)]))
        operands = list(_data([args, [*keywords.values()]]))
        values = [np.asarray(_plain(x)) for x in operands]

        def noted(made: np.ndarray) -> _Recorded:
            self._counts.add(made.size)
            self.has_fp8 |= made.dtype in dtypes.FP8
            self._watch(function, _plain(args), {name: _plain(x) for name, x in keywords.items()}, made)
            if roundings.is_float(made):
                given = History().absorb(*map(self._history, operands))
            else:  # a kernel compares with a constant as it holds it
                own = [x for x in operands if isinstance(x, _Recorded)]
                constants = [np.asarray(x) for x in operands if not isinstance(x, _Recorded)]
                given = History(roundings.at_constants(_plain(own), constants))
                given.absorb(*map(self._history, own))
            history = roundings.of_step(function, values, given, made, bool(outs))
            shared = next((x for x in (*outs, *operands) if _shares_memory(made, x)), None)
            self.steps += 1
            self.elements += made.size if shared is None else 0
            if isinstance(shared, _Recorded):
                history = shared._history.absorb(history)
            elif shared is not None:
                self.escape(made, history)
            return _Recorded(self, made, history)

        if result is None and operands:  # the first was written in place
            noted(values[0])
        return _each_array(result, noted)

    def escape(self, value: np.ndarray, history: History) -> None:
        self._escaped.append(value.copy())
        self._escaped_history.absorb(history)

    def branch(self) -> None:
        """The steps from here on depend on a value that is rounded, or that is no longer followed."""
        self._has_branched = True

    def _history(self, value: Any) -> History:
        if isinstance(value, _Recorded):
            return value._history
        own = History(roundings.of_constant(np.asarray(value), self._escaped))
        return own.absorb(self._escaped_history) if isinstance(value, np.ndarray) else own


class _Recorded(NDArrayOperatorsMixin):
    """An array that hands all that is done with it to NumPy, by way of the recording."""

    def __init__(self, recording: Recording, value: np.ndarray, history: History) -> None:
        self._recording, self._value, self._history = recording, value, history

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return self._recording.call(
            ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **keywords
        )

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._recording.call(function, *args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self._value, name)):
            return partial(self._recording.call, getattr(np.ndarray, name), self)
        return _Recorded(self._recording, found, self._history) if isinstance(found, np.ndarray) else found

    def __getitem__(self, key: Any) -> Any:
        return self._recording.call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recording.call(operator.setitem, self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        self._recording.escape(self._value, self._history)
        return np.array(self._value, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._value)

    def __index__(self) -> int:
        return operator.index(self._value)

    def __hash__(self) -> int:
        return hash(self._value.item())

    def __bool__(self) -> bool:
        if self._history.roundings >= Roundings.ONE:
            self._recording.branch()
        return bool(self._value)

    def __float__(self) -> float:
        self._recording.branch()
        return float(self._value)


@rounded.register
def _(value: _Recorded) -> _Recorded:
    """Whether a kernel rounds here is its own choice."""
    return _Recorded(value._recording, value._value, History(Roundings.SEVERAL))


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value._value if isinstance(value, _Recorded) else value


def _is_float(value: Any) -> bool:
    return roundings.is_float(np.asarray(_plain(value)))


def _data(values: Any) -> Iterator[Any]:
    """The arrays and numbers among them."""
    for value in values:
        if type(value) in (tuple, list):
            yield from _data(value)
        elif isinstance(value, _Recorded | np.ndarray | Number | np.generic):
            yield value


def _each_array(result: Any, change: Callable[[np.ndarray], Any]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_each_array(each, change) for each in result)
    return change(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def _shares_memory(array: np.ndarray, operand: Any) -> bool:
    value = _plain(operand)
    return isinstance(value, np.ndarray) and (array is value or np.may_share_memory(array, value))
