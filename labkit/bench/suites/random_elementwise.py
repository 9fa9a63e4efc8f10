"""Large cases that the planner has never seen: ten families, twelve draws of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import exp, log
from random import Random

from labkit import dtypes
from labkit.cases.calls import infer
from labkit.cases.case import ArraySpec, Case
from labkit.dtypes import BOOL, DType
from labkit.layout import Shape
from labkit.ops import BUILTINS

_DRAWS = 12
_BYTES = (400 << 20, 800 << 20)
_WIDTHS = ("i8", "u8", "f16", "bf16", "i16", "f32", "i32", "f64", "i64", "c64", "c128")
_HEAD_SIZES = (40, 64, 80, 128)
FREE = -1  # the size that is chosen last, to bring the case to its bytes


def random_cases(seed: int) -> list[Case]:
    draw = _ElementwiseDraw(seed)
    families: list[Callable[[], Case]] = [
        draw.dense,
        draw.mixed,
        draw.broadcast,
        draw.short_rows,
        draw.transposed,
    ]
    families += [draw.permuted, draw.cropped, draw.offset, draw.outer, draw.one_hot]
    return draw.suite(families)


class Draw(Random):
    def suite(self, families: Sequence[Callable[[], Case]]) -> list[Case]:
        return [
            replace(self.sized(family()), name=f"{family.__name__}.{n}")
            for family in families
            for n in range(_DRAWS)
        ]

    def size(self, low: int, high: int) -> int:
        return round(exp(self.uniform(log(low), log(high))))

    def sized(self, case: Case) -> Case:
        def with_size(n: int) -> Case:
            operands = [
                x._replace(shape=tuple(n if size == FREE else size for size in x.shape))
                if isinstance(x, ArraySpec)
                else x
                for x in case.operands
            ]
            return replace(case, operands=operands)

        def nbytes(n: int) -> int:
            return infer(BUILTINS[case.op], with_size(n)).nbytes

        return with_size(max(2, self.randint(*_BYTES) // (nbytes(3) - nbytes(2))))


class _ElementwiseDraw(Draw):
    def dtype(self, real: bool = False) -> DType:
        return dtypes.as_dtype(self.choice(_WIDTHS[:-2] if real else _WIDTHS))

    def binary(self, shapes: Sequence[Shape], layouts: Sequence[str] = ("dense", "dense")) -> Case:
        dtype = self.dtype()
        ops = ["add", "subtract", "multiply", "equal", "masked_fill"]
        ops += {"f": ["divide", "less"], "c": []}.get(dtypes.kind(dtype), ["less"])
        op = self.choice(ops)
        x, y = (ArraySpec(dtype, shape, layout) for shape, layout in zip(shapes, layouts, strict=True))
        return Case([x, y._replace(dtype=BOOL), 3] if op == "masked_fill" else [x, y], op=op)

    def shape(self, rank: int, inner: int) -> Shape:
        middle = round((2e5 / inner) ** (1 / max(rank - 2, 1)))
        return FREE, *(self.size(2, max(3, 2 * middle)) for _ in range(rank - 2)), inner

    def dense(self) -> Case:
        return self.binary([self.shape(self.randint(2, 6), self.size(3, 999) | 1)] * 2)

    def mixed(self) -> Case:
        first, second = map(dtypes.as_dtype, self.sample(_WIDTHS, 2))
        x, y = ArraySpec(first, (FREE,)), ArraySpec(second, (FREE,))
        op = self.choice(["add", "multiply", "not_equal", "where", "astype"])
        if op == "astype":
            return Case([x], {"dtype": second}, op)
        return Case([x._replace(dtype=BOOL), x, y] if op == "where" else [x, y], op=op)

    def broadcast(self, inner: int = 0) -> Case:
        shape = self.shape(self.randint(2, 6), inner or self.size(16, 5000))
        dropped = self.sample(range(len(shape)), self.randint(1, len(shape) - 1))
        return self.binary([shape, tuple(1 if axis in dropped else n for axis, n in enumerate(shape))])

    def short_rows(self) -> Case:
        return self.broadcast(self.size(2, 15))

    def transposed(self) -> Case:
        step = self.choice([1, 1, 16])
        shape = self.choice(
            [(FREE, self.size(2000, 20000)), (FREE, self.size(50, 1500), self.size(50, 1500))]
        )
        shape = tuple(n if n == FREE else n // step * step for n in shape)
        return self.binary([shape] * 2, ["dense", "transposed"])

    def permuted(self) -> Case:
        side, heads, rank = self.size(32, 512), self.size(4, 40), self.randint(3, 6)
        order = list(range(rank))
        while order == sorted(order):
            self.shuffle(order)
        shape, axes = self.choice(
            [
                ((FREE, 3, side, side), [0, 2, 3, 1]),  # NHWC memory, seen as NCHW
                ((FREE, side, side, 3), [0, 3, 1, 2]),  # and the reverse
                ((FREE, heads, self.size(64, 2048), self.choice(_HEAD_SIZES)), [0, 2, 1, 3]),  # swapped
                (self.shape(rank, self.size(8, 200)), order),
            ]
        )
        return self.binary([shape] * 2, ["dense", f"permuted:{','.join(map(str, axes))}"])

    def cropped(self) -> Case:
        shape = self.shape(self.randint(2, 4), self.size(100, 5000))
        layouts = [f"cropped:{self.randint(0, 8)},{self.randint(1, 9)}" for _ in range(2)]
        return self.binary([shape] * 2, [layouts[0], self.choice([layouts[1], "dense"])])

    def offset(self) -> Case:
        layouts = [f"offset:{self.randint(1, 15)}" for _ in range(2)]
        return self.binary([(FREE,)] * 2, [layouts[0], self.choice([layouts[1], "dense"])])

    def outer(self) -> Case:
        dtype, rows, columns = self.dtype(real=True), self.size(200, 4000), self.size(100, 40000)
        shapes: list[Shape] = self.choice(
            [[(FREE, 1), (1, columns)], [(FREE, rows, 1), (FREE, 1, min(columns, 4001))]]
        )
        self.shuffle(shapes)
        return Case(
            [ArraySpec(dtype, shape) for shape in shapes], op=self.choice(["less", "equal", "greater_equal"])
        )

    def one_hot(self) -> Case:
        params = {
            "depth": self.choice([2, self.size(3, 30), self.size(3, 1000), self.size(1000, 130_000), 130_000])
        }
        indices = ArraySpec(self.choice([dtypes.INT32, dtypes.INT64]), (FREE,))
        return Case([indices], params | {"dtype": self.dtype(real=True)}, "one_hot")
