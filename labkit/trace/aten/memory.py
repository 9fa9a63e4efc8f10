"""Which stand-ins share memory. A graph has no writes, so a write gives each of them a new value."""

from collections import defaultdict
from typing import NamedTuple

import torch

from labkit.errors import TraceError
from labkit.frameworks.aten import StandIn
from labkit.layout import Shape
from labkit.trace.aten.formulas import overwrite
from labkit.trace.aten.values import detached
from labkit.trace.backward import differentiating
from labkit.trace.nodes import Traced
from labkit.trace.views import overwritten


class Link(NamedTuple):
    """Where a view lies in the C order of its base."""

    base: StandIn
    shape: Shape
    strides: Shape
    offset: int
    is_detached: bool

    def view_of(self, value: Traced) -> Traced:
        return (detached(value) if self.is_detached else value).viewed(self.shape, self.strides, self.offset)

    def base_with(self, value: Traced) -> Traced:
        try:
            return overwritten(self.base.content, value, self.strides, self.offset)
        except ValueError as error:
            raise TraceError(f"it writes through a view, and {error}") from None


class Memory:
    """By the stand-ins' ids. It keeps them all, so that no id comes twice."""

    def __init__(self) -> None:
        self._temporaries: dict[int, StandIn] = {}
        self._links: dict[int, Link] = {}
        self._views: defaultdict[int, list[StandIn]] = defaultdict(list)
        self._heads: set[int] = set()  # to autograd these are no views: temporaries, and what is detached

    def allocate(self, x: StandIn) -> StandIn:
        self._temporaries[id(x)] = x
        self._heads.add(id(x))
        return x

    def share(self, view: StandIn, link: Link) -> StandIn:
        self._links[id(view)] = link
        self._views[id(link.base)].append(view)
        if link.is_detached:
            self._heads.add(id(view))
        return view

    def write(self, target: StandIn, value: Traced) -> None:
        if value.shape != target.shape:
            raise ValueError(f"A result of shape {value.shape} cannot be written to {tuple(target.shape)}.")
        chain = [(target, value)]
        while link := self._links.get(id(chain[-1][0])):
            chain.append((link.base, link.base_with(chain[-1][1])))
        if id(chain[-1][0]) not in self._temporaries:
            raise TraceError("it writes to an input")
        head, seen = next(pair for pair in chain if id(pair[0]) in self._heads)

        def update(x: StandIn, new: Traced) -> None:
            if x is head and torch.is_grad_enabled():
                new = seen
            elif id(x) in self._heads and differentiating.get() and new.kind == "f":
                new = overwrite(x.content, new)
            x.content = new
            for view in self._views[id(x)]:
                update(view, self._links[id(view)].view_of(new))

        update(*chain[-1])
