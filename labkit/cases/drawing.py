"""All the arrays of a case: its kind of values, within what the op declares of each operand."""

from collections.abc import Sequence
from math import prod

import numpy as np

from labkit import dtypes
from labkit.cases import values
from labkit.cases.case import ArraySpec, Case
from labkit.cases.hard_rows import AT_THE_LIMITS, DECIDING, FAMILIES, HardRows, hard_rows
from labkit.cases.rare_values import RareValues
from labkit.cases.values import Generator
from labkit.errors import unknown_name
from labkit.spec.call import CallOperand
from labkit.spec.dimensions import Dims, names_of, split
from labkit.spec.signature import PROMOTED, Operand, dims_in_cases


def draw_arrays(
    rng: Generator,
    case: Case,
    operands: Sequence[CallOperand],
    varied: bool = False,
    rare: RareValues | None = None,
) -> list[np.ndarray]:
    """A dense array for each of the case's. `varied` widens plain values, and shifts a user's own."""
    if case.data:
        return [
            _shifted(x, each) if varied else x for x, each in zip(case.data.arrays, operands, strict=True)
        ]
    if rows := hard_rows(case.values):
        arrays = _with_hard_rows(rng, case, operands, rows)
    else:
        arrays = values.draw_all(rng, case, operands, values.VARIED if varied else case.values)
    if rare:
        numbers = [i for i, each in enumerate(operands) if each.role in PROMOTED]
        largest = max(numbers, key=lambda i: arrays[i].size, default=None)
        arrays = [rare.draw(rng, x) if i == largest else x for i, x in enumerate(arrays)]
    # A kernel skips the rows that it ignores, and would seem the faster for it.
    ignoring = varied or case.values != "plain"
    return [_as_declared(rng, x, each.declared, ignoring) for x, each in zip(arrays, operands, strict=True)]


def takes_family(operand: Operand, dtype: dtypes.DType, name: str) -> bool:
    family, kind = FAMILIES[name], dtypes.kind(dtype)
    if (
        operand.role not in PROMOTED
        or callable(operand.values)
        or operand.values in family.broken_constraints
    ):
        return False
    if name in AT_THE_LIMITS:
        return kind in "iu"
    return kind in "fc" or (kind in "iu" and family.suits_integers) or name in DECIDING


def untried(operand: Operand) -> str:
    """What a constraint keeps out of the cases."""
    if callable(operand.values):
        return f"`{operand.name}` had only the values of its own function"
    lacking = "zero, negative number, infinity or NaN" if operand.values == "positive" else "infinity or NaN"
    return f"`{operand.name}` had no {lacking}"


def _with_hard_rows(
    rng: Generator, case: Case, operands: Sequence[CallOperand], rows: HardRows
) -> list[np.ndarray]:
    all_dims = dims_in_cases([x.declared for x in operands])
    if rows.dim and rows.dim not in names_of(all_dims):
        raise unknown_name("dimension", rows.dim, names_of(all_dims))
    if rows.operand and rows.operand not in (names := [x.name for x in operands]):
        raise unknown_name("input array", rows.operand, names)
    axes = {
        i: axis
        for i, (spec, operand) in enumerate(zip(case.arrays, operands, strict=True))
        if _gets_rows(operand, rows)
        if (axis := _axis_of(spec, all_dims[i], rows.dim)) is not None
    }
    rank = max((len(case.arrays[i].shape) for i in axes), default=0)
    arrays = []
    for i, (spec, operand) in enumerate(zip(case.arrays, operands, strict=True)):
        is_chosen = i in axes and len(spec.shape) == rank and 0 not in spec.shape
        if is_chosen and takes_family(operand.declared, spec.dtype, rows.family):
            arrays.append(rows.draw(rng, spec.shape, axes[i], spec.dtype))
        else:
            arrays.append(
                values.draw(rng, prod(spec.shape), spec.dtype, operand, "normal").reshape(spec.shape)
            )
    return arrays


def _gets_rows(operand: CallOperand, rows: HardRows) -> bool:
    """A cotangent only by name: its zeros and infinities would hide what happens at the inputs'."""
    if rows.operand is None:
        return operand.role in PROMOTED and not operand.declared.is_cotangent
    return operand.role in PROMOTED and rows.operand == operand.name


def _axis_of(spec: ArraySpec, dims: Dims, name: str | None) -> int | None:
    if name is None:
        return len(spec.shape) - 1 if spec.shape else None
    parts = split(dims, spec.shape) or []
    axes = [dim.name for dim, part in zip(dims, parts, strict=False) for _ in part]
    return max((axis for axis, each in enumerate(axes) if each == name), default=None)


def _as_declared(rng: Generator, array: np.ndarray, operand: Operand, ignoring: bool) -> np.ndarray:
    if callable(operand.values):
        made = np.asarray(operand.values(rng, array.shape))
        if made.shape != array.shape:
            raise TypeError(
                f"The values of {operand.name} must have the shape {array.shape}, not {made.shape}."
            )
        return dtypes.cast(made, array.dtype)
    if operand.values and array.dtype != dtypes.BOOL:
        with np.errstate(invalid="ignore"):
            array = np.abs(array).astype(array.dtype) if operand.values == "positive" else array
            allowed = np.isfinite(array) & ((array.real > 0) | (operand.values == "finite"))
        return np.where(allowed, array, np.ones((), array.dtype))
    if operand.ignore is not None and ignoring and array.size:
        return _with_ignored(rng, array, operand.ignore)
    return array


def _with_ignored(rng: Generator, indices: np.ndarray, ignore: int) -> np.ndarray:
    """A quarter of them, but for both ends of the domain."""
    limits = np.iinfo(indices.dtype)
    if not limits.min <= ignore <= limits.max:
        return indices
    others = np.delete(np.arange(indices.size), [indices.argmin(), indices.argmax()])
    indices = indices.copy()
    indices.flat[rng.permutation(others)[::4]] = ignore
    return indices


def _shifted(array: np.ndarray, operand: CallOperand) -> np.ndarray:
    """The same floats, in other places."""
    if dtypes.kind(array.dtype) not in "fc" or callable(operand.declared.values):
        return array
    return np.roll(array, 1, tuple(range(array.ndim))) if array.ndim else array
