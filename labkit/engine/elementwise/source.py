"""A function and a plan in, the kernel's text out. Pure. Sizes never enter the text."""

from pathlib import Path

from labkit.dtypes import c_type
from labkit.engine.elementwise.plan import Plan
from labkit.engine.function import Function
from labkit.engine.headers import assemble

ENTRY = "lk::labkit_elementwise"
_NAMES = ("walks.cuh", "operands.cuh", "shared.cuh", "elementwise.cuh", "entry.cuh")
_FILES = [Path(__file__).with_name(name) for name in _NAMES]


def kernel_source(function: Function, plan: Plan) -> str:
    sizes = f"kLanes = {plan.walk.lanes}, kSteps = {plan.walk.steps}, kThreads = {plan.walk.threads}"
    fields = _computation(function) | _memory(function, plan)
    return assemble(plan.index_bits, f"namespace lk {{ constexpr int {sizes}; }}", _FILES, function, fields)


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


def _memory(function: Function, plan: Plan) -> dict[str, str]:
    geometry, parameters, operands = [f"{plan.walk.c_type()} walk;"], [], []
    arrays = enumerate(zip(plan.space.operands, plan.accesses(), strict=True), start=-1)
    everything = [("out", c_type(function.steps[-1].dtype)), *(x[:2] for x in function.operands)]
    for i, (kind, element) in enumerate(everything):
        name = f"in{i - 1}" if i else "out"
        if kind == "scalar":
            parameters.append(f"{element} {name}")
            operands.append(f"Scalar<{element}>{{{name}}}")
            continue
        number, (operand, (mode, short, spans)) = next(arrays)
        rank = len(operand.dims)
        geometry.append(f"Map<{rank}> {name};")
        if kind == "coordinate":
            data, value = f"Counting<{element}>", "{}"
        else:
            data, value = f"{'const ' if i else ''}{element}*", name
            parameters.append(f"{data} {name}")
        array = f"Array<{element}, {data}, {rank}, {mode}, {short}, {str(spans).lower()}>"
        fields = f"{{{value}, geometry.{name}}}"
        if number in plan.held:
            array, fields = f"Held<{array}>", f"{{{fields}}}"
        elif number in plan.staged:
            wrapper = "Staged" if plan.chunked else "Turned"
            array, fields = f"{wrapper}<{element}, {array}, {i}>", f"{{{fields}}}"
        operands.append(array + fields)
    return {
        "geometry": "\n  ".join(geometry),
        "parameters": ", ".join(parameters),
        "operands": ",\n              ".join(operands),
    }
