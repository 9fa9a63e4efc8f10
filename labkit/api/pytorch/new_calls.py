"""The kernels for a call of sizes that have not been seen: from a range that holds them, or planned anew."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import ne
from typing import Any, NamedTuple

from labkit import dtypes
from labkit.api.op import Op
from labkit.api.pytorch.kernels import Kernels, Run
from labkit.api.pytorch.size_ranges import CallFamily, Pattern, SizeRange, differences, find_range, first_axes
from labkit.api.pytorch.variant import Forward, require_one_device, split_call
from labkit.compiler.resizing import sizes_of
from labkit.frameworks.torch import require_memory
from labkit.layout import Layout, Shape, layout_of

# A search costs several plans.
_MOST_SEARCHES = 16  # for one kind of call
_MOST_GUESSES = 4  # for kinds that differ only in their rows' length


class Found(NamedTuple):
    kernels: Kernels
    run: Run
    forward: Callable[[], Forward]  # what was traced, at the call's sizes


class _Kind:
    """The calls that differ only in sizes other than their rows' length."""

    def __init__(self) -> None:
        self.ranges: list[SizeRange] = []
        self.seen: deque[Shape] = deque(maxlen=_MOST_SEARCHES)
        self.searched: set[object] = set()

    def in_a_range(self, sizes: Shape) -> Found | None:
        for each in self.ranges:
            if (holds := each.kernels.holds) and not holds():
                self.ranges, self.searched = [], set()
                return None
            if variables := each.variables_in(sizes):
                run = each.kernels.bound(each.resizing.at(variables))
                return Found(each.kernels, run, partial(each.forward_at, variables))
        return None

    def patterns(self, sizes: Shape) -> Iterator[Pattern]:
        """All that has varied so far, and then only what sets it apart from the nearest call."""
        if earlier := [each for each in self.seen if each != sizes]:
            yield differences([*earlier, sizes])
            yield differences([min(earlier[::-1], key=lambda each: sum(map(ne, each, sizes))), sizes])

    def search(self, family: CallFamily) -> None:
        fixed = tuple(size for size, v in zip(family.sizes, family.pattern, strict=True) if v is None)
        if (key := (family.pattern, fixed)) not in self.searched and len(self.searched) < _MOST_SEARCHES:
            self.searched.add(key)
            self.ranges += filter(None, [find_range(family)])


class NewCalls:
    def __init__(self) -> None:
        self._kinds: dict[object, _Kind] = {}
        self._guesses: Counter[object] = Counter()

    def clear(self) -> None:
        self._kinds.clear()
        self._guesses.clear()

    def find(
        self, op: Op, inputs: Sequence[Any], params: Mapping[str, Any], key: object, shapes: Sequence[Shape]
    ) -> Found:
        """`key` tells calls apart by all but their shapes."""
        name, sizes = (key, *[(len(x), x[1:][-1:]) for x in map(tuple, shapes)]), tuple(chain(*shapes))
        kind = self._kinds.get(name) or self._kinds.setdefault(name, _Kind())
        if found := kind.in_a_range(sizes):
            return found
        variant, tensors, numbers = split_call(op, inputs, params)
        device, layouts = require_one_device(variant, tensors), list(map(_layout_of, tensors))
        kernels = Kernels(variant, layouts, numbers, device)  # first, so that any error is about this call
        patterns = list(kind.patterns(sizes))
        if not patterns and self._guesses[key] < _MOST_GUESSES:
            self._guesses[key] += 1
            patterns = [first_axes(shapes)]
        kind.seen.append(sizes)
        strided = [x._replace(strides=tensor.stride()) for x, tensor in zip(layouts, tensors, strict=True)]
        for pattern in patterns:
            kind.search(CallFamily(variant, strided, numbers, device, pattern))
            if found := kind.in_a_range(sizes):
                return found
        return Found(kernels, kernels.bound(sizes_of(kernels.program)), lambda: kernels.forward)


def _layout_of(x: Any) -> Layout:
    require_memory(x)
    strides = tuple(stride * x.itemsize for stride in x.stride())
    return layout_of(dtypes.as_dtype(x.dtype), tuple(x.shape), strides, x.data_ptr())
