"""All the arrays of a case: its kind of values, within what the op declares of each operand."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases import values
from labkit.cases.case import ArraySpec, Case
from labkit.cases.hard_rows import AT_THE_LIMITS, DECIDING, HardRows, family_named, hard_rows
from labkit.cases.rare_values import RareValues
from labkit.cases.values import Generator
from labkit.errors import unknown_name
from labkit.layout import Shape
from labkit.spec.call import CallOperand
from labkit.spec.constraints import meets, own_values, structured_inputs
from labkit.spec.dimensions import Dim, Dims, evaluate, literals_of, names_of, split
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
        fixed = structured_inputs(x.declared for x in operands)
        pairs = zip(case.data.arrays, operands, strict=True)
        return [_shifted(x, each) if varied and each.name not in fixed else x for x, each in pairs]
    if rows := hard_rows(case.values):
        arrays = _with_hard_rows(rng, case, operands, rows)
    else:
        arrays = values.draw_all(rng, case, operands, values.VARIED if varied else case.values)
    if rare:
        numbers = [i for i, each in enumerate(operands) if each.role in PROMOTED]
        most = max((arrays[i].size for i in numbers), default=0)
        largest = [i for i in numbers if arrays[i].size == most]
        chosen = largest if rare.kind == "zero" else largest[:1]  # a residual too must be zero
        arrays = [rare.draw(rng, x) if i in chosen else x for i, x in enumerate(arrays)]
    # A kernel skips the rows that it ignores, and would seem the faster for it.
    ignoring = varied or case.values != "plain"
    earlier: dict[str, np.ndarray] = {}
    for x, each in zip(arrays, operands, strict=True):
        earlier[each.name] = _as_declared(rng, x, each.declared, ignoring, {**earlier, **each.known})
    return list(earlier.values())


def takes_family(operand: Operand, dtype: dtypes.DType, name: str) -> bool:
    family, kind = family_named(name), dtypes.kind(dtype)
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
        return f"`{operand.name}` had only the values from its function in `values`"
    signs = {"positive": "zero, negative number, ", "nonnegative": "negative number, "}
    return f"`{operand.name}` had no {signs.get(operand.values or '', '')}infinity or NaN"


def _with_hard_rows(
    rng: Generator, case: Case, operands: Sequence[CallOperand], rows: HardRows
) -> list[np.ndarray]:
    all_dims = dims_in_cases([x.declared for x in operands])
    known = [*names_of(all_dims), *literals_of(all_dims)]
    if rows.dim and rows.dim not in known:
        raise unknown_name("dimension", rows.dim, known)
    dims_by_name = {x.name: dims for x, dims in zip(operands, all_dims, strict=True)}
    if rows.operand and rows.operand not in dims_by_name:
        raise unknown_name("input array", rows.operand, dims_by_name)
    axes = {
        i: axis
        for i, (spec, operand) in enumerate(zip(case.arrays, operands, strict=True))
        if _gets_rows(operand, rows, dims_by_name)
        if (axis := _rows_of(spec, all_dims[i], rows.dim, operand.known))
    }
    rank = max((len(case.arrays[i].shape) for i in axes), default=0)
    arrays = []
    for i, (spec, operand) in enumerate(zip(case.arrays, operands, strict=True)):
        is_chosen = i in axes and (rows.everywhere or len(spec.shape) == rank) and 0 not in spec.shape
        if is_chosen and takes_family(operand.declared, spec.dtype, rows.family):
            arrays.append(rows.draw(rng, *axes[i], spec.dtype).reshape(spec.shape))
        else:
            arrays.append(
                values.draw(rng, prod(spec.shape), spec.dtype, operand, "normal").reshape(spec.shape)
            )
    return arrays


def _gets_rows(operand: CallOperand, rows: HardRows, dims: Mapping[str, Dims]) -> bool:
    """A cotangent only by name: its zeros and infinities would hide what happens at the inputs'."""
    if operand.role not in PROMOTED or rows.operand == operand.name:
        return operand.role in PROMOTED
    is_meant = rows.operand is None or (rows.alike and dims[operand.name] == dims[rows.operand])
    return is_meant and not operand.declared.is_cotangent


def _rows_of(
    spec: ArraySpec, dims: Dims, name: str | None, sizes: Mapping[str, int]
) -> tuple[Shape, int] | None:
    """A shape for the array, and its axis along that dimension. One such as h*d becomes two."""
    shape = spec.shape
    if name is None:
        return shape, len(shape) - 1
    parts = split(dims, shape) or []
    axes: list[Dim] = [dim for dim, part in zip(dims, parts, strict=False) for _ in part]
    if (
        axis := max((axis for axis, dim in enumerate(axes) if name in (*dim.names, dim.text)), default=None)
    ) is None:
        return None
    factors = axes[axis].factors
    if len(axes[axis].names) < 2 or name not in factors or not sizes.keys() >= set(axes[axis].names):
        return shape, axis
    inner = (evaluate(factor, sizes) for factor in factors)
    return (*shape[:axis], *inner, *shape[axis + 1 :]), axis + factors.index(name)


def _as_declared(
    rng: Generator, array: np.ndarray, operand: Operand, ignoring: bool, known: Mapping[str, Any]
) -> np.ndarray:
    if callable(operand.values):
        return dtypes.cast(own_values(rng, operand, array.shape, known), array.dtype)
    if operand.values and array.dtype != dtypes.BOOL:
        with np.errstate(invalid="ignore"):
            array = array if operand.values == "finite" else np.abs(array).astype(array.dtype)
        return np.where(meets(array, operand.values), array, np.ones((), array.dtype))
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
