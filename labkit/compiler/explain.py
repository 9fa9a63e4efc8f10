"""What `op.explain` returns."""

from collections.abc import Iterator
from dataclasses import replace

from labkit.backends.base import NVRTC_OPTIONS
from labkit.backends.cuda.inspection import Inspection, inspect_kernel
from labkit.backends.launch import Launch
from labkit.compiler.program import Program
from labkit.compiler.stage import Stage
from labkit.engine.elementwise.walks import Strips, Tiles
from labkit.engine.reduction.mapping import MOST_STEPS
from labkit.engine.reduction.plan import RowPlan
from labkit.engine.tuning import Tuning

_ROW_CHOICES = ("walk", "hold", "team", "cluster", "splits")  # a RowPlan and a Tuning name these alike


class Explanation:
    """The plan for one call of an op, from `lk.Op.explain`.

    It prints the grid, the walk (the order in which threads visit elements), how each operand is read, and
    the code generated for the call. If the call takes several launches, `source`, `tuning` and `inspect`
    raise `TypeError`, and `summary` describes each launch.

    Attributes:
        source: The whole text that is compiled. It depends on dtypes, ranks and access modes, and never on a
            size or a scalar's value. It is empty if the result is empty.
        tuning: The planner's choices, as an `lk.Tuning`. Change them with `dataclasses.replace`, and pass
            them back as `tuning=`.
    """

    def __init__(self, name: str, program: Program) -> None:
        self._name, self._backend = name, program.backend.name
        self._stages = program.stages or [Stage("", (), [], [])]

    @property
    def launch(self) -> Launch | None:
        return self._only_stage().launch

    @property
    def source(self) -> str:
        """The whole text that is compiled. Empty if the result is."""
        return self.launch.source if self.launch else ""

    @property
    def tuning(self) -> Tuning:
        """The planner's choices, to change with `dataclasses.replace` and pass back as `tuning=`."""
        return self._choices(self._only_stage())

    def inspect(self, arch: str | None = None) -> Inspection:
        """Compile the call's kernel, and return an `lk.Inspection`. It needs no GPU.

        Args:
            arch: The target, such as `"sm_80"`. The default is the GPU's, or `"sm_90"` without one.
        """
        if not self.launch:
            raise ValueError("The result is empty, so there is no kernel to inspect.")
        return inspect_kernel(self.launch.source, self.launch.entry, NVRTC_OPTIONS, arch)

    def summary(self) -> str:
        """Return the plan of each launch as text, without the code."""
        if len(self._stages) == 1:
            return self._describe(self._name, self._stages[0])
        return "\n\n".join(self._describe(f"{self._name}, {stage.name}", stage) for stage in self._stages)

    def __repr__(self) -> str:
        sources = (stage.launch.source for stage in self._stages if stage.launch and stage.plan)
        lines = (line for source in sources for line in source.rpartition('"entry.cuh"')[2].splitlines())
        code = "\n".join(line for line in lines if not line.startswith(("#line", "//")))
        return f"{self.summary()}\n\n{code.strip()}".strip()

    def _only_stage(self) -> Stage:
        if len(self._stages) > 1:
            raise TypeError(f"This call of {self._name} is {len(self._stages)} kernels. See `summary()`.")
        return self._stages[0]

    def _choices(self, stage: Stage) -> Tuning:
        if not (stage.plan and stage.launch):
            return Tuning()
        plan = stage.plan
        merge, overlap = stage.tuning.merge is not False, stage.launch.overlap
        choices = Tuning(merge=merge, overlap=overlap, index_bits=plan.index_bits)
        if isinstance(plan, RowPlan):
            # `block` and `turns` follow from the rest, unless forced. So do more steps than `unroll` takes.
            unroll = plan.steps if plan.steps <= MOST_STEPS else None
            choices = replace(choices, block=stage.tuning.block, turns=stage.tuning.turns, unroll=unroll)
            return replace(choices, vector=plan.lanes, **{name: getattr(plan, name) for name in _ROW_CHOICES})
        walk, name = plan.walk, type(plan.walk).__name__.lower()
        choices = replace(choices, walk=name, vector=walk.lanes, block=walk.threads, unroll=walk.steps)
        if isinstance(walk, Tiles):
            return replace(choices, tile=walk.across, warp=walk.warp_across, shared=bool(plan.staged))
        return replace(choices, turns=walk.turns) if isinstance(walk, Strips) else choices

    def _describe(self, name: str, stage: Stage) -> str:
        results = ", ".join(f"{out.dtype}{list(out.shape)}" for out in stage.outs)
        title = f"{name} -> {results} on {self._backend}"
        launch, plan = stage.launch, stage.plan
        if not launch:
            return f"{title}\nThe result is empty: no launch."
        lines = [title, f"grid:    {launch.blocks} blocks of {launch.threads} threads"]
        if not plan:
            return "\n".join([*lines, f"kernel:  the op's own, {launch.entry}"])
        if isinstance(plan, RowPlan):
            return "\n".join([*lines, f"choices: {self._choices(stage)}", *_rows(stage, plan)])
        lines += [f"walk:    {plan.walk}", f"choices: {self._choices(stage)}"]
        rows = zip(
            ("out", *stage.labels, *["out"] * len(plan.space.other_outs)),
            plan.space.operands,
            plan.accesses(),
            strict=True,
        )
        for i, (label, operand, access) in enumerate(rows, start=-1):
            how = f"{access}, held" if i in plan.held else str(access)
            if i in plan.staged:
                how = "through shared memory"
            extents, strides = zip(*reversed(operand.dims), strict=True)
            lines.append(f"{label + ':':<8} {how}; merged to shape {extents}, strides {strides}")
        return "\n".join(lines)


def _rows(stage: Stage, plan: RowPlan) -> Iterator[str]:
    space, threads = plan.space, plan.team * plan.parts
    yield f"rows:    {space.rows} of {space.length}; {plan.rows_a_block} a block, {threads} threads a row"
    for i, label in enumerate((*["out"] * len(stage.outs), *stage.labels)):
        how = plan.access(i) if space.operands[i].varies else "one value a row"
        if space.operands[i].use == "summed":
            how = "summed across a block's rows, in shared memory"
        if i in plan.staged:
            how += ", through a tile in shared memory"
        if i in plan.held:
            how += ", held in registers" if plan.hold == "registers" else ", held in shared memory"
        elif space.operands[i].use == "reread" and i not in plan.staged:
            how += ", read in each pass"
        yield f"{label + ':':<8} {how}"
