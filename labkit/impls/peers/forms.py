"""The built-in ops as each peer's users would write them, in the fastest ordinary form."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.api.op import Op
from labkit.dtypes import EXTENSIONS, FP8, as_dtype, bits, cast
from labkit.errors import Unsupported
from labkit.frameworks import is_installed
from labkit.layout import aligned

_TORCH_NAMES = {"equal": "eq", "power": "pow", "max": "amax", "min": "amin"}
_TORCH_NAMES |= {name: f"bitwise_{name}" for name in ("left_shift", "right_shift")}
_REDUCTIONS = ("sum", "mean", "max", "min", "argmax", "argmin", "any", "all")


class NumPyForms:
    """Also CuPy."""

    def __init__(self, library: str) -> None:
        self.library = library
        name = library.partition(".")[0]
        if is_installed(library):
            self.xp = importlib.import_module(
                {"jax": "jax.numpy", "liger": "liger_kernel.ops"}.get(name, name)
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library,)

    def form(self, op: Op) -> Callable[..., Any]:
        if hasattr(self, op.name):
            return getattr(self, op.name)
        return self._reduction(op.name) if op.name in _REDUCTIONS else self._by_name(op.name)

    def _reduction(self, name: str) -> Callable[..., Any]:
        def call(x: Any, axis: Any = None, *, keepdims: bool = False, dtype: Any = None) -> Any:
            given = {} if dtype is None else {"dtype": self.dtype(dtype)}
            return getattr(self.xp, self._spelling(name))(x, axis=axis, keepdims=keepdims, **given)

        return call

    def _spelling(self, name: str) -> str:
        return name

    def _by_name(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any, axis: int | None = None) -> Any:
            return getattr(self.xp, self._spelling(name))(
                *(operands if axis is None else aligned(operands, axis))
            )

        return call

    def dtype(self, name: Any) -> Any:
        if self.library.startswith("cupy") and as_dtype(name) in FP8:
            raise Unsupported("CuPy has no fp8")
        return as_dtype(name)

    def positions(self, length: int, beside: Any) -> Any:
        return self.xp.arange(length, dtype="int32")

    def astype(self, x: Any, dtype: Any) -> Any:
        return x.astype(self.dtype(dtype))

    def full_like(self, x: Any, value: Any, dtype: Any = None) -> Any:
        return self.xp.full_like(x, value, dtype=dtype and self.dtype(dtype))

    def masked_fill(self, x: Any, mask: Any, value: Any) -> Any:
        if x.dtype in EXTENSIONS and isinstance(value, int | float):  # `where` would promote it to float32
            filled = self.xp.where(mask, bits(cast(np.array(float(value)), x.dtype))[()], bits(x))
            return filled.view(x.dtype)
        return self.xp.where(mask, value, x)

    def one_hot(self, indices: Any, depth: int, *, dtype: Any = "float32") -> Any:
        out = self.xp.zeros((indices.size, depth), self.dtype(dtype))
        out[self.xp.arange(indices.size), indices.ravel()] = 1
        return out.reshape(*indices.shape, depth)

    def rsqrt(self, x: Any) -> Any:
        return 1 / self.xp.sqrt(x)

    def sigmoid(self, x: Any) -> Any:
        return 1 / (1 + self.xp.exp(-x))

    def silu(self, x: Any) -> Any:
        return x / (1 + self.xp.exp(-x))

    def gelu(self, x: Any, approximate: str = "none") -> Any:
        if approximate == "tanh":
            return x * self.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        if not self.library.startswith("cupy"):
            raise Unsupported("NumPy has no erf")
        return x * importlib.import_module("cupyx.scipy.special").ndtr(x).astype(x.dtype, copy=False)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        return self.xp.clip(x, min, max)

    def bitwise_not(self, x: Any) -> Any:
        return ~x

    def _wide(self, x: Any) -> Any:
        return x.astype("float32") if x.dtype.itemsize < 4 else x

    def _constant(self, x: Any) -> Any:
        """For a shift that cancels, which autodiff need not follow."""
        return x

    def _shifted(self, x: Any, axis: Any) -> Any:
        return self._wide(x) - self._constant(x.max(axis, keepdims=True))

    def softmax(self, x: Any, axis: Any = -1) -> Any:
        weights = self.xp.exp(self._shifted(x, axis))
        return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)

    def log_softmax(self, x: Any, axis: Any = -1) -> Any:
        shifted = self._shifted(x, axis)
        return (shifted - self.xp.log(self.xp.exp(shifted).sum(axis, keepdims=True))).astype(x.dtype)

    def rms_norm(self, x: Any, weight: Any, *, eps: float = 1e-5) -> Any:
        wide = self._wide(x)
        return (wide * self.rsqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)

    def layer_norm(self, x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
        wide = self._wide(x)
        centred = wide - wide.mean(-1, keepdims=True)
        scale = self.rsqrt((centred * centred).mean(-1, keepdims=True) + eps)
        return (centred * scale * weight + bias).astype(x.dtype)

    def cross_entropy(self, logits: Any, target: Any, *, ignore_index: int = -100) -> Any:
        xp, shifted, is_ignored = self.xp, self._shifted(logits, -1), target == ignore_index
        picked = xp.take_along_axis(logits, xp.where(is_ignored, 0, target)[..., None], -1)[..., 0]
        loss = xp.log(xp.exp(shifted).sum(-1)) + (self._wide(self._constant(logits.max(-1))) - picked)
        return xp.where(is_ignored, 0, loss).astype(logits.dtype)

    def count_less(self, x: Any, y: Any) -> Any:
        return (x < y).sum()

    def masked_softmax(self, x: Any, mask: Any) -> Any:
        return self.softmax(self.masked_fill(x * 0.125, mask, -1e4))

    def add_rms_norm(self, x: Any, residual: Any, weight: Any) -> Any:
        total = x + residual
        return self.rms_norm(total, weight), total


class JaxForms(NumPyForms):
    def _constant(self, x: Any) -> Any:
        return importlib.import_module("jax.lax").stop_gradient(x)

    def masked_fill(self, x: Any, mask: Any, value: Any) -> Any:
        return self.xp.where(mask, value, x)

    def one_hot(self, indices: Any, depth: int, *, dtype: Any = "float32") -> Any:
        return importlib.import_module("jax.nn").one_hot(indices, depth, dtype=self.dtype(dtype))

    def rsqrt(self, x: Any) -> Any:
        return importlib.import_module("jax.lax").rsqrt(x)

    def sigmoid(self, x: Any) -> Any:
        return importlib.import_module("jax.nn").sigmoid(x)

    def silu(self, x: Any) -> Any:
        return importlib.import_module("jax.nn").silu(x)

    def gelu(self, x: Any, approximate: str = "none") -> Any:
        return importlib.import_module("jax.nn").gelu(x, approximate == "tanh")

    def softmax(self, x: Any, axis: Any = -1) -> Any:
        return importlib.import_module("jax.nn").softmax(self._wide(x), axis).astype(x.dtype)

    def log_softmax(self, x: Any, axis: Any = -1) -> Any:
        return importlib.import_module("jax.nn").log_softmax(self._wide(x), axis).astype(x.dtype)

    def erf(self, x: Any) -> Any:
        return importlib.import_module("jax.lax").erf(x)


class TorchForms(NumPyForms):
    def _spelling(self, name: str) -> str:
        return _TORCH_NAMES.get(name, name)

    def dtype(self, name: Any) -> Any:
        return getattr(
            self.xp, name if isinstance(name, str) and hasattr(self.xp, name) else as_dtype(name).name
        )

    def positions(self, length: int, beside: Any) -> Any:
        return self.xp.arange(length, dtype=self.xp.int32, device=beside.device)

    def astype(self, x: Any, dtype: Any) -> Any:
        return x.to(self.dtype(dtype), copy=True)

    def masked_fill(self, x: Any, mask: Any, value: Any) -> Any:
        return x.masked_fill(mask, value)

    def one_hot(self, indices: Any, depth: int, *, dtype: Any = "float32") -> Any:
        torch = self.xp
        if self.library == "torch.compile":
            return (indices[..., None] == torch.arange(depth, device=indices.device)).to(self.dtype(dtype))
        out = torch.zeros((*indices.shape, depth), dtype=self.dtype(dtype), device=indices.device)
        return out.scatter_(-1, indices[..., None].long(), 1)

    def rsqrt(self, x: Any) -> Any:
        return x.rsqrt()

    def sigmoid(self, x: Any) -> Any:
        return x.sigmoid()

    def silu(self, x: Any) -> Any:
        return self.xp.nn.functional.silu(x)

    def gelu(self, x: Any, approximate: str = "none") -> Any:
        return self.xp.nn.functional.gelu(x, approximate=approximate)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        if min is None or max is None or self.xp.is_tensor(min) == self.xp.is_tensor(max):
            return x.clamp(min, max)
        return x.clamp(min=min).clamp(max=max)  # one call takes no tensor beside a number

    def softmax(self, x: Any, axis: Any = -1) -> Any:
        return x.softmax(axis)

    def log_softmax(self, x: Any, axis: Any = -1) -> Any:
        return x.log_softmax(axis)

    def rms_norm(self, x: Any, weight: Any, *, eps: float = 1e-5) -> Any:
        return self.xp.nn.functional.rms_norm(x, weight.shape, weight, eps)

    def layer_norm(self, x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
        return self.xp.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

    def cross_entropy(self, logits: Any, target: Any, *, ignore_index: int = -100) -> Any:
        rows, labels = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
        loss = self.xp.nn.functional.cross_entropy(rows, labels, ignore_index=ignore_index, reduction="none")
        return loss.reshape(target.shape)


class LigerForms(NumPyForms):
    """Its Triton kernels, each at the setting that computes in float32 and leaves the cotangent as it is."""

    def form(self, op: Op) -> Callable[..., Any]:
        def lacking(*args: Any, **keywords: Any) -> Any:
            raise Unsupported(f"Liger has no {op.name}")

        return getattr(self, op.name) if op.name in vars(LigerForms) else lacking

    def softmax(self, x: Any, axis: Any = -1) -> Any:
        if axis not in (-1, x.ndim - 1):
            raise Unsupported("Liger's softmax is along the last axis")
        return self.xp.LigerSoftmaxFunction.apply(x)

    def rms_norm(self, x: Any, weight: Any, *, eps: float = 1e-5) -> Any:
        return self.xp.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "gemma", False)

    def add_rms_norm(self, x: Any, residual: Any, weight: Any) -> Any:
        return self.xp.LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-5, 0.0, "gemma", False)

    def layer_norm(self, x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
        return self.xp.LigerLayerNormFunction.apply(x, weight, bias, eps)

    def cross_entropy(self, logits: Any, target: Any, *, ignore_index: int = -100) -> Any:
        loss, *_ = self.xp.LigerCrossEntropyFunction.apply(
            logits, target, None, ignore_index, 0.0, 0.0, "none"
        )
        return loss
