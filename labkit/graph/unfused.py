"""A fused op run the plain way, with a launch and an array for each step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from labkit.backends.base import Array, Backend
from labkit.engine.elementwise.tuning import Tuning
from labkit.graph.formula import Applied
from labkit.graph.nodes import Argument, Expanded, Traced
from labkit.graph.op import Op
from labkit.graph.program import Program
from labkit.layout import Layout


class Chain:
    """Takes a Program's place. Each step's result joins the values, after the op's own inputs."""

    direct = None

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
        self.backend = backend
        self.steps: list[tuple[str, Program]] = []
        known, labels = list(inputs), list(names)
        results: dict[int, Argument] = {}

        def materialise(node: Traced) -> Traced:
            if isinstance(node, Expanded):
                return replace(node, source=materialise(node.source))
            if not isinstance(node, Applied):
                return node
            if id(node) not in results:
                step = replace(node, operands=tuple(map(materialise, node.operands)))
                program = Program(
                    step, tuple(known), labels, out if node is root else None, backend, device, tuning
                )
                self.steps.append((node.formula.name, program))
                results[id(node)] = Argument(program.out.dtype, node.shape, len(known), program.out, [])
                known.append(results[id(node)])
                labels.append(node.formula.name)
            return results[id(node)]

        materialise(root)
        self.out, self._input_count = self.steps[-1][1].out, len(inputs)

    def offer(self, kernel: Callable[..., Any], params: dict[str, Any]) -> None:
        """An op's own kernel is no step of the chain."""

    def clashes(self, values: Sequence[Any], out_address: int) -> tuple[int, ...]:
        unallocated = [0] * (len(self.steps) - 1)
        return self.steps[-1][1].clashes([*values, *unallocated], out_address)

    def results(
        self, arrays: Sequence[Any], values: Sequence[Any], out: Array = None, address: int = 0
    ) -> list[Array]:
        arrays, values = list(arrays), list(values)
        for _, program in self.steps[:-1]:
            arrays.append(program.run(arrays, values))
            values.append(self.backend.address(arrays[-1]))
        return [*arrays[self._input_count :], self.steps[-1][1].run(arrays, values, out, address)]

    def run(self, arrays: Sequence[Any], values: Sequence[Any], out: Array = None, address: int = 0) -> Array:
        return self.results(arrays, values, out, address)[-1]


class Unfused(Op):
    def _program(self, *arguments: Any) -> Any:
        return Chain(*arguments)

    def steps(self, *args: Any, **keywords: Any) -> list[tuple[str, Array]]:
        """The name and the result of each step, in order."""
        chain: Any
        chain, inputs, values, _ = self._ready(args, None, keywords)
        return [
            (name, result)
            for (name, _), result in zip(chain.steps, chain.results(inputs, values), strict=True)
        ]

    def prepare(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError(f"The unfused {self.name} is several launches. Prepare or explain the fused op.")

    explain = prepare
