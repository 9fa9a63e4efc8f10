"""From a call's tensors to its kernels. Every call comes this way, so a known one only looks up."""

from collections.abc import Mapping, Sequence
from typing import Any

from labkit.api.op import Op
from labkit.api.pytorch.new_calls import Found, NewCalls
from labkit.api.pytorch.variant import PLAIN_TENSORS
from labkit.compiler.arguments import number_types
from labkit.frameworks.torch import extent_of
from labkit.layout import Shape
from labkit.trace.exact import exact

_MOST_KEPT = 16_384

_calls: dict[tuple[Any, ...], Found] = {}
_new_calls = NewCalls()


def find(op: Op, inputs: Sequence[Any], params: Mapping[str, Any]) -> tuple[Found, list[Any], bool] | None:
    """The kernels, the values that they take, and whether a tensor requires grad.

    None if an input is anything but a number, or a plain tensor whose memory holds its values.
    """
    kind: tuple[Any, ...] = (op, *params, *map(exact, params.values())) if params else (op,)
    shapes: tuple[Shape, ...] = ()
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
            kind += x.dtype, strides, address & 15, x.get_device(), x.is_cuda
            shapes += (shape,)
            requires_grad |= x.requires_grad
            values.append(address)
        elif type(x) in number_types:
            kind += (type(x),)
            values.append(x)
        else:
            return None
    found = _calls.get((kind, shapes))
    if found is None or ((holds := found.kernels.holds) and not holds()):
        found = _find_new(op, inputs, params, kind, shapes)
    return found, values, requires_grad


def _find_new(
    op: Op, inputs: Sequence[Any], params: Mapping[str, Any], key: tuple[Any, ...], shapes: tuple[Shape, ...]
) -> Found:
    if len(_calls) >= _MOST_KEPT:
        _calls.clear()
        _new_calls.clear()
    # A trace that the value of a number has shaped is kept under all the numbers.
    pinned = key, shapes, *[exact(x) for x in inputs if type(x) not in PLAIN_TENSORS], "pinned"
    found = _calls.get(pinned)
    if found is None or ((holds := found.kernels.holds) and not holds()):
        found = _new_calls.find(op, inputs, params, key, shapes)
        _calls.pop((key, shapes), None)
        _calls[pinned if found.kernels.program.pinned else (key, shapes)] = found
    return found
