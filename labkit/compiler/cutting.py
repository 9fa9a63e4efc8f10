"""How a graph is cut into stages. Pure."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import cast

from labkit import dtypes
from labkit.backends.base import Capacity
from labkit.compiler.column_sums import ColumnSums, column_sums
from labkit.compiler.frame import Frame, reductions_under, row_values_under
from labkit.compiler.lowering import Place
from labkit.compiler.row_stage import RowLowering, row_stage
from labkit.compiler.stage import Buffer, Stage, allocated, elementwise_stage
from labkit.compiler.views.regions import Regions, Write
from labkit.engine.elementwise.plan import Plan
from labkit.engine.reduction.plan import RowPlan
from labkit.engine.reduction.planner import SplitReduction
from labkit.engine.tuning import Tuning
from labkit.layout import Layout, broadcast, dense_strides, memory_order
from labkit.trace.formula import COPY, Applied, Computed, steps_in_order, stored_dtype
from labkit.trace.nodes import Argument, Traced
from labkit.trace.reduced import Reduced, first_parts, merging
from labkit.trace.views import copy_of, moves_elements


class Cutter:
    """Each stage's buffers join the values, after the op's inputs, where later stages find them."""

    def __init__(self, names: Sequence[str], capacity: Capacity, tuning: Tuning) -> None:
        self.stages: list[Stage] = []
        self.buffers: list[Buffer] = []
        self._names, self._input_count = list(names), len(names)
        self._capacity, self._tuning = capacity, tuning
        self._stored: dict[int, Traced] = {}
        self._given: dict[int, Layout] = {}  # of the array that a node must go to, such as the caller's `out`
        self._targets: dict[int, Argument] = {}  # that array, where it is a part of a buffer
        self._merges: dict[Frame, Tuning] = {}  # the frames in which partial results are merged
        self._written: dict[int, Computed] = {}  # kept, so that no other node gets one's id

    def cut(self, roots: Sequence[Traced], outs: Sequence[Layout] | None, fused: bool) -> list[int]:
        """Which buffer holds each root. Unless `fused`, every step is a stage."""
        results = _each_its_own(roots)
        if outs is not None:
            results = [self._into(result, out) for result, out in zip(results, outs, strict=True)]
        steps = [] if fused else steps_in_order(results)
        if moves_elements(results):
            arrays = self._write_views(results, steps)
        else:
            for step in steps:
                self._write([step])
            self._write(results)
            arrays = [cast(Argument, self._stored[id(self._last_form(result))]) for result in results]
        self._require_honoured()
        return [array.position - self._input_count for array in arrays]

    def _into(self, result: Computed, out: Layout) -> Computed:
        """A step that gives what `out` is to hold."""
        _check_out(result, out)
        if out.dtype != result.dtype:
            result = COPY(result, dtype=out.dtype)
        if out.shape != result.shape:
            result = COPY(result)
            result.shape = out.shape
        self._given[id(result)] = out
        return result

    def _write_views(self, results: Sequence[Computed], steps: Sequence[Computed]) -> list[Argument]:
        """Results are in C order, unless they go to the caller's `out`."""
        regions = Regions(self._new_buffer_for, self._write_parts)
        for step in steps:
            if not any(step is result for result in results):
                regions.store([step])
        dense = (Layout(stored_dtype(x), x.shape, dense_strides(x.shape)) for x in results)
        arrays = [
            self._new_buffer_for(x, self._given.get(id(x), own))
            for x, own in zip(results, dense, strict=True)
        ]
        regions.write(list(zip(results, arrays, strict=True)))
        return arrays

    def _write_parts(self, writes: Sequence[Write]) -> None:
        roots = _each_its_own([value for value, _ in writes], self._written)
        for root, (_, array) in zip(roots, writes, strict=True):
            self._given[id(root)], self._targets[id(root)] = array.layout, array
        self._write(roots)

    def _new_buffer_for(self, node: Traced, layout: Layout) -> Argument:
        if isinstance(node, Applied | Reduced):
            return self._new_buffer(
                node.formula.name if isinstance(node, Applied) else node.reducer.name, layout
            )
        return self._new_buffer("concatenate" if isinstance(node, Computed) else "copy", layout)

    def _new_buffer(self, name: str, layout: Layout) -> Argument:
        self.buffers.append(Buffer(name, layout))
        self._names.append(name)
        return Argument(layout.dtype, layout.shape, len(self._names) - 1, layout)

    def _last_form(self, node: Computed) -> Computed:
        """The node, or the reduction that merges its parts."""
        form = self._stored.get(id(node))
        return self._last_form(form) if isinstance(form, Reduced) else node

    def _write(self, wanted: Sequence[Computed]) -> None:
        while pending := self._unwritten(wanted):
            if any(map(self._write_column_sums, column_sums(pending, self._stored))):
                continue
            if frame := self._frame_for(pending):
                self._write_in(frame, pending)
            elif earlier := [node for root in pending for node in self._under(root)]:
                self._write(earlier)
            else:
                self._write_elementwise(pending)

    def _unwritten(self, wanted: Sequence[Computed]) -> list[Computed]:
        forms = {id(form): form for form in map(self._last_form, wanted)}
        return [form for key, form in forms.items() if key not in self._written]

    def _frame_for(self, pending: Sequence[Computed]) -> Frame | None:
        """That of the latest reduction whose kernel could also write a result."""
        candidates = [(node, root) for root in pending for node in self._under(root)]
        for node, root in sorted(candidates, key=lambda pair: -pair[0].depth):
            if any(each is node for each in self._nearest(Frame.of(node), root)):
                return Frame.of(node)
        return None

    def _nearest(self, frame: Frame, root: Traced) -> list[Reduced]:
        """The root's nearest reductions that the frame holds."""
        place = frame.place(root)
        under = [] if place is None else reductions_under(root, place, self._stored)
        return [node for node, axes in under if frame.holds(node, axes)]

    def _under(self, root: Traced) -> list[Reduced]:
        return [node for node, _ in reductions_under(root, tuple(range(root.ndim)), self._stored)]

    def _write_in(self, frame: Frame, pending: Sequence[Computed]) -> None:
        """One step towards those results that fit the frame."""
        plain = [root for root in pending if root.shape == frame.shape and not self._under(root)]
        roots = [*(root for root in pending if self._nearest(frame, root)), *plain]
        under = (reductions_under(root, frame.place(root) or (), self._stored, frame) for root in roots)
        if others := [node for each in under for node, axes in each if not frame.holds(node, axes)]:
            self._write(others)
        else:
            self._write_rows(frame, roots, plain)

    def _tuning_in(self, frame: Frame) -> Tuning:
        """A path is forced on the caller's rows, and not on partial results."""
        return self._merges.get(frame) or self._tuning.for_reduction()

    def _write_rows(self, frame: Frame, roots: Sequence[Computed], plain: Sequence[Computed]) -> None:
        """`plain` are those of the roots that need no reduction."""
        tuning = self._tuning_in(frame)
        lowering = RowLowering(roots, frame, self._names, self._stored, is_online=True)
        outs = self._outs(lowering)
        if any(out.size for out in outs):
            planner = lowering.planner(outs, self._capacity, tuning)
            if planner.leaves_transposing() and (first := self._row_values(frame, roots)):
                self._write(first)
                return
            can_split = lowering.first_pass() or len(plain) == len(roots)
            # Each further pass would cost a read, and a plain result could not take its input's place.
            may_read_twice = lowering.row_function.passes == 2 and not plain
            if can_split and (split := planner.split_reduction(may_read_twice)):
                self._write_split(lowering, split, plain)
                return
            lowering = lowering.for_hold(planner.plan().hold)
        self._add(row_stage(lowering, outs, self._capacity, tuning), roots)

    def _row_values(self, frame: Frame, roots: Sequence[Computed]) -> list[Computed]:
        whole = (root for root in roots if frame.varies(frame.place(root) or ()))
        return [node for root in whole for node in row_values_under(root, frame, self._stored)]

    def _write_column_sums(self, group: ColumnSums) -> bool:
        """One stage that reads the rows once, if its sums fit. Each of those then merges its parts."""
        frame, roots, sums = group
        parts = [first_parts(node, node.axes)[0] for node in sums]
        tuning = self._tuning_in(frame)
        lowering = RowLowering([*roots, *parts], frame, self._names, self._stored, is_online=True)
        planner = lowering.planner(self._outs(lowering, 1), self._capacity, tuning)
        if not planner.can_sum_across():
            return False
        lowering = lowering.for_hold(planner.plan().hold)
        tiles = lowering.planner(self._outs(lowering, 1), self._capacity, tuning).plan().tiles
        self._add(row_stage(lowering, self._outs(lowering, tiles), self._capacity, tuning), lowering.roots)
        for node, part in zip(sums, parts, strict=True):
            self._replace(node, merging(node, node.axes, [self._stored[id(part)]]), splits=1)  # they are few
        return True

    def _write_split(self, whole: RowLowering, split: SplitReduction, plain: Sequence[Computed]) -> None:
        """A stage for the parts of the first pass. Each of its reductions then only merges those."""
        parts = [(node, form, first_parts(form, split.axes)) for node, form in whole.first_pass()]
        roots = [*(part for _, _, own in parts for part in own), *plain]
        lowering = RowLowering(roots, Frame(whole.shape, split.axes), self._names, self._stored, False)
        outs, tuning = self._outs(lowering, split.splits), self._tuning_in(whole.frame)
        self._add(row_stage(lowering, outs, self._capacity, tuning, split.splits), roots)
        for node, form, own in parts:
            self._replace(node, merging(form, split.axes, [self._stored[id(part)] for part in own]))

    def _replace(self, node: Reduced, merge: Reduced, splits: int | None = None) -> None:
        tuning = Tuning(index_bits=self._tuning.index_bits, overlap=self._tuning.overlap, splits=splits)
        self._merges[Frame.of(merge)] = tuning
        self._stored[id(node)] = merge
        if id(node) in self._given:
            self._given[id(merge)] = self._given[id(node)]
        if id(node) in self._targets:
            self._targets[id(merge)] = self._targets[id(node)]

    def _outs(self, lowering: RowLowering, splits: int | None = None) -> list[Layout]:
        roots = enumerate(lowering.roots)
        return [self._given.get(id(root)) or lowering.allocated(number, splits) for number, root in roots]

    def _write_elementwise(self, pending: Sequence[Computed]) -> None:
        """The first, and those others that have its shape and its order in memory."""
        alike = [cast(Applied, root) for root in pending if root.shape == pending[0].shape]
        outs = [self._given.get(id(root)) or allocated(root, self._names, self._stored) for root in alike]
        order = _memory_order(outs[0])
        pairs = [pair for pair in zip(alike, outs, strict=True) if _memory_order(pair[1]) == order]
        roots, layouts = zip(*pairs, strict=True)
        tuning = self._tuning.for_elementwise()
        self._add(elementwise_stage(roots, self._names, self._stored, layouts, tuning), roots)

    def _add(self, stage: Stage, roots: Sequence[Computed]) -> None:
        targets = []
        for root, out in zip(roots, stage.outs, strict=True):
            array = (
                self._targets[id(root)] if id(root) in self._targets else self._new_buffer(stage.name, out)
            )
            self._stored[id(root)], self._written[id(root)] = array, root
            targets.append(Place(array.position, out, array.offset))
        self.stages.append(replace(stage, targets=targets))

    def _require_honoured(self) -> None:
        plans, tuning = {type(stage.plan) for stage in self.stages if stage.launch}, self._tuning
        if plans and tuning != tuning.for_elementwise() and RowPlan not in plans:
            raise tuning.refuse("this call has no reduction")
        if plans and tuning != tuning.for_reduction() and Plan not in plans:
            raise tuning.refuse("this call has only reductions")


def _each_its_own(roots: Sequence[Traced], taken: Container[int] = ()) -> list[Computed]:
    """A step for each root, even for an input or a repeat, so that each can go to an array of its own."""
    results: list[Computed] = []
    for root in roots:
        is_new = id(root) not in taken and not any(root is other for other in results)
        results.append(root if isinstance(root, Computed) and is_new else copy_of(root))
    return results


def _memory_order(layout: Layout) -> list[int]:
    return [axis for axis in memory_order(len(layout.shape), [layout]) if layout.shape[axis] > 1]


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
    # NumPy broadcasts an elementwise result to `out`, and no reduction's.
    reduces = out.shape != result.shape and any(isinstance(x, Reduced) for x in steps_in_order([result]))
    if not fits or reduces:
        raise ValueError(f"`out` has shape {out.shape}, but the result has shape {result.shape}.")
    if out.overlaps_itself():
        raise ValueError(
            f"`out` overlaps itself (shape {out.shape}, strides {out.byte_strides}), so results would "
            "overwrite each other. Pass a dense array."
        )
