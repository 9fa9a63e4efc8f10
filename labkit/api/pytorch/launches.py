"""From a call's tensors to its kernels. Every call comes this way, so a known one only looks up."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from labkit import dtypes
from labkit.api.op import Op
from labkit.api.pytorch.kernels import Kernels
from labkit.api.pytorch.size_ranges import Search, SizeRange, pattern_of
from labkit.api.pytorch.variant import PLAIN_TENSORS, require_one_device, split_call
from labkit.compiler.arguments import number_types
from labkit.compiler.resizing import Sizes, sizes_of
from labkit.frameworks.torch import extent_of, require_memory
from labkit.layout import layout_of
from labkit.trace.exact import exact

_MOST_KEPT = 16_384
_MOST_SEARCHES = 4  # for one kind of call. Each costs several plans

Found = tuple[Kernels, Sizes]


class _Kind:
    """The calls that differ only in their sizes."""

    def __init__(self) -> None:
        self.ranges: list[SizeRange] = []
        self.last_sizes: Sequence[int] | None = None
        self.searches = 0


_calls: dict[tuple[Any, ...], Found] = {}
_kinds: dict[tuple[Any, ...], _Kind] = {}


def find(op: Op, inputs: Sequence[Any], params: Mapping[str, Any]) -> tuple[Found, list[Any], bool] | None:
    """The kernels, the values that they take, and whether a tensor requires grad.

    None if an input is anything but a number, or a plain tensor whose memory holds its values.
    """
    kind: tuple[Any, ...] = (op, *params, *map(exact, params.values())) if params else (op,)
    sizes: tuple[int, ...] = ()
    values, requires_grad = [], False
    for x in inputs:
        if type(x) in PLAIN_TENSORS:
            try:
                storage, address, shape = x.untyped_storage(), x.data_ptr(), x.shape
                strides = None if x.is_contiguous() else x.stride()
            except RuntimeError:
                return None
            end = address + (extent_of(shape, strides) * x.itemsize if strides else x.nbytes)
            lacks_memory = end > storage.data_ptr() + storage.nbytes() if address else end or x.is_meta
            if lacks_memory or x.is_neg() or x.is_conj():
                return None
            kind += x.dtype, len(shape), strides, address & 15, x.get_device(), x.is_cuda
            sizes += tuple(shape)
            requires_grad |= x.requires_grad
            values.append(address)
        elif type(x) in number_types:
            kind += (type(x),)
            values.append(x)
        else:
            return None
    found = _calls.get((kind, sizes))
    if found is None or ((holds := found[0].holds) and not holds()):
        found = _find_new(op, inputs, params, kind, sizes)
    return found, values, requires_grad


def _find_new(
    op: Op, inputs: Sequence[Any], params: Mapping[str, Any], key: tuple[Any, ...], sizes: tuple[int, ...]
) -> Found:
    if len(_calls) >= _MOST_KEPT:
        _calls.clear()
        _kinds.clear()
    kind = _kinds.get(key) or _kinds.setdefault(key, _Kind())
    kind.ranges = [each for each in kind.ranges if not each.kernels.holds or each.kernels.holds()]
    if not (found := _in_a_range(kind, sizes)):
        # A trace that the value of a number has shaped is kept under all the numbers.
        numbers = tuple(exact(x) for x in inputs if type(x) not in PLAIN_TENSORS)
        found = _calls.get((key, sizes, numbers))
        if found is None or ((holds := found[0].holds) and not holds()):
            found = _planned(op, inputs, params, kind, sizes)
        if found[0].program.pinned:
            _calls.pop((key, sizes), None)
            _calls[key, sizes, numbers] = found
            return found
    _calls[key, sizes] = found
    return found


def _in_a_range(kind: _Kind, sizes: Sequence[int]) -> Found | None:
    for each in kind.ranges:
        if fitted := each.sizes_for(sizes):
            return each.kernels, fitted
    return None


def _planned(
    op: Op, inputs: Sequence[Any], params: Mapping[str, Any], kind: _Kind, sizes: tuple[int, ...]
) -> Found:
    variant, tensors, numbers = split_call(op, inputs, params)
    device = require_one_device(variant, tensors)
    for x in tensors:
        require_memory(x)
    layouts = [
        layout_of(
            dtypes.as_dtype(x.dtype), tuple(x.shape), tuple(s * x.itemsize for s in x.stride()), x.data_ptr()
        )
        for x in tensors
    ]
    kernels = Kernels(variant, layouts, numbers, device)  # first, so that any error is about this call
    earlier, kind.last_sizes = kind.last_sizes, sizes
    if kind.searches < _MOST_SEARCHES and earlier != sizes:
        kind.searches += 1
        strided = [x._replace(strides=tensor.stride()) for x, tensor in zip(layouts, tensors, strict=True)]
        pattern = pattern_of([x.shape for x in layouts], earlier)
        if found := Search(variant, strided, numbers, device, pattern).find():
            kind.ranges.append(found)
            if fitted := found.sizes_for(sizes):
                return found.kernels, fitted
    return kernels, sizes_of(kernels.program)
