"""Rules for ATen's ops that pick or place elements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from labkit.dtypes import NARROW_FLOATS
from labkit.frameworks.aten import map_tensors
from labkit.numerics.aten.table import aten, on_arrays, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.elementwise import monotone
from labkit.numerics.bounds.rounding import half_ulp, rounded
from labkit.numerics.bounds.sums import finite_sizes
from labkit.numerics.device import ARRAYS, to_host

# These take exact values alone, and PyTorch then gives their result.
READING = (
    *("_local_scalar_dense", "equal", "nonzero"),
    *("searchsorted", "histc", "_unique2", "unique_consecutive", "unique_dim"),
)
# All their tensors are data. What they add is zero.
_REARRANGING = (
    *("cat", "stack", "repeat", "flip", "roll", "tril", "triu"),
    *("diag_embed", "im2col", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("unsafe_split", "unsafe_split_with_sizes", "diagonal_copy", "diagonal_scatter", "block_diag", "rot90"),
    *("select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"),
    *(f"{kind}{rank}d" for rank in (1, 2, 3) for kind in ("reflection_pad", "replication_pad")),
    *(f"{kind}{rank}d" for rank in (1, 2, 3) for kind in ("upsample_nearest", "_upsample_nearest_exact")),
)


def moved(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """PyTorch's own op, on the values and then on the bounds."""
    sources: list[Bounded] = []
    map_tensors(sources.append, args, Bounded)

    def on(part: Callable[[Bounded], np.ndarray]) -> Any:
        return on_arrays(function)(*map_tensors(part, args, Bounded), **keywords)

    values, bounds = on(lambda x: x.value), on(lambda x: x.bound)
    labels = on(Bounded.all_labels) if any(x.labels is not None for x in sources) else None
    has_slack = all(x.has_slack for x in sources)

    def result(pick: Callable[[Any], np.ndarray]) -> Bounded:
        made = Bounded(sources[0].arithmetic, pick(values), pick(bounds), has_slack)
        made.is_dequantised = all(x.is_dequantised for x in sources)
        made.labels = None if labels is None or made.is_float else pick(labels)
        return made

    if isinstance(values, ARRAYS):
        return result(lambda whole: whole)
    return [result(lambda parts, i=i: parts[i]) for i in range(len(values))]  # type: ignore[misc]


def _rearranged(name: str, *args: Any, **keywords: Any) -> Any:
    return moved(getattr(torch.ops.aten, name), *args, **keywords)


for _name in _REARRANGING:
    rule(_name, moves=True)(partial(_rearranged, _name))
rule("clone", "_to_copy", "lift_fresh_copy", moves=True)(Bounded.copy)
rule("_unsafe_view", moves=True)(Bounded.reshape)
rule("where", moves=True)(np.where)


@rule("copy", "fill", moves=True)
def _copy(x: Bounded, source: Any, non_blocking: bool = False) -> Any:
    return np.full_like(x, source)


@rule("zero", moves=True)
def _zero(x: Bounded) -> Any:
    return np.zeros_like(x)


@rule("masked_fill", moves=True)
def _masked_fill(x: Bounded, mask: Bounded, value: Any) -> Any:
    return np.where(mask, x.arithmetic.wrap(value).astype(x.dtype), x)


@rule("constant_pad_nd", moves=True)
def _constant_pad(x: Bounded, pad: Sequence[int], value: float = 0) -> Any:
    padded = _rearranged("constant_pad_nd", x, pad)
    return (
        _masked_fill(padded, aten("constant_pad_nd")(np.zeros(x.shape, bool), pad, True), value)
        if value
        else padded
    )


def _each_place(index: Bounded, dim: int) -> tuple[Any, ...]:
    """The key of a gather or a scatter."""
    key: list[Any] = list(np.indices(index.shape, sparse=True)) or [0]
    key[dim] = index
    return tuple(key)


def _whole_slices(x: Bounded, index: Bounded, dim: int) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index.reshape(-1)


def _key(indices: Sequence[Bounded | None]) -> Any:
    key = tuple(slice(None) if index is None else index for index in indices)
    return key[0] if len(key) == 1 else key


rule("index", "_unsafe_index", moves=True)(lambda x, indices: x[_key(indices)])
rule("index_select", moves=True)(lambda x, dim, index: x[_whole_slices(x, index, dim)])
rule("gather", moves=True)(lambda x, dim, index, sparse_grad=False: x[_each_place(index, dim)])
rule("embedding", moves=True)(lambda weight, indices, *_: weight[indices])


@rule("masked_select", moves=True)
def _masked_select(x: Bounded, mask: Bounded) -> Any:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return np.broadcast_to(x, shape)[np.broadcast_to(mask, shape)]


def _stored(x: Bounded, key: Any, source: Any) -> Bounded:
    """Where different values go to one place, a kernel may leave any of them."""
    result = x.copy()
    result[key] = source
    if isinstance(source, Bounded) and source.size > 1:
        plain = _values_of(key)
        kept = result.value[plain]
        is_lost = (kept != source.value) & ~(np.isnan(kept) & np.isnan(source.value))
        if is_lost.any():
            x.arithmetic.has_collision = True
            np.add.at(result.bound, plain, np.where(is_lost, np.inf, 0))
    return result


def added(x: Any, key: Any, source: Any) -> Any:
    result, indices = x.copy(), key if isinstance(key, tuple) else (key,)
    np.add.at(result, _values_of(key), source)
    if any(isinstance(index, Bounded) and not index.is_exact for index in indices):
        reached = np.zeros_like(x)
        reached[key] = 0  # which leaves all that a doubtful index may reach unknown
        result.bound += reached.bound
    return result


def _values_of(key: Any) -> Any:
    return map_tensors(lambda index: index.value, key, Bounded)


def _added_in_turn(x: Bounded, key: Any, source: Any) -> Any:
    """PyTorch's atomics add in the tensor's own dtype, and so round after each term."""
    total, stored = added(x, key, source), x.arithmetic.stored
    if not x.is_float or stored not in NARROW_FLOATS:
        return total
    plain = _values_of(key)
    size, roundings = finite_sizes(x.value), np.full(x.shape, -1)  # the last is that of the result
    np.add.at(size, plain, finite_sizes(x.arithmetic.wrap(source).value))
    np.add.at(roundings, plain, 1)
    lost = np.where(roundings > 0, roundings * half_ulp(size, stored), 0)
    return x.arithmetic.after_step(Bounded(x.arithmetic, total.value, total.bound + lost, True))


def _source(source: Any, index: Bounded) -> Any:
    return source[tuple(map(slice, index.shape))] if isinstance(source, Bounded) else source


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    x: Bounded, indices: Sequence[Any], source: Bounded, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return (_added_in_turn if accumulate else _stored)(x, _key(indices), source)


@rule("scatter")
def _scatter(x: Bounded, dim: int, index: Bounded, source: Any, *, reduce: str | None = None) -> Any:
    if reduce:
        return _scatter_reduce(x, dim, index, source, {"add": "sum"}.get(reduce, reduce))
    return _stored(x, _each_place(index, dim), _source(source, index))


@rule("scatter_add", "scatter_reduce")
def _scatter_reduce(
    x: Bounded, dim: int, index: Bounded, source: Any, reduce: str = "sum", *, include_self: bool = True
) -> Any:
    key, source = _each_place(index, dim), _source(source, index)
    if reduce in ("amax", "amin"):
        # On the host, where an index out of range is a plain error.
        pick, at = partial(aten("scatter_reduce"), include_self=include_self), np.asarray(index)
        return monotone(lambda own, new: pick(to_host(own), dim, at, to_host(new), reduce), [x, source])
    if reduce not in ("sum", "mean"):
        return NotImplemented
    total = _added_in_turn(x if include_self else _stored(x, key, 0), key, source)
    if reduce == "sum":
        return total
    counts = np.maximum(added(np.full_like(x, include_self, int), key, 1), 1)
    return rounded(total) / rounded(counts.astype(float)) if x.is_float else total // counts


@rule("index_add")
def _index_add(x: Bounded, dim: int, index: Bounded, source: Bounded, *, alpha: float = 1) -> Any:
    return _added_in_turn(x, _whole_slices(x, index, dim), source if alpha == 1 else rounded(source * alpha))


@rule("index_copy", "index_fill", moves=True)
def _index_copy(x: Bounded, dim: int, index: Bounded, source: Any) -> Any:
    return _stored(x, _whole_slices(x, index, dim), source)


@rule("embedding_dense_backward")
def _embedding_backward(dy: Bounded, indices: Bounded, rows: int, padding: int, by_frequency: bool) -> Any:
    total = added(np.zeros_like(dy, shape=(rows, dy.shape[-1])), indices, dy)
    if padding >= 0:
        total[padding] = 0
    counts = np.bincount(indices.value.ravel(), minlength=rows)
    return total / np.maximum(counts, 1)[:, None] if by_frequency else total
