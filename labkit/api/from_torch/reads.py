"""How much of each input a PyTorch reference needs. A slice must not count as its whole array."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

from torch import Tensor

from labkit.api.definition import OpDefinition
from labkit.api.from_torch.products import MetaRun
from labkit.api.from_torch.reference import TorchReference
from labkit.frameworks.aten import AtenOp, Keywords, StandIn, name_of, tensors_in
from labkit.layout import Layout
from labkit.spec.call import Params
from labkit.trace.footprint import shares_read
from labkit.trace.nodes import stand_ins

_View = tuple[int, tuple[tuple[int, int], ...], int]  # its offset, sizes with strides, and itemsize


def shares_needed(
    definition: OpDefinition, reference: TorchReference, inputs: Sequence[Layout], params: Params
) -> list[float]:
    """Exact from a trace, else an upper bound from its views. A function may raise, and still be timed."""
    arguments = stand_ins(inputs)
    with suppress(Exception):
        return shares_read(arguments, definition.trace(arguments, params))
    with suppress(Exception):
        run = _ViewsRead()
        run.note(run.call(reference, inputs, params))
        return run.shares()
    return [1] * len(inputs)


class _ViewsRead(MetaRun):
    """Notes each view of an input that a step reads."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: list[Tensor] = []
        self._views: dict[object, set[_View]] = {}  # by storage

    def input(self, layout: Layout) -> StandIn:
        made = super().input(layout)
        self._inputs.append(self.values_of(made))
        self._views[self._inputs[-1].untyped_storage()] = set()
        return made

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        name = name_of(op)
        if not (op.is_view or name.endswith(("_like", "_view")) or name.startswith("new_")):
            self.note(*args, *keywords.values())
        return super().apply(op, args, keywords)

    def note(self, *values: Any) -> None:
        for x in map(self.values_of, tensors_in(*values)):
            if (views := self._views.get(x.untyped_storage())) is not None:
                axes = zip(x.shape, x.stride(), strict=True)
                moving = tuple(sorted((size, stride) for size, stride in axes if stride and size != 1))
                views.add((int(x.storage_offset()), moving, x.element_size()))

    def shares(self) -> list[float]:
        def share(x: Tensor) -> float:
            views = self._views[x.untyped_storage()]
            read = sum(itemsize * prod(size for size, _ in moving) for _, moving, itemsize in views)
            return min(1, read / max(1, x.nbytes))

        return list(map(share, self._inputs))
