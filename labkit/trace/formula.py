"""An elementwise op's C++ expression and dtype rule, and the step that applying it adds to a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import Shape, aligned_axes, broadcast
from labkit.spec.contract import Output
from labkit.spec.signature import ARITHMETIC, PROMOTED, Operand
from labkit.trace.nodes import Moved, Traced

# From a cotangent and an op's arguments to a gradient for each input, before broadcasting is undone.
Derivative = Callable[..., Any]

# Set while `fuse(wide=True)` traces its function.
keep_wide: ContextVar[bool] = ContextVar("keep_wide", default=False)


@dataclass(frozen=True)
class Formula:
    name: str
    expression: str
    inputs: tuple[Operand, ...]
    dtypes: tuple[DType, ...]
    reference: Callable[..., Any]
    tolerance: Output
    promote: Callable[[DType], Any] | None = None
    out_dtype: Callable[[DType], Any] | DType | None = None
    header: str = ""
    derivative: Derivative | None = None

    def __call__(self, *operands: Traced, axis: int | None = None, dtype: Any = None) -> "Applied":
        for spec, operand in zip(self.inputs, operands, strict=True):
            check_role(self.name, spec, operand)
        if axis is not None:
            rank = max(x.ndim for x in operands)
            placed = zip(operands, aligned_axes([x.shape for x in operands], axis), strict=True)
            operands = tuple(x.expanded(axes, rank) for x, axes in placed)
        given = None if dtype is None else dtypes.as_dtype(dtype)
        promoted = self._promoted(operands, given)
        result = self.out_dtype(promoted) if callable(self.out_dtype) else self.out_dtype
        result = next(dtypes.as_dtype(each) for each in (given, result, promoted) if each is not None)
        shape = broadcast(
            *(x.shape for x, spec in zip(operands, self.inputs, strict=True) if spec.role != "fill")
        )
        is_wide = keep_wide.get()  # a cast to fp8 is there for its rounding, so it is never skipped
        return Applied(result, shape, operands, not is_wide or result in dtypes.FP8, self, promoted, is_wide)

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
        if promoted in dtypes.FP8 and promoted not in self.dtypes:
            raise dtypes.needs_a_cast(f"{self.name} does not take {promoted}")
        promoted = dtypes.as_dtype(self.promote(promoted)) if self.promote else promoted
        if promoted not in self.dtypes:
            for x, spec in pairs:
                if spec.role in PROMOTED and dtypes.INT64 in self.dtypes:
                    x.ask_for("index")
            raise TypeError(
                f"{self.name} does not take {promoted}. Cast to one of: {dtypes.names(self.dtypes)}."
            )
        return promoted

    @property
    def computes(self) -> bool:
        """Whether it does arithmetic, rather than only pass values on."""
        return any(spec.role in ARITHMETIC for spec in self.inputs)


@dataclass(eq=False, repr=False)
class Computed(Traced):
    """A step."""

    dtype: DType
    operands: tuple[Traced, ...]
    rounds: bool  # the result is stored in `dtype`, even if that is a 16-bit float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._follow(*self.operands)

    def made_of(self) -> Sequence[Traced]:
        return self.operands

    def as_rounded(self) -> "Computed":
        return self if self.rounds else replace(self, rounds=True)


def steps_in_order(roots: Sequence[Traced]) -> list[Computed]:
    """Each after its operands."""
    ordered: dict[int, Computed] = {}

    def visit(node: Traced) -> None:
        if isinstance(node, Moved):
            visit(node.source)
        elif isinstance(node, Computed) and id(node) not in ordered:
            for operand in node.operands:
                visit(operand)
            ordered[id(node)] = node

    for root in roots:
        visit(root)
    return list(ordered.values())


def widened(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in dtypes.NARROW_FLOATS else dtype


def stored_dtype(node: Computed) -> DType:
    return node.dtype if node.rounds else widened(node.dtype)


@dataclass(eq=False, repr=False)
class Applied(Computed):
    formula: Formula
    promoted: DType
    wide: bool  # 16-bit floats are computed as if they were float32

    @property
    def meeting_dtype(self) -> DType:
        """In which its operands meet: `Stored` in its expression."""
        return widened(self.promoted) if self.wide and self.promoted not in dtypes.FP8 else self.promoted

    def as_unrounded(self) -> "Applied":
        """In float32, if it is computed so. A store rounds two results in one instruction."""
        is_float32 = (self.wide or self.dtype in dtypes.FP8) and self.meeting_dtype == dtypes.FLOAT32
        is_narrowed = is_float32 and self.rounds and self.dtype in dtypes.NARROW_FLOATS
        return replace(self, rounds=False) if is_narrowed else self

    def made_of(self) -> Sequence[Traced]:
        return [x for x, spec in zip(self.operands, self.formula.inputs, strict=True) if spec.role != "like"]

    def passed_on(self) -> Sequence[Traced]:
        pairs = zip(self.operands, self.formula.inputs, strict=True)
        return [] if self.kind == "b" else [x for x, spec in pairs if spec.role in PROMOTED]

    def placements(self, axes: Shape) -> Iterator[tuple[Traced, Shape]]:
        for operand, spec in zip(self.operands, self.formula.inputs, strict=True):
            yield operand, () if spec.role == "fill" else axes[len(axes) - operand.ndim :]


# Passes a value on, in the dtype that is asked for.
COPY = Formula(
    "astype", "x", (Operand("x", "choice"),), dtypes.ALL, lambda x: x, Output(), derivative=lambda dy, x: dy
)


def check_role(op_name: str, spec: Operand, operand: Traced) -> None:
    dtype = getattr(operand.dtype, "__name__", operand.dtype)
    subject = f"{op_name}: {spec.name}"
    error: Exception
    if spec.role == "mask" and operand.kind not in "biu":
        error = TypeError(f"{subject} must be bool or an integer dtype, not {dtype}. Compare it with 0.")
    elif spec.role == "index" and operand.kind not in "iu":
        error = TypeError(f"{subject} must have an integer dtype, not {dtype}. Cast it with astype.")
    elif spec.role == "fill" and prod(operand.shape) != 1:
        error = ValueError(f"{subject} must be one number, but has shape {operand.shape}. Use lk.where.")
    else:
        return
    operand.ask_for(spec.role)
    raise error
