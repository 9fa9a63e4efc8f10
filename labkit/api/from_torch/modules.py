"""A module as a function of its inputs and then its weights."""

import inspect
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from labkit.api.from_torch.arguments import parameters_of
from labkit.frameworks.aten import RandomOpError

_Parameter = inspect.Parameter
_SWAPPING = threading.RLock()  # functional_call changes the module while it runs


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters, and then the buffers of its state_dict."""
    saved = module.state_dict().keys()
    buffers = {name: x for name, x in module.named_buffers() if name in saved}
    counters = [name for name in buffers if name.endswith("num_batches_tracked")]
    return dict(module.named_parameters()) | {name: x for name, x in buffers.items() if name not in counters}


class WithWeights:
    """It takes `count` arguments of the module's forward, then the `weights`, and the rest by keyword."""

    def __init__(self, module: nn.Module, count: int, weights: Sequence[str]) -> None:
        self.module, self.count, self.weights = module, count, tuple(weights)
        self.__name__ = type(module).__name__
        self._others = {"cpu": _copies_of_others(module, self.weights)}  # by device
        own = parameters_of(module.forward, count)
        names = _identifiers(self.weights, [p.name for p in own])
        given = [
            _Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD)
            for name in (*(p.name for p in own[:count]), *names)
        ]
        self.__signature__ = inspect.Signature(
            [*given, *(p.replace(kind=p.KEYWORD_ONLY) for p in own[count:])]
        )

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        device = next(x.device for x in (*args, *keywords.values()) if isinstance(x, Tensor))
        if (where := str(device)) not in self._others:
            self._others[where] = {name: x.to(device) for name, x in self._others["cpu"].items()}
        state = {**self._others[where], **dict(zip(self.weights, args[self.count :], strict=True))}
        return torch.func.functional_call(self.module, state, args[: self.count], keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithWeights, (self.module, self.count, self.weights)

    def alike(self, module: nn.Module) -> "WithWeights":
        """Another module as the same function. Raises unless its weights match by name, shape and dtype."""
        own, other = weights_of(self.module), weights_of(module)
        require_same_weights(self.__name__, {name: own[name] for name in self.weights}, module, other)
        return WithWeights(module, self.count, self.weights)


def _copies_of_others(module: nn.Module, weights: Collection[str]) -> dict[str, Tensor]:
    """Of the tensors that it holds besides, so that calls leave its own alone."""
    held = dict(module.named_buffers())
    for path, each in module.named_modules():
        held |= {f"{path}.{name}".lstrip("."): x for name, x in vars(each).items() if isinstance(x, Tensor)}
    with torch._C._DisableTorchDispatch():
        others = {name: x for name, x in held.items() if name not in weights and not x.is_meta}
        return {name: x.detach().to("cpu", copy=True) for name, x in others.items()}


def require_same_weights(
    name: str, wanted: Mapping[str, Tensor], module: nn.Module, found: Mapping[str, Tensor]
) -> None:
    other = type(module).__name__
    missing = [x for x in wanted if x not in found]
    extra = [x for x, _ in module.named_parameters() if x not in wanted]
    faults = [f"{other} lacks {', '.join(missing)}"] * bool(missing)
    faults += [f"{name} lacks {', '.join(extra)}"] * bool(extra)
    faults += [
        f"{x} is {tuple(wanted[x].shape)} in {name} and {tuple(found[x].shape)} in {other}"
        for x in wanted
        if x in found and wanted[x].shape != found[x].shape
    ]
    # A case's weights would undo a half() in the constructor, and so hide its rounding.
    faults += [
        f"{x} is {wanted[x].dtype} in {name} and {found[x].dtype} in {other}"
        for x in wanted
        if x in found and wanted[x].dtype != found[x].dtype
    ]
    if faults:
        raise ValueError(f"The weights of {other} must match those of {name} by name: {'; '.join(faults)}.")


def _identifiers(paths: Sequence[str], taken: Collection[str]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = re.sub(r"^(?=\d)", "layer", re.sub(r"\W", "_", path))
        while name in (*taken, *names):
            name += "_"
        names.append(name)
    return names


@contextmanager
def on_stand_ins(function: Callable[..., Any]) -> Iterator[None]:
    """For a run on stand-ins, none of which may stay in a module, as in a table that it caches."""
    if not isinstance(function, WithWeights):
        yield
        return
    with _SWAPPING:
        states = [(each, dict(vars(each)), dict(each._buffers)) for each in function.module.modules()]
        # Under any such mode attention leaves its fast path, one op that hides the scores and their cost.
        has_attention = any(isinstance(each, nn.MultiheadAttention) for each, _, _ in states)
        try:
            with BaseTorchFunctionMode() if has_attention else nullcontext():
                yield
        except RandomOpError:
            if any(each.training and _drops(each) for each, _, _ in states):
                raise RandomOpError(
                    f"{function.__name__} is in training mode, where dropout is random. Call its eval()."
                ) from None
            raise
        finally:
            for each, attributes, buffers in states:
                each.__dict__ = attributes
                each._buffers = buffers


def _drops(module: nn.Module) -> bool:
    return "Dropout" in type(module).__name__ or any("dropout" in name for name in vars(module))
