"""Which values each input of a reference may hold, from small calls and from its example."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import torch

from labkit import dtypes
from labkit.api.from_torch.probe import Probe
from labkit.api.index_probe import are_equal
from labkit.errors import TraceError
from labkit.layout import Shape
from labkit.spec.call import Params
from labkit.spec.dimensions import LEADING, Dim
from labkit.spec.signature import Operand

_FAR = (1 << 22) + 1  # past any table that a small call has
_IGNORED = -100  # PyTorch's usual ignore_index
_USABLE = 0.25  # the share of an output that must stay finite


def between_0_and_1(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0, 1, shape)


def _own(values: np.ndarray, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return values


def of_buffer(x: torch.Tensor) -> Any:
    """A mask or a table of integers is part of what the module computes, so it keeps its values."""
    if x.is_meta:
        return None
    is_mask = bool(((x == 0) | (x == 1) | x.isinf()).all() and x.min() != x.max())
    if x.is_floating_point() and not is_mask:
        return None
    return partial(_own, (x.double() if x.is_floating_point() else x).numpy(force=True).copy())


def offsets_end(x: torch.Tensor) -> int:
    """Of an example that ascends from 0 as the starts of segments do, and is not just a count. Else 0."""
    if x.is_meta or x.ndim != 1 or len(x) < 2 or x.dtype not in (torch.int32, torch.int64):
        return 0
    steps = x.diff()
    return int(x[-1]) if x[0] == 0 and (steps >= 0).all() and (steps > 1).any() else 0


def has_no_count(x: torch.Tensor) -> bool:
    """Whether it is an example of integers, none of them above 0."""
    return not (x.is_meta or x.is_floating_point() or x.dtype == torch.bool or x.numpy(force=True).max() > 0)


def with_integer_domain(
    probe: Probe, position: int, example: torch.Tensor, sizes: Mapping[str, int]
) -> Operand:
    """An index ends where the reference raises, or where it makes no more difference, as a length does.

    `sizes` are those of the examples. An index whose end has no formula gets no domain.
    """
    operand, at = probe.operands[position]._replace(values=None), cache(partial(probe.values_with, position))
    shown = np.zeros(0) if example.is_meta else example.numpy(force=True).ravel()
    ends = (
        dim
        for dim in _ends(probe, position)
        if all(_ends_at(p, position, dim) for p in _and_larger(probe, dim))
    )
    if not (domain := next(ends, None)):
        if at(_FAR):
            return operand._replace(values="nonnegative") if shown.size and shown.min() >= 0 else operand
        return operand._replace(role="index")
    # A length may be the whole, which an index that picks nothing outside its range may not.
    if at(_FAR) and (shown.max(initial=0) >= domain.size(sizes) or not are_equal(at(-1), at(_FAR))):
        domain = Dim(f"{domain}+1")
    inside, last = shown[shown >= 0], domain.size(probe.sizes) - 1
    wraps = domain.text.endswith("+1") and not at(_FAR) and are_equal(at(0), at(last))  # as x[n - 1] does
    return operand._replace(
        role="index",
        domain=domain.text,
        values="positive" if wraps or not at(0) else None,
        ignore=_ignored(at, shown, probe.params),
        is_unique=np.unique(inside).size == inside.size and _must_be_unique(probe, position),
    )


def is_length(probe: Probe, position: int) -> bool:
    """An index that may be a whole size, and past that makes no more difference."""
    x = probe.operands[position]
    return not x.is_offsets and (x.domain or "").endswith("+1") and bool(probe.values_with(position, _FAR))


def _ignored(at: Callable[[int], Any], shown: np.ndarray, params: Params) -> int | None:
    """The value outside its domain that stands for padding. `at` gives None where the reference raises."""
    if not at(_FAR) and "ignore_index" in params:
        return params["ignore_index"]
    if (shown < 0).any():
        return int(shown[shown < 0].max())
    if at(_FAR):
        return None
    return -1 if at(-_FAR) else _IGNORED if at(_IGNORED) and not at(_IGNORED + 1) else None


def _ends(probe: Probe, position: int) -> Iterator[Dim]:
    """The likely ones first. Paged caches have products, as of a table's width and a block's length."""
    all_dims = [[dim for dim in x.dims or () if dim.text != LEADING] for x in probe.operands]
    single = list(dict.fromkeys(dim for dims in all_dims for dim in dims if dim.text != "1"))
    neighbours = (pair for dims in all_dims for pair in pairwise(dims))
    pairs = dict.fromkeys([*neighbours, *combinations(single, 2)])
    yield from single
    yield from (Dim(f"{a}*{b}") for a, b in pairs if (a.text + b.text).isalnum())
    if not probe.values_with(position, _FAR):
        yield from (Dim(f"{dim}{by}") for by in ("+1", "-1") for dim in single if dim.names)
        yield Dim(str(bisect_left(range(_FAR), True, 1, key=lambda n: not probe.values_with(position, n))))


def _and_larger(probe: Probe, dim: Dim) -> Iterator[Probe]:
    """Two sizes may be equal by chance."""
    yield probe
    for changed in (
        {name: 2 * probe.sizes[name] for name in dim.names},
        {n: 2 * x for n, x in probe.sizes.items()},
    ):
        if probe.at(changed).attempt():
            yield probe.at(changed)


def _ends_at(probe: Probe, position: int, dim: Dim) -> bool:
    end, at = dim.size(probe.sizes), cache(partial(probe.values_with, position))

    def is_beyond(n: int) -> bool:
        return are_equal(at(n), at(_FAR)) or (at(n) is None and at(_FAR) is None)

    return not is_beyond(end - 1) and is_beyond(end) and is_beyond(end + 1)


def _must_be_unique(probe: Probe, position: int) -> bool:
    """Whether equal indices store different values in one place."""
    if any(Dim(LEADING) in (x.dims or ()) for x in probe.operands):
        return False
    arrays = probe.arrays()
    try:
        return any(np.isinf(x.bound).any() for x in probe.bounds(arrays)) and arrays[position].size > 1
    except TraceError:
        return False


def with_float_domains(probe: Probe, positions: Sequence[int]) -> Probe:
    """An input is kept positive, or below 1 too, only if other values would leave nothing to compare."""
    if _is_usable(probe, dict.fromkeys(positions, (-2, 2))) or not _is_usable(probe, {}):
        return probe
    for i in positions:
        if not _is_usable(probe, {i: (-2, 2)}):
            values = "positive" if _is_usable(probe, {i: (1, 2)}) else between_0_and_1
            probe = probe.with_operand(i, probe.operands[i]._replace(values=values))
    return probe


def _is_usable(probe: Probe, factors: Mapping[int, tuple[int, int]]) -> bool:
    """With the elements of those inputs multiplied by two factors in turn."""
    arrays = probe.arrays()
    for i, pair in factors.items():
        arrays[i] *= np.resize(pair, arrays[i].shape) * 2
    ran = probe.attempt(arrays)
    floats = (
        [x.content for x in ran.results if x.numel() and dtypes.as_dtype(x.dtype) in dtypes.FLOATS]
        if ran
        else []
    )
    return bool(ran) and all(x.isfinite().double().mean() >= _USABLE for x in floats)
