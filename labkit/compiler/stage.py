"""One launch of a program, and the elementwise kind. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from labkit.backends.launch import Launch
from labkit.compiler.frame import Stored
from labkit.compiler.lowering import Getter, Lowering, Place, fill_getter
from labkit.engine.elementwise.plan import Plan, plan
from labkit.engine.elementwise.source import ENTRY, kernel_source
from labkit.engine.reduction.plan import RowPlan
from labkit.engine.tuning import AUTOMATIC, Tuning
from labkit.layout import Layout, dense_strides, memory_order
from labkit.trace.formula import Applied, Computed, stored_dtype
from labkit.trace.nodes import Argument, Scalar, Traced

# An op's own kernel, given the layouts of the output and the inputs. It may decline with None.
OwnKernel = Callable[..., Launch | None]


class Buffer(NamedTuple):
    """An array that a program writes: a result, or one that later stages read."""

    name: str  # of the step whose values it holds
    layout: Layout


@dataclass(frozen=True)
class Stage:
    name: str
    outs: tuple[Layout, ...]  # of what it writes
    reads: list[Place]  # broadcast to what is walked
    getters: list[Getter]  # the kernel's arguments that follow the outputs
    launch: Launch | None = None  # None if the outputs are empty
    plan: Plan | RowPlan | None = None  # None for an op's own kernel too
    tuning: Tuning = AUTOMATIC  # what was forced on the plan
    labels: tuple[str, ...] = ()  # of the plan's inputs
    writes: tuple[Layout, ...] = ()  # the outputs as they lie in what is walked, where that differs
    gathers: Sequence[Place] = ()
    targets: Sequence[Place] = ()  # where each output goes, once the stage has a place in a program


def allocated(root: Computed, names: Sequence[str], stored: Stored) -> Layout:
    """For the result of elementwise steps, in their inputs' memory order."""
    lowering = Lowering(root.shape, names, stored)
    lowering.visit(root, tuple(range(root.ndim)))
    order = memory_order(root.ndim, lowering.ordering)
    return Layout(stored_dtype(root), root.shape, dense_strides(root.shape, order))


def elementwise_stage(
    roots: Sequence[Applied], names: Sequence[str], stored: Stored, outs: Sequence[Layout], tuning: Tuning
) -> Stage:
    """The roots have one shape."""
    lowering, name = Lowering(roots[0].shape, names, stored), roots[0].formula.name
    unrounded = [root.as_unrounded() for root in roots]
    function = lowering.function([lowering.visit(root, tuple(range(root.ndim))) for root in unrounded])
    if not outs[0].size:
        return Stage(name, tuple(outs), [], lowering.getters)
    chosen = plan(outs, lowering.layouts, lowering.are_coordinates, tuning, bool(lowering.gathers))
    source = kernel_source(function, [out.dtype for out in outs], chosen)
    overlap = tuning.overlap is not False
    blocks, geometry = chosen.launch_for(chosen.space.size)
    launch = Launch(source, ENTRY, blocks, chosen.walk.threads, geometry, overlap)
    reads, getters, labels = lowering.reads, lowering.getters, lowering.labels
    return Stage(name, tuple(outs), reads, getters, launch, chosen, tuning, labels, (), lowering.gathers)


def own_stage(
    kernel: OwnKernel, root: Traced, inputs: Sequence[Traced], stages: Sequence[Stage], out: Layout
) -> Stage | None:
    """The op's own kernel in place of the engine's `stages`, if it takes the call."""
    layouts = [x.layout if isinstance(x, Argument) else None for x in inputs]
    if (
        not out.size
        or (out.dtype, out.shape) != (root.dtype, root.shape)
        or not (launch := kernel(out, *layouts))
    ):
        return None
    getters: list[Getter] = [
        Place(x.position, x.layout) if isinstance(x, Argument) else fill_getter(cast(Scalar, x), out.dtype)
        for x in inputs
    ]
    reads = [read for stage in stages for read in stage.reads if read.position < len(inputs)]
    gathers = [read for stage in stages for read in stage.gathers if read.position < len(inputs)]
    return Stage(
        stages[-1].name, (out,), reads, getters, launch, gathers=gathers, targets=[Place(len(inputs), out)]
    )
