"""How often a PyTorch reference rounds each of its tensors. With one rounding at most, an output is exact."""

from collections.abc import Iterator, Sequence
from math import isfinite
from numbers import Number
from typing import Any

import numpy as np
import torch

from labkit.api.roundings import History, Roundings, of_constant
from labkit.dtypes import as_dtype
from labkit.frameworks.aten import AtenOp, Keywords, StandIn, float_dtype, name_of, tensors_in
from labkit.numerics.aten.elementwise import COMPARISONS
from labkit.numerics.aten.plain import PlainRun, rewritten
from labkit.numerics.aten.table import MOVES

_ALSO_MOVES = ("index_put", "_index_put_impl", "scatter", "neg", "abs")
_FACTORIES = ("empty", "zeros", "ones", "full", "scalar_tensor")
_CORRECTLY_ROUNDED = ("add", "sub", "rsub", "mul")
_SELECTIONS = (
    *("max", "min", "amax", "amin", "maximum", "minimum", "fmax", "fmin", "sort"),
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "relu"),
)
_TESTS = (*COMPARISONS, "isnan", "isinf")
# Of an op's arguments.
_CHOOSERS = ("index", "indices", "mask", "condition")
_VALUE_TYPES = ("number", "Optional[number]", "Tensor")  # as against a size or an axis


class RoundingsRun(PlainRun):
    """A plain run that also notes each tensor's history. A view shares that of its base."""

    _has_branched = False  # on a value that is rounded

    def history(self, x: StandIn) -> History:
        return History(Roundings.SEVERAL) if self._has_branched else _history(x)

    def constant(self, tensor: torch.Tensor) -> StandIn:
        made = super().constant(tensor)
        if tensor.is_floating_point():
            _history(made).roundings = of_constant(made.content.numpy(), [])
        return made

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        result = super().apply(op, args, keywords)
        if rewritten(op):  # its steps have come here one by one
            return result
        if op.is_view and op is not torch.ops.aten.view.dtype:
            for x in tensors_in(result):
                vars(x)["history"] = _history(args[0])
            return result
        schema = op._schema.arguments
        named = dict(zip((x.name for x in schema), args, strict=False)) | dict(keywords)
        # Batch norm's schema does not say that it writes to its running statistics.
        written = [named.get(x.name) for x in schema if x.is_write or x.name.startswith("running_")]
        steps = [(x, _of_step(op, named, x)) for x in tensors_in(result, written)]
        for x, history in steps:
            _history(x).absorb(history)
        if isinstance(result, Number):
            self._has_branched |= any(_history(x).roundings for x in tensors_in(args))
        return result


def _history(x: StandIn) -> History:
    return vars(x).setdefault("history", History())


def _of_step(op: AtenOp, named: Keywords, made: StandIn) -> History:
    name, operands = name_of(op), list(tensors_in(*named.values()))
    given = History().absorb(*map(_history, operands))
    if not made.is_floating_point():
        if name in _TESTS and any(x.is_floating_point() for x in operands):
            is_known = not any(_in_step(op, named, float_dtype(op, operands, {})))
        else:  # a kernel may break a sort's ties otherwise
            is_known = name not in _SELECTIONS and not any(x.is_floating_point() for x in operands)
        return History(given.roundings if is_known else Roundings.SEVERAL)
    if any(x.is_out for x in op._schema.arguments) and len({x.dtype for x in operands}) > 1:
        return History(Roundings.SEVERAL)  # PyTorch rounds to the inputs' dtype, and then to that of `out`
    before = max([given.roundings, *_in_step(op, named, made.dtype)])
    if name in _CORRECTLY_ROUNDED and before == Roundings.NONE and named.get("alpha", 1) == 1:
        after = Roundings.ONE
    else:
        after = before if name in _SELECTIONS or _is_move(name, named) else Roundings.SEVERAL
    formats = {as_dtype(made.dtype)} if after == Roundings.ONE else set()
    return given.absorb(History(after, formats, picks_zeros=name in _SELECTIONS))


def _is_move(name: str, named: Keywords) -> bool:
    if named.get("accumulate") or named.get("reduce"):
        return False
    return (
        name in MOVES or name in _ALSO_MOVES or name.removeprefix("new_").removesuffix("_like") in _FACTORIES
    )


def _in_step(op: AtenOp, named: Keywords, dtype: torch.dtype) -> Iterator[Roundings]:
    """Of each operand, once PyTorch has converted it to the step's dtype."""
    limits = torch.finfo(dtype)
    for argument in op._schema.arguments:
        value = named.get(argument.name)
        if isinstance(value, int | float) and str(argument.type) in _VALUE_TYPES:
            is_in_range = not value or not isfinite(value) or limits.tiny <= abs(value) <= limits.max
            yield of_constant(np.asarray(float(value)), []) if is_in_range else Roundings.SEVERAL
        elif argument.name not in _CHOOSERS:
            yield from (_converted(x, dtype) for x in tensors_in(value))


def _converted(x: StandIn, dtype: torch.dtype) -> Roundings:
    """The run computes in float64, and leaves it to the judge to round a result, once."""
    before = _history(x).roundings
    if x.dtype in (dtype, torch.int8, torch.uint8):
        return before
    if x.dtype == torch.bool:  # a kernel may take a product with a mask for a choice
        return max(before, Roundings.CONVERSION)
    if not x.is_floating_point() or (x.dtype == torch.float64 and dtype != torch.float32):
        return Roundings.SEVERAL  # PyTorch goes by way of float32
    if dtype.itemsize > x.itemsize:  # a fused kernel may skip the rounding that came before
        return Roundings.SEVERAL if before else Roundings.NONE
    if before == Roundings.NONE:
        return Roundings.CONVERSION
    # Rounding a sum or a product twice does no harm if the first format has twice the bits.
    return before if before == Roundings.ONE and x.itemsize > dtype.itemsize else Roundings.SEVERAL
