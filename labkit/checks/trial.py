"""One impl on one case, under guard."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import adopt, is_array
from labkit.backends.base import Array, Backend
from labkit.cases import values
from labkit.cases.case import ArraySpec, Case, with_data
from labkit.checks import ulp
from labkit.checks.arena import GUARD_BYTES, Arena, as_bytes
from labkit.checks.impl import Impl, Unsupported, needs_out, takes_out
from labkit.checks.oracle import Oracle, is_subnormal
from labkit.errors import BackendError

# Two, so that a right answer that looks like one of them cannot hide an element that was never written.
POISONS = (0xA5, 0x5B)
_TAIL = 1024
_CALLED_ONCE_ABOVE = 1 << 19


@dataclass
class Failure:
    case: Case
    what: str
    index: tuple[int, ...] | None = None
    inputs: dict[str, Any] | None = None
    got: Any = None
    wanted: Any = None
    ulp: int | None = None
    traits: frozenset[str] = frozenset()  # true of every wrong element: unwritten, tail, subnormal, stale

    def __str__(self) -> str:
        if self.index is None:
            return self.what
        inputs = "".join(f"{name} = {ulp.show(value)}, " for name, value in (self.inputs or {}).items())
        gap = "" if self.ulp is None else f" ({ulp.show_distance(self.ulp)})"
        return f"{self.what}; at {self.index}: {inputs}got {ulp.show(self.got)}, wanted {ulp.show(self.wanted)}{gap}"


@dataclass
class Outcome:
    case: Case
    failure: Failure | None = None
    left_out: str = ""  # the reason
    max_ulp: int = 0
    overflowed: int = 0
    budget: int = 0


class Rejected(Exception):
    """A failure that is not about the values."""


class Trial:
    """Fills the case's arrays from the host, and has NumPy look at every byte afterwards."""

    def __init__(self, oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES, copies: int = 1) -> None:
        self.oracle, self.backend, self._guard, self._copies = oracle, backend, guard, copies
        self.op, self.case = oracle.op, oracle.case
        inputs = [spec for spec in self.op.signature.inputs if spec.name not in self.case.params]
        self.inputs = [spec for spec, x in zip(inputs, self.case.operands, strict=False) if isinstance(x, ArraySpec)]
        self.arenas = [Arena(backend, spec, copies, guard) for spec in self.case.arrays]
        self.rng = np.random.default_rng([self.case.seed, zlib.crc32(self.case.key.encode())])
        self.poison = POISONS[0]
        self._out: Arena | None = None
        self._wanted = np.empty(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._wanted.shape if self.oracle.shape is None else self.oracle.shape

    @property
    def out(self) -> Arena:
        if self._out is None:
            spec = ArraySpec(self.oracle.dtype, self.shape, self.case.out)
            self._out = Arena(self.backend, spec, self._copies, self._guard)
        return self._out

    def arguments(self, copy: int = 0) -> tuple[list[Any], dict[str, Any]]:
        operands = with_data(self.case, [arena.arrays[copy] for arena in self.arenas])
        return self.op.signature.arrange(operands, self.case.params)

    def load(self) -> None:
        """Fresh data at the same addresses. Raises if the op or its reference does not take the case."""
        self._images = [arena.image(self.poison) for arena in self.arenas]
        self._host = [arena.elements(image) for arena, image in zip(self.arenas, self._images, strict=True)]
        repeats = 1
        for arena, image, host, spec in zip(self.arenas, self._images, self._host, self.inputs, strict=True):
            drawn = values.draw(self.rng, host.size, host.dtype, spec.role, self.case.values, self.case.params)
            if self.case.values == "special" and spec.role not in ("mask", "index") and host.size > 1:
                special = np.repeat(values.specials(host.dtype), repeats)[: host.size]
                repeats *= len(values.specials(host.dtype))
                count = max(len(special), host.size * 3 // 4)
                drawn[:count] = np.resize(special, count)
            host[...] = drawn.reshape(host.shape)
            arena.write(image)
        self._wanted = self.oracle.expected(with_data(self.case, self._host), self.backend)

    def run(self, impl: Impl) -> Outcome:
        """After `load`: call twice, with fresh data between, and once more if the impl can allocate."""
        first = self.attempt(impl, takes_out(impl))
        if first.failure or first.left_out or prod(self.shape) > _CALLED_ONCE_ABOVE:
            return first
        self.poison = POISONS[1]
        before = self._wanted
        self.load()
        outcomes = [first, second := self.attempt(impl, takes_out(impl))]
        if second.failure and second.failure.index is not None:
            stale = as_bytes(before[second.failure.index]).tobytes() == as_bytes(second.failure.got).tobytes()
            second.failure.traits |= {"stale"} if stale else set()
        if takes_out(impl) and not needs_out(impl) and self.case.out == "dense" and not second.failure:
            outcomes.append(self.attempt(impl, False))
        last = outcomes[-1]
        last.max_ulp, last.overflowed = max(each.max_ulp for each in outcomes), first.overflowed + second.overflowed
        return last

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
            return Outcome(self.case, Failure(self.case, f"raised {type(error).__name__}: {error}", traits=frozenset({"raised"})))
        self.backend.synchronize()
        return self.examine(self.out.arrays[0] if guarded else result, guarded)

    def examine(self, result: Any, guarded: bool) -> Outcome:
        try:
            if isinstance(result, np.generic):
                result = np.asarray(result)
            if not is_array(result):
                raise Rejected(f"returned {type(result).__name__}, not an array, and takes no `out`")
            if (result.dtype, result.shape) != (self.oracle.dtype, self.shape):
                got, wanted = f"{result.dtype} of shape {result.shape}", f"{self.oracle.dtype} of shape {self.shape}"
                return Outcome(self.case, Failure(self.case, f"returned {got}, not {wanted}", traits=frozenset({"form"})))
            for spec, intact in zip(self.inputs, self._inputs_intact(), strict=True):
                if not intact:
                    raise Rejected(f"changed its input `{spec.name}`, or the memory around it")
            if guarded:
                self._require_guards()
        except Rejected as rejection:
            return Outcome(self.case, Failure(self.case, str(rejection)))
        return self._compare(result, guarded)

    def _inputs_intact(self) -> list[bool]:
        return [np.array_equal(arena.read(), image) for arena, image in zip(self.arenas, self._images, strict=True)]

    def _require_guards(self) -> None:
        if (offset := self.out.first_trespass(self.out.read(), self.poison)) is not None:
            raise Rejected(f"wrote outside its output, at byte {offset} of an array of {self.out.spec.nbytes} bytes")

    def _compare(self, result: Array, guarded: bool) -> Outcome:
        inputs = self._per_element(self._host) if self.oracle.is_elementwise or self._same_shapes() else []
        spread = [np.broadcast_to(x, self.shape).ravel() for x in inputs]
        return self._judged(ulp.on_host(result).ravel(), self._wanted.ravel(), spread, None, guarded)

    def _same_shapes(self) -> bool:
        return self.op.body is not None and all(x.shape == self.shape for x in self.case.arrays)

    def _per_element(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays, in shapes that broadcast to the result's."""
        operands = self.oracle.aligned(with_data(self.case, arrays))
        return [x.reshape(()) if x.size == 1 else x for x in operands if is_array(x)]

    def _judged(self, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray], flat: np.ndarray | None, guarded: bool) -> Outcome:
        """`flat` is where these elements lie in the result, if they stand for others like them."""
        scalars = [np.full(got.shape, x) for x in self.case.operands if isinstance(x, float | complex)]
        judged = self.oracle.judge(got, wanted, [*inputs, *scalars] if got.dtype.kind == "c" else ())
        outcome = Outcome(self.case, max_ulp=int(judged.distance.max(initial=0)), overflowed=judged.overflowed)
        if not len(wrong := np.flatnonzero(judged.wrong)):
            return outcome
        first, size = wrong[0], prod(self.shape)
        position = int(first if flat is None else flat[first])
        traits = {
            "unwritten": guarded and (as_bytes(got[wrong]) == self.poison).all(),
            "tail": flat is None and position >= size - (size % _TAIL or _TAIL),
            "subnormal": np.any([is_subnormal(x[wrong]) for x in (wanted, *inputs)], axis=0).all(),
        }
        outcome.failure = Failure(
            self.case,
            f"{len(wrong)} of {size} elements are wrong" if flat is None else f"at least {len(wrong)} of {size} elements are wrong",
            tuple(map(int, np.unravel_index(position, self.shape))),
            {spec.name: x[first] for spec, x in zip(self.inputs, inputs, strict=False)},
            got[first],
            wanted[first],
            None if got.dtype == dtypes.BOOL else int(judged.distance[first]),
            frozenset(trait for trait, holds in traits.items() if holds),
        )
        return outcome
