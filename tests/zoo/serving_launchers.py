"""How each kernel of the serving ops is launched."""

from labkit.layout import ceil_div
from tests.zoo import serving_ops as ops
from tests.zoo.launchers import launcher


@launcher(ops.paged_attention)
def paged_attention(launch, fault, q, k_cache, v_cache, table, lengths, *, out):
    (b, hq, d), (page, hk) = q.shape, k_cache.shape[1:3]
    arrays = q, k_cache, v_cache, table, lengths, out
    launch(ceil_div(b * hq, 32), 32, *arrays, b, hq, hk, d, page, table.shape[1])


@launcher(ops.cache_write)
def cache_write(launch, fault, k, v, k_cache, v_cache, slots):
    launch(len(k), 32, k, v, k_cache, v_cache, slots, k.shape[1] * k.shape[2], k_cache.shape[1])


@launcher(ops.varlen_attention)
def varlen_attention(launch, fault, q, k, v, starts, *, out):
    launch(ceil_div(q.shape[0] * q.shape[1], 32), 32, q, k, v, starts, out, *q.shape)


@launcher(ops.moe_routing)
def moe_routing(launch, fault, logits, k=4, *, out):
    launch(ceil_div(len(logits), 32), 32, logits, *out, *logits.shape, k)


@launcher(ops.merge_states)
def merge_states(launch, fault, a, lse_a, b, lse_b, *, out):
    launch(ceil_div(lse_a.size, 32), 32, a, lse_a, b, lse_b, *out, lse_a.size, a.shape[-1])


@launcher(ops.adamw)
def adamw(launch, fault, p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, step=1):
    launch(ceil_div(len(p), 256), 256, p, g, m, v, len(p), lr, beta1, beta2, eps, weight_decay, step)
