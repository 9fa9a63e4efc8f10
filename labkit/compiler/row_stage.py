"""A stage that reduces: results in one frame, as the reduction engine's function, plan and launch."""

from collections.abc import Sequence

from labkit.backends.base import Capacity
from labkit.backends.launch import Launch
from labkit.compiler.frame import Frame, Stored, significant
from labkit.compiler.lowering import Lowering
from labkit.compiler.stage import Stage
from labkit.dtypes import as_dtype, c_type
from labkit.engine import function as engine
from labkit.engine.reduction.passes import Result, RowFunction
from labkit.engine.reduction.planner import RowPlanner
from labkit.engine.reduction.source import ENTRY, kernel_source
from labkit.engine.reduction.space import RowOperand, RowSpace
from labkit.engine.tuning import Tuning
from labkit.layout import Layout, Shape, ceil_div, dense_strides, memory_order
from labkit.trace.formula import Applied, Computed, stored_dtype
from labkit.trace.nodes import Positions, Traced, without_new_axes
from labkit.trace.reduced import ALL, ANY, DOT, SUM, Reduced, as_dot, online


class RowLowering(Lowering):
    """Walks the graphs under `roots`, all of whose reductions the frame holds, or are column sums."""

    def __init__(
        self, roots: Sequence[Computed], frame: Frame, names: Sequence[str], stored: Stored, is_online: bool
    ) -> None:
        super().__init__(frame.shape, names, stored)
        self.roots, self.frame, self._is_online = roots, frame, is_online
        self.places = list(map(self._place, roots))
        self._varying: set[int] = set()
        self._reductions: list[tuple[Reduced, Reduced, int]] = []  # as traced, as computed, and the step
        unrounded = [root.as_unrounded() if isinstance(root, Applied) else root for root in roots]
        values = list(map(self._result, unrounded, self.places))
        results = tuple(
            Result(self.number(value), frame.varies(place), stored_dtype(root), self.is_summed(root))
            for value, place, root in zip(values, self.places, roots, strict=True)
        )
        self.row_function = RowFunction(self.function(values), frozenset(self._varying), results)

    def for_hold(self, hold: str) -> "RowLowering":
        """In registers another pass is cheaper than the second exp of an online softmax."""
        if hold != "registers" or all(
            form.reducer is node.reducer or form.reducer is DOT for node, form, _ in self._reductions
        ):
            return self
        return RowLowering(self.roots, self.frame, self._names, self._stored, is_online=False)

    def is_summed(self, root: Computed) -> bool:
        """Across the rows. Its buffer holds a partial row for each block."""
        return isinstance(root, Reduced) and Frame.of(root) != self.frame

    def _place(self, root: Computed) -> Shape:
        if isinstance(root, Reduced) and self.is_summed(root):
            return significant(root, root.kept)
        return self.frame.place(root) or ()

    def _result(self, root: Computed, place: Shape) -> int:
        if self.is_summed(root):
            return self.visit(root.operands[0], tuple(range(len(self.shape))))
        return self.visit(root, place)

    def first_pass(self) -> list[tuple[Reduced, Reduced]]:
        """The reductions that wait for no other, as traced and as computed."""
        ready = self.row_function.ready
        return [(node, form) for node, form, step in self._reductions if ready[self.number(step)] == 1]

    def _array(self, node: Traced, axes: Shape) -> int:
        value = super()._array(node, axes)
        if self.frame.varies(axes):
            self._varying.add(value)
        return value

    def _computed(self, node: Computed, axes: Shape) -> int:
        if not isinstance(node, Reduced):
            return super()._computed(node, axes)
        form = as_dot(online(node, self._is_stored) if self._is_online else node, self._is_stored)
        accumulator = c_type(form.accumulator)
        arguments = [self._term(form, *placed) for placed in self.frame.operands(form)]
        types = [accumulator]
        if form.finds_index:
            indices = without_new_axes(form.operands[1])
            strides = [s for s in indices.strides if s] if isinstance(indices, Positions) else []
            counts = strides == [1] and len(form.operands) == form.arity
            types += [c_type(as_dtype(indices.dtype)), str(counts).lower()]
        reducer = f"{form.reducer.c_template}<{', '.join(types)}>"
        step = engine.Step(
            form.reducer.name,
            reducer,
            tuple(arguments),
            accumulator,
            accumulator,
            stored_dtype(form),
            reduces=True,
            arity=form.arity,
        )
        value = self._add_step(step)
        self._reductions.append((node, form, value))
        return value

    def _is_stored(self, node: Traced) -> bool:
        return id(node) in self._stored

    def _term(self, node: Reduced, operand: Traced, axes: Shape) -> engine.StepArgument:
        if (node.reducer is SUM or node.finds_index) and operand.kind in "biu":  # narrow terms are quicker
            c_types: tuple[str, ...] = ("bool",) if operand.kind == "b" else ()
        else:
            c_types = ("bool",) * (node.reducer in (ANY, ALL)) + (c_type(node.accumulator),)
        return engine.StepArgument("", self.visit(operand, axes), c_types)

    def allocated(self, number: int, splits: int | None) -> Layout:
        """For a root, in the inputs' memory order. Partial results have an axis for the splits in front."""
        root, place = self.roots[number], self.places[number]
        whole = memory_order(len(self.shape), self.ordering)
        ranks = {axis: rank for rank, axis in enumerate(whole)}
        order = sorted(range(root.ndim), key=lambda i: (ranks.get(place[i], len(whole)), -i))
        layout = Layout(stored_dtype(root), root.shape, dense_strides(root.shape, order))
        is_partial = self.is_summed(root) if self.row_function.sums_across else isinstance(root, Reduced)
        if splits is None or not is_partial:
            return layout
        return Layout(layout.dtype, (splits, *layout.shape), (layout.size, *layout.strides))

    def planner(self, outs: Sequence[Layout], capacity: Capacity, tuning: Tuning) -> RowPlanner:
        function, operands = self.row_function, []
        for out, place, result in zip(outs, self.places, function.results, strict=True):
            split_stride = out.strides[0] if len(out.shape) > len(place) else 0
            start = len(out.shape) - len(place)
            own = out._replace(shape=out.shape[start:], strides=out.strides[start:])
            use = "summed" if result.is_summed else "written"
            operands.append(RowOperand(own.placed(place, self.shape), result.varies, use, split_stride))
        arrays = [i for i, x in enumerate(function.function.operands) if x.kind != "scalar"]
        for value, layout, is_coordinate in zip(arrays, self.layouts, self.are_coordinates, strict=True):
            use = "coordinate" if is_coordinate else "reread" if value in function.reread else "read"
            operands.append(RowOperand(layout, value in function.varying, use))
        space = RowSpace(self.shape, self.frame.axes, operands, tuning.merge is not False)
        totals = {self.number(step): _total_bytes(form) for _, form, step in self._reductions}
        passes = (_together_bytes([totals[x] for x in values]) for values in function.merges(together=True))
        return RowPlanner(capacity, tuning, space, max(totals.values(), default=0), max(passes, default=0))


def _total_bytes(node: Reduced) -> int:
    """Of its type in reducers.cuh, which has two members where it has a companion."""
    second = as_dtype(node.operands[-1].dtype).itemsize if node.finds_index else 0
    return max(node.accumulator.itemsize, second) * (2 if node.reducer.companion else 1)


def _together_bytes(totals: Sequence[int]) -> int:
    """At most, with the padding of teams.cuh's Together."""
    return totals[0] if len(totals) == 1 else ceil_div(len(totals) * max(totals), 8) * 8


def row_stage(
    lowering: RowLowering, outs: Sequence[Layout], capacity: Capacity, tuning: Tuning, splits: int = 1
) -> Stage:
    function = lowering.row_function
    reductions = (function.step(x).label for x in function.steps if function.step(x).reduces)
    name = ", ".join(dict.fromkeys(reductions)) or function.step(function.results[0].value).label
    if not any(out.size for out in outs):
        return Stage(name, tuple(outs), [], lowering.getters)
    plan = lowering.planner(outs, capacity, tuning).plan(splits)
    source, overlap = kernel_source(function, plan), tuning.overlap is not False
    blocks, geometry = plan.launch_for(plan.padded_rows, plan.space.length)
    launch = Launch(source, ENTRY, blocks, plan.threads, geometry, overlap, plan.shared_bytes)
    # Only a result that has every element can take an input's place.
    results = zip(outs, plan.space.operands, strict=False)
    writes = tuple(placed.layout if placed.varies else out for out, placed in results)
    reads, getters, labels = lowering.reads, lowering.getters, lowering.labels
    return Stage(name, tuple(outs), reads, getters, launch, plan, tuning, labels, writes, lowering.gathers)
