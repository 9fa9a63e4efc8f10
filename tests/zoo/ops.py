"""The zoo's ops. None has a tolerance of its own."""

import numpy as np

import labkit as lk

EPS = 1e-5


def declared(inputs, outputs, **more):
    def declare(reference):
        name = reference.__name__
        return lk.declare(name, inputs=inputs, outputs=outputs, reference=reference, ulp="auto", **more)

    return declare


def _rms_normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


@declared("x[rows, d]", "y[rows, d]")
def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@declared("x[rows, d] weight[d]", "y[rows, d]")
def rms_norm(x, weight):
    return _rms_normed(x) * weight


@declared("x[..., d] residual[..., d] weight[d]", "y[..., d]", mutates="residual")
def add_rms_norm(x, residual, weight):
    total = x + residual
    return _rms_normed(lk.rounded(total)) * weight, total


@declared("x[rows, d] weight[d] bias[d]", "y[rows, d] mean[rows]:float32 rstd[rows]:float32")
def layer_norm(x, weight, bias):
    mean, rstd = x.mean(-1), 1 / np.sqrt(x.var(-1) + EPS)
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd


@declared("dy[rows, d] x[rows, d] weight[d]", "dx[rows, d] dw[d]:float32 db[d]:float32")
def layer_norm_backward(dy, x, weight):
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + EPS)
    normed, scaled = (x - x.mean(-1, keepdims=True)) * rstd, dy * weight
    dx = scaled - scaled.mean(-1, keepdims=True) - normed * (scaled * normed).mean(-1, keepdims=True)
    return dx * rstd, (dy * normed).sum(0), dy.sum(0)


@declared("logits[rows, classes] target[rows]:index(classes, ignore=-100)", "loss[rows]")
def cross_entropy(logits, target):
    shifted = logits - logits.max(-1, keepdims=True)
    picked = shifted[np.arange(len(logits)), np.maximum(target, 0)]
    return np.where(target == -100, 0, np.log(np.exp(shifted).sum(-1)) - picked)


@declared("x[rows, d]", "place[rows]:int64")
def argmax(x):
    return x.argmax(-1)


@declared("x[rows, d]", "q[rows, d]:int8 scale[rows]:float32", dtypes="float16", values={"x": "finite"})
def quantise(x):
    scale = np.maximum(np.abs(x).max(-1), 1e-10) / 127
    return np.rint(x / scale[:, None]), scale


@declared("x[rows, d]", "total[rows]:int64", dtypes="int32, int64")
def integer_sum(x):
    return x.sum(-1, dtype=np.int64)


@declared("x[rows, d]", None)
def axis_sum(x, axis=-1):
    return x.sum(axis)


@declared("table[rows, d] ids[n]:index(rows)", "picked[n, d]")
def gather(table, ids):
    return table[ids]


@declared("x[rows, 2*d]", "y[rows, d]")
def silu_and_mul(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


@declared("x[rows, 2*d] angle[rows, d]:float32", "y[rows, 2*d]")
def rope(x, angle):
    a, b = np.split(x, 2, axis=-1)
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.concatenate([a * cosine - b * sine, a * sine + b * cosine], axis=-1)


@declared("a[m, k] b[k, n]", "c[m, n]")
def matmul(a, b):
    return a @ b
