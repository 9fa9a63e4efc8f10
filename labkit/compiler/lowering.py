"""A traced graph to the engine's function, and to the recipe for its launch arguments."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit import dtypes, scalars
from labkit.compiler.frame import Stored, resolved, significant
from labkit.dtypes import BOOL, DType, c_type
from labkit.engine import function as engine
from labkit.layout import Layout, Shape
from labkit.trace.formula import Applied, Computed, stored_dtype, widened
from labkit.trace.nodes import Argument, Expanded, Pointer, Positions, Scalar, Traced, without_new_axes
from labkit.trace.views import held_dtype

MOST_ARGUMENTS = 128

# From a call's values (an address for an array, the number for a scalar) to one launch argument.
Getter = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Place:
    """An array, or a part of one, as a kernel reads or writes it."""

    position: int  # among the op's inputs, and then its buffers
    layout: Layout
    offset: int = 0  # in bytes

    @property
    def start(self) -> tuple[int, int]:
        return self.position, self.offset

    def __call__(self, values: Sequence[Any]) -> int:
        """As a Getter, its address."""
        return values[self.position] + self.offset


@dataclass(frozen=True)
class Constant:
    """The Getter of a number that is the same in every call."""

    packed: bytes

    def __call__(self, values: Sequence[Any]) -> bytes:
        return self.packed


def fill_getter(scalar: Scalar, dtype: DType) -> Getter:
    return _getter(scalar, dtype, scalars.convert_fill)


def _getter(scalar: Scalar, dtype: DType, convert: Callable[[Any, DType], Any]) -> Getter:
    evaluate = scalar.evaluate

    def carefully(values: Sequence[Any]) -> bytes:
        return scalars.to_bytes(convert(evaluate(values), dtype), dtype)

    if not (pack := scalars.direct_packer(scalar.dtype, dtype)):
        return carefully

    def quickly(values: Sequence[Any]) -> bytes:
        try:
            return pack(evaluate(values))
        except (OverflowError, struct.error):
            return carefully(values)

    return quickly


class Lowering:
    """Walks graphs that are broadcast to `shape`, as far as what earlier stages have stored."""

    def __init__(self, shape: Shape, names: Sequence[str], stored: Stored) -> None:
        self.shape, self._names, self._stored = shape, names, stored
        self.layouts: list[Layout] = []  # of arrays and coordinates, broadcast to the shape
        self.are_coordinates: list[bool] = []
        self.reads: list[Place] = []
        self.gathers: list[Place] = []  # what steps load by themselves, in any order
        self.getters: list[Getter] = []
        self.ordering: list[Layout] = []  # every array that has a say in the result's memory order
        self._operands: list[engine.KernelInput] = []
        self._steps: list[engine.Step] = []
        self._seen: dict[tuple[int, Shape], int] = {}
        self._numbers: dict[object, int] = {}  # of the operands, which several nodes may be

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(x.label for x in self._operands if x.kind != "scalar")

    def number(self, value: int) -> int:
        """What `visit` gave, as the function counts it."""
        return value if value >= 0 else len(self._operands) + ~value

    def function(self, results: Sequence[int]) -> engine.Function:
        """`results` are as `visit` gave them."""
        if len(self.getters) >= MOST_ARGUMENTS:
            raise ValueError(
                f"A kernel takes under {MOST_ARGUMENTS} arrays and scalars. Split the chain in two."
            )
        steps = (
            step._replace(arguments=tuple(a._replace(value=self.number(a.value)) for a in step.arguments))
            for step in self._steps
        )
        return engine.Function(tuple(self._operands), tuple(steps), tuple(map(self.number, results)))

    def visit(self, node: Traced, axes: Shape) -> int:
        """The operand that holds `node`, or the complement of its step. Its dimensions lie at `axes`."""
        node, axes = resolved(node, self._stored), significant(node, axes)
        if isinstance(node, Expanded):
            return self.visit(*next(node.placements(axes)))
        if (id(node), axes) not in self._seen:
            value = self._computed(node, axes) if isinstance(node, Computed) else self._array(node, axes)
            self._seen[id(node), axes] = value
        return self._seen[id(node), axes]

    def _add_step(self, step: engine.Step) -> int:
        """A derivative often repeats a step of the op."""
        if step not in self._steps:
            self._steps.append(step)
        return ~self._steps.index(step)

    def _add(self, key: object, operand: engine.KernelInput, getter: Getter | None) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._operands)
            self._operands.append(operand)
            self.getters += [getter] if getter else []
        return self._numbers[key]

    def _placed(self, layout: Layout, axes: Shape) -> Layout:
        if layout.size == 1:  # a fill value may have more dimensions than the result
            return layout._replace(shape=self.shape, strides=(0,) * len(self.shape))
        return layout.placed(axes, self.shape)

    def _array(self, node: Traced, axes: Shape) -> int:
        dtype = np.dtype(node.dtype)
        if isinstance(node, Positions):
            layout = self._placed(Layout(dtype, node.shape, node.strides), axes)
            place, operand = None, engine.KernelInput("coordinate", c_type(dtype), "positions")
        else:
            assert isinstance(node, Argument)
            layout = self._placed(node.layout, axes)
            place = Place(node.position, layout, node.offset)
            operand = engine.KernelInput("array", c_type(dtype), self._names[node.position])
        if (place or layout) not in self._numbers:
            self.layouts.append(layout)
            self.are_coordinates.append(place is None)
            self.reads += [place] if place else []
            self.ordering += [layout] if place else []
        return self._add(place or layout, operand, place)

    def _pointer(self, name: str, array: Argument) -> engine.StepArgument:
        place = Place(array.position, array.layout, array.offset)
        element = f"Pointer<{c_type(array.layout.dtype)}>"
        self.gathers.append(place)
        value = self._add((element, place), engine.KernelInput("scalar", element, name), place)
        return engine.StepArgument(name, value, (element,))

    def _computed(self, node: Computed, axes: Shape) -> int:
        assert isinstance(node, Applied)
        formula = node.formula
        stored = node.meeting_dtype
        exact_bits = _exact_integer_bits(node)
        compute = widened(stored) if formula.computes else stored
        c_compute = "bool" if compute == BOOL else c_type(compute)
        if exact_bits:
            c_compute = f"int{exact_bits}"
        arguments = []
        for (name, role, *_), (operand, own_axes) in zip(formula.inputs, node.placements(axes), strict=True):
            source = without_new_axes(operand)
            if role == "like":
                if isinstance(array := resolved(operand, self._stored), Argument):
                    self.ordering.append(self._placed(array.layout, own_axes))
                continue
            if isinstance(source, Scalar):
                element, getter = _scalar(source, role, node, stored, exact_bits)
                key = id(source), element, role, stored, node.promoted
                getter = Constant(getter(())) if source.is_constant else getter
                value = self._add(key, engine.KernelInput("scalar", element, name), getter)
            elif isinstance(source, Pointer):
                arguments.append(self._pointer(name, source.array))
                continue
            else:
                value = self.visit(operand, own_axes)
            arguments.append(engine.StepArgument(name, value, _conversions(role, operand, node, c_compute)))
        return self._add_step(
            engine.Step(
                formula.name,
                formula.expression,
                tuple(arguments),
                c_compute,
                c_type(stored),
                stored_dtype(node),
                formula.header,
            )
        )


def _conversions(role: str, operand: Traced, node: Applied, c_compute: str) -> tuple[str, ...]:
    """The C++ types that an operand passes through on its way into the expression."""
    if role in ("mask", "truth"):
        return ("bool",)
    if role == "index":
        return (c_type(held_dtype(operand)),)
    if role == "fill" and c_type(node.promoted) != c_compute:
        return c_type(node.promoted), c_compute
    return (c_compute,)


def _exact_integer_bits(node: Applied) -> int:
    """The width in which integer comparands must meet, or 0 if the promoted dtype does."""
    comparands = [
        x for x, spec in zip(node.operands, node.formula.inputs, strict=True) if spec.role == "comparand"
    ]
    if not comparands or any(x.kind not in "biu" for x in comparands):
        return 0
    if all(x.is_weak for x in comparands):  # two Python ints, clamped, would tie
        return 0
    if node.promoted.kind == "f":  # uint64 with a signed integer
        return 128
    # A GPU compares nothing under 32 bits, and a Python int needs room to lie outside the dtype's range.
    if node.promoted.itemsize < 4:
        return 32
    return 16 * node.promoted.itemsize if any(x.dtype is int for x in comparands) else 0


def _scalar(scalar: Scalar, role: str, node: Applied, stored: DType, exact_bits: int) -> tuple[str, Getter]:
    """A scalar operand's C++ type, and the getter of its bytes."""
    evaluate = scalar.evaluate
    if role in ("fill", "choice"):
        return c_type(node.promoted), fill_getter(scalar, node.promoted)
    if role == "comparand" and exact_bits:

        def clamped(values: Sequence[Any]) -> bytes:
            return scalars.clamped_bytes(int(evaluate(values).real), exact_bits)

        return f"int{exact_bits}", clamped
    by_role = {"mask": BOOL, "truth": BOOL, "index": np.dtype(scalar.dtype), "comparand": node.promoted}
    dtype = by_role.get(role, stored)
    if role == "exponent" and dtypes.kind(dtype) in "iu":
        return c_type(dtype), lambda values: scalars.to_bytes(_whole_exponent(evaluate(values), dtype), dtype)
    return c_type(dtype), _getter(scalar, dtype, scalars.convert)


def _whole_exponent(value: Any, dtype: DType) -> scalars.Number:
    if value < 0:
        raise ValueError(
            f"An integer cannot be raised to the negative power {value}. Cast it to a float first."
        )
    return scalars.convert(value, dtype)
