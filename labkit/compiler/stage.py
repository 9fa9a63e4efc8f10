"""One launch of a program, and the elementwise kind. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from labkit.backends.launch import Launch
from labkit.compiler.frame import Stored
from labkit.compiler.lowering import Getter, Lowering, fill_getter
from labkit.engine.elementwise.plan import Plan, plan
from labkit.engine.elementwise.source import ENTRY, kernel_source
from labkit.engine.reduction.plan import RowPlan
from labkit.engine.tuning import AUTOMATIC, Tuning
from labkit.layout import Layout, dense_strides, memory_order
from labkit.trace.formula import Applied, stored_dtype
from labkit.trace.nodes import Argument, Scalar, Traced

# An op's own kernel, given the layouts of the output and the inputs. It may decline with None.
OwnKernel = Callable[..., Launch | None]


@dataclass(frozen=True)
class Stage:
    name: str
    outs: tuple[Layout, ...]  # of the buffers that it writes
    reads: list[tuple[int, Layout]]  # each array's position among the values, broadcast to what is walked
    getters: list[Getter]  # the kernel's arguments that follow the outputs
    launch: Launch | None = None  # None if the outputs are empty
    plan: Plan | RowPlan | None = None  # None for an op's own kernel too
    tuning: Tuning = AUTOMATIC  # what was forced on the plan
    labels: tuple[str, ...] = ()  # of the plan's inputs
    writes: tuple[Layout, ...] = ()  # the outputs as they lie in what is walked, where that differs


def elementwise_stage(
    root: Applied, names: Sequence[str], stored: Stored, out: Layout | None, tuning: Tuning
) -> Stage:
    lowering = Lowering(root.shape, names, stored)
    lowering.visit(root, tuple(range(root.ndim)))
    function, name = lowering.function(), root.formula.name
    if out is None:
        order = memory_order(root.ndim, lowering.ordering)
        out = Layout(stored_dtype(root), root.shape, dense_strides(root.shape, order))
    if not out.size:
        return Stage(name, (out,), [], lowering.getters)
    chosen = plan(out, lowering.layouts, [position is None for position in lowering.positions], tuning)
    source, overlap = kernel_source(function, chosen), tuning.overlap is not False
    launch = Launch(source, ENTRY, chosen.blocks, chosen.walk.threads, chosen.geometry(), overlap)
    return Stage(name, (out,), lowering.reads, lowering.getters, launch, chosen, tuning, lowering.labels)


def own_stage(
    kernel: OwnKernel, root: Traced, inputs: Sequence[Traced], stages: Sequence[Stage]
) -> Stage | None:
    """The op's own kernel in place of the engine's `stages`, if it takes the call."""
    last = stages[-1]
    (out,) = last.outs
    layouts = [x.layout if isinstance(x, Argument) else None for x in inputs]
    if (
        not out.size
        or (out.dtype, out.shape) != (root.dtype, root.shape)
        or not (launch := kernel(out, *layouts))
    ):
        return None
    getters = [
        fill_getter(x, out.dtype) if isinstance(x, Scalar) else itemgetter(position)
        for position, x in enumerate(inputs)
    ]
    reads = [read for stage in stages for read in stage.reads if read[0] < len(inputs)]
    return Stage(last.name, (out,), reads, getters, launch)
