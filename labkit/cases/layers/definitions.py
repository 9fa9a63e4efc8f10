"""The memory-bound layers of models, in plain PyTorch and with no regard to labkit."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FP8_MAX = 448
_BLOCK = 128  # elements that share a scale, along each axis that is cut


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = torch.chunk(x, 2, dim=-1)
    return F.silu(gate) * up


def rope_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Element i is rotated with element i + d/2, as in Llama."""
    low, high = torch.chunk(x, 2, dim=-1)
    rotated = torch.cat([-high, low], dim=-1)
    return x * cos + rotated * sin


def rope_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Neighbours turn together, as in GPT-J."""
    even, odd = x[..., 0::2], x[..., 1::2]
    rotated = [even * cos - odd * sin, even * sin + odd * cos]
    return torch.stack(rotated, dim=-1).flatten(start_dim=-2)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    x32 = x.float()
    mean_square = x32.pow(2).mean(dim=-1, keepdim=True)
    return weight * (x32 * torch.rsqrt(mean_square + 1e-6)).to(x.dtype)


def norm_and_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each head is normalised first, as in Qwen3."""
    return rope_halves(_rms_norm(x, weight), cos, sin)


def _quantised(x: Tensor, dim: int | tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """fp8 values, and the scale that takes the largest along `dim` to the top of the range."""
    x32 = x.float()
    scale = x32.abs().amax(dim, keepdim=True).clamp(min=1e-10) / _FP8_MAX
    return (x32 / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scale


def to_fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantised(x, -1)


def to_fp8_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scale = _quantised(x.unflatten(-1, (-1, _BLOCK)), -1)
    return values.flatten(start_dim=-2), scale.squeeze(-1)


def _in_blocks(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return matrix.reshape(rows // _BLOCK, _BLOCK, columns // _BLOCK, _BLOCK)


def to_fp8_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    values, scale = _quantised(_in_blocks(weight), (1, 3))
    return values.reshape(weight.shape), scale.squeeze((1, 3))


def from_fp8_blocks(values: Tensor, scale: Tensor) -> Tensor:
    scaled = _in_blocks(values.float()) * scale[:, None, :, None]
    return scaled.to(torch.bfloat16).reshape(values.shape)


def add_norm_to_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    residual = x + residual
    values, scale = to_fp8_rows(_rms_norm(residual, weight))
    return values, scale, residual


def silu_and_mul_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return to_fp8_groups(silu_and_mul(x))


def from_int4(packed: Tensor, scale: Tensor) -> Tensor:
    """A byte holds two weights, the first in its low bits. Each is stored 8 too high."""
    rows, groups = scale.shape
    stored = torch.stack([packed & 0xF, packed >> 4], dim=-1).reshape(rows, groups, -1)
    return ((stored.to(scale.dtype) - 8) * scale.unsqueeze(-1)).flatten(start_dim=-2)


def adamw(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One step, with no bias correction."""
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.95 * square + 0.05 * gradient * gradient
    step = 1e-3 * mean / (square.sqrt() + 1e-8)
    return weight * 0.999 - step, mean, square


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """A diffusion transformer's norm, with a shift and a scale for each image."""
    normed = F.layer_norm(x, x.shape[-1:])
    return normed * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, num_groups=32, weight=weight, bias=bias))


def kl(student: Tensor, teacher: Tensor) -> Tensor:
    """For each row of logits, the KL divergence of the student from the teacher."""
    wanted = F.log_softmax(teacher.float(), dim=-1)
    found = F.log_softmax(student.float(), dim=-1)
    return (wanted.exp() * (wanted - found)).sum(dim=-1)
