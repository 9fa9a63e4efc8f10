"""What from_torch finds of a function or a module, and what it refuses."""

import functools
import pickle

import pytest

import labkit as lk
from labkit.spec.signature import spelled_operand

torch = pytest.importorskip("torch")
F, nn, randn = torch.nn.functional, torch.nn, torch.randn


def inputs_of(op):
    return " ".join(map(spelled_operand, op.definition.signature.inputs))


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*values):
    return torch.tensor(values)


def hadamard(x):
    for _ in range(x.shape[-1].bit_length() - 1):
        a, b = x.view(len(x), -1, 2).unbind(-1)
        x = torch.cat([a + b, a - b], -1)
    assert x.shape[-1].bit_count() == 1
    return x


def write_cache(cache, slots, rows):
    cache.view(-1, cache.shape[-1])[slots] = rows


def segment_sums(x, starts):
    return torch.stack(
        [x[a:b].sum(0) for a, b in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)]
    )


def mean_to_length(x, lengths):
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)


def paged_sums(q, cache, table, lengths):
    return torch.stack([x * cache[table[i]].flatten(0, 1)[: lengths[i]].sum(0) for i, x in enumerate(q)])


def rotate_heads(positions, query, table):
    return query.view(len(positions), -1, 8) * table[positions][:, None]


def write_unless_padding(cache, slots, rows):
    cache[slots[slots >= 0]] = rows[slots >= 0]


DECLARATIONS = {
    "pages": (
        paged_sums,
        [randn(3, 9), randn(20, 4, 9), torch.arange(15).view(3, 5), ints(7, 2, 11)],
        "q[n, d] cache[m, k, d] table[n, p]:index(m):int64 lengths[n]:index(k*p+1):int64",
    ),
    "tokens that a view would regroup": (
        rotate_heads,
        [ints(3, 1, 9, 2), randn(4, 32), randn(50, 8)],
        "positions[n]:index(k):int64 query[n, m] table[k, 8]",
    ),
    "padding that the reference skips": (
        write_unless_padding,
        [randn(20, 9), ints(5, 2, 11), randn(3, 9)],
        "cache[n, d] slots[m]:index(n, ignore=-1, unique=True):int64 rows[m, d]",
    ),
    "padding in the example": (
        write_cache,
        [randn(7, 4, 9), ints(5, -1, -1), randn(3, 9)],
        "cache[n, m, d] slots[k]:index(n*m, ignore=-1, unique=True):int64 rows[k, d]",
    ),
    "lengths that stop short in the example": (
        mean_to_length,
        [randn(3, 9), ints(4, 2, 5)],
        "x[n, d] lengths[n]:index(d+1):int64",
    ),
    "a square product has three sizes": (torch.matmul, [randn(8, 8), randn(8, 8)], "x0[n, d] x1[d, m]"),
    "huge examples take no memory": (lambda a, b: a @ b, [meta(1 << 20, 1 << 20)] * 2, "a[n, d] b[d, m]"),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        [randn(2, 3, 9, 8)] * 3,
        "q[n, m, p, d] k[n, m, p, d] v[n, m, p, d]",
    ),
    "grouped-query attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        [randn(2, 32, 9, 16), randn(2, 8, 9, 16), randn(2, 8, 9, 16)],
        "q[n, m*p, r, d] k[n, m, r, d] v[n, m, r, d]",
    ),
    "cross-attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        [randn(2, 3, 9, 8), randn(2, 3, 10, 8), randn(2, 3, 10, 8)],
        "q[n, m, p, d] k[n, m, r, d] v[n, m, r, d]",
    ),
    "two sizes of one result": (lambda a, b: a @ b.T, [randn(6, 8)] * 2, "a[n, d] b[m, d]"),
    "a batch of one": (lambda x, y: x + y, [randn(1, 9), randn(1, 9)], "x[n, d] y[n, d]"),
    "a broadcast axis": (lambda x, y: x * y, [randn(7, 9), randn(7, 1)], "x[n, d] y[n, 1]"),
    "a 0-d input": (lambda x, s: x * s, [randn(7), torch.tensor(2.0)], "x[n] s[]"),
    "a fixed size": (lambda x: F.layer_norm(x, (48,)), [randn(48, 48)], "x[n, 48]"),
    "a fixed size that a small one could pass for": (hadamard, [randn(3, 64)], "x[n, 64]"),
    "halves": (lambda x, w: x.chunk(2, -1)[0] * w, [randn(3, 64), randn(32)], "x[n, 2*d] w[d]"),
    "groups": (
        lambda x, s: x * s.repeat_interleave(128, 1),
        [randn(3, 512), randn(3, 4)],
        "x[n, 128*d] s[n, d]",
    ),
    "blocks of a matrix that is too large to try": (
        lambda x, s: x.view(len(s), 32, -1, 32) * s[:, None, :, None],
        [meta(32 * 7000, 32 * 3000), meta(7000, 3000)],
        "x[32*n, 32*d] s[n, d]",
    ),
    "one more": (lambda x, y: x.diff() + y, [randn(10), randn(9)], "x[n+1] y[n]"),
    "a longer table": (lambda x, t: x + t[: len(x)], [randn(9, 7), randn(99, 7)], "x[n, d] t[n+m, d]"),
    "many inputs of one shape": (
        lambda *xs: sum(xs),
        [randn(8, 8)] * 5,
        " ".join(f"x{i}[n, d]" for i in range(5)),
    ),
    "a convolution's window": (F.conv1d, [randn(2, 3, 30), randn(4, 3, 11)], "x0[n, m, d] x1[k, m, 11]"),
    "a dtype of its own": (lambda x, w: x * w, [randn(3, 5).half(), randn(5)], "x[n, d] w[d]:float32"),
    "a mask": (lambda x, m: x * m, [randn(3, 5), randn(3, 5) > 0], "x[n, d] m[n, d]:mask"),
    "classes": (
        lambda x, y: F.cross_entropy(x, y),
        [meta(64, 64), meta(64, dtype=torch.int64)],
        "x[n, d] y[n]:index(d, ignore=-100):int64",
    ),
    "slots": (
        write_cache,
        [randn(7, 4, 9), ints(5, 2, 11), randn(3, 9)],
        "cache[n, m, d] slots[k]:index(n*m, unique=True):int64 rows[k, d]",
    ),
    "offsets": (segment_sums, [randn(9, 5), ints(0, 4, 4, 9)], "x[n, d] starts[m]:offsets(n):int64"),
    "lengths": (mean_to_length, [randn(3, 9), ints(9, 2, 5)], "x[n, d] lengths[n]:index(d+1):int64"),
    "integers that index nothing": (lambda x, k: x * k, [randn(3), ints(-9, 2, 5)], "x[n] k[n]:int64"),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_the_declaration_follows_from_what_the_reference_takes(name):
    reference, examples, wanted = DECLARATIONS[name]
    op = lk.from_torch(reference, *examples)
    assert inputs_of(op) == wanted
    assert wanted in str(op)


@pytest.mark.parametrize(
    ("reference", "example", "limits"),
    [
        (lambda x: x.view(-1, 32).amax(-1), randn(64, 64), {"d": (32, 32)}),
        (lambda x: x.view(-1, 128).amax(-1), meta(2048, 7168), {"d": (128, 128)}),
        (
            lambda x: x.view(len(x) // 128, 128, -1, 128).amax((1, 3)),
            meta(28672, 7168),
            {"n": (128, 128), "d": (128, 128)},
        ),
        (lambda x: F.instance_norm(x), randn(2, 3, 8, 9), {"d": (2, 1)}),
        (lambda x: x.topk(20)[0], randn(5, 40), {"d": (20, 1)}),
        (lambda x: F.max_pool1d(F.max_pool1d(x, 3), 3), randn(5, 40), {"d": (9, 1)}),
    ],
)
def test_sizes_start_where_the_reference_does(reference, example, limits):
    found = lk.from_torch(reference, example).contract({}).limits
    assert {name: (sizes.start, sizes.step) for name, sizes in found.items()} == limits


def test_a_table_of_positions_limits_the_length():
    table = randn(50, 8)
    op = lk.from_torch(lambda x: x + table[: len(x)], randn(9, 8))
    assert op.contract({}).limits == {"n": range(1, 51)}


def test_inputs_overrides_some_and_names_the_others():
    op = lk.from_torch(torch.matmul, randn(8, 8), randn(8, 8), inputs="x0[s, s]")
    assert inputs_of(op) == "x0[s, s] x1[s, n]"
    op = lk.from_torch(
        lambda x, w: x * w, randn(2, 3, 8), randn(8), inputs="x[..., width]", sizes={"width": [8]}
    )
    assert inputs_of(op) == "x[..., width] w[width]"
    assert lk.check(op, lambda x, w: w * x, cases=[lk.Case("float32[2x2x2x8]; float32[8]")], backend="host")


@pytest.mark.parametrize(
    ("reference", "constrained"),
    [
        (lambda x, y: x.log() + y, {}),
        (lambda x, y: (x.log() * y).sum(), {"x": "positive"}),
        (lambda x, y: F.binary_cross_entropy(x, y.sigmoid()), {"x": "between_0_and_1"}),
    ],
)
def test_values_are_narrowed_only_where_nothing_would_be_left_to_compare(reference, constrained):
    operands = lk.from_torch(reference, torch.rand(4, 9), torch.rand(4, 9)).definition.signature.inputs
    assert {x.name: getattr(x.values, "__name__", x.values) for x in operands if x.values} == constrained


def test_the_examples_are_left_as_they_were():
    x, norm = torch.ones(4, 3), nn.BatchNorm1d(3)
    op = lk.from_torch(lambda x: x.clamp_(max=5), x)
    assert [each.name for each in op.definition.outputs if each.mutated] == ["x"]
    before = {name: each.clone() for name, each in norm.state_dict().items()}
    op = lk.from_torch(norm, randn(4, 3))
    assert [each.name for each in op.definition.outputs if each.mutated] == ["running_mean", "running_var"]
    assert lk.check(op, norm, cases=[lk.Case("float32[9x3]" + "; float32[3]" * 4)], backend="host")
    assert all(torch.equal(each, before[name]) for name, each in norm.state_dict().items())


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = None
        self.register_buffer("mask", torch.ones(4, 4).tril())

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return x @ self.mask + self.table


def test_no_stand_in_stays_behind():
    module = Caching()
    lk.from_torch(module, randn(3, 4))
    assert module.table is None
    table = functools.cache(lambda n: torch.arange(n) / 2)
    lk.from_torch(lambda x: x + table(4), randn(4))
    assert (torch.ones(4) + table(4)).tolist() == [1, 1.5, 2, 2.5]


def test_a_modules_weights_follow_its_inputs_and_keep_their_shapes():
    op = lk.from_torch(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).eval(), randn(6, 6))
    assert inputs_of(op).split("] ")[:3] == ["input[n, 6", "layer0_weight[5, 6", "layer0_bias[5"]
    assert op.definition.signature.inputs[-1][::6] == ("layer1_running_var", "positive")
    assert str(pickle.loads(pickle.dumps(op))) == str(op)


def test_weights_that_no_case_could_draw_vary():
    op = lk.from_torch(nn.Linear(8192, 4096, device="meta"), meta(16, 8192))
    assert inputs_of(op) == "input[n, d] weight[m, d] bias[m]"


def test_parameters_that_an_op_cannot_have_are_passed_over():
    op = lk.from_torch(lambda x, out=None, scale=2.0: x * scale, randn(3))
    assert lk.check(op, lambda x: x * 2, cases=[lk.Case("float32[9]")], backend="host")
    assert "size_average" not in str(lk.from_torch(F.mse_loss, randn(3), randn(3)))


def test_it_works_in_inference_mode():
    with torch.inference_mode():
        op = lk.from_torch(lambda x: x.mul_(2).to(torch.float16).softmax(-1), randn(3, 5))
    assert [x.name for x in op.definition.outputs] == ["out", "x"]


LSTM = nn.LSTM(4, 4)


def drop(x):
    return F.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("reference", "examples", "error", "cause"),
    [
        (lambda x: torch.linalg.inv(x + torch.eye(len(x))), [randn(4, 4)], lk.TraceError, "aten.linalg_inv"),
        (lambda x: x + torch.randn_like(x), [randn(4)], lk.TraceError, "random.*aten.randn_like"),
        (lambda x: LSTM(x)[0], [randn(3, 2, 4)], lk.TraceError, "rnn"),
        (drop, [randn(4)], lk.TraceError, "random"),
        (nn.Sequential(nn.Dropout(0.1)), [randn(4)], lk.TraceError, r"training mode.*eval\(\)"),
        (lambda x: x / x.sum().item(), [randn(4)], lk.TraceError, r"item\(\)"),
        (lambda x: torch.from_numpy(x.numpy()), [randn(4)], lk.TraceError, "NumPy"),
        (lambda x: {"y": x}, [randn(4)], TypeError, "tuple of tensors.*dict"),
        (lambda x: None, [randn(4)], TypeError, "returns no tensor"),
        (lambda x, y: x + y, [randn(4)], TypeError, "also takes y"),
        (lambda x, y: x @ y, [randn(3, 4), randn(5, 6)], RuntimeError, "3x4 and 5x6"),
        (torch.cat, [[randn(4), randn(4)]], TypeError, "list of tensors"),
        (torch.neg, [randn(4).numpy()], TypeError, "must be tensors"),
        (torch.neg, [randn(0)], TypeError, "empty"),
        (torch.neg, [], TypeError, "needs a tensor"),
        (nn.ReLU, [randn(4)], TypeError, "instance"),
    ],
)
def test_bad_input_is_refused_with_its_cause(reference, examples, error, cause):
    with pytest.raises(error, match=cause):
        lk.from_torch(reference, *examples)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"inputs": "y[n]"}, ValueError, "'y'"),
        ({"inputs": "x[n, d]"}, ValueError, "dimensions n, d"),
        ({"inputs": "x[n]:float16"}, TypeError, "example is float32"),
        ({"params": {"x": 1}}, TypeError, "both as an example"),
        ({"sizes": {"width": [4]}}, ValueError, "'width'"),
        ({"mutates": "x"}, ValueError, "mutates"),
        ({"tolerance": 1}, TypeError, "tolerance"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        lk.from_torch(lambda x: x * 2, randn(4), **options)


def test_an_op_with_no_rule_can_be_checked_by_a_number():
    def inverse(x):
        return torch.linalg.inv(x * 0.01 + torch.eye(len(x)))

    op, cases = lk.from_torch(inverse, randn(4, 4), ulp=4, atol=1e-6), [lk.Case("float32[5x5]")]
    assert lk.check(op, inverse, cases=cases, backend="host")
    assert lk.check(op, lambda x: inverse(x.t()), cases=cases, backend="host").failures
