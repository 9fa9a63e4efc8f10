"""Every input of a unary op in 16 or 8 bits, and every pair of a binary one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from labkit import dtypes
from labkit.api.op import Op
from labkit.backends import copy_of, get_backend
from labkit.backends.base import Array, Backend
from labkit.backends.launch import Launch
from labkit.cases.calls import as_op
from labkit.cases.case import ArraySpec, Case
from labkit.checks.check import subject_of, verdict_fields
from labkit.checks.checker import labelled
from labkit.checks.guarded import GuardedArray
from labkit.checks.judging import judge_output
from labkit.checks.outcome import Failure, Outcome
from labkit.checks.trial import LARGE_POISON
from labkit.checks.verdict import Verdict
from labkit.dtypes import BOOL, FLOAT64, DType
from labkit.engine.headers import read
from labkit.harness import ambient
from labkit.impls.fitting import arrange
from labkit.impls.impl import Impl
from labkit.interrupts import doing, interruptible
from labkit.numerics import ulp
from labkit.reference.expected import Expected
from labkit.reference.oracle import Oracle
from labkit.spec.precision import FULL
from labkit.spec.signature import PROMOTED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_EXHAUSTIBLE = "a built-in, such as lk.astype for a cast, or an op from lk.elementwise"
_PATTERNS = 1 << 16
_DISTANCES = 8  # as in exhaustive.cuh
_WRONG, _OVERFLOW, _UNDERFLOW, _EXCUSED, _WORST = range(_DISTANCES, _DISTANCES + 5)
_SAMPLES = 2048  # from each batch, to tie the device's reference to NumPy's


@dataclass(repr=False)
class Survey(Verdict):
    """The result of `lk.check_exhaustive`: an `lk.Verdict` that also shows where the errors are.

    Attributes:
        inputs: The number of inputs or pairs that were tried.
        wrong: The number of wrong results.
        histogram: How many results are 0, 1, 2, ... ULP off. The last entry counts all from 7 up.
        dtype: The inputs' dtype.
        every: The step between the values of `x` that were tried.
    """

    dtype: str
    every: int
    cells: np.ndarray  # counters by the high byte of each input's bits
    params: Mapping[str, object]

    @property
    def inputs(self) -> int:
        return int(self.histogram.sum())

    @property
    def histogram(self) -> np.ndarray:
        """How many results are 0, 1, ... ULP off. The last counts all from 7 up."""
        return self.cells[..., :_DISTANCES].reshape(-1, _DISTANCES).sum(axis=0, dtype=np.int64)

    @property
    def wrong(self) -> int:
        return int(self.cells[..., _WRONG].sum(dtype=np.int64))

    def shares(self, what: str) -> np.ndarray:
        """Each cell's share of results that are "inexact" or "wrong", or that "overflow" or "underflow"."""
        total = self.cells[..., :_DISTANCES].sum(axis=-1)
        counters = {"wrong": _WRONG, "overflow": _OVERFLOW, "underflow": _UNDERFLOW}
        count = total - self.cells[..., 0] if what == "inexact" else self.cells[..., counters[what]]
        return np.divide(count, total, out=np.full(total.shape, np.nan), where=total > 0)

    @property
    def worst(self) -> np.ndarray:
        """The largest distance in each cell."""
        return self.cells[..., _WORST]

    @property
    def replay(self) -> str:
        every = "" if self.every == 1 else f", every={self.every}"
        params = f", params={self.params!r}" if self.params else ""
        arguments = f"{self.call}, dtype={self.dtype!r}{params}{every}, backend={self.backend!r}"
        return f"{self.package}.check_exhaustive({arguments})" if self.failures else ""

    def plot(self, *others: "Survey") -> "Figure":
        """Return a matplotlib figure of the errors, and of where results overflow or underflow.

        Args:
            *others: More surveys, to draw beside this one.
        """
        from labkit.report.accuracy import plot_surveys

        return plot_surveys([self, *others])

    def _notes(self) -> list[tuple[str, str]]:
        scope = "all there are" if self.every == 1 else f"one x in {self.every}, so NOT all"
        distances = [*map(str, range(_DISTANCES - 1)), f"{_DISTANCES - 1}+"]
        pairs = zip(self.histogram, distances, strict=True)
        counts = ", ".join(f"{count:,} at {distance} ULP" for count, distance in pairs if count)
        return [("inputs", f"{self.inputs:,} ({scope}): {counts}"), *super()._notes()]


@interruptible
def check_exhaustive(
    op: Op | str,
    impl: Callable[..., object] | str | None = None,
    *,
    dtype: dtypes.DTypeLike = "float16",
    params: Mapping[str, object] | None = None,
    every: int = 1,
    backend: str | None = None,
) -> Survey:
    """Check a unary or binary elementwise op on every input of a 16-bit or 8-bit float dtype.

    In 16 bits that is 65,536 inputs, or 2^32 pairs. In fp8 it is 256 inputs, or 65,536 pairs. Results may be
    fp8 too.

    For pairs, the reference runs in float64 on the device, so it must use only NumPy functions that CuPy also
    has. That arithmetic and its rounding share no code with labkit's kernels, and a sample of each batch is
    compared with NumPy.

    Args:
        op: A built-in or its name, or an op from `lk.elementwise`. An op from `lk.from_torch` is refused.
        impl: As for `lk.check`. The default is labkit's own kernel.
        dtype: The inputs' dtype: `"float16"`, `"bfloat16"`, `"float8_e4m3fn"` or `"float8_e5m2"`.
        params: The op's other arguments, such as `{"dtype": "e4m3"}` for `lk.astype`.
        every: For pairs, take only every n-th `x`, with every `y`. Use it on the host, where all pairs take
            long. In fp8 all pairs are always tried.
        backend: `"cuda"` or `"host"`. The default is cuda if there is a GPU.

    Returns:
        An `lk.Survey`.
    """
    op, dtype, where = as_op(op), dtypes.as_dtype(dtype), get_backend(backend)
    params = dict(params or {})
    contract = op.contract(params)
    arity = len(contract.signature.inputs)
    if dtype not in dtypes.NARROW_FLOATS:
        raise TypeError(
            f"Only float16, bfloat16 and fp8 have few enough values to try them all, not {dtype}."
        )
    if contract.origin:
        raise TypeError(
            f"check_exhaustive does not take an op from PyTorch, such as {op.name}. Give it {_EXHAUSTIBLE}. "
            'With lk.impl(f, arrays="torch"), the impl still gets tensors.'
        )
    takes_numbers = arity <= 2 and all(x.role in PROMOTED for x in contract.signature.inputs)
    if not (takes_numbers and contract.broadcasts and op.reference):
        raise TypeError(
            f"check_exhaustive needs an elementwise op of one or two numbers that has its own reference, "
            f"and {op.name} is not one. Give it {_EXHAUSTIBLE}."
        )
    if not isinstance(every, int) or not 1 <= every <= _PATTERNS:
        raise ValueError(f"every must be a whole number from 1 to {_PATTERNS}, not {every!r}.")
    count = 256 ** (dtype.itemsize * arity)
    oracle = Oracle(op, Case([ArraySpec(dtype, (min(count, _PATTERNS),))] * arity, params, name="exhaustive"))
    if oracle.call.outputs[0].auto:
        raise TypeError(f'check_exhaustive counts ULPs, so {op.name} needs a number for ulp, not "auto".')
    subject = subject_of(op, impl)
    with doing(f"checking {subject.name} on every {dtype} input of {op.name}"):
        if count > _PATTERNS:
            outcome, cells = _Pairs(oracle, subject, where, every).run()
        else:
            (outcome, cells), every = _in_one_call(oracle, subject, where), 1
    fields = verdict_fields(op, impl, where, [labelled(outcome, oracle)])
    survey = Survey(**fields, dtype=dtype.name, every=every, cells=cells, params=oracle.case.params)
    ambient.current().recorder.verdict(survey.record())
    return survey


def _all_values(dtype: DType) -> np.ndarray:
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def _reference(oracle: Oracle, *inputs: Array) -> Array:
    """Neither widened nor rounded, so that it may run on the device."""
    assert oracle.call.reference
    return oracle.call.reference(*oracle.contract.signature.complete(inputs, oracle.case.params))[0]


def _call(oracle: Oracle, impl: Impl, backend: Backend, inputs: list[Array]) -> Array:
    """The result, dense and of the right dtype and shape."""
    dtype, shape = oracle.call.outputs[0].dtype, inputs[0].shape
    inputs = list(map(copy_of, inputs)) if impl.overwrites else inputs
    args, keywords = arrange(impl, oracle.contract, inputs, oracle.case.params)
    if impl.takes_out:
        (array := GuardedArray(backend, ArraySpec(dtype, shape))).poison(LARGE_POISON)
        keywords["out"] = array.arrays[0]
    with np.errstate(all="ignore"):
        result = impl.isolated(backend, partial(impl.result, args, keywords))
    backend.synchronize()
    result = keywords.get("out", result)
    if (getattr(result, "dtype", None), getattr(result, "shape", None)) != (dtype, shape):
        raise TypeError(f"The impl did not return {dtype} of shape {shape}. Run lk.check on it first.")
    return backend.xp.ascontiguousarray(dtypes.fp8_as_bytes(result)).view(dtype)


def _judge_row(
    oracle: Oracle, backend: Backend, inputs: list[np.ndarray], got: np.ndarray, impl: Impl
) -> tuple[Outcome, Expected]:
    """Up to 65,536 results against NumPy."""
    expected, named = oracle.expected(inputs, backend), oracle.inputs_by_element(inputs)
    outcome = judge_output(
        oracle.case, expected, 0, (got, None), got.shape, named, None, True, impl.precision
    )
    if outcome.failure:  # a place in this row is a value
        outcome.failure.traits.discard("tail")
    return outcome, expected


def _in_one_call(oracle: Oracle, impl: Impl, backend: Backend) -> tuple[Outcome, np.ndarray]:
    """A unary op, or a binary one in fp8."""
    axes = [_all_values(x.dtype) for x in oracle.case.arrays]
    inputs = [x.ravel() for x in np.meshgrid(*axes, indexing="ij")]
    got = backend.download(_call(oracle, impl, backend, list(map(backend.upload, inputs))))
    outcome, expected = _judge_row(oracle, backend, inputs, got, impl)
    wanted, judged = expected.wanted(0, got.shape), expected.judge(0, got, inputs, impl.precision)
    counters = np.zeros((got.size, _WORST + 1), np.uint32)
    counters[np.arange(got.size), np.minimum(judged.distance, _DISTANCES - 1)] = 1
    with np.errstate(all="ignore"):
        wide = list(map(dtypes.widen, inputs))
        exact = np.asarray(_reference(oracle, *wide))
        # As in exhaustive.cuh: exp(2000) is out of float64's range too, but log(1) is a true zero.
        x, y = np.abs(wide[0]), np.abs(wide[1]) if len(wide) > 1 else 1
        beyond = (oracle.call.outputs[0].ulp > 0) & np.isfinite(x * y) & (x * y != 0) & (x != y)
        overflows = np.abs(exact) > dtypes.E4M3_MAX if got.dtype == dtypes.FLOAT8_E4M3FN else np.isinf(wanted)
        counters[:, _OVERFLOW] = overflows & (beyond | np.isfinite(exact))
        counters[:, _UNDERFLOW] = ulp.is_subnormal(wanted) | ((wanted == 0) & (beyond | (exact != 0)))
    counters[:, _WRONG], counters[:, _WORST] = judged.wrong, np.minimum(judged.distance, 2 * _PATTERNS - 1)
    cells = counters.reshape(*[256] * len(inputs), -1, _WORST + 1)
    summed = cells.sum(axis=-2, dtype=np.uint32)
    summed[..., _WORST] = cells[..., _WORST].max(axis=-1)
    return outcome, summed


class _Pairs:
    """The op's NumPy reference runs on the back end's own float64 arrays, in batches of rows."""

    def __init__(self, oracle: Oracle, impl: Impl, backend: Backend, every: int) -> None:
        self.oracle, self.impl, self.backend, self.every = oracle, impl, backend, every
        self.dtype = oracle.case.arrays[0].dtype
        self.output = oracle.call.outputs[0]
        if self.output.dtype not in (*dtypes.NARROW_FLOATS, BOOL) or self.output.atol:
            raise TypeError(
                "All pairs need an op that gives a 16-bit float, fp8 or bool, and has no absolute allowance."
            )
        if impl.precision != FULL:
            raise TypeError(f"All pairs are held to the op's budget, so {impl.name} cannot have a precision.")
        self.values = _all_values(self.dtype)
        self.wide = dtypes.widen(self.values)
        self.rng = np.random.default_rng(0)

    def run(self) -> tuple[Outcome, np.ndarray]:
        backend, rows = self.backend, len(self.values[:: self.every])
        cells = backend.upload(np.zeros((256, 256, _WORST + 1), np.uint32))
        wrong_in_row = backend.upload(np.zeros(rows, np.uint32))
        batch, failure = 2048 if backend.name == "cuda" else 32, None
        for first in range(0, rows, batch):
            count = min(batch, rows - first)
            x, y, rounded = (backend.xp.empty(count * _PATTERNS, np.uint16) for _ in range(3))
            backend.run(self._launch("labkit_pairs", count * 256, first), x, y)
            got = _call(self.oracle, self.impl, backend, [x.view(self.dtype), y.view(self.dtype)])
            exact = self._exact(first, count)
            backend.run(self._launch("labkit_tally", count, first), got, exact, rounded, cells, wrong_in_row)
            self._tie_to_numpy(first, exact, rounded)
            if not failure and (bad := np.flatnonzero(backend.download(wrong_in_row))).size:
                failure = self._failure_in(int(bad[0]), got[(int(bad[0]) - first) * _PATTERNS :][:_PATTERNS])
        cells = backend.download(cells)
        if failure:
            failure.what = (
                f"{cells[..., _WRONG].sum(dtype=np.int64):,} of {rows * _PATTERNS:,} pairs are wrong"
            )
            failure.traits.clear()  # they were taken from one row, and may not hold for the others
        worst = int(cells[..., _WORST].max())
        max_ulp = ulp.FARTHEST if worst >= _PATTERNS else worst
        return Outcome(self.oracle.case, failure, "", max_ulp, int(cells[..., _EXCUSED].sum())), cells

    def _failure_in(self, row: int, got: Array) -> Failure:
        inputs = [np.full(_PATTERNS, self.values[row * self.every]), self.values]
        outcome, _ = _judge_row(self.oracle, self.backend, inputs, self.backend.download(got), self.impl)
        return outcome.failure or Failure(self.oracle.case, "")

    def _launch(self, entry: str, blocks: int, first: int) -> Launch:
        is_bool = self.output.dtype == BOOL
        dtype = self.dtype if is_bool else self.output.dtype
        info, saturates = dtypes.finfo(dtype), dtype == dtypes.FLOAT8_E4M3FN
        number_format = [info.nmant + 1, info.minexp, 1 << info.bits - 1, dtypes.top_bits(dtype), saturates]
        words = [*number_format, dtypes.top_bits(self.dtype), self.output.ulp, is_bool, first, self.every]
        source = read(Path(__file__).with_suffix(".cuh"))
        return Launch(source, entry, blocks, 256, np.array(words, np.int64).tobytes())

    def _exact(self, first: int, count: int) -> Array:
        xp, upload = self.backend.xp, self.backend.upload
        x, y = upload(self.wide[:: self.every][first : first + count, None]), upload(self.wide[None])
        try:
            with np.errstate(all="ignore"):
                exact = _reference(self.oracle, x, y)
        except TypeError as error:
            raise TypeError(
                f"All pairs need a reference made of NumPy functions that CuPy also has: {error}"
            ) from error
        return xp.ascontiguousarray(xp.broadcast_to(exact, (count, _PATTERNS)), FLOAT64).ravel()

    def _tie_to_numpy(self, first: int, exact: Array, rounded: Array) -> None:
        picks = self.rng.integers(0, exact.size, _SAMPLES)
        got, bits = (
            self.backend.download(array.take(self.backend.upload(picks))) for array in (exact, rounded)
        )
        x, y = self.wide[(first + picks // _PATTERNS) * self.every], self.wide[picks % _PATTERNS]
        with np.errstate(all="ignore"):
            wanted = np.asarray(_reference(self.oracle, x, y), FLOAT64)
        dtype = self.output.dtype
        mine = bits.astype(BOOL) if dtype == BOOL else bits.astype(f"u{dtype.itemsize}").view(dtype)
        # Two float64 libraries may differ in the last few bits, which no 16-bit result can show.
        if ulp.distance(got, wanted).max() > 64 or ulp.distance(mine, dtypes.cast(got, dtype)).any():
            raise RuntimeError(
                f"The float64 reference of {self.oracle.op.name} on this device disagrees with NumPy's."
            )
