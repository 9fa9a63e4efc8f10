"""The op of a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from labkit.api.from_torch.arguments import bound
from labkit.api.from_torch.declaration import declared
from labkit.api.from_torch.definition import TorchDefinition
from labkit.api.from_torch.domains import of_buffer
from labkit.api.from_torch.modules import weights_of
from labkit.batch.kernelbench.constraints import Constraint
from labkit.batch.kernelbench.models import Baseline, Model
from labkit.batch.kernelbench.pairs import PROBLEM
from labkit.layout import Layout, Shape, dense_strides
from labkit.spec.call import Params
from labkit.spec.contract import Contract, Origin
from labkit.spec.dimensions import Dim
from labkit.spec.signature import Operand, spelled_operand

_SCALED = "width"  # the longest dimension that the constructor's large arguments give. The others follow it


@dataclass(frozen=True, eq=False, kw_only=True)
class ProblemDefinition(TorchDefinition):
    reference: Model

    @cached_property
    def origin(self) -> Origin:  # type: ignore[override]
        origin, model = super().origin, self.reference
        untried = list(origin.untried)
        if model.takes_arguments:
            built = " and ".join(_built(model, factor) for factor in sorted({1, model.factor}))
            untried.append(f"any constructor call but {built}, and other sizes of the axes that it fixes")
        return origin._replace(function=Baseline(model), untried=untried)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledDefinition(ProblemDefinition):
    """It is defined at two widths, of which the generated cases get the smaller."""

    note: str

    @cached_property
    def origin(self) -> Origin:  # type: ignore[override]
        origin = super().origin
        return origin._replace(untried=[*origin.untried, self.note])

    def resolve(self, params: Params, has_shapes: bool = False) -> Contract:
        return replace(super().resolve(params, has_shapes), sizes={_SCALED: self.sizes[_SCALED][:1]})

    def declaration(self) -> str:
        return f"{super().declaration()}\n  untried:  {self.note}"


def defined(model: Model, values: Mapping[str, Any]) -> TorchDefinition:
    given = model.inputs.examples
    examples = [_smaller(x, model) if isinstance(x, torch.Tensor) else x for x in given]
    weights = [weights_of(model.module)[name] for name in model.weights]
    names = [p.name for p in bound("Model", model, [*examples, *weights], {}).parameters]
    path = model.file.path
    name = path.parent.name if path.name == PROBLEM else path.stem
    options = {"name": name or "Model", "values": _values(model, names, weights, values)}
    found = declared(model, examples, {}, None, dict(options))
    if model.factor == 1 and all(x.ignore is None for x in found.signature.inputs):
        return ProblemDefinition(**_facts(found))

    # Again, with what was found and what only the problem tells: no index is one to ignore.
    shapes = [*(tuple(x.shape) for x in given if isinstance(x, torch.Tensor)), *model.shapes]
    each = list(zip(found.signature.inputs, found.examples, shapes, strict=True))
    width = max(
        (n for x, small, real in each for n in _scaled_axes(x, small.shape, real).values()), default=0
    )
    operands = [_with_width(x, small.shape, real, width)._replace(ignore=None) for x, small, real in each]
    text = " ".join(map(spelled_operand, operands))
    found = declared(model, examples, {}, text, {**options, "sizes": {_SCALED: [width]} if width else {}})
    if not width:
        return ProblemDefinition(**_facts(found))
    facts = _facts(found)
    facts["examples"] = [Layout(small.dtype, real, dense_strides(real)) for _, small, real in each]
    facts["sizes"] = {_SCALED: (width, width * model.factor)}
    note = (
        f"{_built(model, 1)} is too large for the generated cases, which have {_built(model, model.factor)}"
    )
    return ScaledDefinition(**facts, note=note)


def _values(
    model: Model, names: Sequence[str], weights: Sequence[torch.Tensor], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The user's constraints, of which none takes the place of a structure that the problem gives."""
    values = dict(given)
    for i, drawn in model.inputs.values.items():
        name = names[i]
        values[name] = drawn.held_to(Constraint(name, given[name])) if name in given else drawn
    for name, x in zip(names[model.count :], weights, strict=False):
        if name in given and not isinstance(x, torch.nn.Parameter) and of_buffer(x):  # it keeps its values
            Constraint(name, values.pop(name)).require(x.double().numpy(force=True))
    return values


def _built(model: Model, factor: int) -> str:
    shown = ("a tensor" if isinstance(x, torch.Tensor) else repr(x) for x in model.arguments(factor))
    return f"Model({', '.join(shown)})"


def _facts(found: TorchDefinition) -> dict[str, Any]:
    return {each.name: getattr(found, each.name) for each in fields(found)}


def _smaller(x: torch.Tensor, model: Model) -> torch.Tensor:
    shape = [n // model.factor if n in model.scaled else n for n in x.shape]
    return torch.empty(shape, dtype=x.dtype, device="meta")


def _scaled_axes(operand: Operand, small: Shape, real: Shape) -> dict[int, int]:
    """Their smaller sizes."""
    dims = enumerate(operand.dims or ())
    return {axis: small[axis] for axis, dim in dims if not dim.names and small[axis] != real[axis]}


def _with_width(operand: Operand, small: Shape, real: Shape, width: int) -> Operand:
    dims = list(operand.dims or ())
    for axis, n in _scaled_axes(operand, small, real).items():
        part = Fraction(n, width)
        dims[axis] = Dim(
            f"{part.numerator}*{_SCALED}//{part.denominator}".removeprefix("1*").removesuffix("//1")
        )
    return operand._replace(dims=tuple(dims))
