"""How often the values in an array have been rounded. With one rounding at most, all right kernels agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import FLOAT64, DType
from labkit.numerics.bounds.elementwise import SIGN_CHANGES

_NARROW = set(dtypes.FLOATS) - {FLOAT64}
_MOVES = (
    *("getitem", "setitem", "reshape", "transpose", "swapaxes", "copy", "where", "astype", "copysign"),
    *("empty_like", "ones_like", "full_like"),
)
_CORRECTLY_ROUNDED = (np.add, np.subtract, np.multiply, np.square)  # on any GPU, which division is not
# These round nothing, but right kernels differ on which of two zeros they pick.
_SELECTION = re.compile(r"(a|f|nan)?(max|min)(imum)?|sort|partition|clip")
# Of one term, or of equal ones, these give back a value that they were given.
_REDUCTION = re.compile(r"(nan)?(cum)?(sum|prod|mean|median|average|var|std)|v?dot")


class Roundings(IntEnum):
    NONE = 0  # inputs, moved or cast
    CONVERSION = 1  # constants, masks or wide integers, which kernels bring into arithmetic in several ways
    ONE = 2
    SEVERAL = 3


@dataclass
class History:
    """Of all that has been written to one array. Its views share it."""

    roundings: Roundings = Roundings.NONE
    formats: set[DType] = field(default_factory=set)  # narrower than the reference's, that it went through
    picks_zeros: bool = False  # either sign of zero is right

    def absorb(self, *others: "History") -> "History":
        for other in others:
            self.roundings = max(self.roundings, other.roundings)
            self.formats |= other.formats
            self.picks_zeros |= other.picks_zeros
        return self

    def is_exact(self, dtype: DType, inputs: Sequence[DType]) -> bool:
        """As an output of that dtype. In a format narrower than an input's, a sum is rounded twice."""
        if self.roundings != Roundings.ONE:
            return self.roundings < Roundings.ONE
        return all(dtypes.common(each, *inputs) == each for each in {dtype, *self.formats})


def of_step(
    function: Any, operands: Sequence[np.ndarray], given: History, result: np.ndarray, has_out: bool
) -> History:
    """`given` is the history of all the operands together."""
    if not is_float(result):  # a comparison, an index or a count, which one rounding may tip
        return History(Roundings.NONE if given.roundings < Roundings.ONE else Roundings.SEVERAL)
    formats = given.formats | ({result.dtype} & _NARROW)
    if _SELECTION.fullmatch((_ufunc(function) or function).__name__):
        return History(given.roundings, formats, picks_zeros=True)
    return History(
        _roundings(function, operands, given.roundings, result, has_out), formats, given.picks_zeros
    )


def _roundings(
    function: Any, operands: Sequence[np.ndarray], before: Roundings, result: np.ndarray, has_out: bool
) -> Roundings:
    if function in _CORRECTLY_ROUNDED:
        is_first = before == Roundings.NONE and all(map(_is_held, operands))
        is_complex_product = result.dtype.kind == "c" and function not in (np.add, np.subtract)
        return Roundings.ONE if is_first and not is_complex_product else Roundings.SEVERAL
    if function.__name__ == "astype" and not _is_held(operands[0]):
        return max(before, Roundings.CONVERSION)
    if function in SIGN_CHANGES or function.__name__ in _MOVES:
        return before
    if (
        before == Roundings.SEVERAL
        or _ufunc(function)
        or has_out
        or _REDUCTION.fullmatch(function.__name__)
        or _not_among(result, operands).size
    ):
        return Roundings.SEVERAL
    return before  # it gave back floats that it was given, as np.pad and np.delete do


def _ufunc(function: Any) -> np.ufunc | None:
    """np.maximum, of itself or of np.maximum.reduce."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, np.ufunc) else None


def of_constant(value: np.ndarray, escaped: Sequence[np.ndarray]) -> Roundings:
    """Of a number, or of a plain array, which may hold `escaped` values. A kernel may compute a table."""
    if not value.ndim:
        return Roundings.NONE if _fits(value, 8) else Roundings.CONVERSION  # as bfloat16 holds it
    if not is_float(value) or _fits(value, 24) or _fits(_not_among(value, escaped), 24):
        return Roundings.CONVERSION
    return Roundings.SEVERAL


def at_constants(values: Sequence[np.ndarray], constants: Sequence[np.ndarray]) -> Roundings:
    """Of a comparison. The float32 that is nearest to 0.1 is above 0.1, and yet not above 0.1f."""
    for constant in (x for x in constants if x.dtype == FLOAT64):
        held = constant.astype(np.float32)
        if any(np.isin(x, held[held != constant]).any() for x in values if x.dtype == FLOAT64):
            return Roundings.ONE
    return Roundings.NONE


def is_float(value: np.ndarray) -> bool:
    return dtypes.kind(value.dtype) in "fc"


def _not_among(values: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """The magnitudes in `values` that are not zero, not NaN, and in none of the others."""
    known = [_magnitudes(x) for x in others if is_float(x) or not x.ndim]
    found = _magnitudes(values)
    return found[(found > 0) & ~np.isin(found, np.concatenate([[], *known]))]


def _magnitudes(values: np.ndarray) -> np.ndarray:
    return np.abs(values.ravel().astype(complex if values.dtype.kind == "c" else float))


def _is_held(value: np.ndarray) -> bool:
    """Whether any float format holds it. A kernel may take a product with a mask for a choice."""
    return is_float(value) or (value.dtype.kind in "iu" and (value.itemsize == 1 or _is_small(value)))


def _is_small(value: np.ndarray) -> bool:
    return not value.ndim and _fits(value, 8)


def _fits(values: np.ndarray, bits: int) -> bool:
    """Whether none has more significant bits than that."""
    scaled = np.frexp(_magnitudes(values))[0] * 2**bits
    return not (scaled > np.floor(scaled)).any()
