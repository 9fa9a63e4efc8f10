"""How each kernel is launched, as an impl of its op."""

import re
from functools import cached_property, partial
from math import prod
from pathlib import Path

import labkit as lk
from labkit.layout import ceil_div
from tests.zoo import ops

FIXED = "NONE"
LAUNCHERS = {}


class Launcher:
    """The kernel in the file of this name, and a function of (launch, fault, the op's arguments)."""

    def __init__(self, op, function, settings):
        self.op, self.name, self._function, self._settings = op, function.__name__, function, settings
        self._path = Path(__file__).with_name("kernels") / f"{self.name}.cuh"
        self.switches = re.findall(
            r"\w+", re.search(r"enum Fault \{(.*?)\}", self._path.read_text(), re.S)[1]
        )

    @cached_property
    def kernel(self):
        return lk.Kernel(self._path)

    def impl(self, fault=FIXED):
        def launch(grid, block, *arguments):
            self.kernel[grid, block](*arguments, self.switches.index(fault))

        name = self.name if fault == FIXED else f"{self.name} with {fault}"
        return lk.impl(partial(self._function, launch, fault), name=name, **self._settings)


def launcher(op, dense=True, **settings):
    def register(function):
        LAUNCHERS[function.__name__] = Launcher(op, function, {"dense": dense, **settings})
        return LAUNCHERS[function.__name__]

    return register


@launcher(ops.softmax)
def softmax(launch, fault, x, *, out):
    launch(len(x), 64, x, out, x.shape[1])


@launcher(ops.softmax)
def online_softmax(launch, fault, x, *, out):
    launch((1, len(x)) if fault == "ROWS_ON_GRID_Y" else len(x), 32, x, out, x.shape[1])


@launcher(ops.rms_norm)
def rms_norm(launch, fault, x, weight, *, out):
    launch(len(x), 64, x, weight, out, x.shape[1])


@launcher(ops.add_rms_norm)
def add_rms_norm(launch, fault, x, residual, weight, *, out):
    launch(prod(x.shape[:-1]), 32, x, residual, weight, out, x.shape[-1])


@launcher(ops.layer_norm)
def layer_norm(launch, fault, x, weight, bias, *, out):
    launch(len(x), 32, x, weight, bias, *out, x.shape[1])


@launcher(ops.layer_norm_backward)
def layer_norm_backward(launch, fault, dy, x, weight, *, out):
    dx, dw, db = out
    if fault != "NOT_ZEROED":
        dw[...] = db[...] = 0
    launch(ceil_div(len(x), 4), 128, dy, x, weight, dx, dw, db, *x.shape)


@launcher(ops.cross_entropy)
def cross_entropy(launch, fault, logits, target, *, out):
    launch(len(logits), 32, logits, target, out, logits.shape[1])


@launcher(ops.argmax)
def argmax(launch, fault, x, *, out):
    launch(len(x), 32, x, out, x.shape[1])


@launcher(ops.quantise)
def quantise(launch, fault, x, *, out):
    launch(len(x), 32, x, *out, x.shape[1])


@launcher(ops.integer_sum)
def integer_sum(launch, fault, x, *, out):
    launch(len(x), 32, x, out, x.shape[1])


@launcher(ops.axis_sum)
def axis_sum(launch, fault, x, axis=-1, *, out):
    axis %= x.ndim
    launch(out.size, 32, x, out, x.shape[axis], prod(x.shape[axis + 1 :]))


@launcher(ops.gather, dense=False)
def gather(launch, fault, table, ids, *, out):
    if out.size:
        arrays = table, ids, out
        starts = [x[(slice(1),) * x.ndim] for x in arrays]  # a Kernel takes no strided view
        strides = [stride // x.itemsize for x in arrays for stride in x.strides]
        launch(len(ids), 32, *starts, table.shape[1], *strides)


@launcher(ops.silu_and_mul)
def silu_and_mul(launch, fault, x, *, out):
    launch(len(x), 32, x, out, out.shape[1])


@launcher(ops.rope, in_place=True)
def rope(launch, fault, x, angle, *, out):
    launch(ceil_div(angle.size, 64), 64, x, angle, out, *angle.shape)


@launcher(ops.matmul)
def matmul(launch, fault, a, b, *, out):
    (m, k), n = a.shape, b.shape[1]
    launch(ceil_div(m, 64) * ceil_div(n, 64), 64, a, b, out, m, k, n)


@launcher(ops.matmul, multiples={"m": 8, "k": 8, "n": 8})
def whole_tile_matmul(launch, fault, a, b, *, out):
    launch(out.size // 64, (8, 8), a, b, out, *b.shape)
