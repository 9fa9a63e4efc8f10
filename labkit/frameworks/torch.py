"""PyTorch: its tensors, its current stream and its pool."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import is_array, is_device_array
from labkit.backends.base import Array
from labkit.errors import Unsupported
from labkit.frameworks.base import Adapter


class Torch(Adapter):
    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        return partial(self.function, *map(_as_tensor, args), **keywords)

    @staticmethod
    def adopt(array: Any) -> Array | None:
        import torch

        if array.is_neg():  # DLPack would drop the sign
            raise TypeError("A tensor's negation is still pending. Pass its `resolve_neg()`.")
        if array.is_cuda or (dtype := dtypes.as_dtype(array.dtype)) not in dtypes.EXTENSIONS:
            return None
        bits = array.view(getattr(torch, f"int{8 * dtype.itemsize}"))  # NumPy's DLPack lacks this dtype
        return np.from_dlpack(bits).view(dtype)

    @staticmethod
    def on_stream(stream: int, device: int) -> AbstractContextManager[Any]:
        from torch import cuda

        return cuda.stream(cuda.ExternalStream(stream, device)) if cuda.is_initialized() else nullcontext()

    @staticmethod
    def release() -> None:
        from torch import cuda

        if cuda.is_initialized():
            cuda.empty_cache()


class CompiledTorch(Torch):
    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        return partial(self._once(args, keywords, self._compile), *map(_as_tensor, args), **keywords)

    def _compile(self) -> Any:
        import torch

        function = self.function
        # In a worker, a notebook's globals claim to be __main__, where torch.compile would look for them.
        scope = getattr(function, "__globals__", {})
        if scope.get("__name__") == "__main__" and scope is not vars(sys.modules["__main__"]):
            del scope["__name__"]

        def entry(*args: Any, **keywords: Any) -> Any:
            return function(*args, **keywords)

        # After a few shapes for one code object, torch.compile silently runs eagerly. So each gets its own.
        fresh = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        return torch.compile(fresh, dynamic=False, fullgraph=True)


def _as_tensor(value: Any) -> Any:
    import torch

    if not is_array(value):
        return value.item() if isinstance(value, np.generic) else value
    if any(stride < 0 for stride in value.strides):
        raise Unsupported("PyTorch has no negative strides")
    if is_device_array(value):
        return torch.from_dlpack(value)
    if value.dtype in dtypes.EXTENSIONS:
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
    return torch.from_numpy(value)
