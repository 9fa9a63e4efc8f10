"""The arrays that a reference only gathers from, where each index has dimensions for its domain."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from labkit.api.index_probe import are_equal
from labkit.spec.dimensions import Dim, Dims, Sizes, shape_of
from labkit.spec.signature import Operand


class Gather(NamedTuple):
    picks: Dims  # the index's dimensions, but for those that it shares with the array
    domain: Dim

    def share_read(self, sizes: Sizes) -> float:
        return min(1, prod(shape_of(self.picks, sizes)) / max(1, *shape_of((self.domain,), sizes)))


@np.errstate(all="ignore")
def find_gathers(
    reference: Callable[[list[Any]], Sequence[Any]],
    inputs: list[Any],
    operands: Sequence[Operand],
    sizes: Mapping[str, int],
) -> dict[int, Gather]:
    """By position: the arrays whose results stay the same when the rows that no index names change."""
    results, found = reference(inputs), {}
    for position, (x, array) in enumerate(zip(operands, inputs, strict=True)):
        for index, picked in zip(operands, inputs, strict=True):
            if x.role == "index" or not index.domain or index.is_offsets or not x.dims:
                continue
            domain = Dim(index.domain)
            along = [dim for dim in x.dims if dim.names and set(dim.names) <= set(domain.names)]
            shape = [dim.size(sizes) if dim in along else 1 for dim in x.dims]
            if not along or prod(shape) != domain.size(sizes):
                continue
            unused = ~np.isin(np.arange(prod(shape)), picked).reshape(shape)
            changed = (np.where(unused, np.asarray(fill).astype(array.dtype), array) for fill in (0, 100))
            others = ([*inputs[:position], each, *inputs[position + 1 :]] for each in changed)
            if unused.any() and all(are_equal(results, reference(each)) for each in others):
                picks = tuple(dim for dim in index.dims or () if dim in along or dim not in x.dims)
                found[position] = Gather(picks, domain)
    return found
