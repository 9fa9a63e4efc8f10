"""A program that runs in PyTorch's own memory, on its current stream."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from labkit import dtypes
from labkit.api.pytorch.variant import Forward, TensorSpec, Variant, forward_of
from labkit.backends import get_backend
from labkit.compiler.resizing import Sizes
from labkit.layout import Layout, dense_strides
from labkit.trace.nodes import Traced

_empty = torch.empty


def _contiguous(roots: Sequence[Traced]) -> list[Layout]:
    return [Layout(dtypes.promote(x.dtype), x.shape, dense_strides(x.shape)) for x in roots]


class Kernels:
    """Nothing is compiled before the first run."""

    def __init__(
        self, variant: Variant, layouts: Sequence[Layout], numbers: Sequence[Any], device: torch.device
    ) -> None:
        self.variant, self._device, self._index = (
            variant,
            device,
            device.index if device.type == "cuda" else None,
        )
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

    def run(self, sizes: Sizes, inputs: Sequence[Any], values: list[Any]) -> list[torch.Tensor]:
        """`values` has an address for each tensor among the inputs, and each number."""
        program, device = self.program, self._device
        if program.bounds:
            program.require_indices(inputs)
        buffers = [
            _empty(shape, dtype=dtype, device=device)
            for shape, dtype in zip(sizes.shapes, self._dtypes, strict=True)
        ]
        known = values + [buffer.data_ptr() for buffer in buffers]
        stream = 0 if self._index is None else torch._C._cuda_getCurrentRawStream(self._index)
        for (launch, getters), (grid, constants) in zip(self._launchers, sizes.launches, strict=True):
            launch([get(known) for get in getters], constants, grid, stream)
        return buffers if len(buffers) == 1 else [buffers[number] for number in program.outputs]
