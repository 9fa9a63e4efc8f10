"""A fused chain as the list of built-ins that it calls, for a peer to repeat."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from labkit.api.chain_definition import ChainDefinition
from labkit.api.definition import OpDefinition
from labkit.errors import Unsupported
from labkit.spec.signature import Omitted
from labkit.trace.builtins import builtin
from labkit.trace.nodes import NOWHERE, Argument, Expanded, Positions, Scalar, Traced, stand_ins

MOVES = ("concatenate", "__getitem__", "reshape", "transpose", "swapaxes")  # all but the first are methods


class Earlier(NamedTuple):
    """One of the call's arguments, or past those the result of a line."""

    position: int


class Line(NamedTuple):
    name: str  # a built-in's, "positions", or one of MOVES
    args: Sequence[Any]
    keywords: Mapping[str, Any]


class Transcript:
    """Of one call, whose operands are layouts and numbers. Raises Unsupported if a step is no built-in."""

    def __init__(self, definition: OpDefinition, operands: Sequence[Any], params: Mapping[str, Any]) -> None:
        assert isinstance(definition, ChainDefinition)
        args = definition.signature.arrange(list(map(Earlier, range(len(operands)))), params)[0]
        self.argument_count = len(args)
        self._places = {x.position: Earlier(place) for place, x in enumerate(args) if isinstance(x, Earlier)}
        self._written: dict[int, Earlier] = {}
        self.lines: list[Line] = []
        inputs, all_params = definition.signature.complete(operands, params)
        # A compiler widens by itself, and an eager peer would pay for each cast.
        roots = replace(definition, wide=False).trace(stand_ins(inputs), all_params)
        self.results = list(map(self._write, roots))

    def _write(self, node: Traced) -> Any:
        if isinstance(node, Scalar):
            return None if isinstance(node.given, Omitted) else node.sample
        if isinstance(node, Argument):
            if node.position not in self._places:
                raise Unsupported("the chain takes an array by keyword")
            return self._places[node.position]
        if id(node) not in self._written:
            self.lines.append(self._line(node))
            self._written[id(node)] = Earlier(self.argument_count + len(self.lines) - 1)
        return self._written[id(node)]

    def _line(self, node: Traced) -> Line:
        if node.step and node.step.name in MOVES:
            return Line(node.step.name, list(map(self._write, node.step.inputs)), node.step.params)
        if node.step:
            signature = builtin(node.step.name).definition.signature
            # torch.compile cannot trace a NumPy dtype.
            params = {n: x.name if isinstance(x, np.dtype) else x for n, x in node.step.params.items()}
            args, keywords = signature.arrange(list(map(self._write, node.step.inputs)), params)
            defaults = {name: repr(default) for name, default in signature.defaults.items()}
            return Line(
                node.step.name, args, {n: x for n, x in keywords.items() if repr(x) != defaults.get(n)}
            )
        if isinstance(node, Expanded) and NOWHERE not in node.axes:
            index = tuple(slice(None) if axis in node.axes else None for axis in range(node.ndim))
            return Line("__getitem__", [self._write(node.source)], {"args": (index,)})
        if isinstance(node, Positions):
            return Line("positions", [node.shape[0], Earlier(0)], {})
        raise Unsupported("a step of the chain is no built-in, so the library has no form of it")


def is_chain(definition: OpDefinition) -> bool:
    return type(definition) is ChainDefinition
