"""Shows a SizeWatch what a PyTorch function does with its sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from labkit.frameworks.aten import AtenOp, name_of
from labkit.trace.sizes import HiddenSize, SizeWatch, size_watch

# What these make of a size only grows with it, which a trace at either end of a range shows.
_TAKING_SIZES = (
    "view reshape unflatten expand broadcast_to narrow __getitem__ __setitem__ arange "
    "empty zeros ones full new_empty new_zeros new_ones new_full"
)


class _Size(HiddenSize, torch.SymInt):
    """PyTorch's parser lets it through without asking for its value."""


class HiddenSizes(TorchFunctionMode):
    def __init__(self, watch: SizeWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        name, watch = getattr(function, "__name__", ""), self._watch

        def shown(value: Any) -> Any:
            if isinstance(value, HiddenSize):
                return value.__index__() if name in _TAKING_SIZES.split() else watch.stop()
            if isinstance(value, slice):
                return slice(*shown((value.start, value.stop, value.step)))
            if isinstance(value, tuple | list):
                return (list if isinstance(value, list) else tuple)(map(shown, value))
            return value

        result = function(*shown(args), **{key: shown(x) for key, x in (keywords or {}).items()})
        if name == "__len__" and watch.follows(result):  # Python would make a plain int of it
            watch.stop()
        return watch.hidden(result, _Size)


def require_few_views(op: AtenOp, args: Sequence[Any]) -> None:
    """Of a watched size, `unbind` and `split` would make millions."""
    place = {"unbind": 1, "split": 2, "unsafe_split": 2}.get(name_of(op))
    if place and (watch := size_watch.get()) and watch.follows(args[0].shape[(*args, 0)[place]]):
        watch.stop()
