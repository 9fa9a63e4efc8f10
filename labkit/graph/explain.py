"""What `op.explain` returns."""

from typing import Any

from labkit.backends.base import NVRTC_OPTIONS
from labkit.engine.elementwise.plan import Plan
from labkit.engine.elementwise.tuning import Tuning
from labkit.engine.elementwise.walks import Strips, Tiles
from labkit.graph.program import Program


class Explanation:
    """The plan for one call. It prints as a summary, then the part of the source made for this call."""

    def __init__(self, name: str, program: Program) -> None:
        self._name, self._program, self.launch = name, program, program.launch

    @property
    def source(self) -> str:
        """The whole text that is compiled. Empty if the result is."""
        return self.launch.source if self.launch else ""

    @property
    def tuning(self) -> Tuning:
        """The planner's choices, to change with `dataclasses.replace` and pass back as `tuning=`."""
        plan = self._program.plan
        if not plan or not self.launch:
            return Tuning()
        walk = plan.walk
        tile: dict[str, Any] = {}
        if isinstance(walk, Strips):
            tile = {"turns": walk.turns}
        if isinstance(walk, Tiles):
            tile = {"tile": walk.across, "warp": walk.warp_across, "shared": bool(plan.staged)}
        return Tuning(
            vector=walk.lanes,
            block=walk.threads,
            unroll=walk.steps,
            merge=self._program.tuning.merge is not False,
            index_bits=plan.index_bits,
            walk=type(walk).__name__.lower(),
            overlap=self.launch.overlap,
            **tile,
        )

    def inspect(self, arch: str | None = None) -> Any:
        """Registers, spills, access widths, PTX and SASS. No GPU is needed."""
        from labkit.backends.cuda.inspection import inspect_kernel

        if not self.launch:
            raise ValueError("The result is empty, so there is no kernel to inspect.")
        return inspect_kernel(self.launch.source, self.launch.entry, NVRTC_OPTIONS, arch)

    def summary(self) -> str:
        out, launch, plan = self._program.out, self.launch, self._program.plan
        lines = [f"{self._name} -> {out.dtype}{list(out.shape)} on {self._program.backend.name}"]
        if not launch:
            return f"{lines[0]}\nThe result is empty: no launch."
        lines.append(f"grid:    {launch.blocks} blocks of {launch.threads} threads")
        return "\n".join(
            lines + (self._plan_lines(plan) if plan else [f"kernel:  the op's own, {launch.entry}"])
        )

    def _plan_lines(self, plan: Plan) -> list[str]:
        operands = [x for x in self._program.lowering.function().operands if x.kind != "scalar"]
        lines = [f"walk:    {plan.walk}", f"choices: {self.tuning}"]
        labels = ["out", *(x.label for x in operands)]
        rows = zip(labels, (plan.space.out, *plan.space.inputs), plan.accesses(), strict=True)
        for i, (label, operand, access) in enumerate(rows, start=-1):
            how = (
                "through shared memory"
                if i in plan.staged
                else f"{access}{', held' if i in plan.held else ''}"
            )
            extents, strides = zip(*reversed(operand.dims), strict=True)
            lines.append(f"{label + ':':<8} {how}; merged to shape {extents}, strides {strides}")
        return lines

    def __repr__(self) -> str:
        generated = self.source.rpartition('"entry.cuh"')[2] if self._program.plan else ""
        code = [line for line in generated.splitlines() if not line.startswith(("#line", "//"))]
        return "\n".join([self.summary(), "", "\n".join(code).strip()]).strip()
