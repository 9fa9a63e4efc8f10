"""Shows a SizeWatch the sizes that a PyTorch function asks for."""

from typing import Any

from torch.overrides import TorchFunctionMode

from labkit.trace.sizes import SizeWatch


class MarkedSizes(TorchFunctionMode):
    def __init__(self, watch: SizeWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        result = function(*args, **(keywords or {}))
        if getattr(function, "__name__", "") == "__len__":  # Python makes a plain int of it
            self._watch.is_used |= self._watch.follows(result)
        return self._watch.marked(result)
