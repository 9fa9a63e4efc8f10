"""The reference of a chain that has none of its own: each step's, in turn."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes, scalars
from labkit.dtypes import FLOAT64, DType
from labkit.errors import TraceError
from labkit.spec.call import Rounding
from labkit.spec.contract import AUTO
from labkit.trace.formula import Applied, Computed, stored_dtype
from labkit.trace.nodes import Argument, Expanded, Scalar, Traced, View
from labkit.trace.reduced import SUM, Reduced
from labkit.trace.views import Concatenated, offsets


class StepReferences:
    """`inputs` are the call's, with floats widened. `rounding` is told what each step may lose."""

    def __init__(self, inputs: Sequence[Any], rounding: Rounding) -> None:
        self._inputs, self._rounding = inputs, rounding
        self._known: dict[tuple[int, bool], Any] = {}

    def value(self, node: Traced, is_result: bool = False) -> Any:
        """A result is left unrounded, as any reference's is."""
        if (id(node), is_result) not in self._known:
            self._known[id(node), is_result] = self._value(node, is_result)
        return self._known[id(node), is_result]

    def _value(self, node: Traced, is_result: bool) -> Any:
        if isinstance(node, Argument):
            return self._inputs[node.position]
        if isinstance(node, Scalar):
            return np.asarray(node.sample)
        if isinstance(node, Expanded):
            return self.value(node.source, is_result).reshape(node.shape)
        if isinstance(node, View):
            return (
                self.value(node.source, is_result).reshape(-1)[offsets(node).reshape(-1)].reshape(node.shape)
            )
        if isinstance(node, Concatenated):
            return np.concatenate([self.value(x, is_result) for x in node.operands], node.axis)
        if not isinstance(node, Computed):
            return np.arange(prod(node.shape), dtype=node.dtype).reshape(node.shape)
        dtype, ulp, atol = stored_dtype(node), 0, 0.0
        if isinstance(node, Reduced):
            value = self._reduced(node)
        else:
            assert isinstance(node, Applied)
            value, tolerance = self._applied(node), node.formula.tolerance
            allowed = tolerance.in_call(dtype, node.shape, node.meeting_dtype)
            ulp, atol = 0 if tolerance.budget(node.promoted) == AUTO else allowed.ulp, allowed.atol
        return self._rounding(value, dtype, ulp, atol, not is_result)

    def _reduced(self, node: Reduced) -> Any:
        terms = self.value(node.operands[0])
        if node.finds_index:
            return node.reducer.reference(terms, node.axes[0] if len(node.axes) == 1 else None)
        if node.reducer is SUM and node.dtype.kind in "iu":
            return np.sum(terms.astype(node.dtype), node.axes)
        return node.reducer.reference(terms, node.axes)

    def _applied(self, node: Applied) -> Any:
        is_exact = all(operand.kind in "biu" for operand in node.operands)
        operands = []
        for operand, spec in zip(node.operands, node.formula.inputs, strict=True):
            value = self.value(operand)
            if spec.role in ("mask", "truth"):
                value = value != 0
            elif spec.role not in ("index", "like") and not (spec.role == "comparand" and is_exact):
                is_kept = spec.role == "fill" or (spec.role == "choice" and isinstance(operand, Scalar))
                value = self._converted(operand, value, node.promoted if is_kept else node.meeting_dtype)
            operands.append(value.reshape(()) if spec.role == "fill" else value)
        try:
            return np.broadcast_to(node.formula.reference(*operands), node.shape)
        except TraceError as error:
            name = node.formula.name
            raise TraceError(
                f"This chain is checked against its steps' references, and no bound can be derived from "
                f"that of {name}. Change it, or give the chain a reference of its own. {error}"
            ) from None

    def _converted(self, operand: Traced, value: Any, dtype: DType) -> Any:
        if isinstance(operand, Scalar):
            number = np.array(scalars.convert(operand.sample, dtype), dtype)
            return number.astype(FLOAT64) if dtype in dtypes.FLOATS else number
        if operand.kind == dtypes.kind(dtype) == "f":  # it was promoted, so nothing is lost
            return value
        return self._rounding(value, dtype, 0, 0, True)
