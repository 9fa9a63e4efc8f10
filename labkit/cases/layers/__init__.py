"""The ops that the "layers" suite names, each made by `from_torch` when it is first asked for."""

from functools import cache
from typing import Any

from labkit.api.from_torch import from_torch
from labkit.api.op import Op
from labkit.cases.case import Case
from labkit.errors import unknown_name
from labkit.frameworks import is_installed

PREFIX = "layer."  # of their names

# Of each function in definitions.py, at a real model's sizes.
EXAMPLES = {
    "silu_and_mul": "bf16[8192x28672]",
    "rope_halves": "bf16[8x4096x32x128]; bf16[4096x1x128]; bf16[4096x1x128]",
    "rope_pairs": "bf16[8x4096x32x128]; bf16[4096x1x64]; bf16[4096x1x64]",
    # The queries, cut from a projection that has 16 more heads.
    "norm_and_rope": "bf16[8x4096x32x128] cropped:16,0; bf16[128]; bf16[4096x1x128]; bf16[4096x1x128]",
    "to_fp8_rows": "bf16[32768x7168]",
    "to_fp8_groups": "bf16[32768x7168]",
    "to_fp8_blocks": "bf16[28672x7168]",
    "from_fp8_blocks": "float8_e4m3fn[28672x7168]; f32[224x56]",
    "add_norm_to_fp8": "bf16[16384x4096]; bf16[16384x4096]; bf16[4096]",
    "silu_and_mul_to_fp8": "bf16[65536x4096]",
    "from_int4": "u8[28672x4096]; f16[28672x64]",
    "adamw": "f32[33554432]; f32[33554432]; f32[33554432]; f32[33554432]",
    "modulate": "bf16[32x4096x1152]; bf16[32x1152]; bf16[32x1152]",
    "group_norm_silu": "f16[96x320x64x64]; f16[320]; f16[320]",
    "kl": "bf16[1024x128256]; bf16[1024x128256]",
}


def require_torch() -> None:
    if not is_installed("torch"):
        raise ModuleNotFoundError('The "layers" suite needs PyTorch, which is not installed.', name="torch")


@cache
def layer(name: str) -> Op:
    if name not in EXAMPLES:
        raise unknown_name("layer", name, EXAMPLES)
    require_torch()
    from labkit.cases.layers import definitions

    return from_torch(getattr(definitions, name), *tensors_of(Case(EXAMPLES[name])), name=PREFIX + name)


def name_of(op: Op) -> str:
    """Empty unless it is one of these."""
    name = op.name.removeprefix(PREFIX)
    return name if op.name != name and name in EXAMPLES and layer(name) is op else ""


def tensors_of(case: Case, device: str = "meta") -> list[Any]:
    """With its arrays' dtypes, shapes and strides, and no values."""
    import torch

    return [
        torch.empty_strided(x.shape, x.strides, dtype=getattr(torch, x.dtype.name), device=device)
        for x in case.layouts
    ]
