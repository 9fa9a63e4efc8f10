"""Four of Liger's kernels, forwards and backwards, against their PyTorch references. It needs a GPU.

python benchmarks/liger_layers.py
python benchmarks/liger_layers.py check
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial, wraps
from itertools import product

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

import labkit as lk

# Liger compiles for each width, and takes no row past 65,536.
WIDTHS = {"d": [67, 1032, 4096, 14336]}


def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def not_empty(function):
    @wraps(function)
    def declining(*args, **keywords):
        if not all(x.numel() for x in args if torch.is_tensor(x)):
            raise lk.Unsupported("Liger takes no empty tensor")
        return function(*args, **keywords)

    return declining


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@not_empty
def liger_rms_norm(x, weight, eps=1e-6):
    return liger.liger_rms_norm(x, weight, eps, in_place=False)


def swiglu(a, b):
    return F.silu(a) * b


@not_empty
def liger_swiglu(a, b):
    return liger.liger_swiglu(a, b)


def rope(q, k, cos, sin):
    def rotated(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return rotated(q), rotated(k)


@not_empty
def liger_rope(q, k, cos, sin):
    return liger.liger_rope(q, k, cos, sin, rotary_dim=q.shape[-1])


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target, reduction="none")


@not_empty
def liger_cross_entropy(logits, target):
    return liger.liger_cross_entropy(logits, target, reduction="none")


def heads(count: int) -> torch.Tensor:
    return new(4, 2048, count, 128).transpose(1, 2)


# The op, the gradients to take, and Liger's function with what is said of it, forwards and backwards.
LAYERS = {
    "RMSNorm": (
        lambda: lk.from_torch(rms_norm, new(8192, 4096), new(4096)),
        None,
        partial(lk.impl, liger_rms_norm, sizes=WIDTHS),
        ("", ""),
    ),
    "SwiGLU": (
        lambda: lk.from_torch(swiglu, new(4096, 14336), new(4096, 14336)),
        None,
        partial(lk.impl, liger_swiglu, sizes=WIDTHS),
        ("", "a b"),
    ),
    "RoPE": (
        lambda: lk.from_torch(rope, heads(32), heads(8), new(2048, 64), new(2048, 64)),
        "q k",
        partial(lk.impl, liger_rope, sizes={"m": [3, 32], "r": [8], "d": [32, 64]}),
        ("q k", "q k cotangent"),
    ),
    "cross-entropy": (
        lambda: lk.from_torch(cross_entropy, new(4096, 32000), new(4096, dtype=torch.int64)),
        None,
        partial(lk.impl, liger_cross_entropy),
        ("", "logits"),
    ),
}


def pair(name: str, is_backward: bool) -> tuple[lk.Op, lk.Impl]:
    declare, wrt, impl, overwrites = LAYERS[name]
    op = lk.grad(declare(), wrt) if is_backward else declare()
    return op, impl(autograd=is_backward, overwrites=overwrites[is_backward], name="liger")


def verdict(name: str, is_backward: bool) -> str:
    return str(lk.check(*pair(name, is_backward)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="?", choices=["check", "sweep"])
    only, passes = parser.parse_args().only, list(product(LAYERS, (False, True)))
    if only != "sweep":
        with ProcessPoolExecutor(len(passes), multiprocessing.get_context("spawn")) as pool:
            for text in pool.map(verdict, *zip(*passes, strict=True)):
                print(text, end="\n\n", flush=True)
    if only != "check":
        for each in passes:  # one at a time, as each needs the GPU to itself
            table = lk.sweep(*pair(*each)).df[["op", "impl", "status", "time_us", "pct_of_copy", "detail"]]
            print(table.to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
