"""A function and a plan in, the kernel's text out. Pure. Sizes never enter the text."""

from functools import lru_cache
from pathlib import Path
from string import Template
from typing import NamedTuple

from labkit.dtypes import c_type
from labkit.engine.elementwise.access import Access
from labkit.engine.elementwise.plan import Plan
from labkit.engine.function import Function
from labkit.engine.headers import prelude, read

ENTRY = "lk::labkit_elementwise"
_HERE = Path(__file__).parent


class _Variant(NamedTuple):
    """All that the text takes from a plan."""

    constants: tuple[int, int, int, int]
    walk: str
    arrays: tuple[tuple[int, Access, str], ...]  # rank, access, wrapper


def kernel_source(function: Function, plan: Plan) -> str:
    walk, operands = plan.walk, (plan.space.out, *plan.space.inputs)
    staging = "Staged" if plan.chunked else "Turned"
    arrays = tuple(
        (len(operand.dims), access, "Held" if i in plan.held else staging if i in plan.staged else "")
        for i, (operand, access) in enumerate(zip(operands, plan.accesses(), strict=True), start=-1)
    )
    constants = (plan.index_bits, walk.lanes, walk.steps, walk.threads)
    return _source(function, _Variant(constants, walk.c_type(), arrays))


@lru_cache(maxsize=4096)
def _source(function: Function, variant: _Variant) -> str:
    index_bits, lanes, steps, threads = variant.constants
    parts = [
        prelude(index_bits),
        f"namespace lk {{ constexpr int kLanes = {lanes}, kSteps = {steps}, kThreads = {threads}; }}",
        *(read(_HERE.parent / name) for name in ("complex.cuh", "loads.cuh")),
        *(read(_HERE / name) for name in ("walks.cuh", "operands.cuh", "shared.cuh", "elementwise.cuh")),
        *dict.fromkeys(step.header for step in function.steps if step.header),
        Template(read(_HERE / "entry.cuh")).substitute(_computation(function) | _memory(function, variant)),
    ]
    return "\n".join(parts)


def _computation(function: Function) -> dict[str, str]:
    body = []
    for number, step in enumerate(function.steps):
        arguments = ", ".join(argument.converted(f"v{argument.value}") for argument in step.arguments)
        body.append(f"const auto v{len(function.operands) + number} = step{number}({arguments});")
    body.append(f"return v{len(function.operands) + len(function.steps) - 1};")
    return {
        "steps": "\n\n".join(step.definition(number) for number, step in enumerate(function.steps)),
        "types": ", ".join(f"class V{i}" for i in range(len(function.operands))),
        "elements": ", ".join(f"V{i} v{i}" for i in range(len(function.operands))),
        "body": "\n    ".join(body),
    }


def _memory(function: Function, variant: _Variant) -> dict[str, str]:
    geometry, parameters, operands = [f"{variant.walk} walk;"], [], []
    arrays = iter(variant.arrays)
    everything = [("out", c_type(function.steps[-1].dtype)), *(x[:2] for x in function.operands)]
    for i, (kind, element) in enumerate(everything):
        name = f"in{i - 1}" if i else "out"
        if kind == "scalar":
            parameters.append(f"{element} {name}")
            operands.append(f"Scalar<{element}>{{{name}}}")
            continue
        rank, (mode, short, spans), wrapper = next(arrays)
        geometry.append(f"Map<{rank}> {name};")
        if kind == "coordinate":
            data, value = f"Counting<{element}>", "{}"
        else:
            data, value = f"{'const ' if i else ''}{element}*", name
            parameters.append(f"{data} {name}")
        array = f"Array<{element}, {data}, {rank}, {mode}, {short}, {str(spans).lower()}>"
        fields = f"{{{value}, geometry.{name}}}"
        if wrapper:
            array = f"Held<{array}>" if wrapper == "Held" else f"{wrapper}<{element}, {array}, {i}>"
            fields = f"{{{fields}}}"
        operands.append(array + fields)
    return {
        "geometry": "\n  ".join(geometry),
        "parameters": ", ".join(parameters),
        "operands": ",\n              ".join(operands),
    }
