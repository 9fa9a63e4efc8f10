"""One impl on one case, under guard."""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from labkit.backends import is_array
from labkit.backends.base import Array, Backend
from labkit.cases import values
from labkit.cases.case import ArraySpec, with_data
from labkit.checks import ulp
from labkit.checks.guarded import GUARD_BYTES, GuardedArray, as_bytes
from labkit.checks.impl import Impl, as_own
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome, failed, wrong_values
from labkit.checks.tolerance import beyond_rounding, judge
from labkit.errors import BackendError, Unsupported
from labkit.graph.contract import Call

# Two, so that a right answer that looks like one of them cannot hide an element that was never written.
POISONS = (0xA5, 0x5B)
_TAIL = 1024
_ILL_CONDITIONED = 0.01  # the share of results that may lie near a pole, where rounding explains any error
_SURE_TO_FIT_BYTES = 1 << 28  # an impl that runs out of memory on less is at fault
_CALLED_ONCE_ABOVE = 1 << 19


class Trial:
    """Fills the case's arrays from the host, and has NumPy look at every byte afterwards."""

    def __init__(self, oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES, copies: int = 1) -> None:
        self.oracle, self.backend, self._guard, self._copies = oracle, backend, guard, copies
        self.contract, self.case = oracle.contract, oracle.case
        self.arrays = [GuardedArray(backend, spec, copies, guard) for spec in self.case.arrays]
        self.rng = np.random.default_rng([self.case.seed, zlib.crc32(self.case.key.encode())])
        self.poison = POISONS[0]
        self._wanted: list[np.ndarray] = []
        self._bound: dict[tuple[Impl, bool, int], Callable[[], Any]] = {}

    @property
    def call(self) -> Call:
        """The oracle's, with the shapes that only the reference tells, once it has run."""
        call = self.oracle.call
        if not self._wanted:
            return call
        pairs = zip(call.outputs, self._wanted, strict=True)
        return call._replace(outputs=tuple(output._replace(shape=x.shape) for output, x in pairs))

    @cached_property
    def outs(self) -> list[GuardedArray]:
        specs = (ArraySpec(x.dtype, x.shape or (), self.case.out) for x in self.call.outputs)
        return [GuardedArray(self.backend, spec, self._copies, self._guard) for spec in specs]

    def out(self, copy: int = 0) -> Any:
        """What an impl gets as `out`."""
        arrays = tuple(each.arrays[copy] for each in self.outs)
        return arrays[0] if len(arrays) == 1 else arrays

    def poison_outs(self) -> None:
        for each in self.outs:
            each.poison(self.poison)

    def arguments(self, impl: Impl, guarded: bool, copy: int = 0) -> tuple[list[Any], dict[str, Any]]:
        operands = with_data(self.case, [array.arrays[copy] for array in self.arrays])
        args, keywords = self.contract.signature.arrange(
            operands, impl.fitted(self.contract, self.case).params
        )
        return args, keywords | {"out": self.out(copy)} if guarded else keywords

    def bound(self, impl: Impl, guarded: bool, copy: int = 0) -> Callable[[], Any]:
        """The same tensors at every call, as under the timer, so that a cache by identity shows."""
        key = impl, guarded, copy
        if key not in self._bound or not impl.adapter.writable:  # immutable arrays are copies of the old data
            self._bound[key] = impl.adapter.bind(*self.arguments(impl, guarded, copy))
        return self._bound[key]

    def load(self) -> None:
        """Fresh data at the same addresses. Raises if the op or its reference does not take the case."""
        self._host = values.draw_arrays(self.rng, self.case, self.call.arrays)
        # Not the output's poison, or a copy that ran past the end would leave the guard band as it was.
        self._images = [array.image(self.poison ^ 0x3C) for array in self.arrays]
        for array, image, host in zip(self.arrays, self._images, self._host, strict=True):
            array.elements(image)[...] = host
            array.write(image)
        self._wanted = self.oracle.expected(self._host, self.backend)

    def run(self, impl: Impl) -> Outcome:
        """After `load`: call twice, with fresh data between, and once more if the impl can allocate."""
        guarded = impl.takes_out
        outcomes = [self.attempt(impl, guarded)]
        if outcomes[-1].passed and self.call.elements <= _CALLED_ONCE_ABOVE:
            outcomes.append(self._attempt_with_fresh_data(impl, guarded))
            if outcomes[-1].passed and guarded and not impl.needs_out and self.case.out == "dense":
                outcomes.append(self.attempt(impl, False))
        last = outcomes[-1]
        last.max_ulp = max(each.max_ulp for each in outcomes)
        last.overflowed = sum(each.overflowed for each in outcomes[:2])
        return last

    def _attempt_with_fresh_data(self, impl: Impl, guarded: bool) -> Outcome:
        before, self.poison = self._wanted, POISONS[1]
        self.load()
        outcome = self.attempt(impl, guarded)
        failure = outcome.failure
        if failure and failure.index is not None:
            earlier = before[failure.output][failure.index]
            if not ulp.ulp_distance(failure.got, earlier):
                failure.traits.add("stale")
        return outcome

    def attempt(self, impl: Impl, guarded: bool) -> Outcome:
        if guarded:
            self.poison_outs()
        self.backend.synchronize()  # the impl may work on any stream
        try:
            with np.errstate(all="ignore"):
                result = impl.run(partial(self.bound, impl, guarded))
        except Unsupported as reason:
            return Outcome(self.case, left_out=str(reason) or "the impl raised Unsupported")
        except BackendError:
            raise
        except Exception as error:
            if isinstance(error, MemoryError) and self.call.nbytes > _SURE_TO_FIT_BYTES:
                raise
            self.backend.synchronize()  # raises if the fault has cost the whole context
            kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
            return failed(self.case, f"raised {kind}: {error}", "raised", kind)
        self.backend.synchronize()
        return self.examine(self.out() if guarded else result, guarded)

    def examine(self, result: Any, guarded: bool) -> Outcome:
        outputs = self.call.outputs
        several = len(outputs) > 1 and isinstance(result, tuple)
        results = [
            np.asarray(x) if isinstance(x, np.generic) else as_own(x)
            for x in (result if several else [result])
        ]
        if len(results) != len(outputs):
            return failed(self.case, f"did not return a tuple of {len(outputs)} arrays")
        for array, output in zip(results, outputs, strict=True):
            if not is_array(array):
                return failed(
                    self.case,
                    f"returned {type(array).__name__}, not an array, and takes no `out`",
                    "no result",
                )
            if (array.dtype, array.shape) != (output.dtype, output.shape):
                wanted = f"{output.dtype} of shape {output.shape}"
                return failed(
                    self.case, f"returned {array.dtype} of shape {array.shape}, not {wanted}", "form"
                )
        for operand, intact in zip(self.call.arrays, self._inputs_intact(), strict=True):
            if not intact:
                return failed(self.case, f"changed its input `{operand.name}`, or the memory around it")
        for out in self.outs if guarded else ():
            if stray := self._stray_write(out):
                return failed(self.case, stray)
        outcomes = [self._compare(number, array, guarded) for number, array in enumerate(results)]
        failures = [each.failure for each in outcomes if each.failure]
        return Outcome(
            self.case,
            min(failures, key=lambda failure: "rounding" in failure.traits, default=None),
            max_ulp=max(each.max_ulp for each in outcomes),
            overflowed=sum(each.overflowed for each in outcomes),
        )

    def _inputs_intact(self) -> list[bool]:
        pairs = zip(self.arrays, self._images, strict=True)
        return [np.array_equal(array.read(), image) for array, image in pairs]

    def _stray_write(self, out: GuardedArray) -> str:
        """What was written outside the output, if anything."""
        offset = out.first_stray_write(out.read(), self.poison)
        if offset is None:
            return ""
        return f"wrote outside its output, at byte {offset} of an array of {out.spec.nbytes} bytes"

    def _compare(self, number: int, result: Array, guarded: bool) -> Outcome:
        """`number` counts the outputs."""
        inputs = self.oracle.spread(self._host) if number == 0 else []
        spread = [np.broadcast_to(x, result.shape).ravel() for x in inputs]
        return self._judged(
            number, ulp.on_host(result).ravel(), self._wanted[number].ravel(), spread, None, guarded
        )

    def _judged(
        self,
        number: int,
        got: np.ndarray,
        wanted: np.ndarray,
        arrays: Sequence[np.ndarray],
        flat: np.ndarray | None,
        guarded: bool,
    ) -> Outcome:
        """`flat` is where these elements lie in the result, if they stand for others like them."""
        inputs = self.oracle.named_inputs(arrays) if arrays else {}
        output = self.call.outputs[number]
        judged = judge(output, got, wanted, list(inputs.values()))
        outcome = Outcome(
            self.case, max_ulp=int(judged.distance.max(initial=0)), overflowed=judged.overflowed
        )
        if not judged.wrong.any():
            return outcome
        outcome.failure = failure = wrong_values(self.case, got, wanted, inputs, judged)
        position, size = int(judged.wrong.argmax()), prod(output.shape or ())
        if flat is not None:
            position = int(flat[position])
            failure.what = f"{judged.wrong.sum():,} or more of {size:,} elements are wrong"
        failure.index = tuple(map(int, np.unravel_index(position, output.shape or ())))
        failure.output = number
        beyond = beyond_rounding(got, wanted, list(inputs.values()), judged, self.oracle.is_elementwise)
        is_exact = self.oracle.is_elementwise and not (output.ulp or output.atol)
        stray = 0 if is_exact else _ILL_CONDITIONED
        tests = {
            "unwritten": guarded and (as_bytes(got[judged.wrong]) == self.poison).all(),
            "tail": flat is None and position >= size - (size % _TAIL or _TAIL),
            "rounding": not beyond.any(),
            "gross": (judged.wrong if is_exact else beyond)[np.isfinite(wanted)].sum() > stray * got.size,
            "long": size > 4 * _TAIL,
        }
        failure.traits |= {trait for trait, holds in tests.items() if holds}
        return outcome
