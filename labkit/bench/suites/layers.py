"""The cases of the "layers" suite: each layer on its examples, and three backward passes."""

from dataclasses import replace
from math import prod

from labkit.api.gradient import grad
from labkit.api.op import Op
from labkit.cases.calls import infer, with_cotangents
from labkit.cases.case import Case
from labkit.cases.layers import EXAMPLES, PREFIX, layer, require_torch
from labkit.spec.dimensions import ANY_SIZE, plain_sizes, shape_of

# The inputs that get a gradient, and the operands of the forward pass.
_GRADIENTS = {
    "silu_and_mul": ("x", "bf16[4096x28672]"),
    "rope_halves": ("x", EXAMPLES["rope_halves"]),
    "norm_and_rope": ("x weight", "bf16[6x4096x32x128]; bf16[128]; bf16[4096x1x128]; bf16[4096x1x128]"),
}


def layer_cases(largest: int | None) -> list[Case]:
    require_torch()

    def forward(name: str, operands: str) -> Case:
        shown = name.replace("_fp8_", "_fp8.")  # as in to_fp8.rows
        case = Case(operands, op=PREFIX + name, name=shown, suite="layers")
        return _shrunk(layer(name), case, largest) if largest else case

    def backward(name: str, wrt: str, operands: str) -> Case:
        op = grad(layer(name), wrt)
        case = with_cotangents(op.contract({}), forward(name, operands))
        return replace(case, op=op.name, name=f"grad.{name}")

    cases = [forward(name, operands) for name, operands in EXAMPLES.items()]
    return cases + [backward(name, *each) for name, each in _GRADIENTS.items()]


def _shrunk(op: Op, case: Case, largest: int) -> Case:
    """Every dimension is cut to one power of two, or to the least size that the layer takes."""
    contract, sizes = op.contract({}), plain_sizes(infer(op, case).sizes)
    for power in range(max(sizes.values()).bit_length(), 0, -1):
        least = {name: contract.limits.get(name, ANY_SIZE).start for name in sizes}
        capped = {name: (min(size, max(1 << power, least[name])),) for name, size in sizes.items()}
        shapes = [shape_of(x.dims or (), capped) for x in contract.operands]
        if max(map(prod, shapes)) <= largest:
            break
    return replace(case, operands=[x._replace(shape=y) for x, y in zip(case.arrays, shapes, strict=True)])
