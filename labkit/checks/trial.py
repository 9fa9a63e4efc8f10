"""One impl on one case, under guard."""

import zlib
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from math import prod
from typing import Any, Self

import numpy as np

from labkit import dtypes
from labkit.backends import is_array
from labkit.backends.base import Array, Backend
from labkit.backends.host import order
from labkit.cases.case import IN_PLACE, ArraySpec, with_data
from labkit.cases.drawing import draw_arrays
from labkit.checks.guarded import GUARD_BYTES, GuardedArray, as_bytes
from labkit.checks.outcome import Failure, Outcome, failed, merged, wrong_values
from labkit.errors import BackendError, Unsupported
from labkit.frameworks import as_own
from labkit.impls.impl import Impl
from labkit.layout import Shape
from labkit.numerics import ulp
from labkit.numerics.closeness import beyond_rounding, overflowed_midway
from labkit.reference.expected import Expected
from labkit.reference.oracle import Oracle
from labkit.spec.contract import Call

# Two, so that a right answer that looks like one of them cannot hide an element that was never written.
# The first is a large number in every dtype, so that an accumulator that was not zeroed shows.
POISONS = (0x5B, 0xA5)
INPUT_POISON = 0x99  # another, or a copy that ran past the end would leave the guard band as it was
_TAIL = 1024
_ILL_CONDITIONED = 0.01  # the share of results that may lie near a pole, where rounding explains any error
_SURE_TO_FIT_BYTES = 1 << 28  # an impl that runs out of memory on less is at fault
_CALLED_ONCE_ABOVE = 1 << 19
_CALLED_ONCE = ("long", "hard rows")  # by name: their paths are those of other cases
_ALL_ORDERS_UP_TO = 1 << 13


class Trial:
    """Fills the case's arrays from the host, and has NumPy look at every byte afterwards."""

    def __init__(self, oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES) -> None:
        self.oracle, self.backend, self._guard = oracle, backend, guard
        self.contract, self.case = oracle.contract, oracle.case
        self.arrays = [GuardedArray(backend, spec, guard=guard) for spec in self.case.arrays]
        self.rng = np.random.default_rng([self.case.seed, zlib.crc32(self.case.key.encode())])
        self.poison = POISONS[0]
        self.outputs: list[Array] = []  # of the last attempt: those returned, then the mutated inputs
        self.wanted_on_device: Sequence[Array] = []  # the right outputs, if they were computed there
        self._shapes: list[Shape] = []
        self._earlier: Expected | None = None  # of the data before
        self._bound: dict[tuple[Impl, bool], Callable[[], Any]] = {}

    @property
    def call(self) -> Call:
        """The oracle's, with the shapes that only the reference tells, once it has run."""
        call = self.oracle.call
        if not self._shapes or self.contract.broadcasts:
            return call
        pairs = zip(call.outputs, self._shapes, strict=True)
        return call._replace(outputs=tuple(output._replace(shape=shape) for output, shape in pairs))

    def counted(self) -> Call:
        """After `load`: the call, whose bytes are only those that it touches."""
        return self.call

    @property
    def out_specs(self) -> list[ArraySpec]:
        """Of the outputs that are not inputs."""
        layout = "dense" if self.case.out.startswith(IN_PLACE) else self.case.out
        return [ArraySpec(x.dtype, x.shape or (), layout) for x in self.call.returned if x.written_to is None]

    @cached_property
    def outs(self) -> list[GuardedArray]:
        return [GuardedArray(self.backend, spec, guard=self._guard) for spec in self.out_specs]

    def out(self, inputs: Sequence[Array], outs: Sequence[Array]) -> Any:
        """What an impl gets as `out`."""
        own = iter(outs)
        arrays = tuple(
            next(own) if x.written_to is None else inputs[x.written_to] for x in self.oracle.call.returned
        )
        return arrays[0] if len(arrays) == 1 else arrays

    def binder(self, impl: Impl) -> Callable[[Sequence[Array], Sequence[Array] | None], Callable[[], Any]]:
        """From the input arrays, and the outs if it is to get them, to the impl's call."""
        params = impl.fitted(self.contract, self.case).params

        def bind(inputs: Sequence[Array], outs: Sequence[Array] | None) -> Callable[[], Any]:
            args, keywords = impl.arrange(self.contract, with_data(self.case, inputs), params)
            if outs is not None and self.oracle.call.returned:
                keywords["out"] = self.out(inputs, outs)
            return impl.adapter.bind(args, keywords)

        return bind

    def bound(self, impl: Impl, guarded: bool) -> Callable[[], Any]:
        """The same tensors at every call, as under the timer, so that a cache by identity shows."""
        key = impl, guarded
        if key not in self._bound or not impl.adapter.writable:  # immutable arrays are copies of the old data
            self._bound[key] = self.binder(impl)(_views(self.arrays), _views(self.outs) if guarded else None)
        return self._bound[key]

    def load(self, varied: bool = False) -> None:
        """Fresh data at the same addresses. Raises if the op or its reference does not take the case."""
        self._host = draw_arrays(self.rng, self.case, self.call.arrays, varied)
        self._images = [array.image(INPUT_POISON) for array in self.arrays]
        for array, image, host in zip(self.arrays, self._images, self._host, strict=True):
            array.elements(image)[...] = host
        self.restore()
        self._expect(self.oracle.expected(self._host, self.backend))

    def _expect(self, expected: Expected) -> None:
        shapes = [x.shape for x in expected.values]
        self._earlier = self.expected if shapes == self._shapes else None
        self.expected: Expected = expected
        self._shapes = shapes
        self._bound = {key: call for key, call in self._bound.items() if not key[0].adapter.saves_values}

    def restore(self) -> None:
        """The same data again."""
        for array, image in zip(self.arrays, self._images, strict=True):
            array.write(image)

    def relocate(self) -> None:
        """The same data in other buffers, out of reach of an impl that has kept these."""
        self._new_buffers()
        self.restore()

    def twin(self) -> Self:
        """A trial of the same case, to `load` with other data."""
        other = copy(self)
        other._new_buffers()
        return other

    def _new_buffers(self) -> None:
        self.arrays = [GuardedArray(self.backend, x.spec, guard=self._guard) for x in self.arrays]
        self.outputs, self._bound = [], {}
        vars(self).pop("outs", None)

    def reset(self) -> None:
        """The same, in the inputs that a call overwrites."""
        if self.call.overwritten:
            self.restore()

    def run(self, impl: Impl) -> Outcome:
        """After `load`: call twice, with fresh data between, and once more if the impl can allocate.

        On the host, the calls run a user's kernel in different orders of warps and blocks.
        """
        guarded, size = impl.takes_out, max(self.call.elements, *(x.length for x in self.arrays), 0)
        ascending, reverse, shuffled = order.ORDERS
        with order.use(ascending) as usage:
            outcomes = [self._attempt_in_order(impl, ascending)]
        if (failure := outcomes[0].failure) and "unwritten" in failure.traits:
            self._tell_from_unzeroed(impl, failure)
        if not outcomes[-1].passed or size > _CALLED_ONCE_ABOVE or self.case.name in _CALLED_ONCE:
            return outcomes[0]
        self.poison = POISONS[1]
        self.load()
        outcomes.append(self._attempt_in_order(impl, reverse))
        again = []
        if outcomes[-1].passed and usage.launches and size <= _ALL_ORDERS_UP_TO:
            again.append(self._attempt_in_order(impl, shuffled))
        if all(each.passed for each in outcomes + again) and guarded and not impl.needs_out:
            again += [self.attempt(impl, False)] if self.case.out == "dense" else []
        for each in outcomes[1:] + again:  # an element counts once
            each.unjudged = each.excused = 0
        for each in again:
            each.overflowed = 0
        return merged(outcomes + again)

    def _tell_from_unzeroed(self, impl: Impl, failure: Failure) -> None:
        """What is added to the first poison is lost in it, and so looks unwritten. The second is small."""
        self.poison = POISONS[1]
        again = self.attempt(impl, True).failure
        if not (again and "unwritten" in again.traits) and "race" not in failure.traits:
            what = "the result depends on what `out` held, as if an accumulator were not zeroed"
            failure.what = self._placed(what, failure.output)
            failure.traits.remove("unwritten")

    def _attempt_in_order(self, impl: Impl, chosen: str) -> Outcome:
        """Wrong values that change with the order show a race."""
        with order.use(chosen) as usage:
            outcome = self.attempt(impl, impl.takes_out)
        failure = outcome.failure
        if usage.launches and failure and failure.index is not None and self.case.name not in _CALLED_ONCE:
            with order.use(order.ORDERS[chosen == order.ORDERS[0]]):
                other = self.attempt(impl, impl.takes_out)
            if other.passed or (other.failure and _differ(failure, other.failure)):
                failure.what += f", with {chosen}"
                failure.traits.add("race")
        return outcome

    def attempt(self, impl: Impl, guarded: bool) -> Outcome:
        self.outputs = []
        self.reset()
        for out in self.outs if guarded else ():
            out.poison(self.poison)
        self.backend.synchronize()  # the impl may work on any stream
        try:
            with np.errstate(all="ignore"):
                result = impl.run(lambda: partial(impl.isolated, self.backend, self.bound(impl, guarded)))
        except Exception as error:
            return self.settled(impl, self.raised(error))
        self.backend.synchronize()
        result = self.out(_views(self.arrays), _views(self.outs)) if guarded else result
        return self.settled(impl, self._examine(result, guarded))

    def settled(self, impl: Impl, outcome: Outcome) -> Outcome:
        """The outcome of the impl's calls, once its threads are at rest."""
        if impl.isolation.settle():
            return outcome
        return failed(self.case, "left a thread running after it had returned")

    def raised(self, error: Exception) -> Outcome:
        """The outcome of a call that raised. An error that is no fault of the impl is raised on."""
        if isinstance(error, Unsupported):
            return Outcome(self.case, left_out=str(error) or "the impl raised Unsupported")
        if isinstance(error, BackendError):
            raise error
        # PyTorch's is no MemoryError.
        is_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if is_memory and self.call.nbytes > _SURE_TO_FIT_BYTES:
            raise MemoryError(str(error)) from error
        self.backend.synchronize()  # raises if the fault has cost the whole context
        kind = "MemoryError" if is_memory else type(error).__name__
        return failed(self.case, f"raised {kind}: {error}", "raised", kind)

    def returned(self, result: Any) -> list[Array] | Outcome:
        """The arrays in a call's result, or the failure if they are not of the op's dtypes and shapes."""
        outputs = self.call.returned
        several = len(outputs) > 1 and isinstance(result, tuple | list)
        results = [
            np.asarray(x) if isinstance(x, np.generic) else as_own(x)
            for x in (result if several else [result] if outputs else [])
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
        return results

    def _examine(self, result: Any, guarded: bool) -> Outcome:
        if isinstance(results := self.returned(result), Outcome):
            return results
        for operand, intact in zip(self.call.arrays, self._inputs_intact(), strict=True):
            if not intact and operand.name in (x.name for x in self.call.outputs if not x.returned):
                return failed(self.case, f"wrote outside `{operand.name}`, which it mutates")
            if not intact:
                return failed(self.case, f"changed its input `{operand.name}`, or the memory around it")
        for out in self.outs if guarded else ():
            if stray := self._stray_write(out):
                return failed(self.case, stray)
        self.outputs = results + [self.arrays[position].arrays[0] for position in self.call.mutated]
        return self.judge(self.outputs, guarded)

    def judge(self, outputs: Sequence[Array], guarded: bool) -> Outcome:
        """Of the values alone, wherever they lie. `guarded` says that they held poison before the call."""
        return merged([self._compare(number, array, guarded) for number, array in enumerate(outputs)])

    def _inputs_intact(self) -> list[bool]:
        intact = []
        for position, (array, image) in enumerate(zip(self.arrays, self._images, strict=True)):
            now = array.read()
            if position in self.call.overwritten:
                array.elements(now)[...] = array.elements(image)
            intact.append(np.array_equal(now, image))
        return intact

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
        return self._judged(number, ulp.on_host(result), self.expected, spread, None, guarded)

    def _judged(
        self,
        number: int,
        result: np.ndarray,
        expected: Expected,
        arrays: Sequence[np.ndarray],
        flat: np.ndarray | None,
        guarded: bool,
    ) -> Outcome:
        """`flat` is where these elements lie in the result, if they stand for others like them."""
        inputs = self.oracle.named_inputs(arrays) if arrays else {}
        output = self.call.outputs[number]
        judged = expected.judge(number, result, list(inputs.values()))
        outcome = Outcome(
            self.case,
            max_ulp=int(judged.distance.max(initial=0)),
            overflowed=judged.overflowed,
            used=judged.used,
            unjudged=judged.unjudged,
            is_weak=judged.is_weak,
            excused=judged.excused,
        )
        if not judged.wrong.any():
            outcome.left_out = judged.left_out
            if judged.unjudged == result.size > 0:
                outcome.left_out = f"no element of {output.name or 'the result'} could be judged"
            return outcome
        got, wanted = result.ravel(), expected.wanted(number, result.shape)
        beyond = beyond_rounding(got, wanted, list(inputs.values()), judged, self.oracle.is_elementwise)
        unwritten = guarded & _still_poison(got, self.poison, judged.wrong, beyond)
        position, size = (
            int((unwritten if unwritten.any() else judged.wrong).argmax()),
            prod(output.shape or ()),
        )
        outcome.failure = failure = wrong_values(self.case, got, wanted, inputs, judged, position)
        at_least = "" if flat is None else " or more"
        if missed := int(unwritten.sum()):
            outcome.max_ulp = int(judged.distance[~unwritten].max(initial=0))
            verb, others = "was" if missed == 1 else "were", int(judged.wrong.sum()) - missed
            failure.what = f"{missed:,}{at_least} of {size:,} elements {verb} never written"
            failure.what += f", and {others:,} more {'is' if others == 1 else 'are'} wrong" if others else ""
        elif flat is not None:
            failure.what = f"{judged.wrong.sum():,} or more of {size:,} elements are wrong"
        position = position if flat is None else int(flat[position])
        failure.what = self._placed(failure.what, number)
        failure.index = tuple(map(int, np.unravel_index(position, output.shape or ())))
        failure.output = number
        is_exact = self.oracle.is_elementwise and not (output.ulp or output.atol)
        stray = 0 if is_exact else _ILL_CONDITIONED
        far_off = (judged.wrong if is_exact else beyond)[np.isfinite(wanted)].sum() > stray * got.size
        overflows = not judged.auto_passes and overflowed_midway(got[beyond], wanted[beyond])
        has_floats = any(dtypes.kind(x) in "fc" for x in (got.dtype, *(x.dtype for x in self.case.arrays)))
        tests = {
            "unwritten": missed,
            "tail": flat is None and position >= size - (size % _TAIL or _TAIL),
            "rounding": not beyond.any(),
            # A derived bound allows for what cancels, and integers do not round.
            "gross": output.auto or far_off or overflows or not has_floats,
            "stale": flat is None
            and self._earlier
            and not self._earlier.judge(number, result, []).wrong.any(),
            "long": size > 4 * _TAIL,
            "auto": output.auto,
            "auto passes": judged.auto_passes,
        }
        failure.traits |= {trait for trait, holds in tests.items() if holds}
        return outcome

    def _placed(self, what: str, number: int) -> str:
        """With the output's name, unless it is the only result."""
        output = self.call.outputs[number]
        return f"in {output.name}, {what}" if len(self.call.outputs) > 1 or not output.returned else what


def _views(guarded: Sequence[GuardedArray]) -> list[Array]:
    return [each.arrays[0] for each in guarded]


def _still_poison(got: np.ndarray, poison: int, wrong: np.ndarray, beyond: np.ndarray) -> np.ndarray:
    """The wrong elements that were never written. A few among many wrong values look so by chance."""
    alike = wrong & (as_bytes(got).reshape(-1, got.itemsize) == poison).all(axis=1)
    if np.array_equal(alike, wrong):
        return alike
    alike &= beyond
    return alike & (int(alike.sum()) * 256**got.itemsize > 16 * int(beyond.sum()))


@np.errstate(invalid="ignore")
def _differ(first: Failure, second: Failure) -> bool:
    """By more than another order of atomic additions would explain."""
    if (first.output, first.index) != (second.output, second.index):
        return False
    return not np.isclose(
        np.complex128(first.got), np.complex128(second.got), rtol=0.1, atol=1e-3, equal_nan=True
    )
