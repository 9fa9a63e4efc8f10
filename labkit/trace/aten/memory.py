"""Which stand-ins share memory. A graph has no writes, so a write gives each of them a new value."""

from collections import defaultdict
from collections.abc import Callable

import torch

from labkit.errors import TraceError
from labkit.frameworks.aten import StandIn
from labkit.trace.aten.formulas import overwrite
from labkit.trace.backward import differentiating
from labkit.trace.nodes import Traced

Take = Callable[[Traced], Traced]  # from a base's value to its view's


class Memory:
    """By the stand-ins' ids. It keeps them all, so that no id comes twice."""

    def __init__(self) -> None:
        self._temporaries: dict[int, StandIn] = {}
        self._bases: dict[int, StandIn] = {}
        self._views: defaultdict[int, list[tuple[StandIn, Take]]] = defaultdict(list)
        self._heads: set[int] = set()  # to autograd these are no views: temporaries, and what is detached

    def allocate(self, x: StandIn) -> StandIn:
        self._temporaries[id(x)] = x
        self._heads.add(id(x))
        return x

    def share(self, base: StandIn, view: StandIn, take: Take, is_detached: bool) -> StandIn:
        self._bases[id(view)] = base
        self._views[id(base)].append((view, take))
        if is_detached:
            self._heads.add(id(view))
        return view

    def write(self, target: StandIn, value: Traced) -> None:
        if value.shape != target.shape:
            raise ValueError(f"A result of shape {value.shape} cannot be written to {tuple(target.shape)}.")
        chain = [target]
        while id(chain[-1]) in self._bases:
            chain.append(self._bases[id(chain[-1])])
        owner = chain[-1]
        if id(owner) not in self._temporaries:
            raise TraceError("it writes to an input")
        if owner.numel() != target.numel():
            raise TraceError("it writes through an expanded view")
        seen_in = next(x for x in chain if id(x) in self._heads) if torch.is_grad_enabled() else None

        def update(x: StandIn, new: Traced) -> None:
            if x is seen_in:
                new = value.with_unit_axes(tuple(x.shape))
            elif id(x) in self._heads and differentiating.get() and new.kind == "f":
                new = overwrite(x.content, new)
            x.content = new
            for view, take in self._views[id(x)]:
                update(view, take(new))

        update(owner, value.with_unit_axes(tuple(owner.shape)))
