"""What a kernel computes for each element: steps over its operands."""

from typing import NamedTuple

from labkit.dtypes import DType


class KernelInput(NamedTuple):
    kind: str  # array, scalar or coordinate
    c_type: str
    label: str


class StepArgument(NamedTuple):
    name: str
    value: int  # counts the operands, then the steps
    c_types: tuple[str, ...]  # converted to each in turn


class Step(NamedTuple):
    label: str
    expression: str
    arguments: tuple[StepArgument, ...]
    compute: str  # `T` in the expression
    stored: str  # `Stored` in the expression
    dtype: DType
    header: str = ""  # C++ that the expression needs


class Function(NamedTuple):
    operands: tuple[KernelInput, ...]
    steps: tuple[Step, ...]
