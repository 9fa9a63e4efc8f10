"""Shapes, dtypes, names and values as people type them. See docs/reference/command-line.md."""

import itertools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

from labkit import dtypes, limits
from labkit.cases.brackets import Operands, read_items
from labkit.layout import Shape

ShapesLike: TypeAlias = int | str | Iterable["ShapesLike"]  # see docs/reference/command-line.md

_SIZE = re.compile(
    r"(?P<number>(0|[1-9]\d{0,19})(\.\d{1,20})?(e\+?\d{1,2})?)"
    r"(\^(?P<exponent>\d{1,2})|(?P<unit>[kmg])i?)?(?P<offset>[+-]\d{1,19})?"
)
_UNITS = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30}
_GROUPED_DIGITS = re.compile(r"(?<![\w^.])\d{1,3}([,.' \N{NBSP}\N{NARROW NO-BREAK SPACE}]\d{3})+(?![\w^.])")
_NAME_WITH_NUMBERS = re.compile(r"""['"]?\b(\w{1,40}:\d+(,\d+)*)['"]?""")  # a layout such as permuted:0,2,1
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def parse_value(value: object) -> Any:
    """Read a notebook parameter that arrived as text, as papermill passes `false` or `[1, 2]`.

    The text is parsed, and never evaluated. `labkit run` applies `lk.parse` itself, except to shapes and to
    parameters whose default is a string. It turns a shape in parentheses into a tuple if the default is one.

    Args:
        value: The parameter. A value that is not text is returned unchanged, and so is text in none of the
            forms below.

    Forms:
        | Text | Value |
        |---|---|
        | `false`, `TRUE`, `none` | `False`, `True`, `None` |
        | `1e-3`, `-inf`, `2^20` | A number |
        | `10,1000`, `[10, 1000]` | A list |
        | `(16, 16)` | A tuple |
        | `depth=10,1000 dtype=f16`, `{depth: [10, 1000]}` | A dict, as `params` takes |
    """
    if isinstance(value, Mapping):
        return {name: parse_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [parse_value(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.match(r"[A-Za-z_]\w*\s*=", text):
        _, *pieces = re.split(r"(?:^|[\s,;])([A-Za-z_]\w*)\s*=", text)
        return parse_value({n: v.strip(" ,;") for n, v in zip(pieces[::2], pieces[1::2], strict=True)})
    if text.startswith(("[", "(", "{")):
        try:
            items = read_items(text)
        except ValueError as error:
            raise ValueError(f"Cannot read {_shown(value)}: {error}") from None
        return parse_value(items[0]) if len(items) == 1 else value
    if "," not in text:
        return _word(value)
    numbers = [_word(word) for word in text.split(",")]
    if not all(isinstance(number, Real) for number in numbers):
        return value
    if re.search(r",0\d|^[+-]?0,\d+$", text):
        raise ValueError(
            f"{_shown(value)} may be one number or a list. "
            "Write a number as 1000 or 0.5, and a list in brackets."
        )
    return numbers


def parse_names(value: str | Iterable[object]) -> list[str]:
    """Read a notebook parameter as a list of names, without repeats.

    Args:
        value: Text such as `"add, less"` or `"['add', 'less']"`, or a list of such text.
    """
    items = read_items(_NAME_WITH_NUMBERS.sub(r"'\1'", value)) if isinstance(value, str) else _as_list(value)
    names: list[str] = []
    for item in items:
        if not isinstance(item, str | list | tuple):
            raise ValueError(f"Expected a name, not {_shown(item)}.")
        names += [item] if isinstance(value, str) and isinstance(item, str) else parse_names(item)
    return list(dict.fromkeys(names))


def parse_dtypes(value: Any) -> list[tuple[dtypes.DType, ...]]:
    """Entries of one dtype for all operands ("f16") or one for each ("f16; f32"). "all" lacks fp8."""
    try:
        items = _unwrap(read_items(value)) if isinstance(value, str) else _as_list(value)
    except ValueError as error:
        raise ValueError(f"Cannot read the dtypes {_shown(value)}: {error}") from None
    entries: list[tuple[dtypes.DType, ...]] = []
    for item in items:
        if isinstance(item, list | tuple):
            entries.append(tuple(dtypes.as_dtype(operand) for operand in item))
        elif isinstance(item, str) and not isinstance(value, str):
            entries += parse_dtypes(item)
        elif isinstance(item, str) and item.lower() == "all":
            entries += [(dtype,) for dtype in dtypes.ALL_BUT_FP8]
        else:
            entries.append((dtypes.as_dtype(item),))
    if not entries or not all(entries):
        raise ValueError(f"{_shown(value)} names no dtype. Write, for example, 'f16, f32'.")
    return list(dict.fromkeys(entries))


def parse_shapes(value: Any) -> list[tuple[Shape, ...]]:
    """Entries of one shape for all operands ("4096x4096") or one for each ("4096x4096; 4096")."""
    try:
        entries = _shapes_in_text(value) if isinstance(value, str) else _shapes_in(value)
        if not entries:
            raise ValueError("there is none. Write, for example, '4096x4096, 2^20'.")
    except ValueError as error:
        raise ValueError(f"Cannot read the shapes {_shown(value)}: {error}") from None
    return list(dict.fromkeys(entries))


def _shapes_in_text(text: str) -> list[tuple[Shape, ...]]:
    text = re.sub(r"torch\.size\((\[[^]()]*])\)", r"\1", _tidy(text))
    text = "".join(piece.strip() for piece in re.split(r"(x|\^|\.\.|[+*-])", text))
    if grouped := _GROUPED_DIGITS.fullmatch(text):
        groups = re.findall(r"\d+", grouped[0])
        if "." in text or any(int(group).bit_count() != 1 for group in groups):
            raise ValueError(
                f"this may be one size or several. Write {''.join(groups)}, or put ', ' between sizes."
            )
    items = read_items(text)
    if len(items) != 1:
        return _shapes_in(items)
    item = items[0]
    if isinstance(item, list) and item and all(isinstance(word, str) and word.isdigit() for word in item):
        return _entries(item)  # as JSON and PyTorch print a shape
    return _entries(item) if isinstance(item, str) else _shapes_in(item)


def _shapes_in(value: Any) -> list[tuple[Shape, ...]]:
    if isinstance(value, tuple):
        return _entries(value)
    items = _as_list(value)
    if all(re.fullmatch(r"\d+", str(item)) for item in items) and len(set(items)) < len(items):
        return _entries(items)  # nobody lists a size twice, so [4096, 4096] is one shape
    entries: list[tuple[Shape, ...]] = []
    for item in items:
        entries += _shapes_in_text(item) if isinstance(item, str) else _entries(item)
        limits.require_within(len(entries), limits.CASES, "shapes")
    return entries


def _entries(item: Any) -> list[tuple[Shape, ...]]:
    """One entry, or several where it holds a range."""
    names_operands = isinstance(item, Operands) or (
        isinstance(item, list | tuple)
        and any(isinstance(part, list | tuple) or "x" in _tidy(part) for part in item)
    )
    return _product(map(_shapes, item if names_operands else [item]))


def _shapes(item: Any) -> list[Shape]:
    dimensions = item if isinstance(item, list | tuple) else _tidy(item).split("x")
    limits.require_within(len(dimensions), limits.RANK, "dimensions")
    return _product([_sizes(_tidy(dimension)) for dimension in dimensions])


def _sizes(word: str) -> list[int]:
    """A size, or a range that holds both its ends: by tens between powers of ten, else doubling."""
    if ".." not in word:
        return [_size(word)]
    first, last = (_size(end) for end in word.split("..", maxsplit=1))
    if not 0 < first <= last:
        raise ValueError(f"the range {word} must rise from 1 or more, as 2^10..2^28 does.")
    factor = 10 if re.fullmatch("10*,10*", f"{first},{last}") else 2
    sizes = [first]
    while sizes[-1] < last:
        sizes.append(min(sizes[-1] * factor, last))
    return sizes


def _size(word: str) -> int:
    if "*" in word:
        raise ValueError(f"{word} may be a product or a shape. Write the product out, or use 'x'.")
    match = _SIZE.fullmatch(word.replace("_", ""))
    if not match:
        raise ValueError(f"{_shown(word)} is not a size such as 4096, 2^24, 1e6 or 16M.")
    size = Fraction(match["number"]) ** int(match["exponent"] or 1) * _UNITS[match["unit"]]
    size += int(match["offset"] or 0)
    if size.denominator != 1 or not 0 <= size <= limits.SIZE:
        raise ValueError(f"{word} is not a whole number from 0 to {limits.SIZE:,}.")
    return int(size)


def _word(word: str) -> Any:
    text = _tidy(word).replace("\N{MINUS SIGN}", "-")
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for number in (int, float, _size):
        with suppress(ValueError):
            return number(text)
    return word


def _tidy(word: Any) -> str:
    return str(word).strip().lower().replace("**", "^").replace("×", "x")


def _product(choices: Iterable[list[Any]]) -> list[tuple[Any, ...]]:
    held, count = [], 1
    for each in choices:
        held.append(each)
        count *= len(each)
        limits.require_within(count, limits.CASES, "shapes")
    return list(itertools.product(*held))


def _as_list(value: Any) -> list[Any]:
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return limits.listed(value, "entries") if is_list else [value]


def _unwrap(items: list[Any]) -> list[Any]:
    """Brackets around a whole list are optional."""
    return list(items[0]) if len(items) == 1 and type(items[0]) in (list, tuple) else items


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


# The public names.
parse = parse_value
names = parse_names
