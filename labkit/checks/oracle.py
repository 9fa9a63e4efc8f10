"""What an op should give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from labkit import dtypes, scalars
from labkit.backends.base import Array, Backend
from labkit.cases.calls import infer
from labkit.cases.case import Case, with_data
from labkit.dtypes import COMPLEX128, FLOAT64
from labkit.graph.op import Op


class Oracle:
    """For one op and one case. Raises if the op does not take the case."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        self.contract = op.contract
        self.call = infer(op.contract, case)
        self.is_elementwise = self.contract.pointwise and not self.call.added_axes

    def expected(self, arrays: Sequence[np.ndarray], backend: Backend) -> list[np.ndarray]:
        """Each output, for arrays on the host. A chain runs on `backend`, where its steps' budgets apply."""
        if self.contract.reference is None:
            results = self.stepwise([backend.upload(x) for x in arrays])
            copies = [backend.download(x).copy() for x in results]
            for result in results:  # or an impl that only allocates may be handed the answer
                result.fill(0)
            return copies
        pairs = zip(self.reference(arrays, self.case.params), self.call.outputs, strict=True)
        return [x if output.shape is None else np.broadcast_to(x, output.shape) for x, output in pairs]

    def stepwise(self, arrays: Sequence[Array]) -> Sequence[Array]:
        args, keywords = self.contract.signature.arrange(with_data(self.case, arrays), self.case.params)
        result = self.op.unfused(*args, **keywords)
        return result if isinstance(result, tuple) else [result]

    def elementwise(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """For elements that lie side by side already, so that nothing is left to align."""
        arrays = [
            x[:1] if spec.role == "fill" else x for x, spec in zip(values, self.call.arrays, strict=True)
        ]
        params = {
            name: value for name, value in self.case.params.items() if name != self.contract.samples.axis
        }
        return self.reference(arrays, params)[0]

    def spread(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays in shapes that broadcast to the first output's. None, where that has no meaning."""
        rank, spread = len(self.call.outputs[0].shape or ()), []
        for array, operand in zip(arrays, self.call.arrays, strict=True):
            if operand.axes is None:
                return []
            index = tuple(slice(None) if axis in operand.axes else None for axis in range(rank))
            spread.append(array.reshape(()) if array.size == 1 else array[index])
        return spread

    def named_inputs(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Each operand's value at each element, given the arrays'. A scalar is as the op sees it."""
        named = {}
        for spec, operand in zip(self.call.operands, with_data(self.case, arrays), strict=True):
            value = np.asarray(operand)
            if isinstance(operand, float | complex) and self.contract.converts_operands:
                value = dtypes.cast(value, self.call.promoted)
            named[spec.name] = np.broadcast_to(value, arrays[0].shape)
        return named

    def reference(self, arrays: Sequence[np.ndarray], params: Mapping[str, Any]) -> list[np.ndarray]:
        """The op's reference, computed wider and rounded once."""
        inputs, params = self.contract.bind(with_data(self.case, arrays), params)
        roles = [spec.role for spec in self.contract.signature.inputs]
        exact = all(np.asarray(x).dtype.kind in "biuO" for x in inputs)

        def compute(extended: bool) -> tuple[Any, ...]:
            wide = [self._widen(x, role, exact, extended) for x, role in zip(inputs, roles, strict=True)]
            with np.errstate(all="ignore"):
                return self.contract.apply_reference(wide, params)

        # Rounding a long double to a double is a second rounding, so exact ops stay in float64.
        try:
            results = compute(extended=any(output.ulp for output in self.call.outputs))
        except TypeError:  # SciPy and linalg take no long double
            results = compute(extended=False)
        return [dtypes.cast(x, output.dtype) for x, output in zip(results, self.call.outputs, strict=True)]

    def _widen(self, value: Any, role: str, exact: bool, extended: bool) -> Any:
        if role in ("mask", "truth"):
            return np.asarray(value) != 0
        if role == "index" or (role == "comparand" and exact):
            return value
        promoted = self.call.promoted
        converts = self.contract.converts_operands or role == "fill"
        if not isinstance(value, np.ndarray):
            if not converts:
                return value
            convert = scalars.convert_fill if role in ("fill", "choice") else scalars.convert
            number = convert(value.item() if isinstance(value, np.generic) else value, promoted)
            if role == "exponent" and promoted.kind in "iu" and number.real < 0:
                raise ValueError("A negative scalar exponent is refused.")
            value = np.array(number, promoted)
        elif role == "fill":
            value = dtypes.cast(value.reshape(()), promoted)
        elif converts and role != "like" and value.dtype != promoted:
            value = dtypes.cast(value, promoted)
        return value if value.dtype in (FLOAT64, COMPLEX128) and not extended else dtypes.widen(value)
