"""What a problem's get_inputs says of them: their shapes, the variables that give those, and their values."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.batch.kernelbench.constraints import Constraint
from labkit.batch.kernelbench.files import File, module_of
from labkit.frameworks.aten import AtenOp, name_of, tensors_in
from labkit.layout import Shape

Axis = tuple[int, int]  # an input's position, and the axis of it

# Steps after which an input is still any numbers, and those that give it a structure but no sign.
_PLAIN = {"rand", "randn", "empty", "uniform", "normal", "mul", "div", "clone", "_to_copy"}
_UNSIGNED = _PLAIN | {"triu", "tril", "add", "sub", "diag_embed"}
_CHANGING = threading.RLock()  # a problem's variables, and PyTorch's generator


class Variable(NamedTuple):
    """A whole number among the problem's globals, or in a tuple there."""

    name: str
    place: int | None = None


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would import Dynamo, which takes seconds."""
        return False


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _CHANGING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class _Outline(Mode):
    """Makes tensors with no memory, and notes the ATen ops that each comes of."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: defaultdict[torch.UntypedStorage, set[str]] = defaultdict(set)

    def __torch_dispatch__(self, op: AtenOp, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, name_of(op)
        if "device" in keywords and [] not in [
            x for x in args if isinstance(x, list)
        ]:  # item() needs a value
            keywords = {**keywords, "device": torch.device("meta")}
        result = (torch.ops.aten.empty.memory_format if name in ("rand", "randn") else op)(*args, **keywords)
        given = list(tensors_in(*args, *keywords.values()))
        own = {"shift" if name in ("add", "sub") and len(given) < 2 else name}
        for made in () if op.is_view else tensors_in(result):
            self.steps[made.untyped_storage()] = own.union(*(self.steps[x.untyped_storage()] for x in given))
        return result


class _Signed(Mode):
    def __torch_dispatch__(self, op: AtenOp, types: Any, args: Any = (), keywords: Any = None) -> Any:
        return (torch.ops.aten.randn.default if op is torch.ops.aten.rand.default else op)(
            *args, **keywords or {}
        )


def _called(file: File, function: str, changed: Mapping[Variable, int]) -> list[Any]:
    """While those variables have other values."""
    called, scope = file.defined(function), vars(module_of(file))
    with _CHANGING:
        before = {name: scope[name] for name, _ in changed}
        try:
            for (name, place), n in changed.items():
                old = scope[name]
                scope[name] = n if place is None else (*old[:place], n, *old[place + 1 :])
            result = called()
        finally:
            scope.update(before)
    if not isinstance(result, list | tuple):
        raise TypeError(f"{function} of {file.path.name} must return a list, not {type(result).__name__}.")
    return list(result)


def _variables(file: File) -> Iterator[tuple[Variable, int]]:
    for name, value in list(vars(module_of(file)).items()):
        if type(value) is int:
            yield Variable(name), value
        elif type(value) in (tuple, list):
            yield from ((Variable(name, i), n) for i, n in enumerate(value) if type(n) is int)


def _sizes(inputs: Sequence[Any]) -> dict[Axis, int]:
    tensors = ((i, x) for i, x in enumerate(inputs) if isinstance(x, torch.Tensor))
    return {(i, axis): n for i, x in tensors for axis, n in enumerate(x.shape)}


class Inputs:
    """`examples` have no memory. Each group in `tied` has one size, and the axes in `fixed` do not vary."""

    def __init__(self, file: File) -> None:
        self._file = file
        with seeded(0), _Outline() as outline:
            self.examples = _called(file, "get_inputs", {})
        self.sizes = _sizes(self.examples)
        self._axes: dict[Variable, list[Axis]] = {}
        self.fixed: set[Axis] = set()
        for variable, value in _variables(file):
            with suppress(Exception):  # a problem may insist on its sizes
                self._follow(variable, value)
        self.tied = [axes for axes in self._axes.values() if len(axes) > 1]
        self.values = {
            i: self._drawn(i, steps)
            for i, x in enumerate(self.examples)
            if isinstance(x, torch.Tensor) and x.is_floating_point()
            if not (steps := outline.steps[x.untyped_storage()]) <= _PLAIN
        }
        varied = {axis for axes in self._axes.values() for axis in axes}
        self.fixed |= {axis for axis in self.sizes if axis[0] in self.values and axis not in varied}

    def arguments(self, changed: Mapping[Variable, int] | None = None) -> list[Any]:
        """The constructor's."""
        with seeded(0):
            return _called(self._file, "get_init_inputs", changed or {})

    def _follow(self, variable: Variable, value: int) -> None:
        changed = {variable: 2 * value}
        with seeded(0), _Outline():
            sizes = _sizes(_called(self._file, "get_inputs", changed))
        moved = [axis for axis, n in sizes.items() if n != self.sizes[axis]]
        if axes := [axis for axis in moved if (self.sizes[axis], sizes[axis]) == (value, 2 * value)]:
            self._axes[variable] = axes
        if repr(self.arguments(changed)) != repr(self.arguments()):
            self.fixed.update(moved)

    def _drawn(self, position: int, steps: set[str]) -> "_Drawn":
        axes = {
            variable: next((axis for i, axis in axes if i == position), None)
            for variable, axes in self._axes.items()
        }
        return _Drawn(self._file, position, axes, is_signed=steps <= _UNSIGNED)


@dataclass(eq=False)
class _Drawn:
    """An input to which get_inputs gives a structure, as when it is triangular or its rows add up to 1."""

    file: File
    position: int
    axes: Mapping[Variable, int | None]  # None for one that only sizes other inputs
    is_signed: bool
    constraint: Constraint | None = None
    __name__ = "from_get_inputs"

    def held_to(self, constraint: Constraint) -> "_Drawn":
        return replace(self, constraint=constraint, is_signed=self.is_signed and constraint.kind == "finite")

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        changed = {variable: 2 if axis is None else shape[axis] for variable, axis in self.axes.items()}
        with seeded(int(rng.integers(2**62))), _Signed() if self.is_signed else nullcontext():
            made = _called(self.file, "get_inputs", changed)[self.position]
        drawn = made.double().numpy(force=True)
        if self.constraint:
            self.constraint.require(drawn)
        return drawn
