"""Reductions along any axes, by NumPy's rules."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from labkit import dtypes
from labkit.api.declare import elementwise, fuse, redefined
from labkit.api.op import Op
from labkit.dtypes import BOOL, FLOAT64, INT32, INT64, UINT64, DType, as_dtype
from labkit.layout import Shape, power_up
from labkit.trace import reduced
from labkit.trace.builtins import builtin
from labkit.trace.formula import Derivative, widened
from labkit.trace.nodes import Scalar, Traced, without_new_axes
from labkit.trace.reduced import Reducer, as_axes, fits_int32, indices, reduce

_in_int32 = partial(elementwise, dtypes="int32", promote=lambda _: INT32)
_key = _in_int32(
    "key", "x * room + index", inputs="x room index", reference=lambda x, room, index: x * room + index
)
_low_bits = _in_int32(
    "index", "key & (room - 1)", inputs="key room", reference=np.remainder, out_dtype="int64"
)


def _as_array(x: Traced) -> Traced:
    return x.astype(np.dtype(x.dtype)) if isinstance(without_new_axes(x), Scalar) else x


def _sum(x: Traced, axis: Any = None, *, keepdims: bool = False, dtype: Any = None) -> Traced:
    """The sum along `axis`, or 0 if there are no elements.

    The result has x's dtype, but is int64 for bools and signed integers, and uint64 for unsigned ones. 16-bit
    floats are added in float32, and rounded once. For floats, a wider `out` is the default of `dtype`.
    Integers of 32 or 64 bits that go into a float `out` are added in float64, so they do not wrap.
    """
    x, axes = _as_array(x), as_axes("sum", axis, x.ndim)
    result = as_dtype({"b": INT64, "i": INT64, "u": UINT64}.get(x.kind, x.dtype) if dtype is None else dtype)
    if result == BOOL:
        return reduce(reduced.ANY, x, axes, BOOL, keepdims)
    wraps_alike = x.kind in "biu" and result.kind in "iu"
    return reduce(
        reduced.SUM, x if wraps_alike or x.dtype == result else x.astype(result), axes, result, keepdims
    )


def _mean(x: Traced, axis: Any = None, *, keepdims: bool = False, dtype: Any = None) -> Traced:
    """The mean along `axis`, or NaN if there are no elements.

    The result has x's dtype, but is float64 for bools and integers. It adds as `lk.sum` does.
    """
    x, axes = _as_array(x), as_axes("mean", axis, x.ndim)
    own = as_dtype(x.dtype)
    result = as_dtype((FLOAT64 if x.kind in "biu" else own) if dtype is None else dtype)
    if result in dtypes.FP8:
        raise dtypes.needs_a_cast(f"mean does not take {result}")
    if dtype is None and x.kind in "biu" and own.itemsize <= 2:  # exact, and quicker than in float64
        total = _sum(x, axes, keepdims=keepdims)
    else:
        total = _sum(x if own == result else x.astype(result), axes, keepdims=keepdims, dtype=widened(result))
    average = total / prod(x.shape[each] for each in axes)
    return average if average.dtype == result else average.astype(result)


def _index_by_key(reducer: Reducer, x: Traced, axes: Shape, keepdims: bool) -> Traced:
    """A narrow integer leaves room for its index in a register, so one minimum finds both."""
    index = indices(x, axes)
    room = power_up(prod(index.shape))
    keys = _key(x, -room if reducer is reduced.ARGMAX else room, index)
    return _low_bits(reduce(reduced.MIN._replace(name=reducer.name), keys, axes, INT32, keepdims), room)


def _picking(reducer: Reducer, dtype: DType | None, doc: str) -> Callable[..., Traced]:
    """`dtype` is the result's, if that is not the input's."""

    def function(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        x = _as_array(x)
        if x.kind == "c" and dtype != BOOL:
            raise TypeError(f"{reducer.name} does not take {x.dtype}, which has no order. Use lk.abs first.")
        axes = as_axes(reducer.name, axis, x.ndim, several=not reducer.finds_index)
        length = prod(x.shape[each] for each in axes)
        if reducer.finds_index and length and fits_int32(as_dtype(x.dtype), power_up(length)):
            return _index_by_key(reducer, x, axes, keepdims)
        return reduce(reducer, x, axes, as_dtype(x.dtype if dtype is None else dtype), keepdims)

    function.__doc__ = doc
    return function


def _sum_derivative(dy: Traced, x: Traced, axis: Any, *, keepdims: bool, **_: Any) -> Traced:
    axes = as_axes("sum", axis, x.ndim)
    return dy if keepdims else dy.expanded([each for each in range(x.ndim) if each not in axes], x.ndim)


def _mean_derivative(dy: Traced, x: Traced, axis: Any, *, keepdims: bool, **_: Any) -> Traced:
    length = prod(x.shape[each] for each in as_axes("mean", axis, x.ndim))
    return _sum_derivative(dy / length, x, axis, keepdims=keepdims)


def _among_equals(reducer: Reducer, dy: Traced, x: Traced, axis: Any, *, keepdims: bool) -> Traced:
    """An extreme's derivative. As in PyTorch's amax, those that equal it have equal shares."""
    is_it = (x == builtin(reducer.name)(x, axis, keepdims=True)).astype(dy.dtype)
    return _sum_derivative(dy, x, axis, keepdims=keepdims) / sum(is_it, axis, keepdims=True) * is_it


def _in_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """The reference of an op that casts its terms to `dtype`."""

    def reference(x: Any, axis: Any, *, keepdims: bool, dtype: Any) -> Any:
        if dtype is None:
            return function(x, axis, keepdims=keepdims)
        terms = x.astype(as_dtype(dtype))
        return function(
            terms.astype(FLOAT64) if as_dtype(dtype) in dtypes.FLOATS else terms, axis, keepdims=keepdims
        )

    return reference


def _declare(
    name: str,
    function: Callable[..., Traced],
    reference: Callable[..., Any],
    derivative: Derivative | None,
    several: bool = True,
    picks: bool = False,
    ulp: Literal[0, "auto"] = "auto",
) -> Op:
    """`several`: whether it takes a tuple of axes."""
    chain = fuse(function, name=name, inputs="x[..., d]", reference=reference, ulp=ulp, derivative=derivative)
    has_dtype = "dtype" in chain.definition.signature.params
    varied: list[dict[str, Any]] = [{"keepdims": True}, {"axis": 1, "keepdims": True}]
    if several:
        varied += [{"axis": axes} for axes in ((0, 2), (1, 2), (0, 1), ())]
    if has_dtype:
        # Over all the axes, the bound would hide a rounding to the input's dtype.
        varied += [{"dtype": "float32"}, {"dtype": "float32", "axis": -1}]
    return redefined(
        chain,
        parameters=replace(chain.definition.parameters, varied=varied, dtype=""),
        # Right kernels that only compare agree on any special value, and those that only add on +inf.
        special_rows="extremes" if picks else "infinite",
        accumulates_in_out=has_dtype,
    )


def _declare_picking(reducer: Reducer, dtype: DType | None, doc: str) -> Op:
    derivative = partial(_among_equals, reducer) if dtype is None else None
    function = _picking(reducer, dtype, doc)
    several = not reducer.finds_index
    # A test takes complex values, which have no derived bound.
    ulp: Literal[0, "auto"] = 0 if dtype == BOOL else "auto"
    return _declare(reducer.name, function, reducer.reference, derivative, several, picks=True, ulp=ulp)


_EXTREME = """The {} element along `axis`, in x's dtype, which must be real.

NaN wins, and -0 is below +0. With no elements it raises `ValueError`."""
_INDEX_OF_EXTREME = """The index of the {} element along `axis`, as int64. x must be real.

It is the first of equal elements, or the first NaN. With no elements it raises `ValueError`."""

sum = _declare("sum", _sum, _in_dtype(np.sum), _sum_derivative)
mean = _declare("mean", _mean, _in_dtype(np.mean), _mean_derivative)
max = _declare_picking(reduced.MAX, None, _EXTREME.format("greatest"))
min = _declare_picking(reduced.MIN, None, _EXTREME.format("least"))
argmax = _declare_picking(reduced.ARGMAX, INT64, _INDEX_OF_EXTREME.format("greatest"))
argmin = _declare_picking(reduced.ARGMIN, INT64, _INDEX_OF_EXTREME.format("least"))
any = _declare_picking(reduced.ANY, BOOL, "Whether any element along `axis` is nonzero, as bools.")
all = _declare_picking(reduced.ALL, BOOL, "Whether every element along `axis` is nonzero, as bools.")
