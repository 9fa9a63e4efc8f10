"""A function and a plan in, the kernel's text out. Pure. Sizes never enter the text."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from labkit.dtypes import DType, c_type
from labkit.engine.elementwise.plan import Plan
from labkit.engine.function import Function
from labkit.engine.headers import assemble

ENTRY = "lk::labkit_elementwise"
_NAMES = ("walks.cuh", "operands.cuh", "shared.cuh", "elementwise.cuh", "entry.cuh")
_FILES = [Path(__file__).with_name(name) for name in _NAMES]


def kernel_source(function: Function, outs: Sequence[DType], plan: Plan) -> str:
    sizes = f"kLanes = {plan.walk.lanes}, kSteps = {plan.walk.steps}, kThreads = {plan.walk.threads}"
    fields = _computation(function) | _memory(function, outs, plan)
    return assemble(plan.index_bits, f"namespace lk {{ constexpr int {sizes}; }}", _FILES, function, fields)


def _computation(function: Function) -> dict[str, str]:
    body = []
    for number, step in enumerate(function.steps):
        arguments = ", ".join(argument.converted(f"v{argument.value}") for argument in step.arguments)
        body.append(f"const auto v{len(function.operands) + number} = step{number}({arguments});")
    body.append(f"return {_together([f'v{value}' for value in function.results])};")
    return {
        "steps": "\n\n".join(step.definition(number) for number, step in enumerate(function.steps)),
        "types": ", ".join(f"class V{i}" for i in range(len(function.operands))),
        "elements": ", ".join(f"V{i} v{i}" for i in range(len(function.operands))),
        "body": "\n    ".join(body),
    }


def _together(texts: Sequence[str]) -> str:
    first, *rest = texts
    return f"Both{{{first}, {_together(rest)}}}" if rest else first


def _memory(function: Function, outs: Sequence[DType], plan: Plan) -> dict[str, str]:
    operands, accesses = plan.space.operands, plan.accesses()
    maps = [""] * len(operands)  # the Geometry's fields, in the plan's order
    parameters = []

    def array(number: int, name: str, element: str, data: str) -> tuple[str, str]:
        """Its type, and its fields."""
        (mode, short, spans), rank = accesses[number], len(operands[number].dims)
        maps[number] = f"Map<{rank}> {name};"
        if data.endswith("*"):
            parameters.append(f"{data} {name}")
        kind = f"Array<{element}, {data}, {rank}, {mode}, {short}, {str(spans).lower()}>"
        return kind, f"{{{name if data.endswith('*') else '{}'}, geometry.{name}}}"

    numbers = (0, *range(len(operands) - len(outs) + 1, len(operands)))
    written = [
        "".join(array(number, f"out{i or ''}", c_type(dtype), f"{c_type(dtype)}*"))
        for i, (number, dtype) in enumerate(zip(numbers, outs, strict=True))
    ]
    arguments, inputs = [_together(written)], count()
    for i, (kind, element, _) in enumerate(function.operands):
        if kind == "scalar":
            parameters.append(f"{element} in{i}")
            arguments.append(f"Scalar<{element}>{{in{i}}}")
            continue
        number, data = next(inputs), f"Counting<{element}>" if kind == "coordinate" else f"const {element}*"
        source, fields = array(1 + number, f"in{i}", element, data)
        if number in plan.held:
            source, fields = f"Held<{source}>", f"{{{fields}}}"
        elif number in plan.staged:
            wrapper = "Staged" if plan.chunked else "Transposed"
            source, fields = f"{wrapper}<{element}, {source}, {i}>", f"{{{fields}}}"
        arguments.append(source + fields)
    return {
        "geometry": "\n  ".join([f"{plan.walk.c_type()} walk;", *maps]),
        "parameters": ", ".join(parameters),
        "operands": ",\n              ".join(arguments),
    }
