"""A graph made ready for one kind of call: planned once, then launched with new addresses and scalars."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from labkit import dtypes
from labkit.backends.base import MOST_ARGUMENTS, Array, Backend, Launch, Launcher
from labkit.engine.elementwise.plan import Plan, plan
from labkit.engine.elementwise.source import ENTRY, kernel_source
from labkit.engine.elementwise.tuning import AUTOMATIC, Tuning
from labkit.graph.formula import Applied, Formula
from labkit.graph.lowering import Getter, Lowering, fill_getter, stored_dtype
from labkit.graph.nodes import Argument, Scalar, Traced
from labkit.graph.overlap import Overlap
from labkit.graph.signature import Input
from labkit.layout import Layout, broadcast, dense_strides, memory_order

# Passes a value on, in the dtype that is asked for.
COPY = Formula("astype", "x", (Input("x", "choice"),), dtypes.ALL)


class Program:
    """`values`, in its methods, has an address for each array input and the number for each scalar."""

    def __init__(
        self,
        root: Applied,
        inputs: Sequence[Any],
        names: Sequence[str],
        out: Layout | None,
        backend: Backend,
        device: int | None,
        tuning: Tuning,
    ) -> None:
        self.backend, self._device, self._inputs, self.tuning = backend, device, inputs, tuning
        if out is not None:
            _check_out(root, out)
            root = root if out.dtype == root.dtype else COPY(root, dtype=out.dtype)
        self.lowering = lowering = Lowering(root, root.shape if out is None else out.shape, names)
        if len(lowering.getters) >= MOST_ARGUMENTS:
            raise ValueError(
                f"A kernel takes under {MOST_ARGUMENTS} arrays and scalars. Split the chain in two."
            )
        shape, dtype = lowering.shape, stored_dtype(root)
        order = memory_order(len(shape), lowering.ordering)
        self.out = out or Layout(dtype, shape, dense_strides(shape, order))
        strides = None if self.out.is_dense else self.out.byte_strides
        self.allocate = backend.allocator(shape, dtype, strides, device)
        operands = zip(lowering.positions, lowering.layouts, strict=True)
        self._read = [(position, layout) for position, layout in operands if position is not None]
        self.clashes = Overlap(self.out, self._read if out is not None and out.size else ()).clashes
        self._validators = [
            (x.position, each) for x in inputs if isinstance(x, Argument) for each in x.validators
        ]
        self.address = backend.address
        # The launch itself, once `run` has found that there is nothing else to do. It saves a frame.
        self.direct: Callable[[int, Sequence[Any]], None] | None = None
        self.own_kernel: Launch | None = None
        self._set_getters(lowering.getters)

    def _set_getters(self, getters: list[Getter]) -> None:
        self._pointers = [True, *(isinstance(getter, itemgetter) for getter in getters)]
        arrays = [x.position for x in self._inputs if isinstance(x, Argument)]
        in_order = [i for i, _ in self._read] == arrays and len(getters) == len(arrays) == len(self._inputs)
        self._getters = None if in_order else getters

    def offer(self, kernel: Callable[..., Launch | None], params: dict[str, Any]) -> None:
        """Let an op's own kernel take the place of the engine's, if it will have these layouts."""
        layouts = [x.layout if isinstance(x, Argument) else None for x in self._inputs]
        if self.out.size and self.tuning == AUTOMATIC and (launch := kernel(self.out, *layouts, **params)):
            self.own_kernel = launch
            self._set_getters(
                [
                    fill_getter(x, self.out.dtype) if isinstance(x, Scalar) else itemgetter(x.position)
                    for x in self._inputs
                ]
            )

    @cached_property
    def plan(self) -> Plan | None:
        """None if there is nothing to launch, or if the op's own kernel runs."""
        if self.own_kernel or not self.out.size:
            return None
        return plan(
            self.out, self.lowering.layouts, [i is None for i in self.lowering.positions], self.tuning
        )

    @cached_property
    def launch(self) -> Launch | None:
        if not (chosen := self.plan):
            return self.own_kernel
        source = kernel_source(self.lowering.function(), chosen)
        overlap = self.tuning.overlap is not False
        return Launch(source, ENTRY, chosen.blocks, chosen.walk.threads, chosen.geometry(), overlap)

    @cached_property
    def _launcher(self) -> Launcher | None:
        return self.backend.launcher(self.launch, self._pointers, self._device) if self.launch else None

    def run(self, arrays: Sequence[Any], values: Sequence[Any], out: Array = None, address: int = 0) -> Array:
        for position, validate in self._validators:
            validate(arrays[position])
        if self._getters is not None:
            values = [get(values) for get in self._getters]
        launcher = self._launcher
        if out is None:
            out = self.allocate()
            address = self.address(out)
        if launcher:
            launcher.launch(address, values)
            if self._getters is None and not self._validators:
                self.direct = launcher.launch
        return out

    def bind(
        self, values: Sequence[Any], out: Array, address: int
    ) -> tuple[Array, Callable[[], Array] | None]:
        """The output, and a function that only launches; None if a call has more to do than that."""
        if out is None:
            out = self.allocate()
            address = self.address(out)
        elif self.clashes(values, address):
            return out, None
        if self._validators or not self._launcher:
            return out, None
        arguments = values if self._getters is None else [get(values) for get in self._getters]
        return out, self._launcher.bind(out, address, *arguments)


def _check_out(result: Traced, out: Layout) -> None:
    if not dtypes.can_cast(dtypes.as_dtype(result.dtype), out.dtype):
        raise TypeError(
            f"The {result.dtype} result cannot go into a {out.dtype} `out` under same_kind casting. "
            "Pass another `out`, or cast with astype."
        )
    try:
        fits = broadcast(result.shape, out.shape) == out.shape
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(f"`out` has shape {out.shape}, but the result has shape {result.shape}.")
    if out.overlaps_itself():
        raise ValueError(
            f"`out` overlaps itself (shape {out.shape}, strides {out.byte_strides}), so results would "
            "overwrite each other. Pass a dense array."
        )
