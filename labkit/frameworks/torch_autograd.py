"""A PyTorch function's gradients, through autograd: of its backward pass alone, or of both passes.

Each takes the cotangent and then the function's own arguments. `wrt` counts those; None takes the floats.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import Parameter
from typing import Any

from labkit.errors import Unsupported
from labkit.frameworks.torch import CompiledTorch, Torch, bound

Wrt = Sequence[int] | None


class BothPasses:
    """On tensors. The function may write to its inputs, which are not copied."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, cotangent: Any, /, *args: Any, _wrt: Wrt = None, **keywords: Any) -> Any:
        return _forward(self.function, _wrt, _writable, cotangent, *args, **keywords)(retain_graph=False)

    @property
    def __signature__(self) -> inspect.Signature:
        try:
            own = [p for p in inspect.signature(self.function).parameters.values() if p.name != "out"]
        except (TypeError, ValueError):  # compiled code
            own = [Parameter("args", Parameter.VAR_POSITIONAL)]
        cotangent = Parameter("_cotangent", Parameter.POSITIONAL_ONLY)
        wrt = Parameter("_wrt", Parameter.KEYWORD_ONLY, default=None)
        return inspect.Signature(sorted([cotangent, *own, wrt], key=lambda p: p.kind))


class TorchBothPasses(Torch):
    def __init__(self, function: Callable[..., Any], wrt: Wrt) -> None:
        super().__init__(function)
        self._wrt = wrt

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        return bound(partial(BothPasses(self._callable(args, keywords)), _wrt=self._wrt), args, keywords)


class TorchBackward(TorchBothPasses):
    """The backward pass alone. `bind` runs the forward pass, and each call walks its graph again."""

    capturable = False  # autograd works on the forward pass's stream, and with PyTorch's own pool
    saves_values = True

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        function = self._callable(args, keywords)
        forward = bound(partial(_forward, function, self._wrt, lambda leaf: leaf), args, keywords)
        with self._settings():
            walk = forward()

        def backward() -> Any:
            with self._settings():
                return walk(retain_graph=True)

        if _storages(backward()) & bound(_storages, args[:1], {})():
            raise Unsupported("PyTorch gives a view of the cotangent as a gradient, and so does not write it")
        return backward

    def _settings(self) -> AbstractContextManager[Any]:
        return nullcontext()


class CompiledTorchBothPasses(TorchBothPasses, CompiledTorch):
    pass


class CompiledTorchBackward(TorchBackward, CompiledTorch):
    def _settings(self) -> AbstractContextManager[Any]:
        """A compiled backward pass would otherwise write over what the forward pass has saved."""
        from torch._functorch import config

        return config.patch(donated_buffer=False)


def _forward(
    function: Callable[..., Any],
    wrt: Wrt,
    as_input: Callable[[Any], Any],
    cotangent: Any,
    /,
    *args: Any,
    **keywords: Any,
) -> Callable[..., Any]:
    """Run the forward pass, and return the backward pass."""
    import torch

    if wrt and max(wrt) >= len(args):
        raise Unsupported("`wrt` names an input that is given by keyword")
    given: dict[Any, Any] = {**dict(enumerate(args)), **keywords}
    places = wrt or [place for place, x in given.items() if _is_float(x)]
    leaves = [given[place].detach().requires_grad_() for place in places]
    with torch.enable_grad():
        given.update(zip(places, map(as_input, leaves), strict=True))
        results = function(*(given[i] for i in range(len(args))), **{name: given[name] for name in keywords})
    roots, seeds = _seeded(results, cotangent)

    def backward(retain_graph: bool) -> Any:
        # Handing the work to autograd's own thread would only add host time.
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(roots, leaves, seeds, retain_graph, allow_unused=True)
        gradients = [torch.zeros_like(x) if dx is None else dx for x, dx in zip(leaves, found, strict=True)]
        return gradients[0] if len(gradients) == 1 else tuple(gradients)

    return backward


def _writable(leaf: Any) -> Any:
    """Autograd refuses a write to a leaf or to a view of one. This shares its memory, and is neither."""
    import torch

    return torch.ops.aten._unsafe_view.default(leaf, leaf.shape)


def _seeded(results: Any, cotangent: Any) -> tuple[list[Any], list[Any]]:
    """The results from which a gradient flows, and their cotangents."""
    import torch

    results, cotangents = _members(results), _members(cotangent)
    if len(results) != len(cotangents):  # then those that are no floats have none
        results = list(filter(_is_float, results))
    if len(results) != len(cotangents):
        raise TypeError(f"The function gave {len(results)} float results for {len(cotangents)} cotangents.")
    roots, seeds = [], []
    for result, seed in zip(results, cotangents, strict=True):
        is_absent = seed is None or seed is False  # a case spells None as False
        if _is_float(result) and result.requires_grad and not is_absent:
            roots.append(result)
            seeds.append(seed if torch.is_tensor(seed) else torch.full_like(result, seed))
    return roots, seeds


def _members(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _is_float(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _storages(tensors: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in _members(tensors) if _is_float(x) and x.numel()}
