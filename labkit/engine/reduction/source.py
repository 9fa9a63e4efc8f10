"""A function of rows and a plan in, the kernel's text out. Pure. Sizes never enter the text."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from string import Template
from typing import NamedTuple

from labkit.dtypes import c_type
from labkit.engine.function import StepArgument
from labkit.engine.headers import prelude, read
from labkit.engine.reduction.passes import RowFunction
from labkit.engine.reduction.plan import RowPlan

ENTRY = "lk::labkit_reduction"
_HERE = Path(__file__).parent
_WALKS = {"rows": "rows", "short": "short_rows", "columns": "columns", "interleaved": "interleaved"}

_LINES = {
    "": "line({})",
    "registers": "in_registers({})",
    "shared": "in_shared({}, thread)",
    "transposed": "in_shared({}, Thread(geometry.walk, tile, 0, false))",
}


class _ArrayForm(NamedTuple):
    ranks: tuple[int, ...]
    access: str
    is_staged: bool
    hold: str


class _RowVariant(NamedTuple):
    """All that the text takes from a plan."""

    index_bits: int
    constants: str
    head_rank: int
    arrays: tuple[_ArrayForm, ...]  # the results, then the operands that are not scalars


def kernel_source(function: RowFunction, plan: RowPlan) -> str:
    arrays = tuple(
        _ArrayForm(
            tuple(map(len, plan.space.maps(i))),
            plan.access(i),
            i in plan.staged,
            "transposed" if i in plan.transposed else plan.hold if i in plan.held else "",
        )
        for i in range(len(plan.space.operands))
    )
    constants = (
        f"#define LK_CLUSTER {plan.cluster}\n"
        "namespace lk {\n"
        f"enum {{ {', '.join(_WALKS.values())} }} constexpr kWalk = {_WALKS[plan.walk]};\n"
        f"constexpr int kLanes = {plan.lanes}, kSteps = {plan.steps}, kEdges = {plan.edges};\n"
        f"constexpr int kMostThreads = {plan.most_threads};\n"
        f"constexpr int kLeastBlocks = {plan.resident_threads // plan.most_threads};\n"
        f"constexpr int kTotalBytes = {plan.total_bytes}, kHop = {plan.hop};\n"
        f"constexpr bool kIsAlone = {str(plan.team == 1).lower()};\n"
        f"constexpr bool kIsSpread = {str(plan.is_spread).lower()};\n"
        f"constexpr bool kIsRagged = {str(plan.is_ragged).lower()};\n"
        f"constexpr bool kInRegisters = {str(plan.hold == 'registers').lower()};\n"
        "}"
    )
    return _source(function, _RowVariant(plan.index_bits, constants, len(plan.head[1]), arrays))


@lru_cache(maxsize=4096)
def _source(function: RowFunction, variant: _RowVariant) -> str:
    parts = [
        prelude(variant.index_bits),
        variant.constants,
        *(read(_HERE.parent / name) for name in ("complex.cuh", "loads.cuh")),
        *(read(_HERE / name) for name in ("reducers.cuh", "teams.cuh", "operands.cuh", "reduction.cuh")),
        *([read(_HERE / "column_sums.cuh")] if function.sums_across else []),
        *dict.fromkeys(step.header for step in function.function.steps if step.header),
        Template(read(_HERE / "entry.cuh")).substitute(_Writer(function, variant).fields()),
    ]
    return "\n".join(parts)


class _Writer:
    """Operand 3 is the parameter `in3`, the `array3`, this thread's `line3`, and the value `v3`."""

    def __init__(self, function: RowFunction, variant: _RowVariant) -> None:
        self._function, self._variant = function, variant
        self._operands = function.function.operands
        self._merges = [x for number in range(function.passes) for x in function.reductions(number)]
        forms = iter(variant.arrays[len(function.results) :])
        self._forms = {i: next(forms) for i, x in enumerate(self._operands) if x.kind != "scalar"}

    def fields(self) -> dict[str, str]:
        function = self._function
        steps = (function.step(x).definition(x) for x in function.steps if not function.step(x).reduces)
        return {"steps": "\n\n".join(steps), "body": "\n    ".join(self._body()), **self._memory()}

    def _memory(self) -> dict[str, str]:
        function = self._function
        geometry, parameters, arrays, in_shared = [f"Walk<{self._variant.head_rank}> walk;"], [], [], []

        def declare(
            name: str, element: str, data: str, value: str, form: _ArrayForm, kind: str = "Array"
        ) -> None:
            maps = f"Maps<{form.ranks[0]}, {form.ranks[1]}>"
            kind, tile = ("Staged", ", tile") if form.is_staged else (kind, "")
            geometry.append(f"{maps} {name};")
            arguments = f"{value}, geometry.{name}{tile}"
            arrays.append(f"const {kind}<{element}, {data}, {form.access}, {maps}> {name}{{{arguments}}};")
            if kind != "Array":
                in_shared.append(f", {name}")

        for i, (result, form) in enumerate(zip(function.results, self._variant.arrays, strict=False)):
            element = c_type(result.dtype)
            parameters.append(f"{element}* out{i}")
            kind = "ColumnSums" if result.is_summed else "Array"
            declare(f"result{i}", element, f"{element}*", f"out{i}", form, kind)
        for i, (kind, element, _) in enumerate(self._operands):
            if kind == "scalar":
                parameters.append(f"const {element} v{i}")
            elif kind == "coordinate":
                declare(f"array{i}", element, f"Counting<{element}>", "{}", self._forms[i])
            else:
                parameters.append(f"const {element}* in{i}")
                declare(f"array{i}", element, f"const {element}*", f"in{i}", self._forms[i])
        return {
            "geometry": "\n  ".join(geometry),
            "parameters": ", ".join(parameters),
            "arrays": "\n  ".join(arrays),
            "loop": "sum_over_rows" if function.sums_across else "for_each_row",
            "in_shared": "".join(in_shared),
        }

    def _body(self) -> Iterator[str]:
        function = self._function
        for i, form in self._forms.items():
            if function.varies[i]:
                yield f"const auto line{i} = thread.{_LINES[form.hold].format(f'array{i}')};"
            else:
                yield f"const auto v{i} = thread.row_value(array{i});"
        for i, result in enumerate(function.results):
            if result.varies and not result.is_summed:
                yield f"const auto written{i} = thread.line(result{i});"
        holds = {form.hold for form in self._forms.values()}
        if holds & {"shared", "transposed"}:
            yield "finish_copies();"
        if "transposed" in holds:
            yield "__syncthreads();"
        for number in range(function.passes + 1):
            for value in function.steps:
                is_row_step = not function.varies[value] and not function.step(value).reduces
                if is_row_step and function.ready[value] == number:
                    yield self._step(value, "kRows")
            if number < function.passes:
                yield from self._pass(number)
        for i, result in enumerate(function.results):
            if not result.varies:
                yield f"thread.store_row(result{i}, v{result.value});"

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
            terms = (f"[&](int i) {{ return {self._lane(x)}; }}" for x in function.step(value).arguments)
            yield f"  step.add(total{value}, {', '.join(terms)});"
        for i, result in enumerate(function.results):
            if result.varies and number == function.passes - 1:
                target = f"add_to(result{i}" if result.is_summed else f"store(written{i}"
                yield f"  step.{target}, v{result.value});"
        yield f"}}{''.join(f', line{value}' for value in loaded)});"
        for value in reductions:
            yield f"thread.merge(total{value}, {self._merges.index(value)}, {len(self._merges)});"
            yield f"const auto v{value} = total{value}.result<{c_type(function.step(value).dtype)}>();"

    def _step(self, value: int, width: str) -> str:
        arguments = ", ".join(map(self._lane, self._function.step(value).arguments))
        return f"const auto v{value} = each<{width}>([&](int i) {{ return step{value}({arguments}); }});"

    def _lane(self, argument: StepArgument) -> str:
        is_pack = argument.value in self._function.steps or argument.value in self._forms
        return argument.converted(f"v{argument.value}{'[i]' if is_pack else ''}")
