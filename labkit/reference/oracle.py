"""What an op should give."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes, scalars
from labkit.api.op import Op
from labkit.backends.base import Backend
from labkit.cases.calls import infer
from labkit.cases.case import Case, with_data
from labkit.dtypes import COMPLEX128, FLOAT64
from labkit.errors import TraceError
from labkit.frameworks import as_own
from labkit.numerics.device import ARRAYS, as_array, to_host
from labkit.reference import gpu
from labkit.reference.canonical import ordered
from labkit.reference.derivation import Derivation
from labkit.reference.expected import Expected
from labkit.spec.call import Params

MOST_AT_ONCE = 1 << 24  # elements of work. A reference with more runs in pieces, where it can


class Oracle:
    """For one op and one case. Raises if the op does not take the case."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        self.contract, self.call = op.contract(case.params), infer(op, case)
        self.is_elementwise = self.contract.pointwise and not self.call.added_axes
        # The elements of the reference's inputs, or of its largest step.
        self.work = max(sum(prod(x.shape) for x in case.arrays), self.call.largest_step)

    def expected(self, arrays: Sequence[np.ndarray], backend: Backend) -> Expected:
        """For arrays on the host. An unfused chain runs on `backend`, where its steps' budgets apply."""
        outputs, name = self.call.outputs, self.contract.name
        if not self.call.reference:
            return Expected(outputs, self._unfused(arrays, backend))
        wide = self.unrounded(arrays, backend)
        if len(wide) != len(outputs):
            raise TypeError(f"{name} has {len(outputs)} results, but its reference gives {len(wide)}.")
        for x, output in zip(wide, outputs, strict=True):
            if self.call.by_rows and not output.is_open and output.shape != x.shape:
                raise TypeError(
                    f"{name}: for {self.case.text}, the reference gives {output.name} "
                    f"the shape {x.shape}, but its dimensions make it {output.shape}."
                )
        if self.call.canonical:  # so that its errors count as the reference's
            ordered(self.call.canonical, wide)
        bounded = [output for output in outputs if output.auto]
        derivation = Derivation(self.call, partial(self.arguments, arrays), wide, self._runner(backend))
        if not (bounded or self.call.by_rows):
            return Expected(outputs, wide, derivation=derivation)
        expected = Expected(outputs, wide, derivation.bounds, partial(self._is_exact, arrays), derivation)
        try:
            if bounded:
                expected.require_bounds()
        except TraceError:
            if not all(output.atol for output in bounded):
                raise
            return Expected([x._replace(auto=False) for x in outputs], wide)  # `atol` alone is no looser
        return expected

    def _is_exact(self, arrays: Sequence[np.ndarray], number: int) -> bool:
        return self.call.is_exact_on(*self.arguments(arrays), number)

    def _unfused(self, arrays: Sequence[np.ndarray], backend: Backend) -> list[np.ndarray]:
        operands = with_data(self.case, [backend.upload(x) for x in arrays])
        args, keywords = self.contract.signature.arrange(operands, self.case.params)
        result = self.op.unfused(*args, **keywords)
        results = as_own(result if isinstance(result, tuple) else (result,))
        copies = [backend.download(x).copy() for x in results]
        for each in results:  # or an impl that only allocates may be handed the answer
            dtypes.fp8_as_bytes(each).fill(0)
        return copies

    def inputs_by_element(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Each operand's value at each element of the first output, flat. Empty where that has no meaning."""
        shape, spread = self.call.outputs[0].shape or (), []
        for array, operand in zip(arrays, self.call.arrays, strict=True):
            if operand.axes is None:
                return {}
            index = tuple(slice(None) if axis in operand.axes else None for axis in range(len(shape)))
            spread.append(
                np.broadcast_to(array.reshape(()) if array.size == 1 else array[index], shape).ravel()
            )
        named = {}
        for spec, operand in zip(self.call.operands, with_data(self.case, spread), strict=True):
            value = np.asarray(operand)
            if isinstance(operand, float | complex) and self.call.converts:  # as the op sees it
                value = dtypes.cast(value, self.call.promoted)
            named[spec.name] = np.broadcast_to(value, prod(shape))
        return named

    def _runner(self, backend: Backend | None) -> gpu.Runner:
        """The last bits of a GPU's functions are not NumPy's, so it gets no reference that is exact."""
        call, cost = self.call, self.contract.cost
        is_real = {x.dtype for x in self.case.arrays} | {x.dtype for x in call.outputs} <= set(dtypes.REAL)
        is_extended = call.promoted == FLOAT64 and any(x.ulp for x in call.outputs)
        is_inexact = any(x.auto or x.ulp or x.atol for x in call.outputs)
        if not (backend and call.by_rows and is_inexact and is_real) or is_extended:
            return gpu.on_host
        return gpu.runner(backend, self.work, lambda: bool(cost and cost.loops))

    def unrounded(self, arrays: Sequence[np.ndarray], backend: Backend | None = None) -> list[np.ndarray]:
        """The op's reference, computed wider. A large one runs on the back end's GPU."""
        return self._runner(backend)(partial(self._unrounded, arrays))

    @np.errstate(all="ignore")
    def _unrounded(self, arrays: Sequence[np.ndarray], place: gpu.Place) -> list[np.ndarray]:
        assert self.call.reference
        # Rounding a long double to a double is a second rounding, so exact ops stay in float64.
        extended = any(output.ulp for output in self.call.outputs)
        try:
            results = self.call.reference(*self.arguments(arrays, place, extended))
        except TypeError:  # SciPy and linalg take no long double
            results = self.call.reference(*self.arguments(arrays, place))
        return [to_host(x) for x in results]

    def arguments(
        self, arrays: Sequence[np.ndarray], place: gpu.Place = np.ndarray.copy, extended: bool = False
    ) -> tuple[list[Any], Params]:
        """For the reference, which may write to them. Raises if a number does not fit the op's dtype."""
        operands = with_data(self.case, [place(x) for x in arrays])
        inputs, params = self.contract.signature.complete(operands, self.case.params)
        exact = all(as_array(x).dtype.kind in "biuO" for x in inputs)
        pairs = zip(inputs, self.contract.signature.inputs, strict=True)
        return [self._widen(x, spec.role, exact, extended) for x, spec in pairs], params

    def _widen(self, value: Any, role: str, exact: bool, extended: bool) -> Any:
        if role in ("mask", "truth"):
            return as_array(value) != 0
        if role == "index" or (role == "comparand" and exact):
            return value
        promoted = self.call.promoted
        converts = self.call.converts or role == "fill"
        if not isinstance(value, ARRAYS):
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
