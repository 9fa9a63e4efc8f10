"""Those of the "layers" suite that Liger has a kernel for."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def silu_and_mul(x: Any) -> Any:
    return _function("FusedGateUpSiLUMul")(x, False)


def rope_pairs(x: Any, cos: Any, sin: Any) -> Any:
    """In place. It rotates the keys too, of which there are none here."""
    angles = import_module("torch").stack([cos, sin], -1).squeeze(1).float()
    return _function("Llama4Rope")(x, x[:, :, :0], angles, None)[0]


def group_norm_silu(x: Any, weight: Any, bias: Any) -> Any:
    """The activation is PyTorch's."""
    normed = _function("GroupNorm")(x, weight, bias, x.shape[1], 32, 1e-5)
    return import_module("torch.nn.functional").silu(normed)


def _function(name: str) -> Callable[..., Any]:
    return getattr(import_module("liger_kernel.ops"), f"Liger{name}Function").apply


FORMS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (silu_and_mul, rope_pairs, group_norm_silu)}
OVERWRITES = {"rope_pairs": ("x",)}
# Why a kernel of a like name is not the layer.
LACKING = {
    "rope_halves": "Liger's RoPE reads only the first half of cos and sin",
    "kl": "Liger's KL divergence takes log-probabilities, not logits",
}
