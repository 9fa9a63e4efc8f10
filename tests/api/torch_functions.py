"""PyTorch functions of two matrices of one shape. Between them they use every rule of the trace."""

import math

import torch
import torch.nn.functional as F


def classes(y, n):
    """A class for each row, with some that are ignored."""
    found = y.argmax(-1) % n
    return found.masked_fill(found == 1, -100)


def in_place(x, y):
    total = x + y
    row, copy = total.unsqueeze(0), total.clone()
    row.mul_(2).add_(y, alpha=3)
    total.masked_fill_(x > 1, 0.5).relu_()
    other = torch.empty_like(x).copy_(y.sum(0))
    other += torch.tensor(1.5).mul_(2)
    return row.squeeze(0) + copy, other, x.clone().zero_() + x.clone().fill_(2) * x


def frozen_scale(x, y):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
        scale.clamp_(min=0.5)
        row = y[None]
    capped = x * y
    capped.detach().clamp_(max=0.25)
    return x / scale + (y.round() - y).detach() + y + 2 * row + capped


def causal_softmax(x, y):
    rows, columns = x.shape
    hidden = torch.arange(columns, device=x.device) > torch.arange(rows, device=x.device)[:, None]
    return (x / math.sqrt(columns)).masked_fill(hidden, -math.inf).softmax(-1), y.tril(1), y.triu(-1)


def llama_norm(x, y):
    wide = x.float()
    return y * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def integers(x, y):
    a, b = (x * 20).int(), (y * 3).to(torch.int8) | 1
    return a // b, a % b, a.div(b, rounding_mode="trunc"), (a & 15) ^ ~b, a << 2, a >> 1, a.sum(-1)


def batch_norm(x, y):
    mean, variance = y.detach().mean(0), y.detach().abs().amax(0) + 0.5
    return F.batch_norm(x, mean, variance, y.amax(0), y.amin(0))


def written_in_parts(x, y):
    pairs = x.new_empty(x.shape[0], 2 * x.shape[1])
    pairs[:, ::2], pairs[:, 1::2] = x * y, x - y
    total = x + y
    row = total[1]
    total[:, 1:3] *= y[:, :2]
    total.T[0] = 3
    total.diagonal().neg_()
    return pairs, total, row * 2


def copied_or_shared(x, y):
    """`reshape` and `contiguous` copy a result that lies as its transposed operand does."""
    transposed, plain = x.T * 2, y * 2
    (
        transposed.contiguous().add_(1),
        transposed.reshape(-1).add_(1),
        plain.contiguous().add_(1),
        plain.reshape(-1).add_(1),
    )
    return transposed, plain, transposed.T.view(-1)


def images(x, y):
    return torch.cat([x[:2, :2], y[:2, 1:3]] * 4).reshape(1, 8, 2, 2)


MOVES = {
    "slices": lambda x, y: (
        x[1:, ::2] * y[:-1, ::2],
        x[-1],
        *y.split([1, x.shape[1] - 1], 1),
        *x.unbind()[:2],
    ),
    "permutations": lambda x, y: (
        x.T.flatten() + y.flatten(),
        x[None].permute(2, 0, 1).flip(0, 2),
        y.diagonal(1),
    ),
    "joined": lambda x, y: (
        torch.cat([x, y[:, :2].float()], 1),
        torch.stack([x, y], -1).flatten(1),
        x.roll(2, 1),
    ),
    "repeated": lambda x, y: (x.repeat(2, 1, 2), y.repeat_interleave(2, 1), x[:, None].expand(-1, 3, -1) * 2),
    "padded": lambda x, y: (F.pad(x, (1, 2, 0, -1), value=1.5), y.roll(-3)),
    "pixels": lambda x, y: (F.pixel_shuffle(images(x, y), 2), F.pixel_unshuffle(images(x, y), 2)),
    "group_norm": lambda x, y: F.group_norm(images(x, y), 2, x.flatten()[:8], y.flatten()[:8]),
    "written_in_parts": written_in_parts,
    "copied_or_shared": copied_or_shared,
}
POINTWISE = {
    "arithmetic": lambda x, y: (x + 2 * y, torch.sub(x, y, alpha=3), 1 - x / 3, -x * y, x / (y.abs() + 1)),
    "fused_arithmetic": lambda x, y: (x.addcmul(x, y, value=2), x.addcdiv(x, y * y + 1), x.lerp(y, 0.3)),
    "powers": lambda x, y: tuple((x.abs() + 1) ** n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, y.tanh())),
    "roots": lambda x, y: (
        (x * x + 1).sqrt(),
        (y * y + 1).rsqrt(),
        (x.abs() + 1).reciprocal(),
        2 ** y.tanh(),
    ),
    "exponentials": lambda x, y: (
        x.exp(),
        x.exp2(),
        x.expm1(),
        y.sigmoid(),
        y.erf(),
        y.erfc(),
        x.logaddexp(y),
    ),
    "logarithms": lambda x, y: tuple(
        f(x.abs() + 0.5) for f in (torch.log, torch.log2, torch.log10, torch.log1p)
    ),
    "circular": lambda x, y: (x.sin(), x.cos(), y.tanh().tan(), x.atan(), x.atan2(y.abs() + 1)),
    "inverses": lambda x, y: tuple(f(x.tanh() / 2) for f in (torch.asin, torch.acos, torch.atanh)),
    "hyperbolic": lambda x, y: (x.sinh(), x.cosh(), y.asinh(), (y.abs() + 2).acosh()),
    "stairs": lambda x, y: (x.floor(), x.ceil(), x.trunc(), x.round(), x.frac(), y.sign(), y.sgn()),
    "remainders": lambda x, y: (x % 0.75, y.div(0.75, rounding_mode="floor")),
    "fmod": lambda x, y: (x.fmod(0.75), (x * 20).int().fmod((y * 3).int() | 1)),
    "extremes": lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.nan_to_num()),
    "clamps": lambda x, y: (x.clamp(-1, 0.5), x.clamp_min(0), x.clamp_max(1), x.clamp(min=y), F.relu6(4 * y)),
    "relus": lambda x, y: (x.relu(), F.leaky_relu(x, 0.25), F.threshold(y, 0.5, 2), F.prelu(x, y.amax(0))),
    "hard": lambda x, y: (
        F.hardtanh(x),
        F.hardsigmoid(2 * x),
        F.hardswish(y),
        F.hardshrink(y),
        F.softshrink(y),
    ),
    "elus": lambda x, y: (F.elu(x, 0.5), F.selu(x), F.celu(y, 2.0)),
    "gelus": lambda x, y: (F.gelu(x), F.gelu(y, approximate="tanh")),
    "swiglu": lambda x, y: F.silu(x) * y,
    "soft": lambda x, y: (F.softplus(x), F.softplus(x, 2, 1), F.mish(y), F.logsigmoid(y), F.softsign(y)),
    "tests": lambda x, y: (x == y, x != 0.5, (x < y) & (x >= 0), (x <= y) | ~(x > 0.1), (x > 0) ^ (y > 0)),
    "logic": lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
    "classes": lambda x, y: (x.isnan(), x.isinf(), x.isfinite(), y.isposinf(), y.isneginf()),
    "choices": lambda x, y: (torch.where(x > y, x, 0.25), y.masked_fill(x < 0, -2), x * (y > 0)),
    "constants": lambda x, y: (
        x * torch.ones_like(x) + torch.full((x.shape[-1],), 0.5, dtype=x.dtype) + x.new_zeros(()),
        y * torch.arange(1, 2 * y.shape[-1] + 1, 2) + torch.tensor(0.25),
    ),
    "views": lambda x, y: (
        x[None, :, None].expand(2, -1, 3, -1) * y.unsqueeze(1),
        x[None][0].view(1, *x.shape),
    ),
    "integers": integers,
    "in_place": in_place,
}
ROWS = {
    "sums": lambda x, y: (x.sum(-1), x.mean(0, keepdim=True), y.sum(), (x > y).sum(1), x.count_nonzero(1)),
    "moments": lambda x, y: (x.var(-1, correction=0), *torch.std_mean(y, 1, correction=0, keepdim=True)),
    "variances": lambda x, y: (x.std(), *torch.var_mean(y, 0)),
    "picks": lambda x, y: (x.amax(-1), x.amin(), *y.max(-1), *y.min(0, keepdim=True), x.max(), x.argmin()),
    "truths": lambda x, y: ((x > 1).any(-1), (y > -2).all(0), x.any()),
    "logsumexp": lambda x, y: (x.logsumexp(-1), y.logsumexp(0, keepdim=True)),
    "norms": lambda x, y: tuple(torch.linalg.vector_norm(x, n, -1) for n in (2, 1, 0, 3, math.inf)),
    "normalize": lambda x, y: (F.normalize(x), F.cosine_similarity(x, y), y / y.norm()),
    "softmax": lambda x, y: (x.softmax(-1), F.log_softmax(y, 0)),
    "causal_softmax": causal_softmax,
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[-1:], y.amax(0), y.amin(0)),
    "plain_layer_norm": lambda x, y: (F.layer_norm(x + y, x.shape[-1:]), F.layer_norm(x, x.shape, y)),
    "rms_norm": lambda x, y: F.rms_norm(x, x.shape[-1:], y.amax(0), 1e-5),
    "llama_norm": llama_norm,
    "batch_norm": batch_norm,
    "batch_statistics": lambda x, y: F.batch_norm(x, None, None, y.amax(0), training=True),
    "squeezed": lambda x, y: (x / (top := x.abs().amax(-1, keepdim=True) + 1), top.squeeze(-1)),
    "frozen_scale": frozen_scale,
    "distances": lambda x, y: (
        F.mse_loss(x, y),
        F.l1_loss(x, y, reduction="sum"),
    ),
    "huber": lambda x, y: (F.huber_loss(x, y, delta=0.5), F.smooth_l1_loss(x, y, reduction="none", beta=2.0)),
    "kl": lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "bce": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach().abs()),
    "bce_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), pos_weight=y.detach().abs().amax(0)
    ),
    "cross_entropy": lambda x, y: F.cross_entropy(x, classes(y, x.shape[1])),
    "weighted_cross_entropy": lambda x, y: F.cross_entropy(
        x, classes(y, x.shape[1]), y.detach().abs().amax(0)
    ),
    "soft_cross_entropy": lambda x, y: F.cross_entropy(x, y.softmax(-1), reduction="none"),
    "nll": lambda x, y: F.nll_loss(x, classes(y, x.shape[1]), reduction="none"),
}
FUNCTIONS = MOVES | POINTWISE | ROWS
