"""PyTorch: its tensors, its current stream and its pool."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import get_backend, is_array, is_device_array
from labkit.backends.base import Array
from labkit.errors import Unsupported
from labkit.frameworks.base import Adapter
from labkit.layout import Layout, Shape, dense_strides

_ALIGNMENT = 16  # that Inductor asks of an input


class Torch(Adapter):
    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        return bound(self._callable(args, keywords), args, keywords)

    def _callable(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
        return self.function

    @staticmethod
    def require_launched() -> None:
        """CUDA keeps the error until PyTorch's next launch, which would blame a later call."""
        import torch

        torch.ones(1, device="cuda")

    @staticmethod
    def adopt(array: Any) -> Array:
        view = borrow(array)
        if array.is_cuda:
            in_order(array.get_device(), lambda: None)
        return view

    @staticmethod
    def mark_written(array: Any) -> None:
        """So that autograd refuses a backward pass that had saved the old values."""
        sys.modules["torch.autograd.graph"].increment_version(array)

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
    def _callable(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
        return self._once(args, keywords, self._compile)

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
        return torch.compile(fresh, dynamic=False, fullgraph=True, backend=_inductor)


def _inductor(graph: Any, inputs: Sequence[Any]) -> Any:
    """AOTAutograd's cache ignores offsets, and would mix up the code for aligned and misaligned inputs."""
    import torch
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    has_offsets = any(torch.is_tensor(x) and x.storage_offset() for x in inputs)
    uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with config.patch(uncached if has_offsets else {}):
        return compile_fx(graph, inputs)


def locate(tensor: Any) -> tuple[int, tuple[Any, ...]]:
    """A tensor's address, and all else that decides how a call takes it. Far quicker than a view of it.

    If `borrow` took one tensor, it would take any other of the same description.
    """
    try:
        storage, shape = tensor.untyped_storage(), tensor.shape
        address = storage.data_ptr()
    except RuntimeError:
        require_memory(tensor)
        raise
    dtype, stored = tensor.dtype, storage.nbytes()
    strides = None if tensor.is_contiguous() else tensor.stride()
    if not address:
        require_memory(tensor)
    elif offset := tensor.storage_offset():  # checked here, or each slice would need a plan of its own
        start = offset * dtype.itemsize
        if start + (extent_of(shape, strides) * dtype.itemsize if strides else tensor.nbytes) > stored:
            require_memory(tensor)
        address, stored = address + start, None
    flags = tensor.requires_grad or tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
    return address, (dtype, shape, strides, tensor.get_device(), flags, stored, type(tensor))


@lru_cache(maxsize=4096)
def extent_of(shape: Shape, strides: Shape) -> int:
    """In elements, from the first to past the last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def require_memory(tensor: Any) -> None:
    """Raises unless the tensor's elements lie where its address and strides say."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"A {type(tensor).__name__} computes its elements in __torch_dispatch__, so a kernel cannot read "
            "them. Pass a plain tensor, such as a DTensor's `to_local()`."
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"A {kind} tensor has no strides for a kernel to follow. Pass a dense one.")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"A tensor on the {tensor.device.type} device has no memory that a kernel can reach.")
    try:
        storage = tensor.untyped_storage()
        stored = storage.data_ptr() and storage.nbytes()
    except RuntimeError:
        raise TypeError(
            "This tensor has no memory of its own, as under torch.func or torch.vmap. Pass a plain one."
        ) from None
    extent = extent_of(tensor.shape, tensor.stride())
    needed = extent and (tensor.storage_offset() + extent) * tensor.dtype.itemsize
    if stored < needed:
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage has {stored}. "
            "It was freed or resized."
        )


def memory_check(tensors: Sequence[Any]) -> Callable[[], None]:
    """A function that raises if the tensors no longer have the memory that they have now."""

    def places() -> list[tuple[int, int]]:
        return [(x.data_ptr(), x.untyped_storage().nbytes()) for x in tensors]

    def check() -> None:
        if places() != first:
            raise ValueError(
                "A tensor's storage was freed, resized or replaced since this call was prepared. "
                "Prepare it again."
            )

    first = places()
    return check


def borrow(tensor: Any) -> Array:
    """The back end's array over a tensor's memory, in no order with its stream."""
    require_memory(tensor)
    if tensor.requires_grad:
        raise BufferError(
            "This tensor requires grad, and labkit would hide its work on it from autograd. "
            "For an op's gradients, call lk.to_torch(op). Otherwise pass the tensor's `detach()`."
        )
    if tensor.is_neg() or tensor.is_conj():
        raise TypeError(
            "A tensor's negation or conjugation is still pending. Pass its `resolve_neg().resolve_conj()`."
        )
    if tensor.is_cuda:
        return device_view(tensor, *locate(tensor))
    dtype = dtypes.as_dtype(tensor.dtype)
    if dtype not in dtypes.EXTENSIONS:
        return np.from_dlpack(tensor)
    # NumPy's DLPack lacks the dtype.
    bits = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return np.from_dlpack(bits).view(dtype)


def device_view(tensor: Any, address: int, description: tuple[Any, ...]) -> Array:
    """DLPack takes ten times as long, and fails under a capture or a per-thread default stream."""
    cuda, ndarray, shape, dtype, strides, extent, device = _view_recipe(description)
    memory = cuda.UnownedMemory(address, extent, tensor, device)
    return ndarray(shape, dtype, cuda.MemoryPointer(memory, 0), strides)


@lru_cache(maxsize=4096)
def _view_recipe(description: tuple[Any, ...]) -> tuple[Any, ...]:
    torch_dtype, shape, strides, device, *_ = description
    cupy = get_backend("cuda").xp
    layout = Layout(dtypes.as_dtype(torch_dtype), tuple(shape), strides or dense_strides(tuple(shape)))
    byte_strides = None if layout.is_dense or not layout.size else layout.byte_strides
    extent = layout.reach()[1] * layout.dtype.itemsize if layout.size else 0
    return cupy.cuda, cupy.ndarray, layout.shape, layout.dtype, byte_strides, extent, device


@cache
def has_gpu() -> bool:
    return bool(find_spec("torch")) and import_module("torch").cuda.is_available()


def empty_tensor(layout: Layout, device: int) -> Any:
    import torch

    dtype = getattr(torch, layout.dtype.name)
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)


_current_stream: Any = None  # from a device to PyTorch's stream on it, once PyTorch has used a GPU


def leads(device: int) -> bool:
    """Whether the user has chosen a stream for PyTorch and none for CuPy, whose arrays then follow it.

    Every call of an op asks, so it takes the quickest way.
    """
    if _current_stream is None and not ("torch" in sys.modules and _find_current_stream()):
        return False
    return _current_stream(device) != 0 and _streams().is_default(device)


def _find_current_stream() -> bool:
    global _current_stream
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    if is_initialized and is_initialized():
        _current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream  # as Triton does
    return _current_stream is not None


def in_order(device: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """`work(*arguments)`, whose launches act as if they were on PyTorch's current stream too."""
    if _current_stream is None and not _find_current_stream():
        return work(*arguments)
    return _streams().run_between(_current_stream(device), device, work, *arguments)


@cache
def _streams() -> Any:
    from labkit.backends.cuda import streams  # imports CuPy

    return streams


def bound(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Callable[[], Any]:
    return partial(function, *map(_as_tensor, args), **{name: _as_tensor(x) for name, x in keywords.items()})


def _as_tensor(value: Any) -> Any:
    import torch

    if type(value) is tuple:  # several outputs
        return tuple(map(_as_tensor, value))
    if not is_array(value):
        return value.item() if isinstance(value, np.generic) else value
    if any(stride < 0 for stride in value.strides):
        raise Unsupported("PyTorch has no negative strides")
    if is_device_array(value):
        return _device_tensor(value)
    if value.dtype in dtypes.EXTENSIONS:
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
    return torch.from_numpy(value)


def _device_tensor(array: Array) -> Any:
    """A misaligned array becomes a slice of an aligned storage, as PyTorch's own misaligned tensors are.

    Inductor tells alignment by the storage offset. With none it compiles for aligned inputs, and copies them.
    """
    import torch

    if array.dtype in dtypes.FP8:
        return _device_tensor(dtypes.fp8_as_bytes(array)).view(getattr(torch, array.dtype.name))
    offset = array.data.ptr % _ALIGNMENT // array.itemsize
    if not offset or not array.size:
        return torch.from_dlpack(array)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    length = offset + extent_of(array.shape, strides)
    storage = get_backend("cuda").view(
        array, -offset * array.itemsize, array.dtype, (length,), (array.itemsize,)
    )
    return torch.from_dlpack(storage).as_strided(array.shape, strides, offset).detach()
