"""An elementwise op's C++ expression and dtype rule, and the step that applying it adds to a graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any

from labkit import dtypes
from labkit.dtypes import DType
from labkit.graph.nodes import Traced
from labkit.graph.signature import ARITHMETIC, PROMOTED, Input
from labkit.layout import Shape, broadcast

# Set while `fuse(wide=True)` traces its function.
keep_wide: ContextVar[bool] = ContextVar("keep_wide", default=False)


@dataclass(frozen=True)
class Formula:
    name: str
    expression: str
    inputs: tuple[Input, ...]
    dtypes: tuple[DType, ...]
    promote: Callable[[DType], DType] | None = None
    out_dtype: Callable[[DType], DType] | DType | None = None
    header: str = ""

    def __call__(self, *operands: Traced, axis: int | None = None, dtype: Any = None) -> "Applied":
        for spec, operand in zip(self.inputs, operands, strict=True):
            check_role(self.name, spec, operand)
        if axis is not None:
            operands = tuple(
                x.expanded(axes, max(y.ndim for y in operands))
                for x, axes in zip(operands, aligned_axes([x.shape for x in operands], axis), strict=True)
            )
        given = None if dtype is None else dtypes.as_dtype(dtype)
        promoted = self._promoted(operands, given)
        result = self.out_dtype(promoted) if callable(self.out_dtype) else self.out_dtype
        result = next(dtypes.as_dtype(each) for each in (given, result, promoted) if each is not None)
        shape = broadcast(
            *(x.shape for x, spec in zip(operands, self.inputs, strict=True) if spec.role != "fill")
        )
        return Applied(result, shape, self, operands, promoted, keep_wide.get(), not keep_wide.get())

    def _promoted(self, operands: Sequence[Traced], given: DType | None) -> DType:
        pairs = list(zip(operands, self.inputs, strict=True))
        meeting = [
            x.dtype for x, spec in pairs if spec.role in PROMOTED and (given is None or spec.role != "like")
        ]
        fills = [x.dtype for x, spec in pairs if spec.role == "fill"]
        if not meeting and given is not None:
            promoted = given
        else:
            promoted = dtypes.promote(*(meeting or fills or [x.dtype for x in operands]))
        promoted = dtypes.as_dtype(self.promote(promoted)) if self.promote else promoted
        if promoted not in self.dtypes:
            raise TypeError(
                f"{self.name} does not take {promoted}. Cast to one of: {dtypes.names(self.dtypes)}."
            )
        return promoted

    @property
    def computes(self) -> bool:
        """Whether it does arithmetic, rather than only pass values on."""
        return any(spec.role in ARITHMETIC for spec in self.inputs)


@dataclass(eq=False, repr=False)
class Applied(Traced):
    dtype: DType
    formula: Formula
    operands: tuple[Traced, ...]
    promoted: DType
    wide: bool  # 16-bit floats are computed as if they were float32
    rounds: bool  # the result is stored in `dtype`, even if that is a 16-bit float

    def __post_init__(self) -> None:
        self._follow(*self.operands)


def check_role(op_name: str, spec: Input, operand: Traced) -> None:
    name = getattr(operand.dtype, "__name__", operand.dtype)
    if spec.role == "mask" and operand.kind not in "biu":
        raise TypeError(
            f"{op_name}: {spec.name} must be bool or an integer dtype, not {name}. Compare it with 0."
        )
    if spec.role == "index" and operand.kind not in "iu":
        raise TypeError(
            f"{op_name}: {spec.name} must have an integer dtype, not {name}. Cast it with astype."
        )
    if spec.role == "fill" and prod(operand.shape) != 1:
        raise ValueError(
            f"{op_name}: {spec.name} must be one number, but has shape {operand.shape}. Use lk.where."
        )


def aligned_axes(shapes: Sequence[Shape], axis: int) -> list[range]:
    """Where each operand's dimensions lie if the shorter one's start at `axis`."""
    rank, shortest = max(map(len, shapes)), min(map(len, shapes))
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer or None, not {axis!r}.")
    start = rank - shortest if axis == -1 else axis
    if not 0 <= start <= rank - shortest:
        raise ValueError(
            f"axis={axis} does not fit the shapes {' and '.join(map(str, shapes))}: "
            f"the shorter one can start from axis 0 to {rank - shortest}."
        )
    return [range(rank) if len(shape) == rank else range(start, start + shortest) for shape in shapes]


def aligned(operands: Sequence[Any], axis: int | None) -> list[Any]:
    """Any library's arrays, with `axis` turned into NumPy's own alignment. Numbers stay as they are."""
    if axis is None:
        return list(operands)
    shapes = [getattr(x, "shape", ()) for x in operands]
    rank, placed = max(map(len, shapes)), zip(operands, aligned_axes(shapes, axis), strict=True)
    return [x[(..., *[None] * (rank - axes.stop))] if getattr(x, "ndim", 0) else x for x, axes in placed]
