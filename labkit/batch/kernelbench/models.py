"""Model and ModelNew as functions of their inputs and weights, at the problem's size and at a smaller one."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from math import prod
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from labkit.api.from_torch.modules import WithWeights, on_stand_ins, require_same_weights, weights_of
from labkit.batch.kernelbench.files import File, flags_of
from labkit.batch.kernelbench.inputs import Inputs, Mode, seeded
from labkit.frameworks.aten import AtenOp, StandIn, is_in_place, is_random, map_tensors, name_of
from labkit.frameworks.flags import WITHOUT_TF32
from labkit.impls.isolation import Stateful
from labkit.layout import Shape

_MOST_WEIGHTS = 300_000  # elements, as every case draws them all. 512 x 512 and some vectors fit
_LEAST_SCALED = 8  # an argument that would become smaller is left alone, as a kernel's size must be
_STATISTICS = ("running_mean", "running_var")


class _Undrawn(Mode):
    """Leaves large random tensors as they were allocated, which takes neither time nor memory."""

    def __torch_dispatch__(self, op: AtenOp, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if is_random(op) and is_in_place(op) and args[0].numel() > _MOST_WEIGHTS:
            return args[0]
        if name_of(op) in ("rand", "randn") and prod(args[0]) > _MOST_WEIGHTS:
            return torch.empty(args[0], dtype=keywords.get("dtype"), device=keywords.get("device"))
        return op(*args, **keywords or {})


def _built(file: File, name: str, arguments: Sequence[Any]) -> nn.Module:
    """From one seed, as KernelBench builds them, so that their random constants agree."""
    kind = file.defined(name)
    own_flags = flags_of(file) if name == "ModelNew" else {}
    with _disable_current_modes(), file.setting_up(own_flags):
        with seeded(0), _Undrawn():
            module = kind(*arguments)
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name} of {file.path.name} must be an nn.Module.")
        held = (x for each in module.modules() for x in (*vars(each).values(), *each._buffers.values()))
        if any(isinstance(x, torch.Tensor) and x.numel() > _MOST_WEIGHTS for x in held):  # no case draws it
            with seeded(0):
                return kind(*arguments)
    return module


def _weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: x for name, x in weights_of(module).items() if not name.endswith(_STATISTICS)}


def _numbers(arguments: Sequence[Any]) -> Iterator[int]:
    for x in arguments:
        yield from _numbers(x) if isinstance(x, list | tuple) else [x] * (type(x) is int)


class Model(WithWeights):
    """The problem's module. It is built for the weights that it gets, and refuses what the problem rules out.

    `scaled` are the constructor's large arguments. The generated cases have them `factor` times smaller.
    """

    def __init__(self, file: File) -> None:
        self.file, self.inputs = file, Inputs(file)
        self.real = _built(file, "Model", self.inputs.arguments())
        self.shapes: list[Shape] = [tuple(x.shape) for x in _weights(self.real).values()]
        self.factor, self.scaled, small = self._smaller()
        super().__init__(small, len(self.inputs.examples), list(_weights(small)))
        # The first axis of a weight that shows by how much.
        pairs = enumerate(zip(self.shapes, _weights(small).values(), strict=True))
        changed = ((i, axis) for i, (own, x) in pairs for axis, n in enumerate(own) if x.shape[axis] != n)
        self._telling = next(changed, None)
        self._by_factor = {1: self._function(self.real), self.factor: self._function(small)}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        factor = self.factor_in(args)
        self._require_shapes(args, factor)
        function = self.at(factor)
        if not isinstance(args[-1], StandIn):
            return function(*args, **keywords)
        with on_stand_ins(function):
            return function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return model_of, (self.file,)

    @property
    def takes_arguments(self) -> bool:
        """Whether its constructor does, though the problem may leave them all at their defaults."""
        constructor = self.real.__init__  # type: ignore[misc]
        is_own = type(self.real).__init__ is not nn.Module.__init__
        return is_own and bool(inspect.signature(constructor).parameters)

    def at(self, factor: int) -> WithWeights:
        if factor not in self._by_factor:  # labkit tries another size, to see how the results grow
            self._by_factor[factor] = self._function(_built(self.file, "Model", self.arguments(factor)))
        return self._by_factor[factor]

    def factor_in(self, args: Sequence[Any]) -> int:
        if self._telling is None:
            return 1
        i, axis = self._telling
        return max(self.shapes[i][axis] // args[self.count + i].shape[axis], 1)

    def arguments(self, factor: int) -> list[Any]:
        return _divided(self.inputs.arguments(), self.scaled, factor)

    def _function(self, module: nn.Module) -> WithWeights:
        return WithWeights(module, self.count, self.weights)

    def _require_shapes(self, args: Sequence[Any], factor: int) -> None:
        if not all(args[i].shape[axis] for i, axis in self.inputs.sizes):
            raise ValueError("A problem has no empty input.")
        for i, axis in self.inputs.fixed:
            n = self.inputs.sizes[i, axis]
            if args[i].shape[axis] != (n // factor if n in self.scaled else n):
                raise ValueError(f"The problem fixes axis {axis} of input {i}.")
        for axes in self.inputs.tied:
            if len({args[i].shape[axis] for i, axis in axes}) > 1:
                raise ValueError(f"The problem gives one size to these inputs and axes: {axes}.")

    def _smaller(self) -> tuple[int, tuple[int, ...], nn.Module]:
        """One factor for all the large arguments, so that those which divide one another still do."""
        arguments, found = self.inputs.arguments(), (1, tuple[int, ...](), self.real)
        for factor in (2**power for power in range(1, 12)):
            if sum(x.numel() for x in _weights(found[2]).values()) <= _MOST_WEIGHTS:
                break
            large = tuple(n for n in _numbers(arguments) if n % factor == 0 and n >= _LEAST_SCALED * factor)
            with suppress(Exception):  # a constructor may raise anything
                small = _built(self.file, "Model", _divided(arguments, large, factor))
                pairs = zip(self.shapes, _weights(small).values(), strict=True)
                if {n / m for own, x in pairs for n, m in zip(own, x.shape, strict=True)} - {1} == {factor}:
                    found = factor, large, small
        return found


def _divided(arguments: list[Any], numbers: Sequence[int], factor: int) -> list[Any]:
    return map_tensors(lambda n: n // factor if n in numbers else n, arguments, int)


class Baseline(Stateful):
    """Model, less its refusals. They take microseconds, by which any solution would seem faster."""

    flags = WITHOUT_TF32

    def __init__(self, model: Model) -> None:
        self._model, self.__signature__ = model, model.__signature__

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._model.at(self._model.factor_in(args))(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Baseline, (self._model,)


class Solution(Stateful):
    """ModelNew, with the arguments of the problem's function."""

    def __init__(self, model: Model, file: File) -> None:
        self._model, self._file, self.__signature__ = model, file, model.__signature__
        self._by_factor: dict[int, WithWeights] = {}
        self._called: set[int] = set()
        self.flags = flags_of(file)
        module = self._function(1).module
        self._has_extension = b"cpp_extension" in file.path.read_bytes()
        require_same_weights("Model", _weights(model.real), module, weights_of(module))
        with suppress(Exception):  # then each smaller case fails with it, and the problem's own may pass
            self._function(model.factor)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        function = self._function(factor := self._model.factor_in(args))
        is_first = factor not in self._called  # which may build an extension
        if not (is_first or self._has_extension):
            return function(*args, **keywords)
        self._called.add(factor)
        with (
            self._file.building() if is_first else nullcontext(),
            _on_default_stream() if self._has_extension and torch.cuda.is_initialized() else nullcontext(),
        ):
            return function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _solution_in_worker, (self._model.file, self._file)

    def _function(self, factor: int) -> WithWeights:
        if factor not in self._by_factor:
            module = _built(self._file, "ModelNew", self._model.arguments(factor))
            self._by_factor[factor] = WithWeights(module, self._model.count, self._model.weights)
        return self._by_factor[factor]


@contextmanager
def _on_default_stream() -> Iterator[None]:
    """KernelBench runs there, so most extensions launch there. On the timer's stream, they would race."""
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The default stream cannot be captured.")
    default.wait_stream(current)
    with torch.cuda.stream(default):
        yield
    current.wait_stream(default)


@cache
def model_of(file: File) -> Model:
    return Model(file)


@cache
def _solution_in_worker(problem: File, solution: File) -> Solution:
    return Solution(model_of(problem), solution)
