"""Layouts by name: where one operand lies in its buffer, and what a sweep's `layouts` do to a call."""

import re
from math import isqrt, prod
from typing import NamedTuple

from labkit.dtypes import UINT8
from labkit.errors import unknown_name
from labkit.layout import Layout, Shape, dense_strides

_VIEWS = ("dense", "offset", "strided", "reversed", "transposed", "cropped")
LAYOUTS = (*_VIEWS, "row", "column", "outer", "scalar")
_SYNONYMS = {"contiguous": "dense", "misaligned": "offset", "broadcast": "row"}


class Placement(NamedTuple):
    """In elements."""

    length: int  # of the buffer
    offset: int
    strides: Shape


def place(shape: Shape, layout: str) -> Placement:
    """dense, offset[:n], strided[:n], reversed, transposed, permuted:axes (outermost first), cropped[:n]."""
    name, _, text = layout.partition(":")
    if name == "view":
        return _any_view(shape, text)
    if name not in (*_VIEWS, "permuted"):
        raise unknown_name("layout", name, (*_VIEWS, "permuted"))
    if text and not all(part.isdecimal() for part in text.split(",")):
        raise ValueError(f"Cannot read the layout {layout!r}: whole numbers follow the colon.")
    numbers = [int(part) for part in text.split(",")] if text else []
    rank, size, dense = len(shape), prod(shape), dense_strides(shape)
    if name == "offset":
        skip = numbers[0] if numbers else 1
        return Placement(size + skip, skip, dense)
    if name == "strided":
        step = numbers[0] if numbers else 2
        return Placement((size - 1) * step + 1 if size else 0, 0, tuple(step * stride for stride in dense))
    if name == "reversed":
        return Placement(size, max(size - 1, 0), tuple(-stride for stride in dense))
    if name == "cropped" and size:
        margins = ([0] * rank + (numbers or [3]))[-rank:] if rank else []
        whole = tuple(n + margin for n, margin in zip(shape, margins, strict=True))
        strides = dense_strides(whole)
        return Placement(prod(whole), 0, strides)
    order = list(range(rank))
    if name == "transposed":
        order[-2:] = reversed(order[-2:])
    elif name == "permuted":
        if sorted(numbers) != order:
            raise ValueError(f"The layout {layout!r} must list each axis of the shape {shape} once.")
        order = numbers
    return Placement(size, 0, dense_strides(shape, order[::-1]))


def _any_view(shape: Shape, text: str) -> Placement:
    """`text` has the offset, and then each stride."""
    if not re.fullmatch(rf"\d+(,-?\d+){{{len(shape)}}}", text):
        raise ValueError(
            f"The layout view:{text} must give an offset, then a stride for each axis of {shape}."
        )
    offset, *strides = map(int, text.split(","))
    low, high = Layout(UINT8, shape, tuple(strides)).reach()
    if offset + low < 0:
        raise ValueError(
            f"The layout view:{text} starts before its buffer: the offset must be {-low} or more."
        )
    return Placement(offset + high if prod(shape) else 0, offset, tuple(strides))


def arrange(layout: str, shapes: list[Shape]) -> list[tuple[Shape, str]]:
    """Each array operand's shape and layout. A sweep's layout falls on the last; the rest stay dense."""
    layout = _SYNONYMS.get(layout, layout)
    name = layout.partition(":")[0]
    if name not in (*LAYOUTS, "permuted"):
        raise unknown_name("layout", name, LAYOUTS)
    if name in ("transposed", "cropped", "row", "column", "outer") and len(set(shapes)) == 1:
        shapes = [_at_least_a_matrix(shape) for shape in shapes]
    *others, last = shapes
    if name not in LAYOUTS[len(_VIEWS) :]:
        return [*((shape, "dense") for shape in others), (last, layout)]
    if others:
        column = (*last[:-1], 1)
        others = [column] * len(others) if name == "outer" else others
        last = {"column": column, "scalar": ()}.get(name, last[-1:])
    return [(shape, "dense") for shape in (*others, last)]


def _at_least_a_matrix(shape: Shape) -> Shape:
    """A plain size, folded as near to a square as its factors allow."""
    if len(shape) != 1 or not shape[0]:
        return shape
    rows = next(n for n in range(isqrt(shape[0]), 0, -1) if shape[0] % n == 0)
    return rows, shape[0] // rows
