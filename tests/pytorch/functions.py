"""PyTorch functions that between them call every ATen rule, each with the shapes of its examples."""

import torch
import torch.nn.functional as F

X, IMAGE, VOLUME = (6, 40), (3, 4, 9, 10), (2, 4, 5, 6, 7)
HEADS = (2, 4, 9, 16)


class Integers(tuple):
    """The shape of an example of indices below `end`, which is its last member."""


def ids(*shape, end):
    return Integers((*shape, end))


def examples(shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def one(shape):
        if isinstance(shape, Integers):
            return torch.randint(shape[-1], shape[:-1], generator=generator)
        return torch.randn(shape, generator=generator).to(dtype)

    return [one(shape) for shape in shapes]


def in_place(x, y):
    z = x.clone()
    z[:, ::2] *= y[:, 1::2]
    z[z > 2] = -1
    z.unsqueeze_(0)
    z.mT.add_(1.5).relu_()
    return z


def row_by_row(x):
    out, state = torch.empty_like(x), torch.zeros_like(x[0])
    for i in range(len(x)):
        out[i] = state = 0.5 * state + x[i]
    return out


def with_out(x, y):
    return torch.mul(x, y, out=x.new_empty(0)).float()


def rope(x):
    angles = torch.outer(torch.arange(x.shape[-2]).float(), 1e4 ** -(torch.arange(0, 16, 2) / 16))
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(
        x.dtype
    )


def router(x):
    weights, experts = x.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts


def quantise(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


UNARY = {
    name: getattr(F, name, None) or getattr(torch, name)
    for name in (
        *(
            "relu",
            "relu6",
            "gelu",
            "silu",
            "mish",
            "elu",
            "selu",
            "celu",
            "leaky_relu",
            "softplus",
            "softsign",
        ),
        *(
            "hardtanh",
            "hardsigmoid",
            "hardswish",
            "logsigmoid",
            "tanhshrink",
            "softshrink",
            "hardshrink",
            "glu",
        ),
        *("sigmoid", "tanh", "exp", "exp2", "expm1", "erf", "erfc", "sin", "cos", "atan", "sinh", "asinh"),
        *("abs", "neg", "square", "reciprocal", "sign", "floor", "round", "frac", "nan_to_num"),
    )
}

# By name: the function, and then the shapes.
FUNCTIONS = {
    **{name: (function, X) for name, function in UNARY.items()},
    "gelu tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "logs": (lambda x: (x.abs().log(), x.abs().log1p(), x.abs().rsqrt(), x.abs() ** 1.5, 2**x, x**3), X),
    "numbers": (lambda x: (x + 0.1, 0.3 - x, x * 0.7, x / 1.3, 1.1 / x, torch.add(x, x, alpha=0.3)), X),
    "clamp": (
        lambda x: (x.clamp(-0.1, 0.7), x.clamp_min(0.3), F.threshold(x, 0.1, 7.3), F.hardtanh(x, -1, 1)),
        X,
    ),
    "binary": (lambda x, y: (x * y, x / y, x - y, x.maximum(y), x.atan2(y), x.logaddexp(y)), X, X),
    "ternary": (lambda x, y, z: (x.lerp(y, 0.3), x.addcmul(y, z, value=0.3), x.addcdiv(y, z)), X, X, X),
    "floor division": (lambda x: (torch.div(x, 0.75, rounding_mode="floor"), x % 0.75, x.fmod(0.75)), X),
    "choices": (lambda x, y: (torch.where((x > y) & ~(x > 1), x, 0.1), x.masked_fill(y < 0, -1e4)), X, X),
    "prelu": (F.prelu, IMAGE, (4,)),
    "logit": (lambda x: (x.sigmoid().logit(0.1), x.detach().aminmax(dim=1)[1] * x[:, 0]), X),
    "casts": (lambda x: (x.half(), x.double(), (x * 9).int(), x > 0), X),
    "in place": (in_place, X, X),
    "row by row": (row_by_row, X),
    "out": (with_out, X, X),
    "rope": (rope, HEADS),
    "quantise": (quantise, X),
    # Reductions and scans.
    "sums": (lambda x: (x.sum(), x.sum(0), x.mean((0, 2), True), x.sum(-1, dtype=torch.float32)), IMAGE),
    "spread": (lambda x: (x.var(-1), x.std(0, correction=0), *torch.var_mean(x, 1), *torch.std_mean(x)), X),
    "extremes": (lambda x: (x.amax(0), x.amin(), x.max(), *x.min(1), x.argmax(-1), x.argmin()), X),
    "vector norms": (
        lambda x: (x.norm(), x.norm(1, 0), x.norm(3, 1), x.norm(torch.inf, 1), F.normalize(x)),
        X,
    ),
    "logsumexp": (lambda x: x.logsumexp(-1), X),
    "logcumsumexp": (lambda x: x.logcumsumexp(-1), X),
    "softmax": (lambda x: (x.softmax(-1), x.softmax(0, torch.float32)), X),
    "log_softmax": (lambda x: x.log_softmax(-1), X),
    "scans": (lambda x: (x.cumsum(-1), x.cumprod(0), x.cummax(1)[0]), X),
    "prod": (lambda x: x.prod(0), X),
    "tests": (lambda x: ((x > 2).any(-1), (x < 2).all(0), (x > 0).sum(-1), x.count_nonzero()), X),
    "cosine": (F.cosine_similarity, X, X),
    # Norms.
    "layer_norm": (lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), X, X[1:], X[1:]),
    "rms_norm": (lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6), X, X[1:]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "instance_norm": (lambda x: F.instance_norm(x), IMAGE),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), IMAGE, (4,), (4,)),
    "batch_norm eval": (lambda x, m, v: F.batch_norm(x, m.detach(), v.detach().abs()), IMAGE, (4,), (4,)),
    # Losses.
    "cross_entropy": (lambda x, y: F.cross_entropy(x, y), X, ids(6, end=40)),
    "cross_entropy by row": (lambda x, y: F.cross_entropy(x, y, reduction="none"), X, ids(6, end=40)),
    "smoothed": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), X, ids(6, end=40)),
    "weighted": (lambda x, y, w: F.cross_entropy(x, y, w.detach().abs()), IMAGE, ids(3, 9, 10, end=4), (4,)),
    "mse": (lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum")), X, X),
    "huber": (lambda x, y: (F.huber_loss(x, y, delta=0.5), F.smooth_l1_loss(x, y, reduction="none")), X, X),
    "kl": (lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"), X, X),
    "bce": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()), X, X),
    "bce with logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()), X, X),
    "distance": (lambda x, y: (F.pairwise_distance(x, y), F.smooth_l1_loss(x, y, beta=0.3)), X, X),
    "triplet": (lambda a, b, c: F.triplet_margin_loss(a, b, c), X, X, X),
    # Products.
    "linear": (F.linear, X, (7, 40), (7,)),
    "matmul": (lambda a, b, v: (a @ b, a @ v, v @ v, torch.outer(v, v)), (2, *X), (2, 40, 5), (40,)),
    "einsum": (lambda a, b: torch.einsum("bchw,wk->bkch", a, b), IMAGE, (10, 7)),
    "baddbmm": (lambda c, a: torch.baddbmm(c, a, a.mT, beta=0.5, alpha=2), (2, 6, 6), (2, *X)),
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=2, dilation=2), (3, 4, 30), (5, 4, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=2), IMAGE, (6, 2, 3, 3), (6,)),
    "conv_transpose3d": (lambda x, w: F.conv_transpose3d(x, w, stride=2), VOLUME, (4, 2, 3, 3, 3)),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        HEADS,
        HEADS,
        HEADS,
    ),
    "grouped attention": (
        lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask > -1, enable_gqa=True),
        *(HEADS, (2, 2, 11, 16), (9, 11)),
    ),
    # Pooling and padding.
    "max_pool": (
        lambda x: (F.max_pool2d(x, 2), F.max_pool1d(x[0], 3, 2), F.adaptive_max_pool2d(x, 2)),
        IMAGE,
    ),
    "max_pool3d": (lambda x: F.max_pool3d(x * 2, 2, ceil_mode=True), VOLUME),
    "avg_pool": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 4), F.avg_pool1d(x[0], 2)),
        IMAGE,
    ),
    "pads": (
        lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular", "constant")],
        IMAGE,
    ),
    "pad with a value": (lambda x: F.pad(x, (-1, 3), value=0.3), X),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "patches": (lambda x: (F.unfold(x, 3), x.unfold(3, 4, 2) * 2, F.pixel_shuffle(x, 2)), IMAGE),
    # Moves, indexing and scatter.
    "moves": (lambda x: (x.flip(0), x.roll(3, 1), x.repeat(2, 1), x.tril(), x.t().reshape(-1), x.diag()), X),
    "blocks": (lambda x: (torch.block_diag(x, x), x.rot90(), *x.unsafe_chunk(2, 1)), X),
    "joins": (lambda x, y: (torch.stack([x, y], 1), torch.cat(x.split(7, 1)[::-1], 1), x.diff()), X, X),
    "embedding": (lambda table, at: F.embedding(at, table, padding_idx=1), X, ids(3, 5, end=6)),
    "index": (lambda x, at: (x[at], x[:, at], x.index_select(0, at), F.one_hot(at, 6)), X, ids(9, end=6)),
    "gather": (lambda x, at: x.gather(1, at), X, ids(6, 3, end=40)),
    "masked select": (lambda x: x[x > 0], X),
    "index_add": (lambda x, at, y: x.index_add(0, at, y, alpha=2), X, ids(9, end=6), (9, 40)),
    "scatter_add": (lambda x, at, y: x.scatter_add(1, at, y), X, ids(6, 50, end=40), (6, 50)),
    "scatter_reduce": (
        lambda x, at, y: [x.scatter_reduce(1, at, y, how, include_self=False) for how in ("amax", "mean")],
        *(X, ids(6, 50, end=40), (6, 50)),
    ),
    "scatter": (lambda x, at: (x.scatter(1, at, 0.3), x.index_fill(1, at[0], 2)), X, ids(6, 3, end=40)),
    "bincount": (lambda x, at: x[:, 0] * at.bincount(minlength=len(x)), X, ids(9, end=6)),
    # Sorting.
    "sort": (lambda x: (*x.sort(descending=True), x.argsort(dim=0, stable=True)), X),
    "topk": (lambda x: (*x.topk(3), *x.kthvalue(2), x.median(-1)[0]), X),
    "router": (router, X),
}
