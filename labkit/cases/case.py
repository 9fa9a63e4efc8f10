"""Case: a seeded recipe for one call's arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from math import prod
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes
from labkit.backends import is_array
from labkit.cases.hard_rows import FAMILIES, hard_rows
from labkit.cases.layouts import place
from labkit.cases.own_data import OwnData, copy_of, layout_name
from labkit.dtypes import DType
from labkit.errors import unknown_name
from labkit.frameworks import as_own
from labkit.layout import VECTOR_BYTES, Layout, Shape

VALUES = ("plain", "signed", "wide", "special")
IN_PLACE = "in:"  # starts an `out` that names, for each output, the input that it overwrites
_ARRAY = re.compile(r"(\w+)\[([\dx]*)\]\s*(\S*)")
_TYPED_SCALAR = re.compile(r"(\w+)\((.*)\)")


class Tag(Flag):
    """How `check` treats a case that it has made."""

    NONE = 0
    OPTIONAL = auto()  # not every op takes such a call, and one that is refused is dropped
    EXTREME = auto()  # past what a reference may be written for. If that raises, the case is skipped
    ONE_CALL = auto()  # its paths are those of other cases, so a second call would add nothing
    EACH_AXIS = auto()  # it is repeated at each of the contract's `axes`
    IRREGULAR = auto()  # its operands differ in shape, strides or type
    TILED = auto()  # several dimensions are past a tile
    MIXED_DTYPES = auto()
    IN_PLACE = auto()  # only for an impl that says that it can
    HUGE = auto()  # only on request
    GUESSED = auto()  # labkit chose a parameter's value, so an impl gets it only if it plainly has that one
    MAY_MASK_ALL = auto()  # its -inf may mask a whole row, or be a factor. It is then dropped
    MAY_SATURATE = auto()  # it has +inf, and is dropped unless all the results are finite
    EXAMPLE = auto()  # at the shapes of the op's examples, however large
    COSTLY = auto()  # the reference would take too long, so it is skipped and counted


class Kind(NamedTuple):
    """Of an entry in kinds.py."""

    name: str = ""
    tags: Tag = Tag.NONE
    hint: str = ""


class ArraySpec(NamedTuple):
    dtype: DType
    shape: Shape
    layout: str = "dense"

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f" {self.layout}"
        return f"{self.dtype}[{'x'.join(map(str, self.shape))}]{layout}"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def as_layout(self) -> Layout:
        _, offset, strides = place(self.shape, self.layout)
        return Layout(self.dtype, self.shape, strides, offset * self.dtype.itemsize % VECTOR_BYTES)


@dataclass(frozen=True, repr=False)
class Case:
    """The description of one call, for the `cases=` of `lk.check` and `lk.sweep`.

    Args:
        operands: Each array's dtype, shape and optional layout, or a number, separated by semicolons, as in
            `"float16[8x1024] transposed; bool[1024]; -1e4"`. The layouts are `dense`, `offset`, `strided`,
            `reversed`, `transposed`, `permuted` and `cropped`, as `lk.sweep` describes them. For a broadcast,
            write out the shapes.
        params: The op's other arguments, as in `{"axis": 0}`.
        op: A built-in's name, for a sweep whose cases have different ops.
        out: The layout of the output that an impl gets. `"in:x"` makes the input `x` the output.
        values: `"plain"` (positive, near 1), `"signed"`, `"wide"` (any magnitude), `"special"` (zeros,
            subnormals, infinities, NaN and the like), `"whole range"` (any integers, and normal floats), or a
            kind of hard rows from docs/method/checking.md, such as `"masked"` or `"around 0.5, 6"`.
        seed: The seed of the random values.
        name: A label for reports. It does not affect a verdict.
        suite: The heading under which a report shows the case.

    Attributes:
        text: The operands, as text.
        key: Text that identifies the case, and is the same in every run.
        arrays: The `dtype`, `shape` and `layout` of each array operand.
        data: The arrays of a case from `lk.Case.of`.
        kind: What a case that `lk.check` generated is meant to test.
    """

    operands: Sequence[Any]  # that text, or ArraySpecs and numbers
    params: Mapping[str, Any] = field(default_factory=dict)
    op: str = ""
    out: str = "dense"
    values: str = "plain"
    seed: int = 0
    name: str = ""
    suite: str = ""
    data: OwnData | None = field(default=None, kw_only=True)
    kind: Kind = field(default=Kind(), kw_only=True, compare=False)

    @classmethod
    def of(cls, *operands: object, **params: object) -> "Case":
        """Make a case from your own data, as in `lk.Case.of(x, weight, eps=1e-6)`.

        labkit copies the arrays, and keeps their strides and alignment. A sweep also calls each impl once
        with the floats shifted by one position, to detect a cached result.

        Args:
            *operands: Arrays, tensors and numbers.
            **params: The op's other arguments.
        """
        given = [as_own(x) for x in operands]
        for x in given:
            if not is_array(x) and not isinstance(x, int | float | complex | np.generic):
                raise TypeError(f"Case.of takes arrays, tensors and numbers, not {type(x).__name__}.")
        specs = [
            ArraySpec(dtypes.as_dtype(x.dtype), x.shape, layout_name(x)) if is_array(x) else x for x in given
        ]
        return cls(specs, params, values="own", data=copy_of(list(filter(is_array, given))))

    def __post_init__(self) -> None:
        given = self.operands
        operands = tuple(map(_parse_operand, given.split(";")) if isinstance(given, str) else given)
        object.__setattr__(self, "operands", operands)
        params = {
            name: value.name if isinstance(value, np.dtype) else value for name, value in self.params.items()
        }
        # So that one call has one key. A PyTorch function takes only its own dtypes.
        if dtypes.names_a_dtype(dtype := params.get("dtype")) and type(dtype).__module__ != "torch":
            params["dtype"] = dtypes.as_dtype(params["dtype"]).name
        object.__setattr__(self, "params", params)
        if self.data and self.values != "own":
            raise ValueError(f"A case that is made of your own arrays cannot have {self.values} values.")
        if not (self.data or self.values in (*VALUES, "whole range") or hard_rows(str(self.values))):
            raise unknown_name("kind of values", self.values, [*VALUES, "whole range", *FAMILIES])
        for array in self.arrays:
            place(array.shape, array.layout)

    @property
    def arrays(self) -> list[ArraySpec]:
        return [operand for operand in self.operands if isinstance(operand, ArraySpec)]

    @property
    def layouts(self) -> list[Any]:
        """Its operands, as a contract's `infer` takes them."""
        return [x.as_layout() if isinstance(x, ArraySpec) else x for x in self.operands]

    def has(self, tag: Tag) -> bool:
        return tag in self.kind.tags

    @property
    def text(self) -> str:
        return "; ".join(
            f"{x.dtype}({x.item()})" if isinstance(x, np.generic) else str(x) for x in self.operands
        )

    @property
    def params_text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.params.items())

    @property
    def key(self) -> str:
        """Names the case, the same in every run."""
        out = "" if self.out == "dense" else f"out={self.out}"
        values = "" if self.values == "plain" else f"({self.values} values)"
        if self.data:
            values = f"(own values {self.data.digest})"
        elif hard_rows(self.values):
            values = f"({self.values})"
        return " ".join(filter(None, [self.op, self.text, self.params_text, out, values]))

    def __repr__(self) -> str:
        if self.data:
            return f"<Case {self.key}>"
        default = Case(())
        changed = [
            f.name
            for f in fields(self)[1:]
            if f.compare and getattr(self, f.name) != getattr(default, f.name)
        ]
        return (
            f"Case({', '.join([repr(self.text), *(f'{name}={getattr(self, name)!r}' for name in changed)])})"
        )


def _parse_operand(text: str) -> Any:
    text = text.strip()
    if match := _ARRAY.fullmatch(text):
        shape = tuple(int(n) for n in match[2].split("x") if n)
        return ArraySpec(dtypes.as_dtype(match[1]), shape, match[3] or "dense")
    if match := _TYPED_SCALAR.fullmatch(text):
        return dtypes.as_dtype(match[1]).type(_parse_operand(match[2]))
    if text in ("True", "False"):
        return text == "True"
    for kind in (int, float, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    raise ValueError(
        f"Cannot read the operand {text!r}. Write it like 'float16[8x1024] transposed', or a number."
    )


def with_data(case: Case, arrays: Sequence[Any]) -> list[Any]:
    """The case's operands, with `arrays` in the place of their specs."""
    given = iter(arrays)
    return [next(given) if isinstance(operand, ArraySpec) else operand for operand in case.operands]
