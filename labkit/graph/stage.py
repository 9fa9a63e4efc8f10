"""One launch of a program, and how a graph is cut into them. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from labkit import dtypes
from labkit.backends.launch import Launch
from labkit.engine.elementwise.plan import Plan, plan
from labkit.engine.elementwise.source import ENTRY, kernel_source
from labkit.engine.elementwise.tuning import AUTOMATIC, Tuning
from labkit.graph.formula import Applied, Formula
from labkit.graph.lowering import Getter, Lowering, fill_getter, stored_dtype
from labkit.graph.nodes import Argument, Expanded, Scalar, Traced
from labkit.graph.signature import Operand
from labkit.layout import Layout, broadcast, dense_strides, memory_order

_MOST_ARGUMENTS = 128
# Passes a value on, in the dtype that is asked for.
_COPY = Formula("astype", "x", (Operand("x", "choice"),), dtypes.ALL)

# An op's own kernel, given the layouts of the output and the inputs. It may decline with None.
OwnKernel = Callable[..., Launch | None]


@dataclass(frozen=True)
class Stage:
    """It writes one buffer, which later stages find among the values, after the op's inputs."""

    name: str
    out: Layout
    reads: list[tuple[int, Layout]]  # each array's position among the values, broadcast to `out`
    getters: list[Getter]  # the kernel's arguments that follow the output
    launch: Launch | None = None  # None if the output is empty
    plan: Plan | None = None  # None for an op's own kernel too
    labels: tuple[str, ...] = ()  # of the plan's inputs


def cut_into_stages(
    roots: Sequence[Traced],
    inputs: Sequence[Traced],
    names: Sequence[str],
    out: Layout | None,
    tuning: Tuning,
    *,
    fused: bool = True,
    kernel: OwnKernel | None = None,
) -> tuple[list[Stage], list[int]]:
    """The stages, and which of them writes each root. Unless `fused`, every step is a stage."""
    if out is not None and len(roots) > 1:
        raise TypeError(f"`out` is one array, but there are {len(roots)} results.")
    outputs: dict[int, Traced] = {}
    for root in roots:  # each gets a buffer of its own, even an input or a repeat
        root = root if isinstance(root, Applied) and id(root) not in outputs else _COPY(root)
        outputs[id(root)] = root
    stages: list[Stage] = []
    stage_of: dict[int, int] = {}
    rewritten: dict[int, Traced] = {}

    def rewrite(node: Traced) -> Traced:
        """The node, with what earlier stages have stored in place of their steps."""
        if isinstance(node, Expanded):
            return replace(node, source=rewrite(node.source))
        if not isinstance(node, Applied):
            return node
        if id(node) not in rewritten:
            rewritten[id(node)] = step = replace(node, operands=tuple(map(rewrite, node.operands)))
            if id(node) in outputs or not fused:
                labels = [*names, *(stage.name for stage in stages)]
                stage = _stage(step, inputs, labels, out if id(node) in outputs else None, tuning, kernel)
                rewritten[id(node)] = Argument(stage.out.dtype, node.shape, len(labels), stage.out)
                stage_of[id(node)] = len(stages)
                stages.append(stage)
        return rewritten[id(node)]

    for root in outputs.values():
        rewrite(root)
    return stages, [stage_of[key] for key in outputs]


def _stage(
    step: Applied,
    inputs: Sequence[Traced],
    names: Sequence[str],
    out: Layout | None,
    tuning: Tuning,
    kernel: OwnKernel | None,
) -> Stage:
    root = step
    if out is not None:
        _check_out(step, out)
        root = step if out.dtype == step.dtype else _COPY(step, dtype=out.dtype)
    lowering = Lowering(root, root.shape if out is None else out.shape, names)
    if len(lowering.getters) >= _MOST_ARGUMENTS:
        raise ValueError(
            f"A kernel takes under {_MOST_ARGUMENTS} arrays and scalars. Split the chain in two."
        )
    if out is None:
        order = memory_order(root.ndim, lowering.ordering)
        out = Layout(stored_dtype(root), root.shape, dense_strides(root.shape, order))
    operands = zip(lowering.positions, lowering.layouts, strict=True)
    reads = [(position, layout) for position, layout in operands if position is not None]
    name = step.formula.name
    if not out.size:
        return Stage(name, out, [], lowering.getters)

    if kernel and tuning == AUTOMATIC and (out.dtype, out.shape) == (step.dtype, step.shape):
        layouts = [x.layout if isinstance(x, Argument) else None for x in inputs]
        if launch := kernel(out, *layouts):
            getters = [
                fill_getter(x, out.dtype) if isinstance(x, Scalar) else itemgetter(position)
                for position, x in enumerate(inputs)
            ]
            return Stage(name, out, reads, getters, launch)

    chosen = plan(out, lowering.layouts, [position is None for position in lowering.positions], tuning)
    function = lowering.function()
    source, overlap = kernel_source(function, chosen), tuning.overlap is not False
    launch = Launch(source, ENTRY, chosen.blocks, chosen.walk.threads, chosen.geometry(), overlap)
    labels = tuple(x.label for x in function.operands if x.kind != "scalar")
    return Stage(name, out, reads, lowering.getters, launch, chosen, labels)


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
