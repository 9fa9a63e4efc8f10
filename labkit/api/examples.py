"""Small inputs for a declared op's reference, within all that the op declares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.recording import Recording
from labkit.layout import Shape
from labkit.spec.call import Params
from labkit.spec.constraints import even_offsets, named_by, own_values
from labkit.spec.dimensions import Dim, Listed, names_of
from labkit.spec.signature import Operand, dims_in_cases
from labkit.spec.size_rules import SizeRules

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73)
_FEW_NAMES = 4  # with more, the smallest primes are used too
_MOST_SPANNED = 1 << 28  # elements of a step that has every dimension
_MOST_ELEMENTS = 1 << 26  # in all the inputs


@dataclass(frozen=True)
class Examples:
    definition: OpDefinition
    reference: Callable[..., Sequence[Any]]  # of the inputs and `params`
    operands: Sequence[Operand]
    params: Params  # a parameter that is a dimension follows the example's size
    listed: Listed

    @cached_property
    def rules(self) -> SizeRules:
        arrays = [x for x in self.operands if x.role != "fill"]
        results = [x.dims for x in self.definition.outputs]
        counts = {name: int(n) for name, n in self._all_params.items() if isinstance(n, int | np.integer)}
        return SizeRules(arrays, dims_in_cases(arrays), results, self.listed, counts=counts)

    @property
    def _all_params(self) -> dict[str, Any]:
        return {**self.definition.signature.param_defaults, **self.params}

    def prime_sizes(self) -> Iterator[dict[str, int]]:
        """Then with longer rows, as a reference may cut them into heads or groups."""
        rules = self.rules
        numbers = [*rules.counts.values(), *(sizes[0] for sizes in self.listed.values())]
        numbers += [dim.size({}) for dims in rules.dims for dim in dims if not dim.names]
        primes = _PRIMES[2 * (len(rules.names) <= _FEW_NAMES) :]
        unlike = (p for p in primes if all(n % p for n in numbers if n))
        least = rules.fit(dict.fromkeys(rules.names, 1))
        sizes = {name: next(unlike, 2) * step for name, step in rules.steps(least).items()}
        inner = [name for name in names_of(dims[-1:] for dims in rules.dims) if name in sizes]
        yield rules.fit(least | sizes)
        wide = rules.fit(least | sizes | {name: 128 * sizes[name] for name in inner})
        if prod(wide.values()) <= _MOST_SPANNED:
            yield wide

    def call(self, sizes: Mapping[str, int]) -> tuple[Callable[[list[Any]], Sequence[Any]], list[Any]]:
        """The reference, and all its inputs. Raises whatever a `values=` function does."""
        shapes = [tuple(dim.size(sizes) for dim in dims) for dims in self.rules.dims]
        if sum(map(prod, shapes)) > _MOST_ELEMENTS:
            raise MemoryError
        params = {**self.params, **{name: sizes[name] for name in self.definition.parameters.sizes}}
        known, shape = {**self._all_params, **sizes}, iter(shapes)
        given = []
        for x in self.operands:
            given.append(3 if x.role == "fill" else self.array(x, next(shape), known))
            known[x.name] = given[-1] if x.name not in sizes else known[x.name]
        inputs, all_params = self.definition.signature.complete(given, params)
        return partial(self.reference, params=all_params), list(inputs)

    def record(self, sizes: Mapping[str, int]) -> Recording:
        """Raises whatever the reference does."""
        return Recording(*self.call(sizes), {name: sizes[name] for name in self.rules.names})

    def array(self, operand: Operand, shape: Shape, known: Mapping[str, Any]) -> np.ndarray:
        """Floats all differ, so that a step that computes gives new ones. Indices collide if they may."""
        rng, taken = np.random.default_rng(list(operand.name.encode())), self.definition.dtypes
        dtype = operand.dtype or next((x for x in taken if x in dtypes.FLOATS), taken[0])
        dtype = dtypes.INT64 if operand.role == "index" else dtype
        if operand.role in ("mask", "truth") and not named_by(operand):
            return np.asarray(rng.uniform(0.25, 2.25, shape) > 1)
        if named_by(operand) or (callable(operand.values) and dtype.kind in "iu"):
            made = own_values(rng, operand, shape, known)
            if operand.role in ("mask", "truth"):
                return np.asarray(made != 0)
            return made.astype(dtype if dtype.kind in "biuc" else dtypes.FLOAT64)
        if operand.is_offsets:
            return even_offsets(shape[0], Dim(operand.domain or "").size(known))
        if operand.is_unique:
            return np.arange(prod(shape)).reshape(shape)
        if dtype.kind in "biu":
            return np.full(shape, not operand.domain or Dim(operand.domain).size(known) > 1, dtype)
        return np.asarray(rng.uniform(0.25, 2.25, shape) * (1j if dtype.kind == "c" else 1))
