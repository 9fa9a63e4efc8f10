"""Deep references, with the same networks in NumPy's float32 and in PyTorch."""

from functools import partial

import numpy as np

import labkit as lk

HEADS = 4


def mlp(x, w, rounded=lk.rounded):
    for layer in range(len(w)):
        x = (np.maximum(rounded(x), 0) if layer else x) @ w[layer].T
    return x


def block(x, w, rounded=lk.rounded):
    """A transformer's, with the norms first."""

    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return rounded(centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5))

    normed, size = norm(x), x.shape[1] // HEADS
    q, k, v = (rounded(normed @ w[i].T).reshape(len(x), HEADS, size).swapaxes(0, 1) for i in range(3))
    scores = q @ k.swapaxes(1, 2) / size**0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = rounded(rounded(weights / weights.sum(-1, keepdims=True)) @ v).swapaxes(0, 1).reshape(x.shape)
    x = rounded(x + rounded(mixed @ w[3].T))
    return x + rounded(mlp(norm(x), w[4:], rounded))


def declare(network, matrices, width):
    return lk.declare(
        network.__name__,
        inputs=f"x[n, {width}] w[{matrices}, {width}, {width}]",
        outputs=f"y[n, {width}]",
        reference=lambda x, w: network(x, w),
        values={"w": lambda rng, shape: rng.standard_normal(shape) * (2 / width) ** 0.5},
    )


def in_numpy(network, x, w):
    rounding = partial(_through, x.dtype)
    return network(x.astype("f4"), w.astype("f4"), rounding).astype(x.dtype)


def _through(dtype, values):
    return values.astype(dtype).astype("f4")


def in_torch(network, x, w):
    from torch.nn import functional

    if network is mlp:
        for layer, weight in enumerate(w):
            x = functional.linear(x.relu() if layer else x, weight)
        return x
    normed, size = functional.layer_norm(x, x.shape[1:]), x.shape[1] // HEADS
    q, k, v = (functional.linear(normed, w[i]).view(1, len(x), HEADS, size).transpose(1, 2) for i in range(3))
    mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
    x = x + functional.linear(mixed, w[3])
    return x + in_torch(mlp, functional.layer_norm(x, x.shape[1:]), w[4:])
