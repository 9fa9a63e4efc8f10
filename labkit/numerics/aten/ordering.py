"""Rules for ATen's ops that find extremes or sort, and for max pooling."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from labkit.numerics.aten.moves import added
from labkit.numerics.aten.table import RULES, aten, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.elementwise import ends, monotone
from labkit.numerics.bounds.ordering import with_ties


def _position(find: Any, x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    return find(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(pick: Any, find: Any, x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    return pick(x) if dim is None else tuple(_position(each, x, dim, keepdim) for each in (pick, find))


RULES.update(argmax=partial(_position, np.argmax), argmin=partial(_position, np.argmin))
RULES.update(max=partial(_extreme, np.max, np.argmax), min=partial(_extreme, np.min, np.argmin))
RULES.update(median=lambda x: monotone(aten("median"), [x]))


@rule("sort")
def _sort(x: Bounded, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    sort = partial(aten("sort"), dim=dim, descending=descending, stable=True)
    keys = x.value.astype(int) if x.dtype == bool else x.value
    if descending:  # with NaN first
        keys = np.where(np.isnan(keys), -np.inf, -keys) if x.is_float else ~keys
    order = with_ties(Bounded(x.arithmetic, keys, x.bound), sort(x)[1], dim, bool(stable), x.is_float)
    values = monotone(lambda v: sort(v)[0], [x])
    return values.labelled(lambda labels: np.take_along_axis(labels, order.value, dim), x), order


def _picked_with_indices(name: str, are_apart: bool, x: Bounded, *args: Any) -> tuple[Bounded, Bounded]:
    """An index is known if its element wins even at its lowest, with all the others at their highest.

    That takes windows that `are_apart`, as one's winner would otherwise be another's rival.
    """
    pick = aten(name)
    indices = pick(x, *args)[1]
    is_unsure = np.full(indices.shape, not x.is_exact)
    if are_apart and not x.is_exact:
        (low, high), planes = ends(x), prod(x.shape[: -int(name.partition("pool")[2][0])])
        places = indices.reshape(planes, -1)
        lowest = np.take_along_axis(low.reshape(planes, -1), places, 1)
        np.put_along_axis(high.reshape(planes, -1), places, lowest, 1)
        is_unsure = pick(high, *args)[1] != indices
    values = monotone(lambda v: pick(v, *args)[0], [x])
    return values, Bounded(x.arithmetic, indices, np.where(is_unsure, np.inf, 0))


def _max_pool(name: str, x: Bounded, kernel: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Any:
    dilation = rest[1] if len(rest) > 1 else [1]
    are_apart = bool(np.all(np.multiply(kernel, dilation) <= (stride or kernel)))
    return _picked_with_indices(name, are_apart, x, kernel, stride, *rest)


def _max_pool_backward(rank: int, dy: Bounded, x: Bounded, *rest: Any) -> Any:
    indices, planes = rest[-1], prod(x.shape[:-rank])
    places = np.arange(planes)[:, None], indices.value.reshape(planes, -1)
    dx = added(np.zeros_like(x).reshape(planes, -1), places, dy.reshape(planes, -1))
    dx.bound[indices.bound.reshape(planes, -1).any(1)] = np.inf
    return dx.reshape(x.shape)


for _name in ("cummax", "cummin", "adaptive_max_pool2d", "adaptive_max_pool3d"):
    RULES[_name] = partial(_picked_with_indices, _name, False)
for _rank in (2, 3):
    _name = f"max_pool{_rank}d_with_indices"
    RULES[_name] = partial(_max_pool, _name)
    rule(f"{_name}_backward", f"adaptive_max_pool{_rank}d_backward")(partial(_max_pool_backward, _rank))
