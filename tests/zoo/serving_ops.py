"""The ops of serving and training stacks, whose inputs have structure. None has a tolerance of its own."""

from itertools import pairwise

import numpy as np

from tests.zoo.ops import declared


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@declared(
    "q[b, hk*g, d] k_cache[pages, page, hk, d] v_cache[pages, page, hk, d]"
    " table[b, blocks]:index(pages):int32 lengths[b]:index:int32",
    "o[b, hk*g, d]",
    sizes={"d": [64, 128], "page": [16, 32]},
    values={"lengths": lambda rng, shape, blocks, page: rng.integers(1, blocks * page + 1, shape)},
)
def paged_attention(q, k_cache, v_cache, table, lengths):
    o, (hk, d) = np.zeros_like(q), k_cache.shape[2:]
    for i, length in enumerate(lengths):
        k, v = (cache[table[i]].reshape(-1, hk, d)[:length] for cache in (k_cache, v_cache))
        scores = np.einsum("hgd,nhd->hgn", q[i].reshape(hk, -1, d), k) / np.sqrt(d)
        o[i] = np.einsum("hgn,nhd->hgd", _softmax(scores), v).reshape(-1, d)
    return o


@declared(
    "k[n, h, d] v[n, h, d] k_cache[pages, page, h, d] v_cache[pages, page, h, d]"
    " slots[n]:index(pages*page, unique=True, ignore=-1)",
    "",
    mutates="k_cache v_cache",
    sizes={"d": [64, 128], "page": [16, 32]},
)
def cache_write(k, v, k_cache, v_cache, slots):
    live = slots >= 0
    places = np.divmod(slots[live], k_cache.shape[1])
    k_cache[places], v_cache[places] = k[live], v[live]
    return k_cache, v_cache


@declared(
    "q[t, h, d] k[t, h, d] v[t, h, d] starts[b+1]:offsets(t):int32",
    "o[t, h, d]",
    sizes={"d": [64, 128]},
)
def varlen_attention(q, k, v, starts):
    o = np.zeros_like(q)
    for start, end in pairwise(starts):
        if end > start:
            scores = np.einsum("ihd,jhd->hij", q[start:end], k[start:end]) / np.sqrt(q.shape[-1])
            scores = np.where(np.tri(end - start, dtype=bool), scores, -np.inf)
            o[start:end] = np.einsum("hij,jhd->ihd", _softmax(scores), v[start:end])
    return o


@declared("logits[n, experts]", "weights[n, k]:float32 ids[n, k]:int32")
def moe_routing(logits, k=4):
    scores = _softmax(logits)
    ids = np.argsort(-scores, -1)[:, :k]
    weights = np.take_along_axis(scores, ids, -1)
    return weights / weights.sum(-1, keepdims=True), ids


@declared(
    "a[n, h, d] lse_a[n, h]:float32 b[n, h, d] lse_b[n, h]:float32",
    "o[n, h, d] lse[n, h]:float32",
)
def merge_states(a, lse_a, b, lse_b):
    top = np.maximum(lse_a, lse_b)
    top = np.where(top == -np.inf, 0, top)  # both states are empty
    x, y = np.exp(lse_a - top), np.exp(lse_b - top)
    total = np.where(x + y == 0, 1, x + y)
    return a * (x / total)[..., None] + b * (y / total)[..., None], top + np.log(x + y)


@declared("p[n] g[n] m[n] v[n]", "", mutates="p m v", values={"v": "nonnegative"})
def adamw(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, step=1):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    update = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return p * (1 - lr * weight_decay) - lr * update, m, v
