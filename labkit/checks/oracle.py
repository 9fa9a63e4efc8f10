"""What an op should give, and which results are close enough."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes, scalars
from labkit.backends.base import Backend
from labkit.cases.calls import trace
from labkit.cases.case import ArraySpec, Case, with_data
from labkit.checks import ulp
from labkit.dtypes import COMPLEX128, FLOAT64
from labkit.graph.formula import Applied, Formula, aligned
from labkit.graph.op import Op
from labkit.graph.signature import PROMOTED


class Judgement(NamedTuple):
    wrong: np.ndarray  # a bool for each element
    distance: np.ndarray  # 0 where an allowance other than the budget lets the element pass
    overflowed: int  # infinite against finite, and yet within the budget


class Oracle:
    """For one op and one case. Raises if the op does not take the case."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        supplied = [spec for spec in op.signature.inputs if spec.name not in case.params]
        self.operands = list(zip(supplied, case.operands, strict=False))  # the others have defaults
        self.is_elementwise = isinstance(op.body, Formula)
        self.shape: tuple[int, ...] | None = None  # without a body, only the reference knows
        if op.body is None:
            arrays = [(spec, x) for spec, x in self.operands if isinstance(x, ArraySpec)]
            meeting = [x.dtype for spec, x in arrays if spec.role in PROMOTED]
            self._promoted = dtypes.promote(*(meeting or [case.arrays[0].dtype]))
            self.dtype = self._promoted if op.out_dtype is None else op.out_dtype
        else:
            result = trace(op, case)
            self.dtype, self.shape = dtypes.as_dtype(result.dtype), result.shape
            self._promoted = (
                result.promoted if self.is_elementwise and isinstance(result, Applied) else self.dtype
            )
        self.budget = op.budget(self._promoted) if dtypes.kind(self.dtype) in "fc" else 0

    def expected(self, operands: Sequence[Any], backend: Backend) -> np.ndarray:
        """For operands on the host. A fused op's chain runs on `backend`, where its steps' budgets apply."""
        signature = self.op.signature
        if self.op.reference is None:
            moved = [backend.upload(x) if isinstance(x, np.ndarray) else x for x in operands]
            args, keywords = signature.arrange(moved, self.case.params)
            return backend.download(self.op.unfused(*args, **keywords))
        inputs, params = signature.bind(*signature.arrange(operands, self.case.params))
        result = self.reference(self.aligned(inputs), params)
        return result if self.shape is None else np.broadcast_to(result, self.shape)

    def aligned(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with `axis` turned into NumPy's own alignment."""
        return aligned(inputs, self.case.params.get("axis") if self.is_elementwise else None)

    def named_inputs(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Each operand's value at each element, given the arrays'. A scalar is as the op sees it."""
        named = {}
        for (spec, _), operand in zip(self.operands, with_data(self.case, arrays), strict=True):
            value = np.asarray(operand)
            if isinstance(operand, float | complex) and self.is_elementwise:
                value = dtypes.cast(value, self._promoted)
            named[spec.name] = np.broadcast_to(value, arrays[0].shape)
        return named

    def reference(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> np.ndarray:
        """The op's reference, computed wider and rounded once."""
        function = self.op.reference
        assert function is not None
        roles = [spec.role for spec in self.op.signature.inputs]
        exact = all(np.asarray(x).dtype.kind in "biuO" for x in inputs)

        def compute(extended: bool) -> Any:
            wide = [self._widen(x, role, exact, extended) for x, role in zip(inputs, roles, strict=True)]
            args, keywords = (wide, {}) if self.is_elementwise else self.op.signature.arrange(wide, params)
            with np.errstate(all="ignore"):
                return function(*args, **keywords)

        # Rounding a long double to a double is a second rounding, so exact ops stay in float64.
        try:
            result = compute(extended=self.budget > 0)
        except TypeError:  # SciPy and linalg take no long double
            result = compute(extended=False)
        return dtypes.cast(np.asarray(result), self.dtype)

    def _widen(self, value: Any, role: str, exact: bool, extended: bool) -> Any:
        if role in ("mask", "truth"):
            return np.asarray(value) != 0
        if role == "index" or (role == "comparand" and exact):
            return value
        converts = self.is_elementwise or role == "fill"
        if not isinstance(value, np.ndarray):
            if not converts:
                return value
            convert = scalars.convert_fill if role in ("fill", "choice") else scalars.convert
            number = convert(value.item() if isinstance(value, np.generic) else value, self._promoted)
            if role == "exponent" and self._promoted.kind in "iu" and number.real < 0:
                raise ValueError("A negative scalar exponent is refused.")
            value = np.array(number, self._promoted)
        elif role == "fill":
            value = dtypes.cast(value.reshape(()), self._promoted)
        elif converts and role != "like" and value.dtype != self._promoted:
            value = dtypes.cast(value, self._promoted)
        return value if value.dtype in (FLOAT64, COMPLEX128) and not extended else dtypes.widen(value)

    def judge(self, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray]) -> Judgement:
        """All are one-dimensional. `inputs` are the operands of each element, where that has a meaning."""
        if got.dtype == dtypes.BOOL:  # an impl may store only 0 and 1: anything else is poison
            wrong = got.view(np.uint8) != wanted
            return Judgement(wrong, wrong.astype(np.uint64), 0)
        if got.dtype.kind == "c" and self.budget:
            return self._judge_by_modulus(got, wanted, inputs)
        distance = ulp.distance(got, wanted)
        wrong = (distance > self.budget) | ulp.wrong_zero(got, wanted)
        overflowed = ulp.wrong_infinity(got, wanted) & ~wrong
        return self._with_allowance(got, wanted, Judgement(wrong, distance, int(overflowed.sum())))

    def _judge_by_modulus(
        self, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray]
    ) -> Judgement:
        """Complex products and quotients are promised for finite inputs, and relative to the modulus."""
        largest = dtypes.finfo(dtypes.real_part(got.dtype)).max

        def clipped(values: np.ndarray) -> np.ndarray:
            return np.clip(np.ascontiguousarray(values).view(values.real.dtype), -largest, largest).view(
                values.dtype
            )

        distance = ulp.distance(clipped(got), clipped(wanted))
        promised = np.isfinite(wanted) | np.isfinite(got)
        for operand in inputs:
            if dtypes.kind(operand.dtype) in "fc":
                promised &= np.isfinite(operand)
        distance[~promised] = 0
        overflowed = promised & (np.isfinite(wanted) != np.isfinite(got)) & (distance <= self.budget)
        return self._with_allowance(
            got, wanted, Judgement(distance > self.budget, distance, int(overflowed.sum()))
        )

    def _with_allowance(self, got: np.ndarray, wanted: np.ndarray, judged: Judgement) -> Judgement:
        if self.op.atol and dtypes.kind(got.dtype) in "fc":
            with np.errstate(invalid="ignore"):
                allowed = judged.wrong & (np.abs(dtypes.widen(got) - dtypes.widen(wanted)) <= self.op.atol)
            judged.wrong[allowed], judged.distance[allowed] = False, 0
        return judged
