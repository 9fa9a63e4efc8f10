"""one_hot: a comparison of the indices with the output's own coordinate."""

import operator
from pathlib import Path
from typing import Any

import numpy as np

from labkit.api.declare import fuse, redefined
from labkit.backends.launch import Launch
from labkit.compiler.program import require_in_range
from labkit.dtypes import as_dtype, c_type
from labkit.engine.headers import divisor_words, pack_words, prelude, read
from labkit.errors import unknown_name
from labkit.layout import VECTOR_BYTES, Layout, ceil_div
from labkit.ops.selection import full_like, where
from labkit.spec.contract import Parameters
from labkit.spec.dimensions import Domain
from labkit.trace.nodes import Argument, Scalar, Traced, arguments_behind, positions, without_new_axes
from labkit.trace.refusals import untraceable

_OUT_OF_RANGE = ("zero", "raise", "wrap")
_THREADS = 128


def _one_hot(
    indices: Traced,
    depth: Any,
    *,
    dtype: Any = "float32",
    axis: int = -1,
    on_value: Any = 1,
    off_value: Any = 0,
    out_of_range: str = "zero",
) -> Traced:
    """`on_value` at each index along a new axis of length `depth`, and `off_value` elsewhere.

    The indices may have any integer dtype, and the result any dtype.
    """
    if isinstance(depth, bool) or not hasattr(depth, "__index__"):
        raise TypeError(f"depth must be an integer, not {depth!r}.")
    if (depth := operator.index(depth)) <= 0:
        raise ValueError(f"depth must be positive, not {depth}.")
    if out_of_range not in _OUT_OF_RANGE:
        raise unknown_name("out_of_range", out_of_range, _OUT_OF_RANGE)
    strict, source = out_of_range == "raise", without_new_axes(indices)
    for argument in arguments_behind(indices):
        argument.domains.append(Domain(depth, strict))
    if strict and isinstance(source, Scalar):
        require_in_range(np.asarray(operator.index(source)), depth)
    elif strict and not isinstance(source, Argument):
        raise untraceable("out_of_range='raise' reads the indices first, so they must be an argument.")
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, not {axis!r}.")
    rank = indices.ndim + 1
    axis = np.lib.array_utils.normalize_axis_index(axis, rank)
    labels = indices.expanded([dim for dim in range(rank) if dim != axis], rank)
    column = positions(depth).expanded([axis], rank)
    hot = labels == column
    if out_of_range == "wrap":
        hot = hot | (labels == column - depth)
    dtype = as_dtype(dtype)
    return where(hot, full_like(True, on_value, dtype), full_like(True, off_value, dtype))


def _reference(
    indices: np.ndarray, depth: int, *, axis: int, on_value: Any, off_value: Any, out_of_range: str, **_: Any
) -> np.ndarray:
    wrapped = (indices < 0) & (indices >= -depth) & (out_of_range == "wrap")
    valid = wrapped | ((indices >= 0) & (indices < depth))
    hot = np.zeros((*indices.shape, depth), bool)
    np.put_along_axis(hot, np.where(valid, indices, 0).astype(np.int64)[..., None], valid[..., None], -1)
    return np.where(np.moveaxis(hot, -1, axis), on_value, off_value)


def _by_rows(
    out: Layout,
    indices: Layout | None,
    on: Any,
    off: Any,
    *,
    depth: Any,
    axis: int,
    out_of_range: str,
    **_: Any,
) -> Launch | None:
    """The kernel of one_hot.cuh, for narrow outputs whose rows lie one after another."""
    if on or off or not indices or axis not in (-1, len(out.shape) - 1):
        return None
    if not (indices.is_dense and out.is_dense) or out.phase or out.dtype.itemsize > 4:
        return None
    depth, lanes = out.shape[-1], VECTOR_BYTES // out.dtype.itemsize
    rows = max(2, ceil_div(lanes - 1, depth) + 1)
    steps = 4 if rows <= 5 else 2
    blocks = ceil_div(out.size, lanes * steps * _THREADS)
    bits = 32 if blocks * lanes * steps * _THREADS + rows * depth < 2**31 else 64
    constants = (
        f"kRows = {rows}, kSteps = {steps}, kThreads = {_THREADS}, kWrap = {int(out_of_range == 'wrap')}"
    )
    types = f"using Element = uint{8 * out.dtype.itemsize}; using Label = {c_type(indices.dtype)};"
    settings = f"namespace lk {{ {types} constexpr int {constants}; }}"
    source = "\n".join([prelude(bits), settings, read(Path(__file__).with_suffix(".cuh"))])
    words = [*divisor_words(depth, bits), out.size, indices.size - 1]
    return Launch(source, "lk::labkit_one_hot", blocks, _THREADS, pack_words(words, bits), overlap=True)


_PARAMETERS = Parameters(
    usual={"depth": 10},
    varied=[
        *({"depth": depth} for depth in (1, 2, 3, 17, 32, 1000)),
        {"axis": 0},
        {"axis": 1},
        {"out_of_range": "wrap"},
        {"on_value": 7, "off_value": 2},
    ],
    huge={"depth": 32_768},
    dtype="dtype",
)
_chain = fuse(
    _one_hot,
    name="one_hot",
    inputs="indices:index on_value:fill off_value:fill",
    reference=_reference,
    kernel=_by_rows,
)
one_hot = redefined(_chain, parameters=_PARAMETERS, pointwise=True)
