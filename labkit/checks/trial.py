"""One impl on one case, under guard."""

import zlib
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from labkit.backends import adopt, is_array
from labkit.backends.base import Array, Backend
from labkit.cases import values
from labkit.cases.case import ArraySpec, with_data
from labkit.checks import ulp
from labkit.checks.guarded import GUARD_BYTES, GuardedArray, as_bytes
from labkit.checks.impl import Impl, Unsupported, needs_out, takes_out
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome, failed, wrong_values
from labkit.errors import BackendError
from labkit.graph.op import is_builtin

# Two, so that a right answer that looks like one of them cannot hide an element that was never written.
POISONS = (0xA5, 0x5B)
_TAIL = 1024
_CALLED_ONCE_ABOVE = 1 << 19


class Trial:
    """Fills the case's arrays from the host, and has NumPy look at every byte afterwards."""

    def __init__(self, oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES, copies: int = 1) -> None:
        self.oracle, self.backend, self._guard, self._copies = oracle, backend, guard, copies
        self.op, self.case = oracle.op, oracle.case
        self.inputs = [spec for spec, operand in oracle.operands if isinstance(operand, ArraySpec)]
        self.arrays = [GuardedArray(backend, spec, copies, guard) for spec in self.case.arrays]
        self.rng = np.random.default_rng([self.case.seed, zlib.crc32(self.case.key.encode())])
        self.poison = POISONS[0]
        self._out: GuardedArray | None = None
        self._wanted = np.empty(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._wanted.shape if self.oracle.shape is None else self.oracle.shape

    @property
    def out(self) -> GuardedArray:
        if self._out is None:
            spec = ArraySpec(self.oracle.dtype, self.shape, self.case.out)
            self._out = GuardedArray(self.backend, spec, self._copies, self._guard)
        return self._out

    def arguments(self, copy: int = 0) -> tuple[list[Any], dict[str, Any]]:
        operands = with_data(self.case, [array.arrays[copy] for array in self.arrays])
        return self.op.signature.arrange(operands, self.case.params)

    def load(self) -> None:
        """Fresh data at the same addresses. Raises if the op or its reference does not take the case."""
        self._host = values.draw_arrays(self.rng, self.case, [spec.role for spec in self.inputs])
        # Not the output's poison, or a copy that ran past the end would leave the guard band as it was.
        self._images = [array.image(self.poison ^ 0x3C) for array in self.arrays]
        for array, image, host in zip(self.arrays, self._images, self._host, strict=True):
            array.elements(image)[...] = host
            array.write(image)
        self._wanted = self.oracle.expected(with_data(self.case, self._host), self.backend)

    def run(self, impl: Impl) -> Outcome:
        """After `load`: call twice, with fresh data between, and once more if the impl can allocate."""
        guarded = takes_out(impl)
        outcomes = [self.attempt(impl, guarded)]
        if outcomes[-1].passed and prod(self.shape) <= _CALLED_ONCE_ABOVE:
            outcomes.append(self._attempt_with_fresh_data(impl, guarded))
            if outcomes[-1].passed and guarded and not needs_out(impl) and self.case.out == "dense":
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
        if failure and failure.index is not None and not ulp.ulp_distance(failure.got, before[failure.index]):
            failure.traits.add("stale")
        return outcome

    def attempt(self, impl: Impl, guarded: bool) -> Outcome:
        args, keywords = self.arguments()
        if guarded:
            self.out.poison(self.poison)
            keywords["out"] = self.out.arrays[0]
        try:
            with np.errstate(all="ignore"):
                result = adopt(impl(*args, **keywords))
        except Unsupported as reason:
            return Outcome(self.case, left_out=str(reason))
        except (BackendError, MemoryError):
            raise
        except Exception as error:
            self.backend.synchronize()  # raises if the fault has cost the whole context
            kind = type(error).__name__
            return failed(self.case, f"raised {kind}: {error}", "raised", kind)
        self.backend.synchronize()
        return self.examine(self.out.arrays[0] if guarded else result, guarded)

    def examine(self, result: Any, guarded: bool) -> Outcome:
        if isinstance(result, np.generic):
            result = np.asarray(result)
        if not is_array(result):
            return failed(self.case, f"returned {type(result).__name__}, not an array, and takes no `out`")
        if (result.dtype, result.shape) != (self.oracle.dtype, self.shape):
            wanted = f"{self.oracle.dtype} of shape {self.shape}"
            return failed(self.case, f"returned {result.dtype} of shape {result.shape}, not {wanted}", "form")
        for spec, intact in zip(self.inputs, self._inputs_intact(), strict=True):
            if not intact:
                return failed(self.case, f"changed its input `{spec.name}`, or the memory around it")
        if guarded and (stray := self._stray_write()):
            return failed(self.case, stray)
        return self._compare(result, guarded)

    def _inputs_intact(self) -> list[bool]:
        pairs = zip(self.arrays, self._images, strict=True)
        return [np.array_equal(array.read(), image) for array, image in pairs]

    def _stray_write(self) -> str:
        """What was written outside the output, if anything."""
        offset = self.out.first_stray_write(self.out.read(), self.poison)
        if offset is None:
            return ""
        return f"wrote outside its output, at byte {offset} of an array of {self.out.spec.nbytes} bytes"

    def _compare(self, result: Array, guarded: bool) -> Outcome:
        spread = [np.broadcast_to(x, self.shape).ravel() for x in self._behind_each_element()]
        return self._judged(ulp.on_host(result).ravel(), self._wanted.ravel(), spread, None, guarded)

    def _behind_each_element(self) -> list[np.ndarray]:
        """The inputs to show beside a wrong element. None where that has no plain meaning."""
        if self.oracle.is_elementwise:
            return self._per_element(self._host)
        if is_builtin(self.op) and len(self._host) == 1:  # one_hot
            return [np.expand_dims(self._host[0], self.case.params.get("axis", -1))]
        in_step = self.op.body is not None and all(x.shape == self.shape for x in self._host)
        return self._host if in_step else []

    def _per_element(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays, in shapes that broadcast to the result's."""
        operands = self.oracle.aligned(with_data(self.case, arrays))
        return [x.reshape(()) if x.size == 1 else x for x in operands if is_array(x)]

    def _judged(
        self,
        got: np.ndarray,
        wanted: np.ndarray,
        arrays: Sequence[np.ndarray],
        flat: np.ndarray | None,
        guarded: bool,
    ) -> Outcome:
        """`flat` is where these elements lie in the result, if they stand for others like them."""
        inputs = self.oracle.named_inputs(arrays) if arrays else {}
        judged = self.oracle.judge(got, wanted, list(inputs.values()))
        outcome = Outcome(
            self.case, max_ulp=int(judged.distance.max(initial=0)), overflowed=judged.overflowed
        )
        if not judged.wrong.any():
            return outcome
        outcome.failure = failure = wrong_values(self.case, got, wanted, inputs, judged)
        position, size = int(judged.wrong.argmax()), prod(self.shape)
        if flat is not None:
            position = int(flat[position])
            failure.what = f"{judged.wrong.sum():,} or more of {size:,} elements are wrong"
        failure.index = tuple(map(int, np.unravel_index(position, self.shape)))
        tests = {
            "unwritten": guarded and (as_bytes(got[judged.wrong]) == self.poison).all(),
            "tail": flat is None and position >= size - (size % _TAIL or _TAIL),
            "long": size > 4 * _TAIL,
        }
        failure.traits |= {trait for trait, holds in tests.items() if holds}
        return outcome
