"""Named dimensions, such as those of "x[..., h*d]", and the sizes that a call gives them."""

import ast
import operator
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeAlias

from labkit.layout import Shape

LEADING = "..."
Sizes: TypeAlias = Mapping[str, Shape]  # one size for a name, and any number of them for LEADING
Listed: TypeAlias = Mapping[str, Sequence[int]]  # the only sizes that these names may have, ascending
ANY_SIZE = range(1 << 48)

_NAME = re.compile(r"[^\W\d]\w*")
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


class _Step(NamedTuple):
    symbol: str
    left: "Formula"
    right: "Formula"


Formula: TypeAlias = int | str | _Step


class Dim(NamedTuple):
    """A name, a number, LEADING, or a formula of names and numbers."""

    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def names(self) -> tuple[str, ...]:
        return _names(self.text)

    def size(self, sizes: Mapping[str, int]) -> int:
        """Raises KeyError for a name that has no size."""
        return evaluate(_formula(self.text), sizes)

    @property
    def factors(self) -> list[Formula]:
        return _factors(_formula(self.text))

    def divisions(self) -> Iterator[tuple[list[Formula], int]]:
        """The factors and the divisor of each product that is divided. A sum, as in (d+7)//8, may round."""
        pending = [_formula(self.text)]
        while pending:
            if isinstance(step := pending.pop(), _Step):
                pending += [step.left, step.right]
                factors = _factors(step.left)
                if step.symbol == "//" and not any(isinstance(x, _Step) for x in factors):
                    yield factors, evaluate(step.right, {})


Dims: TypeAlias = tuple[Dim, ...]


class Domain(NamedTuple):
    """The values of an index: 0 to `size` - 1."""

    size: int
    strict: bool  # whether any other value is an error


@cache
def _names(text: str) -> tuple[str, ...]:
    return (LEADING,) if text == LEADING else tuple(dict.fromkeys(_NAME.findall(text)))


@cache
def _formula(text: str) -> Formula:
    """Raises SyntaxError."""
    if text == LEADING or text.isdecimal():
        return text if text == LEADING else int(text)
    names = _names(text)

    def read(node: ast.expr) -> Formula:
        match node:
            case ast.Name(id=alias):
                return names[int(alias[1:])]
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(op=op) if symbol := _SYMBOLS.get(type(op)):
                step = _Step(symbol, read(node.left), read(node.right))
                is_by_zero = symbol in ("*", "//") and 0 in step
                if not is_by_zero and (symbol != "//" or isinstance(step.right, int)):
                    return step
        raise SyntaxError

    if not re.fullmatch(r"[\w+*/()-]+", text):
        raise SyntaxError
    # A name may be one of Python's keywords, as in w[in, out].
    return read(ast.parse(_NAME.sub(lambda name: f"n{names.index(name[0])}", text), mode="eval").body)


def _factors(formula: Formula) -> list[Formula]:
    if isinstance(formula, _Step) and formula.symbol == "*":
        return [*_factors(formula.left), *_factors(formula.right)]
    return [formula]


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, _Step):
        return int(_OPERATORS[formula.symbol](evaluate(formula.left, sizes), evaluate(formula.right, sizes)))
    return sizes[formula] if isinstance(formula, str) else formula


def parse_dims(text: str) -> Dims:
    joined = re.sub(r"\s*([*+/-])\s*|(?<=\()\s+|\s+(?=\))", r"\1", text)
    words = joined.replace("\N{HORIZONTAL ELLIPSIS}", LEADING).replace(",", " ").split()
    for position, word in enumerate(words):
        with suppress(SyntaxError):
            if _formula(word) != LEADING or position == 0:
                continue
        raise ValueError(
            f"Cannot read the dimension {word!r} in [{text}]. Write a name, a number, a formula such as "
            "h*d, hq+2*hk or d//128, or ... for the leading ones."
        )
    return tuple(map(Dim, words))


def names_of(all_dims: Iterable[Dims | None]) -> list[str]:
    return list(dict.fromkeys(name for dims in all_dims for dim in dims or () for name in dim.names))


def literals_of(all_dims: Iterable[Dims]) -> list[str]:
    """The dimensions that are written as numbers."""
    return list(dict.fromkeys(dim.text for dims in all_dims for dim in dims if not dim.names))


def open_names(all_dims: Sequence[Dims | None], known: Collection[str] = ()) -> list[str]:
    """Those whose sizes do not follow from the shapes and the `known` ones."""
    unknown = [name for name in names_of(all_dims) if name not in known]
    for dim in (dim for dims in all_dims for dim in dims or ()):
        if len(found := set(dim.names) & set(unknown)) == 1:
            return open_names(all_dims, {*known, *found})
    return unknown


def spelled(dims: Dims) -> str:
    return ", ".join(map(str, dims))


def plain_sizes(sizes: Sizes) -> dict[str, int]:
    return {name: size[0] for name, size in sizes.items() if name != LEADING}


def shape_of(dims: Dims, sizes: Sizes) -> Shape:
    """Raises KeyError for a name that has no size."""
    plain = plain_sizes(sizes)
    return tuple(n for dim in dims for n in (sizes[LEADING] if dim.text == LEADING else [dim.size(plain)]))


def split(dims: Dims, shape: Shape) -> list[Shape] | None:
    """The part of the shape that each dimension stands for. None if the rank does not fit."""
    if dims[:1] != (Dim(LEADING),):
        return [(size,) for size in shape] if len(shape) == len(dims) else None
    leading = len(shape) - len(dims) + 1
    return [shape[:leading], *((size,) for size in shape[leading:])] if leading >= 0 else None


class _Shown(NamedTuple):
    dim: Dim
    part: Shape
    misfit: str  # how an error starts


def sizes_of(
    arrays: Iterable[tuple[str, Dims, Shape]], given: Sizes | None = None, listed: Listed | None = None
) -> dict[str, Shape]:
    """From each array's name, dimensions and shape. Raises ValueError if they disagree.

    A name that neither they nor `given` settle has the largest of its `listed` sizes that fits.
    """
    shown = []
    for name, dims, shape in arrays:
        misfit = f"{name} has the dimensions {spelled(dims)}, but the shape is {shape}"
        if (parts := split(dims, shape)) is None:
            raise ValueError(f"{misfit}.")
        shown += [_Shown(dim, part, misfit) for dim, part in zip(dims, parts, strict=True)]
    # A quotient tells a size only roughly.
    return _solved(sorted(shown, key=lambda each: "//" in each.dim.text), dict(given or {}), listed or {})


def _solved(shown: Sequence[_Shown], sizes: dict[str, Shape], listed: Listed) -> dict[str, Shape]:
    for dim, part, misfit in shown:
        unknown = [name for name in dim.names if name not in sizes]
        if unknown == [dim.text]:
            sizes[dim.text] = part
            return _solved(shown, sizes, listed)
        if len(unknown) == 1 and (size := _root(dim, unknown[0], sizes, part[0])) is not None:
            if shape_of((dim,), sizes := sizes | {unknown[0]: (size,)}) != part:
                others = [name for name in dim.names if name != unknown[0]]
                where = f" where {_told(others, sizes)}" if others else ""
                raise ValueError(f"{misfit}: {dim} cannot be {part[0]}{where}.")
            return _solved(shown, sizes, listed)
        if not unknown and shape_of((dim,), sizes) != part:
            cause = f", and {_told(dim.names, sizes)}" if dim.names else f": {dim} cannot be {part[0]}"
            raise ValueError(f"{misfit}{cause}.")
    if not (unsettled := [(name, x) for x in shown for name in x.dim.names if name not in sizes]):
        return sizes
    name, place = next((each for each in unsettled if each[0] in listed), unsettled[0])
    if name not in listed and len(set(place.dim.names) - sizes.keys()) > 1:
        raise ValueError(f"{place.misfit}, which leaves {name} open. Give it in `params`.")
    *smaller, largest = listed.get(name, [0])  # any size fits beside a factor of 0
    try:
        return _solved(shown, sizes | {name: (largest,)}, listed)
    except ValueError:
        if not smaller:
            raise
    return _solved(shown, sizes, {**listed, name: smaller})


def _root(dim: Dim, name: str, sizes: Sizes, target: int) -> int | None:
    """The least size of `name` at which the dimension reaches the target. None if it makes no difference."""
    plain = plain_sizes(sizes)

    def at(size: int) -> int:
        return dim.size(plain | {name: size})

    sign = at(ANY_SIZE[-1]) - at(0)
    return bisect_left(ANY_SIZE, 0, key=lambda size: sign * (at(size) - target)) if sign else None


def _told(names: Iterable[str], sizes: Sizes) -> str:
    return " and ".join(f"{name} is {'x'.join(map(str, sizes[name])) or '()'}" for name in names)
