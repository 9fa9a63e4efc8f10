"""What a PyTorch reference costs: to declare, and to check, beside the same op with a NumPy reference.

python benchmarks/from_torch.py
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import labkit as lk
from labkit.text.table import Table, figure


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def numpy_rms_norm(x, weight):
    return weight * lk.rounded(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))


def numpy_layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def numpy_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def numpy_cross_entropy(logits, target):
    shifted = logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, np.maximum(target, 0)[:, None], 1)[:, 0]
    return np.where(target == -100, 0, lk.rounded(np.log(lk.rounded(np.exp(shifted).sum(-1)))) - picked)


ROWS, WIDTH = (64, 1024), (1024,)
# The two references, the declaration, and the shapes of the float examples.
LAYERS = {
    "RMSNorm": (rms_norm, numpy_rms_norm, "x[n, d] weight[d]", [ROWS, WIDTH]),
    "LayerNorm": (
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        numpy_layer_norm,
        "x[n, d] weight[d] bias[d]",
        [ROWS, WIDTH, WIDTH],
    ),
    "softmax": (lambda x: x.softmax(-1), numpy_softmax, "x[n, d]", [ROWS]),
    "SwiGLU": (
        lambda a, b: F.silu(a) * b,
        lambda a, b: lk.rounded(a / (1 + np.exp(-a))) * b,
        "a[n, d] b[n, d]",
        [ROWS, ROWS],
    ),
    "cross-entropy": (
        lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
        numpy_cross_entropy,
        "logits[n, d] target[n]:index(d, ignore=-100)",
        [ROWS],
    ),
}


def timed(work: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*args, **keywords), time.perf_counter() - start


def row(name: str, dtype: str) -> list[Any]:
    function, in_numpy, inputs, shapes = LAYERS[name]
    examples = [torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes]
    examples += [torch.randint(WIDTH[0], ROWS[:1])] * ("index" in inputs)
    op, declaring = timed(lk.from_torch, function, *examples)
    ops, impl = (op, lk.declare(name, inputs=inputs, reference=in_numpy)), lk.impl(function, arrays="torch")
    # The better of two, as the first check also loads kernels.
    turns = [[timed(lk.check, each, impl, dtypes=dtype) for each in ops] for _ in range(2)]
    assert all(verdict.ok for turn in turns for verdict, _ in turn), turns
    own, other = (min(seconds for _, seconds in each) for each in zip(*turns, strict=True))
    return [name, dtype, *map(figure, (declaring, own, other, own / other))]


if __name__ == "__main__":
    header = ["layer", "dtype", "from_torch, s", "check, s", "with NumPy, s", "ratio"]
    print(lk.get_backend().describe()["device"])
    print(Table(header, [row(name, dtype) for name in LAYERS for dtype in ("bfloat16", "float32")]).to_text())
