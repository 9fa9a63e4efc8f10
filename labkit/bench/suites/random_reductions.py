"""Large reductions that the planner has never seen: eight families, twelve draws of each."""

from collections.abc import Callable, Sequence

from labkit import dtypes
from labkit.bench.suites.random_elementwise import FREE, Draw
from labkit.cases.case import ArraySpec, Case
from labkit.layout import Shape

_FLOATS = ("f16", "bf16", "f32")
_REDUCTIONS = ("sum", "sum", "mean", "max", "min", "argmax", "argmin", "any")
_ALONG_ANY_AXIS = (*_REDUCTIONS, "softmax", "softmax", "log_softmax")
_ROW_OPS = ("softmax", "log_softmax", "rms_norm", "layer_norm", "cross_entropy")


def random_reductions(seed: int) -> list[Case]:
    draw = _ReductionDraw(seed)
    families: list[Callable[[], Case]] = [draw.short_rows, draw.rows, draw.long_rows, draw.row_ops]
    families += [draw.columns, draw.middle, draw.several_axes, draw.views]
    return draw.suite(families)


class _ReductionDraw(Draw):
    def length(self, low: int, high: int) -> int:
        """Half are odd, and the rest take whole vectors, as most in a model do."""
        size = self.size(low, high)
        return size | 1 if self.random() < 0.5 else size // 8 * 8 or size

    def call(self, ops: Sequence[str], shape: Shape, axis: int | Shape, layout: str = "dense") -> Case:
        op = self.choice(ops)
        dtype = dtypes.as_dtype(
            self.choice((*_FLOATS, *_FLOATS, "f64", "i32", "u8") if op in _REDUCTIONS else _FLOATS)
        )
        x, vector = ArraySpec(dtype, shape, layout), ArraySpec(dtype, shape[-1:])
        others = {
            "rms_norm": [vector],
            "layer_norm": [vector, vector],
            "cross_entropy": [ArraySpec(dtypes.INT64, shape[:-1])],
        }
        return Case([x, *others[op]], op=op) if op in others else Case([x], {"axis": axis}, op)

    def short_rows(self) -> Case:
        return self.call((*_REDUCTIONS, *_ROW_OPS), (FREE, self.length(2, 200)), 1)

    def rows(self) -> Case:
        return self.call(_REDUCTIONS, (FREE, self.length(200, 300_000)), 1)

    def row_ops(self) -> Case:
        return self.call(_ROW_OPS, (FREE, self.length(200, 20_000)), 1)

    def long_rows(self) -> Case:
        return self.call(_ROW_OPS, (FREE, self.length(20_000, 300_000)), 1)

    def columns(self) -> Case:
        return self.call(_REDUCTIONS, (self.length(2, 300_000), FREE), 0)

    def middle(self) -> Case:
        return self.call(_ALONG_ANY_AXIS, (FREE, self.length(2, 1000), self.length(2, 4000)), 1)

    def several_axes(self) -> Case:
        side, ops = self.size(5, 64), ("sum", "mean", "max", "min")
        axes = self.choice([(0, 2, 3), (0, 2, 3), (2, 3), (0, 2), (1, 3), (0, 1)])
        if axes == (0, 1):  # a bias's gradient
            return self.call(ops, (FREE, self.length(16, 512), self.length(512, 8000)), axes)
        return self.call(ops, (FREE, self.length(256, 2048), side, side), axes)

    def views(self) -> Case:
        length = self.length(100, 20_000)
        layout = self.choice(
            [f"offset:{self.randint(1, 7)}", f"cropped:{self.randint(0, 8)},{self.randint(1, 9)}"]
        )
        if self.random() < 1 / 3:  # the rows lie along the first axis
            return self.call(_ALONG_ANY_AXIS, (length, FREE), 0, "transposed")
        return self.call((*_REDUCTIONS, *_ROW_OPS), (FREE, length), 1, layout)
