"""The step that a reduction adds to a graph, and the forms that it takes on its way to a kernel."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from labkit import dtypes
from labkit.dtypes import BOOL, DType
from labkit.layout import Shape, dense_strides
from labkit.trace.builtins import builtin
from labkit.trace.formula import Applied, Computed, keep_wide, stored_dtype
from labkit.trace.nodes import Expanded, Positions, Traced

IsStored = Callable[[Traced], bool]  # whether an earlier stage has computed it


class Reducer(NamedTuple):
    name: str
    c_template: str  # in engine/reduction/reducers.cuh
    reference: Callable[..., Any]  # of an array and `axis`
    companion: "Reducer | None" = None  # whose result it needs beside its own, to merge the parts of a row
    finds_index: bool = False


SUM = Reducer("sum", "Sum", np.sum)
SUM_SCALE = 2.0**-16
SCALED_SUM = Reducer("sum", "ScaledSum", lambda x, axis: np.sum(x, axis) * SUM_SCALE)
DOT = Reducer("sum", "Dot", np.sum)  # each term is two factors
COMMON = Reducer("common", "Common", np.max)  # the reference holds where the terms are equal
MAX = Reducer("max", "Max", np.max)
MIN = Reducer("min", "Min", np.min)
ANY = Reducer("any", "Max", np.any)
ALL = Reducer("all", "Min", np.all)
ARGMAX = Reducer("argmax", "ArgMax", np.argmax, MAX, finds_index=True)
ARGMIN = Reducer("argmin", "ArgMin", np.argmin, MIN, finds_index=True)
EXP_SUM = Reducer(
    "sum of exp", "ExpSum", lambda x, axis: np.exp(x - x.max(axis, keepdims=True)).sum(axis), MAX
)


@dataclass(eq=False, repr=False)
class Reduced(Computed):
    """Its operands are the terms, and for an argmax their indices. Its shape is theirs, without `axes`."""

    reducer: Reducer
    axes: Shape
    accumulator: DType
    arity: int = 1  # the operands of one term. Any further ones are more terms for each element

    def passed_on(self) -> Sequence[Traced]:
        return self.operands[:1] if self.reducer in (SUM, MAX, MIN) else ()

    @property
    def full_shape(self) -> Shape:
        return self.operands[0].shape

    @property
    def kept(self) -> Shape:
        return _others(self.axes, len(self.full_shape))

    @property
    def finds_index(self) -> bool:
        return self.reducer.finds_index


def _others(axes: Shape, rank: int) -> Shape:
    return tuple(axis for axis in range(rank) if axis not in axes)


def as_axes(name: str, axis: Any, rank: int, several: bool = True) -> Shape:
    """NumPy's `axis`, in ascending order."""
    if axis is None:
        return tuple(range(rank))
    listed = axis if isinstance(axis, tuple) and several else (axis,)
    if any(isinstance(each, bool) or not hasattr(each, "__index__") for each in listed):
        allowed = "an integer, a tuple of them or None" if several else "an integer or None"
        raise TypeError(f"{name}: axis must be {allowed}, not {axis!r}.")
    axes = tuple(map(operator.index, listed))
    if rank == 0 and axes in ((0,), (-1,)) and not isinstance(axis, tuple):  # as NumPy and PyTorch allow
        return ()
    return tuple(sorted(normalize_axis_tuple(axes, rank, f"{name}: axis")))


def reduce(reducer: Reducer, x: Traced, axes: Shape, dtype: DType, keepdims: Any) -> Traced:
    """`dtype` is the result's."""
    if not isinstance(keepdims, bool | np.bool_):
        raise TypeError(f"{reducer.name}: keepdims is True or False, not {keepdims!r}.")
    for each in (x.dtype, dtype):
        if each in dtypes.FP8 and reducer not in (ANY, ALL):
            raise dtypes.needs_a_cast(f"{reducer.name} does not take {each}")
    length, kept = prod(x.shape[axis] for axis in axes), _others(axes, x.ndim)
    if not length and reducer not in (SUM, ANY, ALL):
        raise ValueError(f"{reducer.name} of no elements has no value: the shape is {x.shape}.")
    operands = (x, indices(x, axes)) if reducer.finds_index else (x,)
    terms = dtypes.as_dtype(x.dtype)
    accumulator = _accumulator(reducer, terms if reducer.finds_index else dtype)
    if reducer is SUM and fits_int32(terms, length):  # in half the instructions
        accumulator = dtypes.INT32
    shape = tuple(x.shape[axis] for axis in kept)
    result = Reduced(dtype, shape, operands, not keep_wide.get(), reducer, axes, accumulator, len(operands))
    return result.expanded(kept, x.ndim) if keepdims else result


def indices(x: Traced, axes: Shape) -> Traced:
    """Each element's place in its row, in C order."""
    shape = tuple(x.shape[axis] for axis in axes)
    dtype = dtypes.INT32 if prod(shape) < 2**31 else dtypes.INT64
    return Positions(dtype, shape, dense_strides(shape)).expanded(axes, x.ndim)


def _accumulator(reducer: Reducer, dtype: DType) -> DType:
    """Whole registers. Integers are added without a sign, so that they wrap."""
    if dtypes.kind(dtype) in "fc":
        return dtypes.promote(dtype, dtypes.FLOAT32)
    kind = "u" if reducer is SUM or dtype == BOOL else dtype.kind
    return np.dtype(f"{kind}{max(4, dtype.itemsize)}")


def fits_int32(dtype: DType, times: int) -> bool:
    """Whether any value of `dtype` does, so many times over."""
    return dtype.kind in "biu" and times * (2 if dtype == BOOL else 256**dtype.itemsize) <= 2**31


def _operands_of(step: Traced, name: str, node: Reduced, is_stored: IsStored) -> Sequence[Traced]:
    """If the step is that built-in, computed in the same kernel and in the reduction's dtype."""
    if not isinstance(step, Applied) or step.formula.reference is not builtin(name).reference:
        return ()
    is_plain = stored_dtype(step) == step.meeting_dtype == node.accumulator
    return step.operands if is_plain and not is_stored(step) else ()


def as_dot(node: Reduced, is_stored: IsStored) -> Reduced:
    """A sum of products of floats, with a fused multiply-add for each. Any other stays as it is."""
    if node.reducer is not SUM or node.accumulator not in dtypes.FLOATS:
        return node
    factors = [x for term in node.operands for x in _operands_of(term, "multiply", node, is_stored)]
    are_whole = len(factors) == 2 * len(node.operands) and all(x.shape == node.full_shape for x in factors)
    return replace(node, reducer=DOT, operands=tuple(factors), arity=2) if are_whole else node


def online(node: Reduced, is_stored: IsStored) -> Reduced:
    """sum(exp(x - max(x))) as one reduction of x, which spares a pass. Any other stays as it is."""

    def operands_of(step: Traced, name: str) -> Sequence[Traced]:
        return _operands_of(step, name, node, is_stored)

    exponents = (
        operands_of(node.operands[0], "exp") if node.reducer is SUM and len(node.operands) == 1 else ()
    )
    pair = operands_of(exponents[0], "subtract") if exponents else ()
    if not pair or not isinstance(shift := pair[1], Expanded) or not isinstance(top := shift.source, Reduced):
        return node
    x = pair[0]
    is_its_max = top.reducer is MAX and len(top.operands) == 1 and top.operands[0] is x and x.kind == "f"
    lines_up = (x.shape, top.axes, shift.axes) == (node.full_shape, node.axes, node.kept)
    return replace(node, reducer=EXP_SUM, operands=(x,)) if is_its_max and lines_up else node


def first_parts(node: Reduced, axes: Shape) -> list[Reduced]:
    """What a first launch leaves for `merging`, if it reduces only `axes`."""
    shape = tuple(node.full_shape[axis] for axis in _others(axes, len(node.full_shape)))
    dtype = dtypes.as_dtype(node.operands[1].dtype) if node.finds_index else node.accumulator
    own = replace(node, dtype=dtype, shape=shape, axes=axes)
    if not (companion := node.reducer.companion):
        return [own]
    terms = node.operands[:: node.arity]
    return [replace(own, dtype=node.accumulator, reducer=companion, operands=terms, arity=1), own]


def merging(node: Reduced, axes: Shape, parts: Sequence[Traced]) -> Reduced:
    """The same result from its `first_parts`, which lie in arrays with one more axis in front."""
    left = _others(axes, len(node.full_shape))
    rest = (1 + left.index(axis) for axis in node.axes if axis in left)
    reducer = SUM if node.reducer in (SCALED_SUM, DOT) else node.reducer  # the parts are plain sums
    return replace(node, reducer=reducer, operands=tuple(parts), axes=(0, *rest), arity=len(parts))
