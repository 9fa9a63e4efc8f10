"""Named sets of cases: the scoreboard, shapes from real models, reductions, gradients, and random ones."""

import csv
from dataclasses import replace
from math import prod
from pathlib import Path

from labkit.bench.suites.layers import layer_cases
from labkit.bench.suites.random_elementwise import random_cases
from labkit.bench.suites.random_reductions import random_reductions
from labkit.cases.calls import as_op, infer
from labkit.cases.case import ArraySpec, Case
from labkit.cases.spelling import parse_value
from labkit.errors import unknown_name

_NAMES = ("scoreboard", "models", "random", "reductions", "few_rows", "random_reductions", "gradients")


def suite(name: str, *, seed: int = 0, largest: int | None = None) -> list[Case]:
    """Return a named list of cases, for `lk.sweep(cases=...)`.

    Args:
        name: One of the suites below.
        seed: The seed of a random suite.
        largest: Shrink each case to about this many elements, as for a run on the host. A layer keeps sizes
            that it supports, so it has at least one whole block.

    Raises:
        ModuleNotFoundError: The suite is `"layers"`, and PyTorch is not installed.

    Suites:
        | Name | Cases |
        |---|---|
        | `scoreboard` | Elementwise ops on large arrays, over a range of layouts and dtypes |
        | `models` | Elementwise ops at shapes from real models |
        | `random` | Elementwise ops with random shapes, layouts and dtypes |
        | `reductions` | Reductions, row ops, and three fused chains |
        | `few_rows` | Reductions and row ops on few rows |
        | `random_reductions` | Reductions and row ops with random shapes and layouts |
        | `gradients` | Backward passes of the built-ins |
        | `layers` | 18 memory-bound layers of models, at real sizes |

    The layers:
        Each is a PyTorch function in `labkit/cases/layers/definitions.py`, made into an op by
        `lk.from_torch`. A sweep times it as labkit's kernel, eagerly and under `torch.compile`. A peer that
        lacks a layer is `unsupported` there. A `grad.` case is the backward pass alone, for the first input
        and any norm's weight. A layer's op has a name, like a built-in: `lk.check("layer.to_fp8_blocks")`.

        | Cases | Layer | In Liger |
        |---|---|---|
        | `silu_and_mul`, `grad.silu_and_mul` | SwiGLU of one tensor's halves | Yes |
        | `rope_halves`, `grad.rope_halves` | RoPE that pairs halves | No: it reads half of cos and sin |
        | `rope_pairs` | RoPE that pairs neighbours | Yes, in place |
        | `norm_and_rope` | RMSNorm of each head of a sliced input, then RoPE | No |
        | `grad.norm_and_rope` | Its backward pass, on a dense input | No |
        | `to_fp8.rows` | Quantise to fp8, with a scale for each row | No |
        | `to_fp8.groups` | The same, with a scale for each 128 columns | No |
        | `to_fp8.blocks` | The same, with a scale for each 128x128 block | No |
        | `add_norm_to_fp8` | Add the residual, RMSNorm, then quantise to fp8 | No |
        | `silu_and_mul_to_fp8` | SwiGLU, then quantise to fp8 | No |
        | `from_fp8.blocks`, `from_int4` | Dequantise weights to 16 bits | No |
        | `adamw` | One step of the optimiser | No |
        | `modulate` | LayerNorm, with a shift and a scale for each image | No |
        | `group_norm_silu` | GroupNorm, then SiLU | Its norm, then PyTorch's SiLU |
        | `kl` | The KL divergence of two rows of logits | No: it takes log-probabilities |
    """
    if name == "layers":
        return layer_cases(largest)
    if name not in _NAMES:
        raise unknown_name("suite", name, (*_NAMES, "layers"))
    if name.startswith("random"):
        cases = random_cases(seed) if name == "random" else random_reductions(seed)
    else:
        with Path(__file__).with_suffix(".csv").open(newline="") as lines:
            rows = [row for row in csv.DictReader(lines) if row["suite"] == name]
        cases = [
            Case(row["operands"], parse_value(row["params"] or {}), row["op"], name=row["name"])
            for row in rows
        ]
    return [replace(_shrunk(case, largest) if largest else case, suite=name) for case in cases]


def _shrunk(case: Case, largest: int) -> Case:
    """Every size above a cap becomes the cap, so that operands still broadcast."""
    cap = max(n for x in case.arrays for n in (2, *x.shape))
    call = infer(as_op(case.op), case)
    widest = max((x.shape for x in case.arrays), key=prod)
    shape = widest if call.by_rows else call.outputs[0].shape or ()
    new_axes = [] if call.by_rows else call.added_axes
    added = min(prod(shape[axis] for axis in new_axes), largest)

    def elements() -> int:
        return added * prod(min(size, cap) for axis, size in enumerate(shape) if axis not in new_axes)

    while cap > 2 and elements() > largest:
        cap = cap * 3 // 4
    operands = [
        x._replace(shape=tuple(min(n, cap) for n in x.shape)) if isinstance(x, ArraySpec) else x
        for x in case.operands
    ]
    return replace(case, operands=operands)
