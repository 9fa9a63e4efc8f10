"""Which stand-ins share memory. A graph has no writes, so a write gives each of them a new value."""

from collections import defaultdict
from collections.abc import Callable

import torch

from labkit.errors import TraceError
from labkit.frameworks.aten import StandIn
from labkit.trace.aten.formulas import DETACH
from labkit.trace.backward import differentiating
from labkit.trace.formula import Applied
from labkit.trace.nodes import Traced, without_new_axes

Take = Callable[[Traced], Traced]  # from a base's value to its view's


class Memory:
    """By the stand-ins' ids. It holds them all, so that none is used twice."""

    def __init__(self) -> None:
        self._temporaries: dict[int, StandIn] = {}
        self._bases: dict[int, StandIn] = {}
        self._views: defaultdict[int, list[tuple[StandIn, Take]]] = defaultdict(list)

    def allocate(self, x: StandIn) -> StandIn:
        self._temporaries[id(x)] = x
        return x

    def share(self, base: StandIn, view: StandIn, take: Take) -> StandIn:
        self._bases[id(view)] = base
        self._views[id(base)].append((view, take))
        return view

    def write(self, target: StandIn, value: Traced) -> None:
        if value.shape != target.shape:
            raise ValueError(f"A result of shape {value.shape} cannot be written to {tuple(target.shape)}.")
        owner = target
        while id(owner) in self._bases:
            owner = self._bases[id(owner)]
        if id(owner) not in self._temporaries:
            raise TraceError("it writes to an input")
        if owner.numel() != target.numel():
            raise TraceError("it writes through an expanded view")
        is_hidden = not torch.is_grad_enabled() or _is_detached(target.content)
        if differentiating.get() and is_hidden and not _is_detached(owner.content):
            raise TraceError("it hides a write from autograd")
        self._update(owner, value.with_unit_axes(tuple(owner.shape)))

    def _update(self, x: StandIn, value: Traced) -> None:
        x.content = value
        for view, take in self._views[id(x)]:
            self._update(view, take(value))


def _is_detached(x: Traced) -> bool:
    source = without_new_axes(x)
    return x.kind != "f" or (isinstance(source, Applied) and source.formula is DETACH)
