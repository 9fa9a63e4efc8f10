"""The results of a call whose sizes are symbols. An op is traced on plain sizes, so several are tried."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from labkit.api.pytorch.variant import SYMBOLS, TensorSpec, Variant, fixed
from labkit.spec.contract import REFUSALS


def example_call(tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[tuple[TensorSpec, ...], list[Any]]:
    specs = tuple(TensorSpec(x.dtype, tuple(map(_example, x.shape)), x.device) for x in tensors)
    return specs, list(map(_example, numbers))


def symbolic_results(variant: Variant, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[TensorSpec]:
    """A size stays a symbol if tripling it changes only those sizes of the results that equal it."""
    specs, examples = example_call(tensors, numbers)
    results, pinned, *_ = variant.outcome(specs, examples)
    for position in pinned:
        fixed(numbers[position])
    shapes = [list(result.shape) for result in results]
    for size, symbols in _symbols_by_size(tensors).items():
        tripled = tuple(_tripled(spec, x.shape, size) for spec, x in zip(specs, tensors, strict=True))
        try:
            places = _following(results, variant.outcome(tripled, examples).results, size)
        except REFUSALS:
            places = None
        if places is None:
            fixed(symbols)
            continue
        for other in symbols[1:]:
            bool(other == symbols[0])  # leaves a guard, as they were only tried together
        for number, axis in places:
            shapes[number][axis] = symbols[0]
    return [result._replace(shape=tuple(shape)) for result, shape in zip(results, shapes, strict=True)]


def _example(value: Any) -> Any:
    """A symbol's present value, with no guard on it. PyTorch refuses one that depends on data."""
    hint = value.node.hint if type(value) in SYMBOLS else None
    return fixed(value) if hint is None else SYMBOLS[type(value)](hint)


def _symbols_by_size(tensors: Sequence[Any]) -> dict[int, list[Any]]:
    symbols = defaultdict(list)
    for tensor in tensors:
        for size in tensor.shape:
            if isinstance(size, torch.SymInt):
                symbols[_example(size)].append(size)
    return symbols


def _tripled(spec: TensorSpec, shape: Sequence[Any], size: int) -> TensorSpec:
    pairs = zip(spec.shape, shape, strict=True)
    return spec._replace(
        shape=tuple(3 * n if n == size and isinstance(given, torch.SymInt) else n for n, given in pairs)
    )


def _following(
    before: Sequence[TensorSpec], after: Sequence[TensorSpec], size: int
) -> list[tuple[int, int]] | None:
    """Each result and axis that has tripled with `size`. None if anything else has changed."""
    if not size or [(x.dtype, len(x.shape)) for x in before] != [(x.dtype, len(x.shape)) for x in after]:
        return None
    places = []
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        for axis, sizes in enumerate(zip(old.shape, new.shape, strict=True)):
            if sizes == (size, 3 * size):
                places.append((number, axis))
            elif sizes[0] != sizes[1]:
                return None
    return places
