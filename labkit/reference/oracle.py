"""What an op should give."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from labkit import dtypes, scalars
from labkit.api.op import Op
from labkit.backends.base import Array, Backend
from labkit.cases.calls import infer
from labkit.cases.case import Case, with_data
from labkit.cases.hard_rows import hard_rows
from labkit.dtypes import COMPLEX128, FLOAT64
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow
from labkit.numerics.bounds.elementwise import as_stored
from labkit.reference.expected import Expected


class Oracle:
    """For one op and one case. Raises if the op does not take the case."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        self.contract = op.contract
        self.call = infer(op.contract, case)
        self.is_elementwise = self.contract.pointwise and not self.call.added_axes
        self.compares_unfused = self.contract.reference is None and not self.call.by_steps
        # Whether rows matter, so that its cases are made and judged as a declared op's are.
        self.is_by_rows = self.call.reduces or not self.contract.has_kernel

    def expected(self, arrays: Sequence[np.ndarray], backend: Backend) -> Expected:
        """For arrays on the host. A chain runs on `backend`, where its steps' budgets apply."""
        outputs = self.call.outputs
        if self.compares_unfused:
            results = self.stepwise([backend.upload(x) for x in arrays])
            copies = [backend.download(x).copy() for x in results]
            for result in results:  # or an impl that only allocates may be handed the answer
                result.fill(0)
            return Expected(outputs, copies)
        expected = self.reference(arrays, self.case.params)
        for x, output in zip(expected.wide, outputs, strict=True):
            if self.is_by_rows and output.shape not in (None, x.shape):
                raise TypeError(
                    f"{self.contract.name}: for {self.case.text}, the reference gives {output.name} "
                    f"the shape {x.shape}, but its dimensions make it {output.shape}."
                )
        return expected

    def stepwise(self, arrays: Sequence[Array]) -> Sequence[Array]:
        args, keywords = self.contract.signature.arrange(with_data(self.case, arrays), self.case.params)
        result = self.op.unfused(*args, **keywords)
        return result if isinstance(result, tuple) else [result]

    def elementwise(self, values: Sequence[np.ndarray]) -> Expected:
        """For elements that lie side by side already, so that nothing is left to align."""
        arrays = [
            x[:1] if spec.role == "fill" else x for x, spec in zip(values, self.call.arrays, strict=True)
        ]
        params = {
            name: value for name, value in self.case.params.items() if name != self.contract.samples.axis
        }
        return self.reference(arrays, params)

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

    def reference(self, arrays: Sequence[np.ndarray], params: Mapping[str, Any]) -> Expected:
        outputs, wide = self.call.outputs, self.unrounded(arrays, params)
        is_auto = any(output.auto for output in outputs)
        if len(wide) != len(outputs):
            name, count = self.contract.name, len(outputs)
            raise TypeError(f"{name} has {count} results, but its reference gives {len(wide)}.")
        derive = partial(self._bounded, arrays, params, wide) if is_auto or self.is_by_rows else None
        expected = Expected(outputs, wide, derive, is_hard=bool(hard_rows(self.case.values)))
        if is_auto and expected.derive:
            expected.derive(False)  # raises now, if the reference cannot be followed
        return expected

    def unrounded(self, arrays: Sequence[np.ndarray], params: Mapping[str, Any]) -> list[np.ndarray]:
        """The op's reference, computed wider."""

        def compute(extended: bool) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                results = self._apply(*self._arguments(arrays, params, extended))
            return [np.asarray(x) for x in results]

        # Rounding a long double to a double is a second rounding, so exact ops stay in float64.
        try:
            return compute(extended=any(output.ulp for output in self.call.outputs))
        except TypeError:  # SciPy and linalg take no long double
            return compute(extended=False)

    def _apply(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> tuple[Any, ...]:
        if self.call.by_steps:
            return self.call.by_steps(inputs, params, as_stored)
        return self.contract.apply_reference(inputs, params)

    @np.errstate(all="ignore")
    def _bounded(
        self, arrays: Sequence[np.ndarray], params: Mapping[str, Any], wide: Sequence[np.ndarray], loops: bool
    ) -> list[Bounded]:
        arithmetic = Arithmetic(self.call.promoted, loops)
        inputs, params = self._arguments(arrays, params, extended=False)
        traced = [arithmetic.exact(x) if isinstance(x, np.ndarray) else x for x in inputs]
        try:
            results = [arithmetic.wrap(x) for x in self._apply(traced, params)]
        except ValueError as error:  # NumPy hides why an element could not be assigned
            raise error.__cause__ or error from None
        for result, plain in zip(results, wide, strict=True):
            apart = np.abs(np.subtract(result.value, plain, dtype=FLOAT64))
            is_lost = np.isnan(result.value) & np.isfinite(plain) & np.isfinite(result.bound)
            if (apart > result.slack).any() or is_lost.any():
                cannot_follow(
                    "a write into a plain array, or a step that depends on the type of its arrays",
                    "Make a new array with np.zeros_like(x, shape=...).",
                )
        return results

    def _arguments(
        self, arrays: Sequence[np.ndarray], params: Mapping[str, Any], extended: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        if not self.contract.has_kernel:  # its reference may write to them
            arrays = [x.copy() for x in arrays]
        inputs, params = self.contract.bind(with_data(self.case, arrays), params)
        exact = all(np.asarray(x).dtype.kind in "biuO" for x in inputs)
        pairs = zip(inputs, self.contract.signature.inputs, strict=True)
        return [self._widen(x, spec.role, exact, extended) for x, spec in pairs], params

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
