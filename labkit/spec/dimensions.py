"""Named dimensions, such as those of "x[..., 2*d]", and the sizes that a call gives them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from labkit.layout import Shape

LEADING = "..."
Sizes: TypeAlias = Mapping[str, Shape]  # one size for a name, and any number of them for LEADING

_NAME = r"[^\W\d]\w*"
_AFFINE = re.compile(
    rf"(?:(?P<scale>[1-9]\d*)\*)?(?P<name>{_NAME})(?:\*(?P<after>[1-9]\d*))?(?P<offset>[+-]\d+)?"
)


class Dim(NamedTuple):
    """`scale` times the size of `name`, plus `offset`. A fixed size has no name."""

    name: str
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        if not self.name:
            return str(self.offset)
        scale = f"{self.scale}*" if self.scale > 1 else ""
        offset = f"{self.offset:+}" if self.offset else ""
        return f"{scale}{self.name}{offset}"


Dims: TypeAlias = tuple[Dim, ...]


class Domain(NamedTuple):
    """The values of an index: 0 to `size` - 1."""

    size: int
    strict: bool  # whether any other value is an error


def parse_dims(text: str) -> Dims:
    words = re.sub(r"\s*([*+-])\s*", r"\1", text).replace(",", " ").split()
    dims = []
    for position, word in enumerate(words):
        if word.isdecimal():
            dims.append(Dim("", offset=int(word)))
        elif word in (LEADING, "\N{HORIZONTAL ELLIPSIS}") and position == 0:
            dims.append(Dim(LEADING))
        elif match := _AFFINE.fullmatch(word):
            scale = int(match["scale"] or 1) * int(match["after"] or 1)
            dims.append(Dim(match["name"], scale, int(match["offset"] or 0)))
        else:
            raise ValueError(
                f"Cannot read the dimension {word!r} in [{text}]. Write a name, a number, 2*d or d+1, "
                "or ... for the leading ones. For d/2, name the half, and write the whole as 2*half."
            )
    return tuple(dims)


def names_of(all_dims: Iterable[Dims | None]) -> list[str]:
    return list(dict.fromkeys(dim.name for dims in all_dims for dim in dims or () if dim.name))


def spelled(dims: Dims) -> str:
    return ", ".join(map(str, dims))


def shape_of(dims: Dims, sizes: Sizes) -> Shape:
    """Raises KeyError for a name that has no size."""
    shape: list[int] = []
    for dim in dims:
        shape += [dim.scale * size + dim.offset for size in sizes[dim.name]] if dim.name else [dim.offset]
    return tuple(shape)


def split(dims: Dims, shape: Shape) -> list[Shape] | None:
    """The part of the shape that each dimension stands for. None if the rank does not fit."""
    if dims[:1] != (Dim(LEADING),):
        return [(size,) for size in shape] if len(shape) == len(dims) else None
    leading = len(shape) - len(dims) + 1
    return [shape[:leading], *((size,) for size in shape[leading:])] if leading >= 0 else None


def sizes_of(arrays: Iterable[tuple[str, Dims, Shape]]) -> dict[str, Shape]:
    """From each array's name, dimensions and shape. Raises ValueError if they disagree."""
    sizes: dict[str, Shape] = {}
    for name, dims, shape in arrays:
        misfit = f"{name} has the dimensions {spelled(dims)}, but the shape is {shape}"
        parts = split(dims, shape)
        if parts is None:
            raise ValueError(f"{misfit}.")
        for dim, part in zip(dims, parts, strict=True):
            if dim.name in sizes and shape_of((dim,), sizes) != part:
                known = "x".join(map(str, sizes[dim.name])) or "()"
                raise ValueError(f"{misfit}, and {dim.name} is {known}.")
            if dim.name:
                sizes[dim.name] = tuple(max(0, (size - dim.offset) // dim.scale) for size in part)
            if shape_of((dim,), sizes) != part:
                raise ValueError(f"{misfit}: {dim} cannot be {part[0]}.")
    return sizes
