"""One case under guard, for `check` and `sweep` alike: its buffers, its data, and an impl's calls on them."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any, Self

import numpy as np

from labkit import dtypes
from labkit.backends import is_array
from labkit.backends.base import Array, Backend
from labkit.cases.case import IN_PLACE, ArraySpec, with_data
from labkit.cases.drawing import draw_arrays
from labkit.cases.rare_values import RareValues
from labkit.checks.allocations import Allocations
from labkit.checks.contents import DeviceContents, HostContents
from labkit.checks.guarded import GUARD_BYTES, GuardedArray
from labkit.checks.judging import judge_output
from labkit.checks.outcome import OVERWROTE, Outcome, failed, merged
from labkit.errors import BackendError, TraceError, Unsupported
from labkit.frameworks import as_own
from labkit.impls.fitting import arrange, fitted, scratch_inputs
from labkit.impls.impl import Impl
from labkit.interrupts import doing
from labkit.reference.canonical import expected_in_order, results_in_order
from labkit.reference.expected import Expected
from labkit.reference.memory import at_most
from labkit.reference.oracle import Oracle
from labkit.reference.pieces import in_pieces
from labkit.reference.sampling import find_repetition
from labkit.reference.touched import with_touched
from labkit.spec.call import Call
from labkit.spec.precision import Precision

# Several, so that a right answer that looks like one of them cannot hide an element that was never written.
LARGE_POISON = 0x5B  # in every dtype, so that an accumulator that was not zeroed shows
SMALL_POISON = 0xA5  # in every float, so that what is added to it shows
NAN_POISON = 0xFF  # which shows even if it is multiplied by 0
_SURE_TO_FIT_BYTES = 1 << 28  # an impl that runs out of memory on less is at fault


class Trial:
    """A `large` one repeats a few rows if it can, and is filled and examined where its buffers are."""

    def __init__(
        self,
        oracle: Oracle,
        backend: Backend,
        large: bool,
        guard: int = GUARD_BYTES,
        memory: int | None = None,
    ) -> None:
        """`memory`: the bytes that the reference may take."""
        self._memory = memory
        self.backend, self._is_large, self._guard = backend, large, guard
        self.contract, self.case, self.call = oracle.contract, oracle.case, oracle.call
        self._repetition = find_repetition(oracle, backend) if large else None
        self._oracle = self._repetition.sample if self._repetition else oracle  # of the data that are drawn
        self._reference = in_pieces(self._oracle, backend)
        self._rng = np.random.default_rng([self.case.seed, zlib.crc32(self.case.key.encode())])
        self._loaded: list[Expected] = []  # for the data before, and for the present ones
        self._bound: dict[tuple[Impl, bool], Callable[[], Any]] = {}
        self.poison = LARGE_POISON
        self._new_buffers()

    @property
    def expected(self) -> Expected:
        return self._loaded[-1]

    def load(self, varied: bool = False, rare: str = "") -> None:
        """Fresh data at the same addresses. Raises if the op or its reference does not take the case."""
        self.is_loaded = False
        few = RareValues(rare, max(x.size for x in self.expected.values)) if rare else None
        # Indices are drawn over the domains of the whole case.
        data = draw_arrays(self._rng, self._oracle.case, self.call.arrays, varied, few)
        with doing(f"computing the reference of {self.case.key}"), at_most(self._memory):
            expected = self._reference.expected(data, self.backend)
        shapes = [x.shape for x in expected.values]
        if self._repetition:
            expected = self._repetition.with_sums(expected, data, self.backend)
            shapes = list(self._repetition.shapes)
        pairs = zip(self.call.outputs, shapes, strict=True)
        outputs = tuple(x._replace(shape=shape) if x.is_open else x for x, shape in pairs)
        earlier = self._loaded[-1:] if outputs == self.call.outputs else []
        self._data, self._loaded, self.call = data, [*earlier, expected], self.call._replace(outputs=outputs)
        self._bound = {key: call for key, call in self._bound.items() if not key[0].adapter.saves_values}
        self._contents: HostContents | DeviceContents
        if self._is_large:
            self._contents = DeviceContents(
                self.backend, data, self._repetition, int(self._rng.integers(2**62))
            )
        else:
            self._contents = HostContents(self.arrays, data)
        self._write(range(len(self.arrays)))
        self.is_loaded = True

    def rare_kinds(self) -> list[str]:
        """Of RareValues, on which a result could show that only a part of its row was read."""
        largest = max((prod(x.shape) for x in self.case.arrays), default=0)
        shrunk = [x for x in self.call.outputs if prod(x.shape or ()) < largest]
        if self.case.data or not shrunk:  # a result for each element needs them all
            return []
        gives_bools = any(x.dtype == dtypes.BOOL for x in shrunk)
        kinds = ["peaked", "dipped", *(["mostly zero", "mostly nonzero"] if gives_bools else [])]
        return [*kinds, "zero"] if self.call.quantises else kinds

    def counted(self) -> Call:
        """After `load`: the call, whose bytes are only those that it touches."""
        return with_touched(self.call, self._oracle, self._data, self.expected.wide)

    def reset(self) -> None:
        """The same data again, in the inputs that a call overwrites."""
        self._write([*self.call.overwritten, *self._spoiled])

    def scratch(self, impl: Impl) -> list[int]:
        """Which of the input arrays it may overwrite."""
        return scratch_inputs(impl, self.contract, self.call)

    def relocate(self) -> None:
        """The same data in other buffers, out of reach of an impl that has kept these."""
        self._new_buffers()
        self._write(range(len(self.arrays)))

    def twin(self) -> Self:
        """A trial of the same case, to `load` with other data."""
        other = copy(self)
        other._new_buffers()
        return other

    def _write(self, positions: Sequence[int]) -> None:
        for position in positions:
            self._contents.write(position, self.arrays[position])

    def _new_buffers(self) -> None:
        self.arrays = [GuardedArray(self.backend, spec, guard=self._guard) for spec in self.case.arrays]
        self.outputs: list[Array] = []  # of the last attempt: those returned, then the mutated inputs
        self._bound = {}
        self._spoiled: set[int] = set()  # the scratch space of any impl that was bound to these
        vars(self).pop("outs", None)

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
            next(own) if x.written_to is None else inputs[x.written_to] for x in self.call.returned
        )
        return arrays[0] if len(arrays) == 1 else arrays

    def binder(self, impl: Impl) -> Callable[[Sequence[Array], Sequence[Array] | None], Callable[[], Any]]:
        """From the input arrays, and the outs if it is to get them, to the impl's call."""
        params = fitted(impl, self.contract, self.case).params

        def bind(inputs: Sequence[Array], outs: Sequence[Array] | None) -> Callable[[], Any]:
            args, keywords = arrange(impl, self.contract, with_data(self.case, inputs), params)
            if outs is not None and self.call.returned:
                keywords["out"] = self.out(inputs, outs)
            return impl.adapter.bind(args, keywords)

        return bind

    def bound(self, impl: Impl, guarded: bool) -> Callable[[], Any]:
        """The same tensors at every call, as under the timer, so that a cache by identity shows."""
        key = impl, guarded
        self._spoiled.update(self.scratch(impl))
        if key not in self._bound or not impl.adapter.writable:  # immutable arrays are copies of the old data
            self._bound[key] = self.binder(impl)(_views(self.arrays), _views(self.outs) if guarded else None)
        return self._bound[key]

    def attempt(self, impl: Impl, guarded: bool) -> Outcome:
        """One call. If `guarded`, an impl that takes `out` gets it."""
        guarded = guarded and impl.takes_out
        self.outputs = []
        self.reset()
        for out in self.outs if guarded else ():
            out.poison(self.poison)
        # The sanitizer, which asks for no guard, needs exact allocations.
        is_exempt = not self._guard or impl.is_op or impl.is_known_form
        own = None if is_exempt else Allocations(self.backend, self.poison)

        def bind() -> Callable[[], Any]:
            call = self.bound(impl, guarded)
            return partial(impl.isolated, self.backend, partial(own.run, call) if own else call)

        self.backend.synchronize()  # the impl may work on any stream
        try:
            with np.errstate(all="ignore"):
                result = impl.run(bind)
            if self.backend.name == "cuda":
                impl.adapter.require_launched()
        except Exception as error:
            return self.settled(impl, self.raised(error))
        self.backend.synchronize()
        result = self.out(_views(self.arrays), _views(self.outs)) if guarded else result
        return self.settled(impl, self._examine(result, guarded, own, impl))

    def ignoring_poison(self, impl: Impl, guarded: bool, number: int) -> Outcome | None:
        """After `attempt`: its outcome as written values, if another poison leaves that output the same."""

        def values() -> list[bytes]:
            outputs = self.outputs[number : number + 1]
            return [x.tobytes() for output in outputs for x, _ in self._contents.samples(number, output)]

        before, poison = values(), self.poison
        self.poison = SMALL_POISON if poison == LARGE_POISON else LARGE_POISON
        try:
            again = self.attempt(impl, guarded)
        finally:
            self.poison = poison
        if not before or values() != before:
            return None
        return replace(self.judge(self.outputs, False, impl.precision), guarded=again.guarded)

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
        several = bool(outputs) and isinstance(result, tuple | list)
        results = [
            np.asarray(x) if isinstance(x, np.generic) else as_own(x)
            for x in (result if several else [result] if outputs else [])
            if x is not None or not several
        ]
        if len(results) != len(outputs):
            wanted = f"a tuple of {len(outputs)} arrays" if len(outputs) > 1 else "one array"
            return failed(self.case, f"did not return {wanted}")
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

    def _examine(self, result: Any, guarded: bool, own: Allocations | None, impl: Impl) -> Outcome:
        if isinstance(results := self.returned(result), Outcome):
            return results
        scratch = self.scratch(impl)
        reused = [self.arrays[position] for position in scratch if self._guard]
        held = [guarded or bool(own and own.holds(x)) or any(y.holds(x) for y in reused) for x in results]
        if stray := self._changed_input(scratch) or self._stray_write(results, guarded, own):
            return replace(stray, guarded=all(held))
        self.outputs = results + [self.arrays[position].arrays[0] for position in self.call.mutated]
        return replace(self.judge(self.outputs, guarded or any(held), impl.precision), guarded=all(held))

    def _changed_input(self, scratch: list[int]) -> Outcome | None:
        is_intact, written = self._contents.is_intact, [*self.call.overwritten, *scratch]
        changed = [i for i, array in enumerate(self.arrays) if not is_intact(i, array, i in written)]
        if not changed:
            return None
        name = self.call.arrays[changed[0]].name
        if changed[0] in self.call.mutated:
            return failed(self.case, f"wrote outside `{name}`, which it mutates")
        if changed[0] in scratch:
            return failed(self.case, f"wrote outside `{name}`, which it may overwrite")
        within = [OVERWROTE + self.call.arrays[i].name for i in changed if is_intact(i, self.arrays[i], True)]
        return failed(self.case, f"changed its input `{name}`, or the memory around it", *within)

    def _stray_write(self, results: list[Array], guarded: bool, own: Allocations | None) -> Outcome | None:
        for out in self.outs if guarded else ():
            if stray := self._contents.stray_write(out, self.poison):
                return failed(self.case, stray)
        if own and (stray := own.stray_write(results)):
            return failed(self.case, stray)
        return None

    def judge(self, outputs: Sequence[Array], guarded: bool, precision: Precision) -> Outcome:
        """Of the values alone, wherever they lie. `guarded` says that they held poison before the call."""
        outcomes, poison = [], self.poison if guarded else None
        samples = [self._contents.samples(number, output) for number, output in enumerate(outputs)]
        expected = self.expected.following([each[0][0] for each in samples], precision)
        if canonical := self.call.canonical:
            expected = expected_in_order(canonical, expected)
            samples = [[(x, None)] for x in results_in_order(canonical, [each[0][0] for each in samples])]
        for number, output in enumerate(outputs):
            inputs = self._oracle.inputs_by_element(self._data) if number == 0 else {}
            for sample in samples[number]:
                outcome = judge_output(
                    self.case,
                    expected,
                    number,
                    sample,
                    output.shape,
                    inputs,
                    poison,
                    self._oracle.is_elementwise,
                    precision,
                )
                if outcome.failure and self._is_stale(number, sample[0], precision):
                    outcome.failure.traits.add("stale")
                outcomes.append(outcome)
        return merged(outcomes)

    def _is_stale(self, number: int, result: np.ndarray, precision: Precision) -> bool:
        """Whether it is right for the data before."""
        earlier = [] if self._repetition else self._loaded[:-1]
        with suppress(TraceError):  # there the reference needs the kernel's choices among ties
            return any(not expected.judge(number, result, [], precision).wrong.any() for expected in earlier)
        return False


def _views(guarded: Sequence[GuardedArray]) -> list[Array]:
    return [each.arrays[0] for each in guarded]
