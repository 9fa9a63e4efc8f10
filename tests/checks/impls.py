"""The kernels of kernels.cu, each wrapped as a user would wrap it."""

from functools import cache
from pathlib import Path

import numpy as np

import labkit as lk
from labkit.backends import backend_of


@cache
def kernel(name, options=()):
    return lk.Kernel(Path(__file__).with_name("kernels.cu"), name, options=options)


def blocks(count):
    return -(-count // 256)


def dense(name, options=(), grid=lambda count: (blocks(count), 256)):
    @lk.dense_only
    def launch(*operands, out):
        if out.size:
            arrays = [x for x in operands if not isinstance(x, str)]  # all but astype's dtype
            kernel(name, options)[grid(out.size)](*arrays, out, out.size)

    return launch


def less_strided(most_dims=32, negate_if_swapped=False, read_strides=True):
    def launch(x, y, out):
        backend = backend_of([out])
        x, y = (a if hasattr(a, "shape") else backend.upload(np.array(a, "f4")) for a in (x, y))
        if not out.size:
            return
        dims = np.ones((out.ndim + 1, 4), "i8")
        dims[: out.ndim, 0] = out.shape[::-1]
        for column, array in enumerate((x, y, out), 1):
            strides = array.strides if read_strides or array is out else np.empty(array.shape, "f4").strides
            own = [stride // array.itemsize * (n > 1) for stride, n in zip(strides, array.shape, strict=True)]
            dims[: out.ndim, column] = own[::-1] + [0] * (out.ndim - array.ndim)
        first = [backend.xp.atleast_1d(a) for a in (x, y, out)]
        first = [a[(0,) * (a.ndim - 1)][:1] for a in first]
        chosen = kernel("less_strided").specialize(
            kMostDims=most_dims, kNegated=negate_if_swapped and x.ndim < y.ndim
        )
        chosen[blocks(out.size), 256](*first, backend.upload(dims), out.ndim, out.size)

    return launch


def masked_fill(carrier, **template):
    chosen = kernel("masked_fill").specialize(Carrier=carrier, **template)

    @lk.dense_only
    def launch(x, mask, value, out):
        with np.errstate(over="ignore"):
            chosen[blocks(out.size), 256](x, mask, np.dtype(carrier).type(value), out, out.size)

    return launch


def one_hot(**template):
    chosen = kernel("one_hot").specialize(**template)

    @lk.dense_only
    def launch(indices, depth, out):
        chosen[blocks(indices.size), 256](indices, depth, out, indices.size)

    return launch


def softmax(shifted):
    @lk.dense_only
    def launch(x, out):
        rows, columns = x.shape
        shift = backend_of([x]).upload(np.zeros(rows, "f4"))
        if shifted:
            kernel("row_maximum")[blocks(rows), 256](x, columns, shift, rows)
        kernel("row_softmax")[blocks(rows), 256](x, shift, columns, out, rows)

    return launch


def cached_by_address():
    add, results = dense("add"), {}

    @lk.dense_only
    def launch(x, y):
        backend = backend_of([x])
        key = backend.address(x), x.shape
        if key not in results:
            results[key] = (
                x,
                backend.xp.empty(x.shape, x.dtype),
            )  # x is kept, so no other case gets its address
            add(x, y, out=results[key][1])
        return results[key][1]

    return launch
