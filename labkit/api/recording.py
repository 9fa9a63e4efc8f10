"""One run of a NumPy reference on small arrays, with every step noted. It resolves a declared op's contract.

Each dimension has a prime for its size, so a step's shape tells which dimensions it spans.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from labkit.spec.dimensions import Dim, Dims

_SIGN_CHANGES = (np.negative, np.positive, np.absolute, np.fabs, np.conjugate)
_CORRECTLY_ROUNDED = (np.add, np.subtract, np.multiply)  # on any GPU, which division is not
# These round nothing, but right kernels differ on which of two zeros they pick.
_SELECTIONS = ("max", "min", "amax", "amin", "nanmax", "nanmin", "sort", "clip")


class Recording:
    """`sizes` are by dimension. Raises whatever the reference does."""

    def __init__(
        self, reference: Callable[[list[Any]], Sequence[Any]], inputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        self._sizes, self._inputs = sizes, list(_arrays(inputs))
        self._counts: set[int] = set()  # of each step's elements
        self._computed: list[_Step] = []  # the first two steps that do more than move values
        self._has_branched = False
        given = [_Recorded(self, x.copy()) if isinstance(x, np.ndarray) else x for x in inputs]
        with np.errstate(all="ignore"):
            self._results = reference(given)

    def dims(self, output: int, known: Sequence[Dim]) -> Dims | None:
        """Of an output, if each of its sizes is 1 or that of a dimension. `known` are the inputs'."""
        by_size = {dim.scale * self._sizes.get(dim.name, 0) + dim.offset: dim for dim in known}
        by_size |= {size: Dim(name) for name, size in self._sizes.items()} | {1: Dim("", offset=1)}
        shape = np.shape(_plain(self._results[output]))
        return tuple(by_size[size] for size in shape) if by_size.keys() >= set(shape) else None

    def is_exact(self, output: int, holds_inputs: bool) -> bool:
        """Whether it is the inputs moved, cast, or added, subtracted or multiplied once.

        `holds_inputs` says that its dtype holds theirs. Otherwise float32 arithmetic rounds twice.
        """
        result = np.asarray(_plain(self._results[output]))
        if self._has_branched or len(self._computed) > 1:
            return False
        if not self._computed:
            is_followed = isinstance(self._results[output], _Recorded)
            return is_followed or result.dtype.kind not in "fc" or _are_among(result, self._inputs)
        (step,) = self._computed
        rounds_once = step.function.__name__ == "astype" or (holds_inputs and step.is_correctly_rounded)
        return rounds_once and _are_among(result, [step.result])

    @property
    def roundings(self) -> int:
        """In an exact run: 0 or 1."""
        return len(self._computed)

    def largest_step(self, sizes: Mapping[str, int]) -> int:
        """In elements, at these sizes."""

        def scaled(count: int) -> int:
            factor = 1
            for name, size in self._sizes.items():
                while count % size == 0:
                    count, factor = count // size, factor * sizes.get(name, size)
            return count * factor

        return max(map(scaled, self._counts - {0}), default=0)

    def call(self, function: Any, *args: Any, **keywords: Any) -> Any:
        operands = [x.copy() for x in _arrays([args, [*keywords.values()]], constants=False)]
        result = function(*_plain(args), **{name: _plain(x) for name, x in keywords.items()})
        for made in _arrays(args[:1] if result is None else [result]):  # the first is written in place
            self._counts.add(made.size)
            if len(self._computed) < 2 and not (step := _Step(function, operands, made.copy())).only_moves:
                self._computed.append(step)
        return self._wrapped(result)

    def _wrapped(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(self._wrapped, result))
        is_data = isinstance(result, np.ndarray | np.generic)
        return _Recorded(self, np.asarray(result)) if is_data else result

    def as_number(self, kind: type, value: np.ndarray) -> Any:
        """On other values, the reference may take other steps."""
        self._has_branched = True
        return kind(value)


class _Step(NamedTuple):
    function: Any
    operands: Sequence[np.ndarray]
    result: np.ndarray

    @property
    def only_moves(self) -> bool:
        """Whether it gives no float but zeros and those that it was given."""
        if self.result.dtype.kind not in "fc" or self.function in _SIGN_CHANGES:
            return True
        if isinstance(getattr(self.function, "__self__", self.function), np.ufunc):
            return False
        return self.function.__name__ not in _SELECTIONS and _are_among(self.result, self.operands)

    @property
    def is_correctly_rounded(self) -> bool:
        """A kernel may hold a constant in 16 bits, and take a product with a mask for a choice."""
        are_held = (x.dtype.kind in "fc" if x.ndim else _fits_8_bits(x) for x in self.operands)
        return self.function in _CORRECTLY_ROUNDED and len(self.operands) > 1 and all(are_held)


class _Recorded(NDArrayOperatorsMixin):
    """An array that hands all that is done with it to NumPy, by way of the recording."""

    def __init__(self, recording: Recording, value: np.ndarray) -> None:
        self._recording, self._value = recording, value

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
        return _Recorded(self._recording, found) if isinstance(found, np.ndarray) else found

    def __getitem__(self, key: Any) -> Any:
        return self._recording.call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recording.call(operator.setitem, self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._value, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._value)

    def __index__(self) -> int:
        return operator.index(self._value)

    def __bool__(self) -> bool:
        return self._recording.as_number(bool, self._value)

    def __float__(self) -> float:
        return self._recording.as_number(float, self._value)


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value._value if isinstance(value, _Recorded) else value


def _arrays(values: Any, constants: bool = True) -> Iterator[np.ndarray]:
    """Numbers too. `constants` are the arrays that depend on no input, which a kernel may compute."""
    for value in values:
        if type(value) in (tuple, list):
            yield from _arrays(value, constants)
        elif isinstance(value, _Recorded | Number | np.generic) or (constants and type(value) is np.ndarray):
            yield np.asarray(_plain(value))


def _are_among(values: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    floats = [x.ravel() for x in others if x.dtype.kind in "fc" or not x.ndim]
    return values.dtype.kind in "fc" and bool(np.isin(values, np.concatenate([[0], *floats])).all())


def _fits_8_bits(number: np.ndarray) -> bool:
    return number.dtype.kind != "c" and float(np.frexp(float(number))[0] * 256).is_integer()
