"""A program's launches for another number of rows, with the same kernels and without planning. Pure."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from labkit.backends.geometry import Dim3
from labkit.compiler.program import Program
from labkit.compiler.stage import Stage
from labkit.engine.elementwise.plan import Plan
from labkit.engine.reduction.plan import RowPlan
from labkit.layout import Shape, ceil_div

_MOST_BYTES_A_BLOCK = 128 << 10  # of one row. Beyond it, a few rows are better shared among more blocks


class Sizes(NamedTuple):
    """All of a program that the sizes of its arrays decide."""

    shapes: list[Shape]  # of its buffers
    launches: list[tuple[Dim3, bytes]]  # the grid and the constants of each stage that has a kernel


def sizes_of(program: Program) -> Sizes:
    launches = [(x.launch.geometry.grid, x.launch.constants) for x in program.stages if x.launch]
    return Sizes([layout.shape for layout in program.layouts], launches)


def rescaled(primes: Sequence[int], sizes: Sequence[int], size: int) -> int:
    """With each of the primes among its factors replaced by its size."""
    for prime, new in zip(primes, sizes, strict=True):
        size = size // prime * new if size % prime == 0 else size
    return size


class Resizing:
    """Of a program whose varying sizes are `primes`. It takes each stage to grow with their product.

    That must be confirmed against a program that was planned for other sizes.
    """

    def __init__(self, program: Program, primes: Sequence[int]) -> None:
        self._primes, self._count = primes, prod(primes)
        self._shapes = [layout.shape for layout in program.layouts]
        self._stages: list[tuple[Plan | RowPlan, int | None]] = []  # with the stage whose sums each merges
        # By buffer, the stage that leaves a partial row in it for each block.
        self._summed: dict[int, int] = {}
        # The products of the sizes for which the launches are both right and well chosen.
        self.counts = range(1, self._count + 1)
        self._multiprocessors = program.backend.capacity(program.device).multiprocessors
        self.is_possible = all(self._add(stage, program.input_count) for stage in program.stages)

    def _add(self, stage: Stage, inputs: int) -> bool:
        if (plan := stage.plan) is None:
            return False
        sources = {self._summed.get(place.position - inputs) for place in (*stage.reads, *stage.gathers)}
        if len(sources) > 1:  # their rows are equally many only while both fill the device
            return False
        merged = sources.pop() if sources else None
        self._stages.append((plan, merged))
        if isinstance(plan, Plan):
            return merged is None and plan.space.size % self._count == 0
        if merged is not None:
            return plan.takes_any_length
        for target, operand in zip(stage.targets, plan.space.operands, strict=False):
            if operand.use == "summed":
                self._summed[target.position - inputs] = len(self._stages) - 1
        if plan.space.length * plan.space.element_bytes > _MOST_BYTES_A_BLOCK * plan.cluster:
            least = ceil_div(self._multiprocessors * self._count, plan.space.rows * plan.cluster)
            self.counts = range(max(least, self.counts.start), self.counts.stop)
        return plan.takes_any_rows and plan.space.rows % self._count == 0

    def at(self, sizes: Sequence[int]) -> Sizes:
        count, launches = prod(sizes), []
        tiles: list[int] = []
        for plan, merged in self._stages:
            if isinstance(plan, Plan):
                blocks, constants = plan.launch_for(plan.space.size // self._count * count)
            elif merged is None:
                blocks, constants = plan.launch_for(plan.space.rows // self._count * count, plan.space.length)
            else:
                blocks, constants = plan.launch_for(plan.space.rows, tiles[merged])
            launches.append(((blocks, 1, 1), constants))
            tiles.append(blocks // plan.parts if isinstance(plan, RowPlan) else blocks)
        shapes = [tuple([rescaled(self._primes, sizes, n) for n in shape]) for shape in self._shapes]
        for buffer, stage in self._summed.items():
            shapes[buffer] = (tiles[stage], *self._shapes[buffer][1:])
        return Sizes(shapes, launches)
