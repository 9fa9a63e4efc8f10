"""Stages made ready for one kind of call: planned once, then launched with new addresses and scalars."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from labkit.backends.base import Array, Backend
from labkit.backends.launch import POINTER, Launcher
from labkit.graph.nodes import Argument, Traced
from labkit.graph.overlap import Overlap
from labkit.graph.stage import Stage


class Program:
    """`values`, in its methods, has an address for each array input and the number for each scalar."""

    def __init__(
        self,
        stages: list[Stage],
        outputs: list[int],
        inputs: Sequence[Traced],
        backend: Backend,
        device: int | None,
    ) -> None:
        self.stages, self._outputs = stages, outputs
        self.backend, self.device = backend, device
        self._input_count = len(inputs)
        self._bounds = [
            (x.position, domain.size)
            for x in inputs
            if isinstance(x, Argument)
            for domain in x.domains
            if domain.strict
        ]
        self._allocators = [
            backend.allocator(out.shape, out.dtype, None if out.is_dense else out.byte_strides, device)
            for out in (stage.out for stage in stages)
        ]
        last = stages[-1]
        self._is_one_launch = len(stages) == 1 and last.launch is not None and not self._bounds

        # What `Op.__call__` uses in place of `run`, once that has loaded a program of one launch.
        self.launch: Launcher | None = None
        self.allocate, self.address = self._allocators[-1], backend.address
        passes_values_on = [position for position, _ in last.reads] == list(range(len(inputs)))
        self.getters = None if passes_values_on and len(last.getters) == len(inputs) else last.getters

    @cached_property
    def clashes(self) -> Callable[[Sequence[int], int], tuple[int, ...]]:
        """The inputs that share memory with `out`, which only the last stage writes."""
        last = self.stages[-1]
        return Overlap(last.out, [read for read in last.reads if read[0] < self._input_count]).clashes

    @cached_property
    def _launchers(self) -> list[Launcher | None]:
        return [
            self.backend.launcher(stage.launch, _codes(stage), self.device) if stage.launch else None
            for stage in self.stages
        ]

    def buffers(self, out: Array = None) -> list[Array]:
        """An array for each stage to write."""
        earlier = [allocate() for allocate in self._allocators[:-1]]
        return [*earlier, self.allocate() if out is None else out]

    def result(self, buffers: Sequence[Array]) -> Any:
        outputs = tuple(buffers[stage] for stage in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, arrays: Sequence[Any], values: Sequence[Any], buffers: Sequence[Array]) -> Any:
        for position, size in self._bounds:
            require_in_range(arrays[position], size)
        launches = zip(self._launchers, self._arguments(values, buffers), strict=True)
        for launcher, arguments in launches:
            if launcher:
                launcher(arguments)
        if self._is_one_launch:
            self.launch = self._launchers[0]
        return self.result(buffers)

    def prepare(
        self, arrays: Sequence[Any], values: Sequence[Any], buffers: Sequence[Array]
    ) -> Callable[[], Any]:
        stage = self.stages[0]
        if self._is_one_launch and stage.launch:
            (arguments,) = self._arguments(values, buffers)
            return self.backend.prepared(stage.launch, _codes(stage), arguments, buffers[0], self.device)
        return lambda: self.run(arrays, values, buffers)

    def _arguments(self, values: Sequence[Any], buffers: Sequence[Array]) -> list[list[Any]]:
        """Every stage's, before any launch, so that a scalar that is refused leaves nothing written."""
        addresses = list(map(self.address, buffers))
        known = [*values, *addresses]
        return [
            [address, *(get(known) for get in stage.getters)]
            for stage, address in zip(self.stages, addresses, strict=True)
        ]


def _codes(stage: Stage) -> list[str]:
    return [POINTER, *(POINTER if isinstance(get, itemgetter) else "16s" for get in stage.getters)]


def require_in_range(indices: Array, size: int) -> None:
    if not indices.size:
        return
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < size:
            raise IndexError(f"The index {index} is out of range for depth {size}. See `out_of_range`.")
