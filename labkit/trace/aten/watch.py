"""What a Watch must guard in PyTorch's objects, for a function whose every ATen op is traced."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from labkit.trace.watch import Reader, Watch

# These read state that no guard shows, and so do `random` and the likes of `randn`.
_IMPURE = frozenset(("backends", "cuda", "distributed", "from_file", "load", "seed", "initial_seed"))
_STATELESS = (
    *(torch.no_grad, torch.enable_grad, torch.layout, torch.memory_format),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class TorchReader(Reader):
    """`owner`: the module whose weights are the op's inputs, so that their values do not matter."""

    def __init__(self, owner: nn.Module | None = None) -> None:
        self._owned = set() if owner is None else set(map(id, owner.modules()))

    def start(self, watch: Watch) -> None:
        watch.guard("{}() is {}", torch.get_default_dtype, torch.get_default_dtype())

    def is_pure(self, name: str) -> bool:
        package, *parts = name.split(".")
        return package == "torch" and not any(x in _IMPURE or x.startswith("rand") for x in parts)

    def read(self, watch: Watch, label: str, value: Any) -> bool:
        if isinstance(value, nn.Module):
            self._module(watch, label, value)
        elif type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu and value.numel() == 1:
            watch.guard(
                "{}({}) == {}", _number_in, value, _number_in(value)
            )  # its version would miss a write to `data`
        else:
            return isinstance(value, _STATELESS)
        return True

    def _module(self, watch: Watch, label: str, module: nn.Module) -> None:
        """By its contents, as a trace gives it new dicts."""
        state = vars(module)
        watch.guard("type({0}) is {1} and len({0}.__dict__) == {2}", module, type(module), len(state))
        for kind in type(module).__mro__:
            watch.follow_class(kind, but=("__init__",))
        for name in state.keys() - _BOOKKEEPING:
            watch.guard("{}.__dict__[{}] is {}", module, name, state[name])
            watch.follow(f"{label}.{name}", state[name])
        for table in ("_modules", "_parameters", "_buffers", *_HOOKS):
            watch.guard(f"len({{}}.{table}) == {{}}", module, len(state[table]))
            for name, member in self._members(module, table):
                watch.guard(f"{{}}.{table}[{{}}] is {{}}", module, name, member)
                watch.follow(f"{label}.{name}" if table not in _HOOKS else label, member)
        if len(state["_modules"]) > 1:  # a Sequential runs them in order
            watch.guard("list({}._modules) == {}", module, list(state["_modules"]))

    def _members(self, module: nn.Module, table: str) -> Iterator[tuple[Any, Any]]:
        has_inputs = id(module) in self._owned and table in ("_parameters", "_buffers")
        for name, member in getattr(module, table).items():
            if not has_inputs or member is None or name in module._non_persistent_buffers_set:
                yield name, member


def _number_in(x: torch.Tensor) -> Any:
    with torch._C._DisableTorchDispatch():  # torch.compile would give a symbol
        return x.item()
