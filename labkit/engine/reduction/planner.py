"""The reduction planner: a space and a Tuning in, a plan out. Pure, and led by ranges of length."""

from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from labkit.engine.reduction import thresholds
from labkit.engine.reduction.across_rows import AcrossRows
from labkit.engine.reduction.along_rows import AlongRows, ShortRows, SummedRows, whole_team
from labkit.engine.reduction.interleaved_rows import InterleavedRows
from labkit.engine.reduction.mapping import MOST_STEPS, MOST_THREADS, OnDevice, ThreadMapping
from labkit.engine.reduction.plan import WARP, RowPlan
from labkit.engine.reduction.space import RowSpace
from labkit.engine.tuning import Tuning
from labkit.layout import VECTOR_BYTES, Shape, ceil_div, power_down

_MAPPINGS: dict[str, type[ThreadMapping]] = {
    "rows": AlongRows,
    "short": ShortRows,
    "columns": AcrossRows,
    "interleaved": InterleavedRows,
}
_MOST_BLOCKS = 2**31 - 1


class SplitReduction(NamedTuple):
    """A first launch reduces only these axes, each row in so many parts. A second merges what it leaves."""

    axes: Shape
    splits: int


@dataclass(frozen=True)
class RowPlanner(OnDevice):
    space: RowSpace
    total_bytes: int  # of the largest of one row's totals
    pass_bytes: int  # of the most that one pass adds to

    def split_reduction(self, may_read_twice: bool) -> SplitReduction | None:
        """None if one launch serves. `may_read_twice` allows one for speed, where the rows could be held."""
        space, tuning = self.space, self.tuning
        if tuning.splits == 1 or not space.length:
            return None
        if tuning.splits and tuning.hold not in (None, "none"):
            raise tuning.refuse("a row that is split over launches cannot be held")
        if tuning.splits:
            return SplitReduction(space.axes, tuning.splits)
        whole = self._chosen()
        if may_read_twice and self._holds_poorly(whole):
            streaming = replace(self, tuning=replace(tuning, hold="none"))
            return SplitReduction(space.axes, max(2, streaming._splits()))
        if whole.hold != "none" or whole.walk == "short" or tuning.hold:
            return None
        axes = self._first_axes(whole)
        splits = replace(self, space=replace(space, axes=axes))._splits()
        return SplitReduction(axes, splits) if splits > 1 or axes != space.axes else None

    def _holds_poorly(self, plan: RowPlan) -> bool:
        """Whether few warps would move long columns an element at a time. Two reads are faster than that."""
        space = self.space
        is_by_element = (
            plan.walk == "columns" and (plan.is_spread or plan.lanes == 1) and space.widest in (2, 4)
        )
        is_long = space.is_reread and space.writes_rows and space.length > thresholds.HELD_ODD_LENGTH
        return is_by_element and is_long and self._is_large() and not self._is_forced()

    def leaves_transposing(self) -> bool:
        """Whether the rows are better read again, by the elementwise kernel, whose tiles transpose them."""
        return self._is_transposing() and not self._transposes_in_shared()

    def _is_transposing(self) -> bool:
        space = self.space
        is_long = space.length >= thresholds.TRANSPOSED_LENGTH[space.widest >= 4]
        is_worth_it = is_long and self._is_large() and not self._is_forced()
        return is_worth_it and space.transposes(thresholds.TRANSPOSED_BYTES)

    def _is_large(self) -> bool:
        return self.space.rows * self.space.length >= thresholds.LARGE_ELEMENTS * self.busy_threads

    def _is_forced(self) -> bool:
        return self.tuning != Tuning(index_bits=self.tuning.index_bits, overlap=self.tuning.overlap)

    def _transposes_in_shared(self) -> bool:
        """Whether interleaved teams can transpose the rows. Wide elements gain nothing by that."""
        space = self.space
        if not (space.is_reread and space.is_row_transpose and space.widest == 2) or space.summed_bytes:
            return False
        row_bytes = space.length * sum(space.operands[i].itemsize for i in space.large_inputs)
        blocks = min(self.capacity.cluster, thresholds.SHARED_TILE_CLUSTER)
        room = blocks * min(thresholds.SHARED_TILE_BYTES, self.capacity.shared_bytes // 2)
        return thresholds.SHARED_TILE_ROWS * row_bytes <= room and self._is_transposing()

    def can_sum_across(self) -> bool:
        """Whether the sums across rows fit into the kernel, as the tuning asks for it."""
        tuning = self.tuning
        if (
            not self.space.runs_along_rows
            or self.leaves_transposing()
            or tuning.walk not in (None, "rows")
            or tuning.splits not in (None, 1)
        ):
            return False
        return not self._fault(self._chosen())

    def plan(self, splits: int = 1) -> RowPlan:
        chosen = self._chosen(splits)
        if reason := self._fault(chosen):
            raise self.tuning.refuse(reason)
        return replace(chosen, index_bits=self._index_bits(chosen))

    def _fault(self, plan: RowPlan) -> str:
        is_short, most = plan.walk == "short", self.capacity.cluster
        is_too_long = not plan.vectors_a_thread <= plan.steps <= 2 * MOST_STEPS
        faults = {
            "only a row that several passes read is held": plan.hold != "none" and not self.space.is_reread,
            "a row is too long for registers": plan.hold == "registers" and is_too_long,
            "an empty row is not held": plan.hold != "none" and not self.space.length,
            "`turns` is only for short or summed rows": self.tuning.turns and not plan.tile_rows,
            "a short row is not shared among blocks": is_short and plan.parts > 1,
            f"this device's clusters have at most {most} blocks": plan.cluster > most,
            f"a block of {plan.slots} teams of {plan.team} is not possible": not self._can_merge(plan),
            f"it needs {plan.shared_bytes} bytes of shared memory": not self._fits(plan),
            f"it needs {plan.blocks} blocks, more than a grid holds": plan.blocks > _MOST_BLOCKS,
        }
        return next((reason for reason, holds in faults.items() if holds), "")

    def _can_merge(self, plan: RowPlan) -> bool:
        if plan.threads > MOST_THREADS or self.tuning.block not in (None, plan.threads):
            return False
        is_block = plan.walk == "rows" and plan.slots == 1
        return plan.interleaves or (plan.team == whole_team(plan.team) and (plan.team <= WARP or is_block))

    def _fits(self, plan: RowPlan) -> bool:
        return plan.shared_bytes <= self.capacity.shared_bytes

    def _first_axes(self, whole: RowPlan) -> Shape:
        """Vectors cannot follow a row of several dimensions if the innermost is odd or short."""
        space = self.space
        extent, inner = space.reduced[0][0], space.innermost_axes
        is_small = space.rows * space.length < self.busy_threads
        if whole.walk != "rows" or len(space.reduced) == 1 or space.is_reread or is_small:
            return space.axes
        is_aligned = all(whole.access(i) == "vector" for i in space.large)
        if is_aligned and whole.lanes * space.widest == VECTOR_BYTES and extent >= 8 * whole.lanes:
            return space.axes
        if extent >= thresholds.PEELED_LENGTH:
            return inner
        is_worth_it = space.length // extent >= thresholds.PEELED_LENGTH // 4
        return tuple(axis for axis in space.axes if axis not in inner) if is_worth_it else space.axes

    def _splits(self) -> int:
        """Blocks that each take long must be many, or the last few run alone."""
        whole = self._chosen()
        # A second launch reads the rows again, where one launch would mostly find them in L2.
        enough = self.busy_threads // 4 if self.space.is_reread else thresholds.WAVES * self.busy_threads
        is_long = whole.vectors_a_thread > thresholds.SPLIT_BATCHES * whole.steps
        if not is_long or whole.blocks * whole.threads >= enough:
            return 1
        half = self._chosen(splits=2)
        wanted = ceil_div(2 * thresholds.WAVES * self.busy_threads, half.blocks // 2 * half.threads)
        # But a block must read far more than the totals that it leaves.
        row_bytes = self.space.length * self.space.element_bytes
        affordable = row_bytes // max(1, self.total_bytes * thresholds.READ_FOR_EACH_WRITTEN)
        return max(1, min(wanted, half.vectors_a_thread // half.steps, affordable))

    def _chosen(self, splits: int = 1) -> RowPlan:
        space, tuning = self.space, self.tuning
        walk = tuning.walk or self._walk(splits)
        plan = RowPlan(space, walk, self._lanes(walk), self.total_bytes, self.pass_bytes, splits=splits)
        if walk == "short" and not (plan.staged and space.length):
            raise tuning.refuse("the short walk needs rows that lie one after another")
        mapping = (SummedRows if space.summed_bytes else _MAPPINGS[walk])(self.capacity, tuning)
        ways = {"registers": mapping.in_registers, "shared": mapping.in_shared, "none": mapping.streamed}
        if hold := tuning.hold or ("shared" if self._transposes_in_shared() else None):
            return ways[hold](replace(plan, hold=hold))
        if space.is_reread and space.length:
            held = mapping.in_registers(replace(plan, hold="registers"))
            most_team = thresholds.REGISTER_TEAM * (2 if space.summed_bytes else 1)
            is_small_team = held.team <= most_team or held.steps <= 2 or tuning.team
            most_steps = tuning.unroll or mapping.register_steps(held) * (5 if walk == "rows" else 4) // 4
            if is_small_team and held.vectors_a_thread <= most_steps and self._fits(held):
                return held
            held = plan if walk == "short" else mapping.in_shared(replace(plan, hold="shared"))
            if held.held and self._fits(held):
                return held
        return mapping.streamed(plan)

    def _walk(self, splits: int) -> str:
        if self._transposes_in_shared():
            return "interleaved"
        tuning = self.tuning
        is_wide = splits > 1 or tuning.cluster not in (None, 1) or (tuning.team or 1) > WARP
        if not (is_wide or tuning.hold == "shared" or self.space.summed_bytes) and self._is_short():
            return "short"
        if self.space.runs_along_rows:
            return "rows"
        return "interleaved" if self._has_long_odd_columns() else "columns"

    def _has_long_odd_columns(self) -> bool:
        """Of a row op. Lanes that no vector joins would each pay for their own totals and addresses."""
        space = self.space
        if self._is_forced() or not (space.is_reread and space.writes_rows and len(space.reduced) == 1):
            return False
        most = self.capacity.cluster * thresholds.INTERLEAVED_TEAM * thresholds.REGISTER_ELEMENTS
        is_long = thresholds.INTERLEAVED_LENGTH[space.widest >= 4] <= space.length <= most
        is_odd = space.side > WARP and space.side % self._lanes("columns") != 0
        return (
            is_long
            and is_odd
            and space.widest in (2, 4)
            and not space.transposes(thresholds.TRANSPOSED_BYTES)
        )

    def _is_short(self) -> bool:
        space = self.space
        slabs = [(space.slab(i), space.operands[i].itemsize) for i in space.large] if space.length else []
        tile_bytes = sum((slab or 0) * itemsize for slab, itemsize in slabs)
        most_bytes = min(thresholds.SLAB_BYTES, self.capacity.shared_bytes // 2)
        if not slabs or not slabs[0][0] or tile_bytes > most_bytes:
            return False
        return self._has_short_rows() if space.runs_along_rows else self._has_narrow_columns()

    def _has_short_rows(self) -> bool:
        space = self.space
        row_bytes = space.reduced[0][0] * space.widest
        if self._aligned_lanes(across=False) * space.widest < VECTOR_BYTES:
            return row_bytes < thresholds.SHORT_ROW_BYTES
        return space.writes_rows and row_bytes < thresholds.SHORT_ALIGNED_ROW_BYTES

    def _has_narrow_columns(self) -> bool:
        space, lanes = self.space, self._aligned_lanes(across=True)
        if space.widest == 1 and lanes >= 8 and space.length <= WARP // 2:  # a tile is read byte by byte
            return False
        if space.is_reread and space.length > thresholds.REGISTER_ELEMENTS * space.team_without_conflicts(4):
            return False
        is_aligned = lanes * space.widest == VECTOR_BYTES
        narrow_bytes = thresholds.NARROW_COLUMNS_BYTES if is_aligned else thresholds.SHORT_ROW_BYTES
        return space.side * space.widest < narrow_bytes

    def _aligned_lanes(self, across: bool) -> int:
        """The most with which no vector spans two dimensions, and the first large operand is aligned."""
        space = self.space
        lanes = gcd(VECTOR_BYTES // space.widest, (space.kept if across else space.reduced)[0][0])
        while lanes > 1 and space.large and space.access(space.large[0], lanes, across) != "vector":
            lanes //= 2
        return lanes

    def _lanes(self, walk: str) -> int:
        space, across = self.space, walk == "columns"
        extent, *strides = (space.kept if across else space.reduced)[0]
        most = VECTOR_BYTES // space.widest
        # Only a row of one dimension may have edges.
        fitting = gcd(extent, most) if across or len(space.reduced) > 1 else min(power_down(extent), most)
        if asked := self.tuning.vector:
            limit = most if across else fitting  # across rows, any that do not fit are spread
            if asked > limit:
                raise self.tuning.refuse(f"these rows take vectors of at most {limit}")
            return asked
        if walk == "interleaved":
            return fitting
        aligned = self._aligned_lanes(across)
        if walk == "short":
            by_lane = 8 if space.widest == 1 and extent >= 2 * WARP else 4
            return aligned if aligned >= 4 else min(fitting, by_lane)
        if across:
            if fitting * space.widest < thresholds.SPREAD_BYTES and (uneven := self._uneven_lanes()):
                return uneven
            # Each lane has totals of its own. Few suit a row in registers, and results that are wide.
            is_held = space.is_reread and space.length <= thresholds.REGISTER_TEAM
            fitting = min(fitting, 4 if is_held or space.has_wide_results else 8)
        if space.large and strides[space.large[0]] != 1:  # a load a lane, which long vectors spread over L1
            return min(fitting, max(1, 8 // space.widest))
        return min(fitting, aligned) if space.writes_rows and (across or len(space.reduced) > 1) else fitting

    def _uneven_lanes(self) -> int:
        """For columns that no vector fits, and so are ragged or spread. 0 if too few lie side by side."""
        space = self.space
        most = VECTOR_BYTES // space.widest
        is_cheap = self.total_bytes <= 4 or space.widest > 1
        is_whole = is_cheap and (space.length > WARP or space.stores_vectors(most))
        ragged = min(power_down(space.side), most if is_whole else most // 2)
        if space.suits_words(ragged):
            return ragged
        is_light = not space.is_reread and self.total_bytes <= 4 and space.length >= WARP
        is_light |= space.widest == 1 and not space.has_wide_results
        if space.side >= WARP:
            return min(most, 8 if is_light else 4)
        return 4 if space.widest == 1 and space.side % 2 and space.rows >= MOST_THREADS else 0

    def _index_bits(self, plan: RowPlan) -> int:
        space = self.space
        # The last threads compute positions past the end before they find that they are idle.
        past_the_end = space.length + (plan.steps + plan.edges + 1) * plan.team * plan.parts * plan.lanes
        partials = plan.tiles if space.summed_bytes else plan.splits
        ends = (abs(end) + x.split_stride * partials for x in space.operands for end in x.layout.reach())
        fits = max(past_the_end, plan.padded_rows + plan.hop * plan.rows_a_block, *ends) < 2**31
        if self.tuning.index_bits == 32 and not fits:
            raise self.tuning.refuse("these arrays reach past 2^31 elements")
        return self.tuning.index_bits or (32 if fits else 64)
