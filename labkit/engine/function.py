"""What a kernel computes for each element: steps over its operands."""

from typing import NamedTuple

from labkit.dtypes import DType, c_type


class KernelInput(NamedTuple):
    kind: str  # array, scalar or coordinate
    c_type: str
    label: str


class StepArgument(NamedTuple):
    name: str
    value: int  # counts the operands, then the steps
    c_types: tuple[str, ...]  # converted to each in turn

    def converted(self, text: str) -> str:
        for target in self.c_types:
            text = f"convert<{target}>({text})"
        return text


class Step(NamedTuple):
    label: str
    expression: str
    arguments: tuple[StepArgument, ...]
    compute: str  # `T` in the expression
    stored: str  # `Stored` in the expression
    dtype: DType
    header: str = ""  # C++ that the expression needs
    reduces: bool = False  # then the expression is a type of reduction/reducers.cuh
    arity: int = 1  # of a reduction: the arguments that make one term

    def definition(self, number: int) -> str:
        """The C++ function of one element."""
        result = c_type(self.dtype)
        parameters = ", ".join(f"const {argument.c_types[-1]} {argument.name}" for argument in self.arguments)
        label = self.label.encode("ascii", "replace").decode().replace("\\", "/").replace('"', "'")
        return (
            f"LK_INLINE {result} step{number}({parameters}) {{\n"
            f"  using T [[maybe_unused]] = {self.compute};\n"
            f"  using Stored [[maybe_unused]] = {self.stored};\n"
            f"  return convert<{result}>((\n"
            f'#line 1 "{" ".join(label.split())}"\n'
            f"    {self.expression}\n"
            f"  ));\n}}"
        )


class Function(NamedTuple):
    operands: tuple[KernelInput, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # values
