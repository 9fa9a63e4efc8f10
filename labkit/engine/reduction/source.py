"""A function of rows and a plan in, the kernel's text out. Pure. Sizes never enter the text."""

from collections.abc import Iterator
from pathlib import Path

from labkit.dtypes import c_type
from labkit.engine.function import StepArgument
from labkit.engine.headers import assemble
from labkit.engine.reduction.passes import RowFunction
from labkit.engine.reduction.plan import RowPlan

ENTRY = "lk::labkit_reduction"
_HERE = Path(__file__).parent
_FILES = [_HERE / name for name in ("reducers.cuh", "teams.cuh", "operands.cuh", "reduction.cuh")]
_WALKS = {"rows": "rows", "short": "short_rows", "columns": "columns", "interleaved": "interleaved"}


def kernel_source(function: RowFunction, plan: RowPlan) -> str:
    constants = (
        f"#define LK_CLUSTER {plan.cluster}\n"
        "namespace lk {\n"
        f"enum {{ {', '.join(_WALKS.values())} }} constexpr kWalk = {_WALKS[plan.walk]};\n"
        f"constexpr int kLanes = {plan.lanes}, kSteps = {plan.steps}, kEdges = {plan.edges};\n"
        f"constexpr int kMostThreads = {plan.most_threads};\n"
        f"constexpr int kLeastBlocks = {plan.resident_threads // plan.most_threads};\n"
        f"constexpr int kTotalBytes = {plan.merged_bytes}, kHop = {plan.hop};\n"
        f"constexpr int kTeam = {plan.fixed_team};  // or 0, if it is a launch argument\n"
        f"constexpr bool kIsBlock = {str(plan.is_block).lower()};  // one team of several warps\n"
        f"constexpr bool kIsSpread = {str(plan.is_spread).lower()};\n"
        f"constexpr bool kIsRagged = {str(plan.is_ragged).lower()};\n"
        f"constexpr bool kInRegisters = {str(plan.hold == 'registers').lower()};\n"
        "}"
    )
    files = [*_FILES, *([_HERE / "column_sums.cuh"] if function.sums_across else []), _HERE / "entry.cuh"]
    return assemble(plan.index_bits, constants, files, function.function, _Writer(function, plan).fields())


class _Writer:
    """Operand 3 is the parameter `in3`, the `array3`, this thread's `line3`, and the value `v3`."""

    def __init__(self, function: RowFunction, plan: RowPlan) -> None:
        self._function, self._plan = function, plan
        self._operands = function.function.operands
        self._merges = function.merges(together=plan.walk == "rows")
        # The plan counts the results, and then the operands that are not scalars.
        arrays = (i for i, x in enumerate(self._operands) if x.kind != "scalar")
        self._in_plan = {value: i for i, value in enumerate(arrays, len(function.results))}

    def fields(self) -> dict[str, str]:
        function = self._function
        steps = (function.step(x).definition(x) for x in function.steps if not function.step(x).reduces)
        return {"steps": "\n\n".join(steps), "body": "\n    ".join(self._body()), **self._memory()}

    def _memory(self) -> dict[str, str]:
        function, plan = self._function, self._plan
        geometry, parameters, arrays, in_shared = [f"Walk<{len(plan.head[1])}> walk;"], [], [], []

        def declare(name: str, element: str, data: str, value: str, i: int, kind: str = "Array") -> None:
            maps = "Maps<{}, {}>".format(*map(len, plan.space.maps(i)))
            kind, tile = ("Staged", ", tile") if i in plan.staged else (kind, "")
            geometry.append(f"{maps} {name};")
            arguments = f"{value}, geometry.{name}{tile}"
            arrays.append(f"const {kind}<{element}, {data}, {plan.access(i)}, {maps}> {name}{{{arguments}}};")
            if kind != "Array":
                in_shared.append(f", {name}")

        for i, result in enumerate(function.results):
            element = c_type(result.dtype)
            parameters.append(f"{element}* out{i}")
            kind = "ColumnSums" if result.is_summed else "Array"
            declare(f"result{i}", element, f"{element}*", f"out{i}", i, kind)
        for i, (kind, element, _) in enumerate(self._operands):
            if kind == "scalar":
                parameters.append(f"const {element} v{i}")
            elif kind == "coordinate":
                declare(f"array{i}", element, f"Counting<{element}>", "{}", self._in_plan[i])
            else:
                parameters.append(f"const {element}* in{i}")
                declare(f"array{i}", element, f"const {element}*", f"in{i}", self._in_plan[i])
        return {
            "geometry": "\n  ".join(geometry),
            "parameters": ", ".join(parameters),
            "arrays": "\n  ".join(arrays),
            "loop": "sum_over_rows" if function.sums_across else "for_each_row",
            "in_shared": "".join(in_shared),
        }

    def _body(self) -> Iterator[str]:
        function, plan = self._function, self._plan
        for i in self._in_plan:
            if function.varies[i]:
                yield f"const auto line{i} = thread.{self._line(i)};"
            else:
                yield f"const auto v{i} = thread.row_value(array{i});"
        for i, result in enumerate(function.results):
            if result.varies and not result.is_summed:
                yield f"const auto written{i} = thread.line(result{i});"
        if not function.sums_across:
            yield from self._prefetches("geometry.walk.rows")
        if plan.held and plan.hold == "shared":
            yield "finish_copies();"
        if plan.transposed:
            yield "__syncthreads();"
        for number in range(function.passes + 1):
            for value in function.steps:
                is_row_step = not function.varies[value] and not function.step(value).reduces
                if is_row_step and function.ready[value] == number:
                    yield self._step(value, "kRows")
            if number < function.passes:
                yield from self._pass(number)
            if function.sums_across and number == 0:  # a whole turn ahead, L2 would have dropped it again
                yield from self._prefetches("tile.first + tile.count * kHop")
        for i, result in enumerate(function.results):
            if not result.varies:
                yield f"thread.store_row(result{i}, v{result.value});"

    def _prefetches(self, end: str) -> Iterator[str]:
        for value, operand in self._in_plan.items():
            if operand in self._plan.prefetched:
                yield f"thread.prefetch(array{value}, geometry.walk, {end});"

    def _line(self, value: int) -> str:
        plan, operand = self._plan, self._in_plan[value]
        if operand not in plan.held:
            return f"line(array{value})"
        if plan.hold == "registers":
            return f"in_registers(array{value})"
        loader = "Thread(geometry.walk, tile, 0, false)" if operand in plan.transposed else "thread"
        return f"in_shared(array{value}, {loader})"

    def _pass(self, number: int) -> Iterator[str]:
        function = self._function
        reductions, needed = function.reductions(number), function.needed(number)
        loaded = [value for value in needed if value not in function.steps]
        for value in reductions:
            yield f"Totals<{function.step(value).expression}> total{value};"
        yield f"thread.pass([&](auto step{''.join(f', auto v{value}' for value in loaded)}) {{"
        yield "  constexpr int N [[maybe_unused]] = step.kWidth;"
        for value in needed[len(loaded) :]:
            yield f"  {self._step(value, 'N')}"
        for value in reductions:
            step = function.step(value)
            lanes = [f"[&](int i) {{ return {self._lane(x)}; }}" for x in step.arguments]
            for first in range(0, len(lanes), step.arity):
                yield f"  step.add(total{value}, {', '.join(lanes[first : first + step.arity])});"
        for i, result in enumerate(function.results):
            if result.varies and number == function.passes - 1:
                target = f"add_to(result{i}" if result.is_summed else f"store(written{i}"
                yield f"  step.{target}, v{result.value});"
        yield f"}}{''.join(f', line{value}' for value in loaded)});"
        for turn, values in enumerate(self._merges):
            if values[0] in reductions:
                yield f"thread.merge({turn}, {len(self._merges)}, {', '.join(f'total{x}' for x in values)});"
        for value in reductions:
            yield f"const auto v{value} = total{value}.result<{c_type(function.step(value).dtype)}>();"
        for value, exp_sum in function.found_by.items():
            if exp_sum in reductions:
                yield f"const auto v{value} = total{exp_sum}.top<{c_type(function.step(value).dtype)}>();"

    def _step(self, value: int, width: str) -> str:
        arguments = ", ".join(map(self._lane, self._function.step(value).arguments))
        return f"const auto v{value} = each<{width}>([&](int i) {{ return step{value}({arguments}); }});"

    def _lane(self, argument: StepArgument) -> str:
        is_pack = argument.value in self._function.steps or argument.value in self._in_plan
        return argument.converted(f"v{argument.value}{'[i]' if is_pack else ''}")
