"""What a gradient must be, from finite differences and from PyTorch. Neither runs any of labkit's code.

A function here takes a library first, which is labkit or one of the two below, and then its arrays.
"""

import inspect
import math
from functools import partial
from types import SimpleNamespace

import numpy as np

import labkit as lk

ALIKE = "add subtract multiply divide negative abs maximum minimum sqrt exp log log1p tanh sin cos where"


def _log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _rms_norm(x, weight, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _cross_entropy(logits, target, ignore_index=-100):
    is_target = np.arange(logits.shape[-1]) == target[..., None]
    return np.where(target == ignore_index, 0, -np.where(is_target, _log_softmax(logits), 0).sum(-1))


def _gelu(x, approximate="none"):
    inner = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (1 + (inner if approximate == "tanh" else NUMPY.erf(x / math.sqrt(2)))) / 2


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in f"{ALIKE} power sum mean max min astype full_like".split()},
    clip=np.clip,
    round=np.round,
    rsqrt=lambda x: 1 / np.sqrt(x),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    silu=lambda x: x / (1 + np.exp(-x)),
    gelu=_gelu,
    erf=np.vectorize(math.erf, otypes=[float]),
    masked_fill=lambda x, mask, value: np.where(mask, value, x),
    one_hot=lambda at, depth, on_value, off_value, dtype: np.where(np.eye(depth)[at], on_value, off_value),
    softmax=lambda x, axis=-1: np.exp(_log_softmax(x, axis)),
    log_softmax=_log_softmax,
    rms_norm=_rms_norm,
    layer_norm=lambda x, weight, bias, eps=1e-5: _rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias,
    cross_entropy=_cross_entropy,
)


def pytorch_library(torch):
    functional = torch.nn.functional

    def reduction(function):
        return lambda x, axis=None, keepdims=False: function(x, () if axis is None else axis, keepdims)

    def one_hot(at, depth, on_value, off_value, dtype):
        return torch.where(functional.one_hot(at, depth).bool(), on_value, off_value)

    return SimpleNamespace(
        **{name: getattr(torch, name) for name in f"{ALIKE} rsqrt sigmoid erf masked_fill".split()},
        power=torch.pow,
        clip=torch.clamp,
        round=torch.round,
        silu=functional.silu,
        gelu=functional.gelu,
        sum=reduction(torch.sum),
        mean=reduction(torch.mean),
        max=reduction(torch.amax),
        min=reduction(torch.amin),
        astype=lambda x, dtype: x.to(getattr(torch, dtype)),
        full_like=lambda x, value: value.expand(x.shape),
        one_hot=one_hot,
        softmax=lambda x, axis=-1: torch.softmax(x, axis),
        log_softmax=lambda x, axis=-1: torch.log_softmax(x, axis),
        rms_norm=lambda x, weight, eps=1e-5: functional.rms_norm(x, weight.shape, weight, eps),
        layer_norm=lambda x, weight, bias, eps=1e-5: functional.layer_norm(x, bias.shape, weight, bias, eps),
        cross_entropy=partial(functional.cross_entropy, reduction="none"),
    )


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def fused(function, count):
    """An op of `count` inputs."""

    def chain(*inputs):
        return function(lk, *inputs)

    names = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(count)]
    chain.__signature__ = inspect.Signature(names)
    return lk.fuse(chain)


@np.errstate(all="ignore")
def differences(function, cotangents, inputs, step=1e-6):
    """For each float input, central differences of the sum of the results times their cotangents."""

    def total(position, index, shift):
        moved = [np.array(x) for x in inputs]
        moved[position][index] += shift
        pairs = zip(as_tuple(function(NUMPY, *moved)), cotangents, strict=True)
        return sum(np.where(dy == 0, 0, y * dy).sum() for y, dy in pairs)  # a masked result may be -inf

    gradients = []
    for position, x in enumerate(inputs):
        if x.dtype.kind == "f":
            changes = [total(position, at, step) - total(position, at, -step) for at in np.ndindex(x.shape)]
            gradients.append(np.reshape(changes, x.shape) / (2 * step))
    return gradients


def autograd(torch, function, cotangents, inputs):
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    results = as_tuple(function(pytorch_library(torch), *tensors))
    total = sum((y * torch.tensor(dy)).sum() for y, dy in zip(results, cotangents, strict=True))
    variables = [x for x in tensors if x.requires_grad]
    return [x.numpy() for x in torch.autograd.grad(total, variables, materialize_grads=True)]


# Each stays finite for any argument.
_UNARY = [
    lambda m, x: -m.abs(x),
    lambda m, x: m.exp(m.tanh(x)),
    lambda m, x: m.log(1 + x * x),
    lambda m, x: m.log1p(m.sigmoid(x)),
    lambda m, x: m.sqrt(x**2 + 1),
    lambda m, x: m.rsqrt(2 + m.erf(x)),
    lambda m, x: 1.5 - x / 3,
    lambda m, x: x[..., None] if x.ndim < 3 else x,
]
_BINARY = [
    lambda m, x, y: x + y,
    lambda m, x, y: x - y,
    lambda m, x, y: x * y,
    lambda m, x, y: x / (1 + y * y),
    lambda m, x, y: (1 + m.sigmoid(x)) ** m.tanh(y),
    lambda m, x, y: m.maximum(x, y),
    lambda m, x, y: m.minimum(x, y),
    lambda m, x, y: m.where(x > 0.123, x, y),
]


def _random_step(rng, values):
    """A function of a library and the values so far. It favours the latest of them."""
    first = max(rng.integers(len(values), size=2))
    second, x = rng.integers(len(values)), values[first]
    kind = rng.choice(["unary", "binary", "binary", *(["reduction", "softmax", "norm"] if x.ndim else [])])
    if kind == "unary":
        unary = rng.choice(_UNARY)
        return lambda m, values: unary(m, values[first])
    if kind == "binary":
        binary = rng.choice(_BINARY)
        return lambda m, values: binary(m, values[first], values[second])
    axes = tuple(rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist())
    if kind == "softmax":
        name = rng.choice(["softmax", "log_softmax"])
        return lambda m, values: getattr(m, name)(values[first], axes[0] - x.ndim)
    weights = [i for i, each in enumerate(values) if each.shape == x.shape[-1:]]
    if kind == "norm" and weights:
        name, count = [("rms_norm", 1), ("layer_norm", 2)][rng.integers(2)]
        picked = [first, *rng.choice(weights, count)]
        return lambda m, values: getattr(m, name)(*(values[i] for i in picked), eps=0.1)
    name, keepdims = rng.choice(["sum", "mean", "max", "min"]), bool(rng.integers(2))
    axis = [axes, axes[0], None][rng.integers(3)]
    return lambda m, values: getattr(m, name)(values[first], axis, keepdims=keepdims)


def random_chain(seed):
    """A function with broadcasts and reductions, its cotangents and its inputs."""
    rng = np.random.default_rng(seed)
    whole = rng.choice([1, 2, 3, 3, 4, 5], rng.integers(1, 4))
    parts = [np.where(rng.random(len(whole)) < 0.3, 1, whole)[rng.integers(len(whole) + 1) :] for _ in "ab"]
    inputs = [rng.normal(size=tuple(shape)) for shape in (whole, *parts[: rng.integers(3)])]
    values, steps, length = list(inputs), [], rng.integers(3, 9)
    while len(steps) < length:
        step = _random_step(rng, values)
        try:
            values.append(np.asarray(step(NUMPY, values)))
        except ValueError:  # its operands do not broadcast
            continue
        steps.append(step)
    kept = [-1, *rng.integers(len(values), size=rng.integers(3))]

    def function(m, *inputs):
        values = list(inputs)
        for step in steps:
            values.append(step(m, values))
        return tuple(values[i] for i in kept)

    return function, [rng.normal(size=values[i].shape) for i in kept], inputs
