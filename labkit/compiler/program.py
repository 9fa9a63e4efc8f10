"""Stages made ready for one kind of call: planned once, then launched with new addresses and scalars."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from operator import itemgetter
from typing import Any

from labkit.backends.base import Allocating, Array, Backend
from labkit.backends.launch import POINTER, Launcher, StreamLauncher
from labkit.compiler.arguments import each_of
from labkit.compiler.lowering import Constant, Getter, Place
from labkit.compiler.overlap import Overlap
from labkit.compiler.stage import Buffer, Stage
from labkit.dtypes import FP8
from labkit.frameworks import adopt
from labkit.frameworks.torch import empty_tensor, has_gpu
from labkit.trace.nodes import Argument, Scalar, Traced

# From the values of a call and the addresses of its buffers, to the arguments of one kernel.
Arguments = Callable[[list[Any]], Sequence[Any]]


class Program:
    """`values`, in its methods, has an address for each array input and the number for each scalar."""

    def __init__(
        self,
        stages: list[Stage],
        buffers: Sequence[Buffer],
        outputs: list[int],
        graph: tuple[Sequence[Traced], Sequence[Traced]],
        backend: Backend,
        device: int | None,
        holds: Callable[[], bool] | None,
    ) -> None:
        self.graph = inputs, _ = graph  # its inputs and its roots
        # The positions of the numbers on whose values it depends.
        self.pinned = tuple(i for i, x in enumerate(inputs) if isinstance(x, Scalar) and x.pinned)
        self.holds = holds  # whether all that the trace read is unchanged. None if nothing can change
        self.stages, self.outputs = stages, outputs
        self._results = itemgetter(*outputs)  # of the buffers: one array, or a tuple
        self.backend, self.device = backend, device
        self.input_count = len(inputs)
        self.bounds = [
            (x.position, domain.size)
            for x in inputs
            if isinstance(x, Argument)
            for domain in x.domains
            if domain.strict
        ]
        self.names, self.layouts = [x.name for x in buffers], [x.layout for x in buffers]
        self._allocators = [
            backend.allocator(out.shape, out.dtype, None if out.is_dense else out.byte_strides, device)
            for out in self.layouts
        ]
        self._scratch = [i for i in range(len(self.layouts)) if i not in outputs]
        # CuPy can neither compute on fp8 nor export it, so on a GPU such a result is a tensor.
        gives_fp8 = any(self.layouts[i].dtype in FP8 for i in outputs)
        self.gives_tensors = gives_fp8 and device is not None and has_gpu()
        targets = [place.start for stage in stages if stage.launch for place in stage.targets]
        self._is_one_launch = targets == [(len(inputs), 0)] and len(buffers) == 1 and not self.bounds

        # What `Op.__call__` uses in place of `run`, once that has loaded a program of one launch.
        self.launch: Launcher | None = None
        self.allocate, self.address = self._allocators[-1], backend.address
        getters = stages[-1].getters if stages else []
        places = [get.start if isinstance(get, Place) else None for get in getters]
        self.getters = None if places == [(i, 0) for i in range(len(inputs))] else list(map(_quick, getters))

    @cached_property
    def clashes(self) -> Callable[[Sequence[int], int], tuple[int, ...]]:
        """The inputs that must be copied before the only result is written at that address."""
        return self._overlaps[0].clashes

    def clashes_of_several(self, values: Sequence[int], addresses: Sequence[int]) -> tuple[int, ...]:
        """The same for several results, which must not share memory with each other."""
        for number, (earlier, address) in enumerate(zip(self._earlier_results, addresses, strict=True)):
            if shared := earlier.clashes(addresses, address):
                raise ValueError(f"out[{shared[0]}] and out[{number}] share memory. Give each its own.")
        pairs = zip(self._overlaps, addresses, strict=True)
        return tuple(position for overlap, address in pairs for position in overlap.clashes(values, address))

    @cached_property
    def _overlaps(self) -> list[Overlap]:
        """Of each result, with the inputs that its own stages read, and those that later stages do."""

        def inputs(places: Iterable[Place]) -> list[Place]:
            return [place for place in places if place.position < self.input_count]

        overlaps = {self.input_count + buffer: Overlap() for buffer in self.outputs}
        for number, stage in enumerate(self.stages):
            later = [x for each in self.stages[number + 1 :] for x in (*each.reads, *each.gathers)]
            for target, walked in zip(stage.targets, stage.writes or stage.outs, strict=True):
                if overlap := overlaps.get(target.position):
                    overlap.add(
                        replace(target, layout=walked), inputs(stage.reads), inputs([*stage.gathers, *later])
                    )
        return list(overlaps.values())

    @cached_property
    def _earlier_results(self) -> list[Overlap]:
        places = [Place(number, self.layouts[buffer]) for number, buffer in enumerate(self.outputs)]
        overlaps = [Overlap() for _ in places]
        for overlap, place in zip(overlaps, places, strict=True):
            overlap.add(place, [], places[: place.position])
        return overlaps

    @cached_property
    def _launchers(self) -> list[Launcher | None]:
        return [
            self.backend.launcher(stage.launch, _codes(stage), self.device) if stage.launch else None
            for stage in self.stages
        ]

    def buffers(self, out: Array = None) -> list[Array]:
        """The arrays that the stages write, in order. `out` is a tuple if there are several results."""
        given = {} if out is None else dict(zip(self.outputs, each_of(out), strict=True))
        if self._scratch and (memory := self.graph_memory()):
            with memory:
                given |= {i: self._allocators[i]() for i in self._scratch}
        return [given[i] if i in given else allocate() for i, allocate in enumerate(self._allocators)]

    def new_results(self) -> Any:
        """If it `gives_tensors`: an `out`, with tensors for the results in fp8."""
        assert self.device is not None
        results = [
            empty_tensor(self.layouts[i], self.device)
            if self.layouts[i].dtype in FP8
            else self._allocators[i]()
            for i in self.outputs
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def graph_memory(self) -> Allocating | None:
        return self.backend.graph_memory(self.device)

    def stream_launchers(self) -> list[tuple[StreamLauncher, Arguments]]:
        """Of the stages that have a kernel."""
        return [
            (self.backend.stream_launcher(stage.launch, _codes(stage), self.device), arguments)
            for stage, arguments in zip(self.stages, self._stage_arguments, strict=True)
            if stage.launch
        ]

    def require_indices(self, arrays: Sequence[Any]) -> None:
        for position, size in self.bounds:
            require_in_range(adopt(arrays[position]), size)

    def run(self, arrays: Sequence[Any], values: Sequence[Any], buffers: Sequence[Array]) -> Any:
        self.require_indices(arrays)
        launches = zip(self._launchers, self._arguments(values, buffers), strict=True)
        for launcher, arguments in launches:
            if launcher:
                launcher(arguments)
        if self._is_one_launch:
            self.launch = self._launchers[0]
        return self._results(buffers)

    def prepare(
        self, arrays: Sequence[Any], values: Sequence[Any], buffers: Sequence[Array]
    ) -> Callable[[], Any]:
        if self._is_one_launch and (stage := self.stages[0]).launch:
            (arguments,) = self._arguments(values, buffers)
            return self.backend.prepared(stage.launch, _codes(stage), arguments, buffers[0], self.device)

        def run() -> Any:
            is_captured = self._scratch and self.graph_memory()  # the graph may outlive this function
            return self.run(arrays, values, self.buffers(self._results(buffers)) if is_captured else buffers)

        return run

    def _arguments(self, values: Sequence[Any], buffers: Sequence[Array]) -> list[Sequence[Any]]:
        """Every stage's, before any launch, so that a scalar that is refused leaves nothing written."""
        known = [*values, *map(self.address, buffers)]
        return [arguments(known) for arguments in self._stage_arguments]

    @cached_property
    def _stage_arguments(self) -> list[Arguments]:
        return [_all_at_once([*stage.targets, *stage.getters]) for stage in self.stages]


def _all_at_once(getters: Sequence[Getter]) -> Arguments:
    """Whole arrays and constants, which are all that most kernels take, need no Python call each."""
    are_plain = all(
        not get.offset if isinstance(get, Place) else isinstance(get, Constant) for get in getters
    )
    if not are_plain or len(getters) < 2:
        quick = list(map(_quick, getters))
        return lambda known: [get(known) for get in quick]
    constants = [get.packed for get in getters if isinstance(get, Constant)]
    from_the_end = count(-len(constants))
    pick = itemgetter(*(get.position if isinstance(get, Place) else next(from_the_end) for get in getters))
    return lambda known: pick(known + constants)


def _quick(get: Getter) -> Getter:
    return itemgetter(get.position) if isinstance(get, Place) and not get.offset else get


def _codes(stage: Stage) -> list[str]:
    return [POINTER if isinstance(get, Place) else "16s" for get in (*stage.targets, *stage.getters)]


def require_in_range(indices: Array, size: int) -> None:
    if not indices.size:
        return
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < size:
            raise IndexError(f"The index {index} is out of range for depth {size}. See `out_of_range`.")
