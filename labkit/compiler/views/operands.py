"""An array, or a coordinate, at an index: the leaves of a graph that has no views. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from labkit import dtypes
from labkit.compiler.views.index import Index, Loop, LoopDim, counts_of, shape_at
from labkit.dtypes import DType, c_type
from labkit.engine.headers import read
from labkit.layout import VECTOR_BYTES, Layout, broadcast
from labkit.spec.contract import Output
from labkit.spec.signature import Operand
from labkit.trace.builtins import builtin
from labkit.trace.formula import Applied, Formula
from labkit.trace.nodes import Argument, Pointer, Positions, Traced
from labkit.trace.views import held_dtype

_HEADER = read(Path(__file__).with_suffix(".cuh"))
# Only their bits count.
_WORDS = {x.itemsize: x for x in map(dtypes.as_dtype, ("uint16", "uint32", "uint64", "complex128"))}


def _step(name: str, expression: str, dtype: DType, operands: Sequence[Traced], role: str) -> Applied:
    inputs = tuple(Operand(f"x{i}", role) for i in range(len(operands)))
    formula = Formula(name, expression, inputs, dtypes.ALL, np.copy, Output(), header=_HEADER)
    return Applied(
        dtype, broadcast(*(x.shape for x in operands)), tuple(operands), True, formula, dtype, False
    )


def part_at(array: Argument, index: Index, shape: Sequence[int], dtype: DType | None = None) -> Argument:
    """`index` counts the array's elements in memory. With a `dtype`, several of them are one."""
    own = array.layout
    dtype = dtype or own.dtype
    start, together = index.offset * own.dtype.itemsize, dtype.itemsize // own.dtype.itemsize
    strides = tuple(stride // together for stride in index.strides)
    layout = Layout(dtype, tuple(shape), strides, (own.phase + start) % VECTOR_BYTES)
    return Argument(dtype, layout.shape, array.position, layout, array.offset + start)


def _word_around(array: Argument, index: Index) -> tuple[Index, int] | None:
    """If the index steps over a few elements at a time: that of their aligned word, and their count."""
    itemsize, count = array.layout.dtype.itemsize, min(map(abs, filter(None, index.strides)), default=0)
    is_word = count > 1 and count * itemsize in _WORDS and array.layout.phase % itemsize == 0
    if not is_word or any(stride % count for stride in index.strides):
        return None
    return index.shifted(-((array.layout.phase // itemsize + index.offset) % count)), count


def loaded(array: Argument, index: Index, loop: Loop) -> Traced:
    """`index` counts the array's elements in memory."""
    dtype, counts = array.layout.dtype, counts_of(loop)
    if any(dim.window for dim in loop):
        part = part_at(array, index, [n if s else 1 for n, s in zip(counts, index.strides, strict=True)])
        low, high = part.layout.reach()
        offsets = coordinate(Index(0, index.strides), loop, _index_dtype(max(-low, high)))
        return _step("gather", "x0[x1]", dtype, [Pointer(dtype, (), part), offsets], "index")
    if found := _word_around(array, index):
        word, count = found
        (first, last), (low, high) = word.bounds(counts), array.layout.reach()
        if low <= first and last + count <= high:
            words = part_at(array, word, shape_at(index, loop), _WORDS[count * dtype.itemsize])
            return _step(
                "part", f"part_of<Stored>(x0, {index.offset - word.offset})", dtype, [words], "index"
            )
    return part_at(array, index, shape_at(index, loop))


def in_words(
    array: Argument, parts: Sequence[tuple[Traced, Index]], loop: Loop
) -> list[tuple[Traced, Argument]]:
    """Each value with where it goes in the array. Those that fill a word between them are one."""
    neighbours = defaultdict(list)
    for value, index in parts:
        neighbours[_word_around(array, index) or (index, 1)].append((index.offset, value, index))
    placed: list[tuple[Traced, Argument]] = []
    for (word, count), members in neighbours.items():
        if 1 < count == len(members):
            values = [value for _, value, _ in sorted(members, key=lambda member: member[0])]
            dtype = _WORDS[count * array.layout.dtype.itemsize]
            placed.append(
                (_joined(values, array.layout.dtype, dtype), part_at(array, word, values[0].shape, dtype))
            )
        else:
            placed += [(value, part_at(array, index, shape_at(index, loop))) for _, value, index in members]
    return placed


def _joined(values: Sequence[Traced], element: DType, word: DType) -> Traced:
    """Floats that are held wider are rounded together."""
    unrounded = [x.as_unrounded() if isinstance(x, Applied) else x for x in values]
    if len(set(map(held_dtype, unrounded))) > 1:
        unrounded = list(values)
    names = ", ".join(f"x{i}" for i in range(len(values)))
    return _step("join", f"word_of<Stored, {c_type(element)}>({names})", word, unrounded, "index")


def _index_dtype(most: int) -> DType:
    return dtypes.INT32 if most < 2**31 else dtypes.INT64


def coordinate(index: Index, loop: Loop, dtype: DType) -> Traced:
    """The index as a value. Outside a window it stays at the window's edge, where there is data to read."""
    plain = Index(0, tuple(0 if dim.window else s for dim, s in zip(loop, index.strides, strict=True)))
    counted = Positions(dtype, shape_at(plain, loop), plain.strides)
    terms: list[Traced] = [counted] if any(plain.strides) else []
    for number, (dim, stride) in enumerate(zip(loop, index.strides, strict=True)):
        if dim.window and stride:
            inside = _clamped(len(loop), number, dim, dtype)
            terms.append(inside if stride == 1 else inside * stride)
    value = sum(terms[1:], terms[0]) if terms else counted
    return value + index.offset if index.offset else value


def along(rank: int, number: int, extent: int, dtype: DType | None = None) -> Traced:
    """The coordinate of one dimension."""
    return Positions(dtype or _index_dtype(extent), (extent,), (1,)).expanded([number], rank)


@lru_cache(maxsize=256)
def _clamped(rank: int, number: int, dim: LoopDim, dtype: DType) -> Traced:
    """Cached, so that the operands of one piece share it."""
    assert dim.window
    value = along(rank, number, dim.extent, dtype)
    if dim.window.start:
        value = builtin("maximum")(value - dim.window.start, 0)
    return builtin("minimum")(value, len(dim.window) - 1) if dim.window.stop < dim.extent else value
