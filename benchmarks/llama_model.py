"""A two-layer Llama in plain PyTorch, for llama.py. Each call is given its memory-bound layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-5

Layers = Mapping[str, Callable[..., Any]]


class Sizes(NamedTuple):
    """By default Llama-3-8B's widths."""

    width: int = 4096
    heads: int = 32
    key_heads: int = 8
    hidden: int = 14336
    vocabulary: int = 128256
    batch: int = 2
    length: int = 2048


SMALL = Sizes(width=32, heads=4, key_heads=2, hidden=48, vocabulary=67, batch=2, length=8)


# The layers that are swapped. All but their weights have the tokens along their first axis.


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = widened(x)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    return rotated(q), rotated(k)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(widened(logits), target, reduction="none")


PLAIN = {f.__name__: f for f in (rms_norm, add_rms_norm, rope, swiglu, cross_entropy)}


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, head = sizes, sizes.width // sizes.heads
        self.qkv = matrix((sizes.heads + 2 * sizes.key_heads) * head, sizes.width)
        self.out = matrix(sizes.width, sizes.width)
        self.gate_up = matrix(2 * sizes.hidden, sizes.width)
        self.down = matrix(sizes.width, sizes.hidden)
        self.middle_norm, self.last_norm = gains(sizes.width), gains(sizes.width)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor, layers: Layers) -> Any:
        """`x` is normalised already, and so is the result: a norm is fused with the sum before it."""
        sizes = self.sizes
        counts = [sizes.heads, sizes.key_heads, sizes.key_heads]
        q, k, v = F.linear(x, self.qkv).unflatten(1, (sum(counts), -1)).split(counts, 1)
        q, k = layers["rope"](q, k, cos, sin)
        q, k, v = (each.unflatten(0, (sizes.batch, -1)).transpose(1, 2) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = F.linear(attended.transpose(1, 2).reshape(x.shape), self.out)
        x, residual = layers["add_rms_norm"](x, residual, self.middle_norm)
        x = F.linear(layers["swiglu"](F.linear(x, self.gate_up)), self.down)
        return layers["add_rms_norm"](x, residual, self.last_norm)


class Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(sizes.vocabulary, sizes.width))
        self.first_norm = gains(sizes.width)
        self.blocks = nn.ModuleList([Block(sizes), Block(sizes)])
        self.head = matrix(sizes.vocabulary, sizes.width)

    def forward(self, tokens: Tensor, target: Tensor, cos: Tensor, sin: Tensor, layers: Layers) -> Tensor:
        """Each token's loss."""
        residual = F.embedding(tokens, self.embedding)
        x = layers["rms_norm"](residual, self.first_norm)
        for block in self.blocks:
            x, residual = block(x, residual, cos, sin, layers)
        return layers["cross_entropy"](F.linear(x, self.head), target)


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / columns**0.5)


def gains(width: int) -> nn.Parameter:
    return nn.Parameter(1 + 0.1 * torch.randn(width))


def make(sizes: Sizes, dtype: torch.dtype, device: str) -> tuple[Llama, list[Tensor]]:
    """The model and a batch."""
    torch.manual_seed(0)
    with torch.device(device):
        head = sizes.width // sizes.heads
        frequencies = 500_000 ** -(torch.arange(0, head, 2) / head)
        angles = torch.arange(sizes.length).repeat(sizes.batch)[:, None, None] * frequencies.repeat(2)
        tokens, target = (torch.randint(sizes.vocabulary, (len(angles),)) for _ in range(2))
        return Llama(sizes).to(dtype), [tokens, target, angles.cos().to(dtype), angles.sin().to(dtype)]


def step(model: nn.Module, batch: Sequence[Tensor], layers: Layers) -> list[Tensor]:
    """The losses, and the gradient of their mean for each weight."""
    losses = model(*batch, layers)
    return [losses.detach(), *torch.autograd.grad(losses.mean(), list(model.parameters()))]
