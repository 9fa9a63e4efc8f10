"""Small calls of a PyTorch reference, by which its declaration is found."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Self

import numpy as np
import torch

from labkit import dtypes
from labkit.api.from_torch.reference import Ran, TorchReference
from labkit.errors import TraceError
from labkit.layout import Shape
from labkit.numerics.bounds.bounded import Arithmetic, Bounded
from labkit.spec.call import Params
from labkit.spec.constraints import even_offsets, own_values
from labkit.spec.dimensions import LEADING, Dim, Sizes, shape_of
from labkit.spec.signature import Operand

_MOST_DRAWN = 1 << 20  # elements. A larger array has zeros, which take neither time nor memory


@dataclass(frozen=True)
class Probe:
    """One call. Each operand has its dimensions, and each name its size."""

    reference: TorchReference
    params: Params
    operands: Sequence[Operand]
    sizes: Mapping[str, int]
    leading_rank: int = 1  # the axes that ... stands for. All but the last have one element
    zeros: Collection[str] = ()  # the integer inputs whose examples hold nothing above 0

    def at(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, sizes={**self.sizes, **sizes})

    def with_operand(self, position: int, operand: Operand) -> Self:
        return replace(self, operands=[operand if i == position else x for i, x in enumerate(self.operands)])

    @property
    def whole_sizes(self) -> Sizes:
        return {
            name: (*[1] * (self.leading_rank - 1) * (name == LEADING), n) for name, n in self.sizes.items()
        }

    @property
    def shapes(self) -> list[Shape]:
        return [shape_of(x.dims or (), self.whole_sizes) for x in self.operands]

    @property
    def elements(self) -> int:
        return sum(map(prod, self.shapes))

    def arrays(self) -> list[np.ndarray]:
        """Floats lie between 0 and 1, where nearly every function is defined.

        Integers are 1 if they may be, as nothing is read under a length or a mask of 0.
        """
        rng, known = np.random.default_rng(0), {**self.params, **self.sizes}
        arrays: dict[str, np.ndarray] = {}
        for x, shape, dtype in zip(self.operands, self.shapes, self.reference.dtypes, strict=True):
            if callable(x.values):
                made = own_values(rng, x, shape, {**arrays, **known})
            elif x.is_offsets:
                made = even_offsets(shape[0], Dim(x.domain or "").size(known))
            elif x.is_unique:
                made = np.arange(prod(shape)).reshape(shape) % Dim(x.domain or "").size(known)
            elif x.domain and x.domain.endswith("+1"):  # a length, whose cost shows when it is the whole
                made = np.full(shape, Dim(x.domain).size(known) - 1)
            elif dtype in dtypes.FLOATS:
                is_drawn = prod(shape) <= _MOST_DRAWN
                made = rng.uniform(0.25, 0.75, shape).astype(dtype) if is_drawn else np.zeros(shape)
            else:
                is_zero = x.name in self.zeros or (x.domain and Dim(x.domain).size(known) == 1)
                made = np.full(shape, x.values == "positive" or not is_zero)
            arrays[x.name] = np.asarray(made, dtypes.FLOAT64 if dtype in dtypes.FLOATS else dtype)
        return list(arrays.values())

    def run(self, arrays: Sequence[np.ndarray] | None = None) -> Ran:
        """Raises whatever the reference does."""
        with warnings.catch_warnings(action="ignore"):
            return self.reference.ran(self.arrays() if arrays is None else arrays, self.params)

    def attempt(self, arrays: Sequence[np.ndarray] | None = None) -> Ran | None:
        """None if the reference refuses the call."""
        try:
            return self.run(arrays)
        except TraceError:
            raise
        except Exception:
            return None

    def mutated(self) -> list[str]:
        """The inputs that it writes to. Batch norm does so without a word to autograd."""
        each = zip(self.operands, self.arrays(), self.run().inputs, strict=True)
        return [x.name for x, old, new in each if new._version or not np.array_equal(old, new.content)]

    def depends_on_grad_mode(self) -> bool:
        """Whether it gives other results with gradients on, as after `if torch.is_grad_enabled()`."""
        function = self.reference.function

        @torch.enable_grad()
        def with_gradients(*args: Any, **keywords: Any) -> Any:
            return function(*args, **keywords)

        other = replace(self, reference=replace(self.reference, function=with_gradients, forward=function))
        off, on = ([x.content.numpy() for x in each.run().results] for each in (self, other))
        return len(off) != len(on) or not all(map(partial(np.array_equal, equal_nan=True), off, on))

    def values_with(self, position: int, values: np.ndarray | float) -> list[np.ndarray] | None:
        """The results, and the inputs as they are left, where one input holds those values."""
        arrays = self.arrays()
        arrays[position][...] = values
        ran = self.attempt(arrays)
        others = ran and [x for i, x in enumerate(ran.inputs) if i != position]
        return ran and [x.content.numpy() for x in (*ran.results, *(others or ()))]

    @np.errstate(all="ignore")
    def bounds(self, arrays: Sequence[np.ndarray]) -> list[Bounded]:
        """Likewise, with their bounds. Raises TraceError if there are none."""
        arithmetic = Arithmetic(dtypes.FLOAT32)
        arithmetic.ties.choices = arithmetic.ties.choices._replace(is_trusting=True)
        ran = self.run([arithmetic.exact(x.copy()) for x in arrays])  # type: ignore[misc]
        return [x.content for x in (*ran.results, *ran.inputs)]
