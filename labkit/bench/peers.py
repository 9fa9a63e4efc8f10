"""The built-in ops as each peer's users would write them, in the fastest ordinary form."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.checks.impl import Peer
from labkit.dtypes import EXTENSIONS, as_dtype, bits, cast
from labkit.errors import Unsupported
from labkit.frameworks import is_installed
from labkit.graph.op import Op
from labkit.layout import aligned

_TORCH_NAMES = {"equal": "eq", "power": "pow"}


def peer_for(library: str, op: Op) -> Peer:
    if not op.is_builtin:
        raise ValueError(
            f"labkit does not know {op.name} in {library}. Pass lk.Peer({library!r}, function) as an impl."
        )
    forms = _Torch if library.startswith("torch") else _Jax if library == "jax" else _NumPy
    return _KnownForm(library, forms(library).form(op))


class _KnownForm(Peer):
    """The call is the library's own, so if it raises, the library lacks the case."""

    is_known_form = True

    def run(self, bind: Callable[[], Callable[[], Any]]) -> Any:
        try:
            return super().run(bind)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            raise Unsupported(f"{self.library} raises {cause}") from error


class _NumPy:
    """Also CuPy."""

    def __init__(self, library: str) -> None:
        self.library = library
        name = library.partition(".")[0]
        if is_installed(library):
            self.xp = importlib.import_module("jax.numpy" if name == "jax" else name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library,)

    def form(self, op: Op) -> Callable[..., Any]:
        if hasattr(self, op.name):
            return getattr(self, op.name)
        return self._by_name(op.name)

    def _by_name(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any, axis: int | None = None) -> Any:
            return getattr(self.xp, name)(*(operands if axis is None else aligned(operands, axis)))

        return call

    def dtype(self, name: Any) -> Any:
        return as_dtype(name)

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


class _Jax(_NumPy):
    def masked_fill(self, x: Any, mask: Any, value: Any) -> Any:
        return self.xp.where(mask, value, x)

    def one_hot(self, indices: Any, depth: int, *, dtype: Any = "float32") -> Any:
        return importlib.import_module("jax.nn").one_hot(indices, depth, dtype=self.dtype(dtype))


class _Torch(_NumPy):
    def _by_name(self, name: str) -> Callable[..., Any]:
        return super()._by_name(_TORCH_NAMES.get(name, name))

    def dtype(self, name: Any) -> Any:
        return getattr(self.xp, name)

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
