"""A program that runs in PyTorch's own memory, on its current stream."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import torch

from labkit import dtypes
from labkit.api.pytorch.variant import Forward, TensorSpec, Variant, forward_of
from labkit.backends import get_backend
from labkit.compiler.resizing import Sizes
from labkit.layout import Layout, dense_strides
from labkit.trace.nodes import Traced

# As in Inductor's own code: they take a third of the time of torch.empty.
_empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_address = torch.Tensor.data_ptr

Run = Callable[[Sequence[Any], list[Any]], Sequence[torch.Tensor]]


def _contiguous(roots: Sequence[Traced]) -> list[Layout]:
    return [Layout(dtypes.promote(x.dtype), x.shape, dense_strides(x.shape)) for x in roots]


class Kernels:
    """Nothing is compiled until it is bound."""

    def __init__(
        self, variant: Variant, layouts: Sequence[Layout], numbers: Sequence[Any], device: torch.device
    ) -> None:
        self.variant, self._index = variant, device.index if device.type == "cuda" else None
        backend = get_backend("host" if self._index is None else "cuda")
        operands = variant.inputs(layouts, numbers)
        self.program = variant.op._plan(operands, variant.params, backend, self._index, _contiguous)
        self.holds = self.program.holds
        self._dtypes = [getattr(torch, layout.dtype.name) for layout in self.program.layouts]
        self._specs = [TensorSpec(getattr(torch, x.dtype.name), x.shape, device) for x in layouts]
        self._numbers = numbers

    @cached_property
    def forward(self) -> Forward:
        return forward_of(*self.program.graph, self._specs, self._numbers, self.holds)

    @cached_property
    def _launchers(self) -> list[Any]:
        return self.program.stream_launchers()

    def bound(self, sizes: Sizes) -> Run:
        """A function of the inputs, and of a list with each tensor's address and each number."""
        program, index = self.program, self._index
        buffers = [
            (shape, dense_strides(shape), dtype)
            for shape, dtype in zip(sizes.shapes, self._dtypes, strict=True)
        ]
        stages = list(zip(self._launchers, sizes.launches, strict=True))
        empty = _empty_on_host if index is None else _empty_on_gpu
        outputs, has_bounds = program.outputs, program.bounds

        def run(inputs: Sequence[Any], values: list[Any]) -> Sequence[torch.Tensor]:
            if index is not None and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return run(inputs, values)
            if has_bounds:
                program.require_indices(inputs)
            made = list(starmap(empty, buffers))
            known = [*values, *map(_address, made)]
            stream = 0 if index is None else torch._C._cuda_getCurrentRawStream(index)
            for (launch, arguments), (grid, constants) in stages:
                launch(arguments(known), constants, grid, stream)
            return made if len(made) == 1 else [made[number] for number in outputs]

        return run
