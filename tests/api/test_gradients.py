"""`grad`, against finite differences and PyTorch's autograd. Derivatives share kernels, to compile less."""

import pickle
from functools import cache
from itertools import islice

import numpy as np
import pytest

import labkit as lk
from labkit.api.gradient import gradient_of
from labkit.layout import layout_of
from labkit.ops import BUILTINS
from tests.derivatives import NUMPY, as_tuple, autograd, differences, fused, random_chain
from tests.numpy_rules import BF16, COMPARISONS, ON_BITS
from tests.strategies import GPU_FACTOR, MORE

RNG = np.random.default_rng(0)
# With zeros of both signs, ties between X and Y, and two that tie for the extremes of a row.
X = np.array([[0.0, 1.5, -0.7, 1.5], [-0.0, -2.0, -2.0, 0.3], [0.4, 0.9, -1.1, 2.2]])
Y = np.array([[0.0, 1.5, 0.6, -1.2], [0.8, -2.0, 1.0, 0.2], [-0.5, 2.0, -1.1, 1.3]])
POSITIVE = np.abs(Y) + 0.25
MASK = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]], bool)
MASKED = np.where(MASK, -np.inf, X)
WEIGHT, BIAS, ONE = np.array([0.5, -1.0, 0.0, 2.0]), RNG.normal(size=4), np.array(0.75)
CUBE = RNG.normal(size=(2, 3, 4))


def builtin(name, *inputs, **params):
    return name, lambda m, *arrays: getattr(m, name)(*arrays, **params), inputs


def one_hot(m, indices, on, off):
    return m.one_hot(indices, 4, on_value=on, off_value=off, dtype="float64")


# A name, a function and its inputs. Each group is one op.
GROUPS = {
    "elementwise": [
        *(builtin(name, X, Y) for name in ("add", "subtract", "multiply", "maximum", "minimum")),
        *(builtin(name, X) for name in ("negative", "abs", "exp", "tanh", "sigmoid", "erf")),
        *(builtin(name, POSITIVE) for name in ("sqrt", "rsqrt", "log", "log1p")),
        builtin("divide", X, POSITIVE),
        builtin("power", POSITIVE, X),
        builtin("where", MASK, X, Y),
        ("astype", lambda m, x: m.astype(x, "float64"), (X,)),
        ("powers of 0", lambda m, x: x**0 + x**1 + x**2 + x**3, (X,)),
        ("powers of a number", lambda m, y: 2**y + 0.0**y, (POSITIVE,)),
        ("an integer operand", lambda m, x, mask: x * m.astype(mask, "int8"), (X, MASK)),
    ],
    "layers": [
        *(builtin(name, X) for name in ("silu", "gelu", "sin", "cos")),
        builtin("gelu", X, approximate="tanh"),
        builtin("round", Y + 0.05),
        builtin("clip", X, Y - 0.35, POSITIVE),
        builtin("clip", X, min=None, max=1),
    ],
    "rows": [
        *(builtin(name, X, axis=-1) for name in ("sum", "mean", "max")),
        builtin("min", X, axis=1, keepdims=True),
        builtin("softmax", MASKED),
        ("log_softmax", lambda m, x, mask: m.masked_fill(m.log_softmax(x), mask, 0), (MASKED, MASK)),
        builtin("rms_norm", X, WEIGHT),
        builtin("layer_norm", X, WEIGHT, BIAS, eps=0.1),
        builtin("cross_entropy", MASKED, np.array([0, -100, 3])),
        builtin("cross_entropy", X, np.array([1, 2, 1]), ignore_index=1),
    ],
    "fills": [
        builtin("masked_fill", X, MASK, ONE),
        builtin("full_like", X, ONE),
        ("one_hot", one_hot, (np.array([0, 3, 3]), ONE, ONE)),
    ],
    "axes": [
        builtin("mean", CUBE, axis=(0, 2)),
        builtin("max", CUBE, axis=(2, 0), keepdims=True),
        builtin("multiply", CUBE, X[:, :1].copy()),
    ],
}


def on(backend, op, *args, **keywords):
    """The op's results for host arrays, as host arrays."""

    def uploaded(x):
        if isinstance(x, tuple):
            return tuple(map(uploaded, x))
        return backend.upload(x) if isinstance(x, np.ndarray) else x

    results = op(*uploaded(args), **keywords)
    return tuple(map(backend.download, results)) if isinstance(results, tuple) else backend.download(results)


def gradients(backend, function, cotangents, inputs):
    given = tuple(cotangents) if len(cotangents) > 1 else cotangents[0]
    return as_tuple(on(backend, lk.grad(fused(function, len(inputs))), given, *inputs))


def assert_agree(found, wanted, tolerance=1e-12, label=""):
    for x, y in zip(found, wanted, strict=True):
        scale = max(1, np.abs(y[np.isfinite(y)]).max(initial=0))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=label, strict=True)


@pytest.fixture(params=["differences", "pytorch"])
def judge(request):
    """A function that gives the right gradients, and how near it comes."""
    if request.param == "differences":
        return differences, 1e-6
    torch = pytest.importorskip("torch")
    return lambda *args: autograd(torch, *args), 1e-11


@cache
def group_gradients(backend, group):
    members, rng = GROUPS[group], np.random.default_rng(1)

    def together(m, *inputs):
        rest = iter(inputs)
        return tuple(function(m, *islice(rest, len(own))) for _, function, own in members)

    inputs = [x for _, _, own in members for x in own]
    cotangents = [rng.normal(size=y.shape) for y in together(NUMPY, *inputs)]
    return cotangents, gradients(backend, together, cotangents, inputs)


@pytest.mark.parametrize("group", GROUPS)
def test_the_builtins(backend, judge, group):
    right, tolerance = judge
    cotangents, found = group_gradients(backend, group)
    rest = iter(found)
    for (name, function, inputs), cotangent in zip(GROUPS[group], cotangents, strict=True):
        wanted = right(function, [cotangent], inputs)
        assert_agree(islice(rest, len(wanted)), wanted, tolerance, name)


def test_every_builtin_that_gives_floats_is_tried():
    tried = {name for members in GROUPS.values() for name, _, _ in members}
    others = "logical_and logical_or logical_not isnan isfinite argmax argmin any all"
    assert BUILTINS.keys() - tried == {*COMPARISONS, *ON_BITS, *others.split()}


def test_where_differences_say_nothing_it_follows_pytorch(backend):
    torch = pytest.importorskip("torch")
    x = np.array([[0.0, 0.0, 0.0, -1.0], [0.0, 2.0, 2.0, 2.0], [-0.0, -3.0, 1.0, 0.0]])
    y = np.array([[0.0, 0.5, 2.0, 2.0], [-1.0, 0.0, 1.0, -1.0], [1.0, 3.0, 0.0, 3.0]])

    def function(m, a, b, c, d, e, f, g):
        return m.max(a, -1), m.sqrt(b), m.log(c), d**e, f / g

    cotangents, inputs = [Y[:, 1].copy(), *[POSITIVE] * 4], [x, x, x, x, y, y, x]
    assert_agree(
        gradients(backend, function, cotangents, inputs), autograd(torch, function, cotangents, inputs)
    )


def test_clip_follows_pytorch_at_its_limits_and_where_they_cross():
    torch = pytest.importorskip("torch")
    inputs = [each.ravel() for each in np.meshgrid(*[[-1.0, 0.0, 2.0, np.nan]] * 3)]
    chain = (lambda m, x, low, high: m.clip(x, low, high)), [np.arange(1.0, 65)], inputs
    assert_agree(by_steps(lk.clip, *chain[1:]), autograd(torch, *chain))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_second_derivative_of_gelu(approximate):
    op, step = lk.fuse(lambda x: lk.gelu(x, approximate)), 1e-6
    (above,), (below,) = (by_steps(op, [Y], [X + by]) for by in (step, -step))
    found = by_steps(gradient_of(op, None, 1), [np.ones_like(X)], [Y, X])[1]
    assert_agree([found], [(above - below) / (2 * step)], 1e-8)


def test_random_chains(backend, judge):
    right, tolerance = judge
    for seed in range(2 * MORE * (GPU_FACTOR if backend.name == "cuda" else 1)):
        chain = random_chain(seed)
        assert_agree(gradients(backend, *chain), right(*chain), tolerance, f"seed {seed}")


def by_steps(op, cotangents, inputs):
    """The graph of the op's gradient, worked out by its steps' references. No kernel is compiled."""
    op, inputs = gradient_of(op, None, len(cotangents)), [*cotangents, *inputs]
    layouts = [layout_of(x.dtype, x.shape, x.strides, 0) for x in inputs]
    results = op.contract({}).infer(layouts, {}).reference(inputs, {}, lambda x, dtype, *_: x.astype(dtype))
    return [np.asarray(x, "float64") for x in results]


def test_the_graphs_of_many_more_random_chains(judge):
    right, tolerance = judge
    for seed in range(1000, 1000 + 40 * MORE):
        function, cotangents, inputs = random_chain(seed)
        found = by_steps(fused(function, len(inputs)), cotangents, inputs)
        assert_agree(found, right(function, cotangents, inputs), tolerance, f"seed {seed}")


def test_the_second_derivatives_of_random_chains():
    """Against differences of the first, along one random direction."""
    for seed in range(2000, 2000 + 15 * MORE):
        function, cotangents, inputs = random_chain(seed)
        op, count = fused(function, len(inputs)), len(cotangents)
        point, rng = [*cotangents, *inputs], np.random.default_rng(seed)
        outer, direction = ([rng.normal(size=x.shape) for x in each] for each in (inputs, point))
        totals = []
        for step in (1e-6, -1e-6):
            moved = [np.asarray(x + step * dx) for x, dx in zip(point, direction, strict=True)]
            totals.append(sum(map(np.vdot, by_steps(op, moved[:count], moved[count:]), outer)))
        found = sum(map(np.vdot, by_steps(gradient_of(op, None, count), outer, point), direction))
        assert found == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-5, abs=1e-6), f"seed {seed}"


def test_wrt_picks_the_gradients_and_their_order(backend):
    dy, dx = on(backend, lk.grad(lk.multiply, "y x"), POSITIVE, X, Y)
    assert_agree([dx, dy], [POSITIVE * Y, POSITIVE * X])
    assert_agree([on(backend, lk.grad(lk.multiply, ["y"]), POSITIVE, X, Y)], [POSITIVE * X])
    assert_agree(on(backend, lk.grad(lk.multiply), POSITIVE, X, X), [POSITIVE * X] * 2)


def test_a_cotangent_may_be_a_number_and_none_leaves_its_result_out(backend):
    backward = lk.grad(lk.fuse(lambda x: (x * x, lk.log(x), x > 0)))
    assert_agree([on(backend, backward, (3.0, None, None), X)], [6 * X])
    assert np.isnan(on(backend, backward, (3.0, 0.0, None), X)[0, 0])


def test_a_declared_derivative_replaces_that_of_the_steps(backend):
    hypot = lk.elementwise(
        "hypot",
        "sqrt(x * x + y * y)",
        inputs="x y",
        reference=np.hypot,
        derivative=lambda dy, x, y: (dy * x / hypot(x, y), None),
    )
    pair = lk.fuse(
        lambda x, *, gain=2: (x + 1, x - 1), derivative=lambda dys, x, gain: gain * dys[0] + 10 * dys[1]
    )

    @lk.fuse
    def chain(x, y, z):
        above, below = pair(z, gain=3)
        return hypot(x, y) + above * below + pair(z)[1]

    wanted = [Y * X / np.hypot(X, POSITIVE), 0 * X, Y * (3 * (X - 1) + 10 * (X + 1) + 10)]
    assert_agree(on(backend, lk.grad(chain), Y, X, POSITIVE, X), wanted)


def test_an_input_that_is_only_passed_on_gets_its_cotangent(backend):
    same = lk.fuse(lambda x: x)
    backward = lk.grad(lk.fuse(lambda x, y, z: (x, y[None], same(z) * 2)))
    assert_agree(on(backend, backward, (X, Y[None], POSITIVE), X, X, X), [X, Y, 2 * POSITIVE])


def test_the_cotangents_follow_the_results_of_the_call(backend):
    backward = lk.grad(lk.fuse(lambda x: (x * 2, x * 3) if x.shape == X.shape else -x))
    assert_agree([on(backend, backward, (X, Y), X)], [2 * X + 3 * Y])
    assert_agree([backward.prepare((X, Y), X)()], [2 * X + 3 * Y])


def test_a_gradient_is_a_step_like_any_other(backend):
    @lk.fuse
    def newton(x):
        slope = lk.grad(lk.tanh)
        return x - slope(1.0, x) / lk.grad(slope, "x")(1.0, 1.0, x)

    assert_agree([on(backend, newton, POSITIVE)], [POSITIVE + 0.5 / np.tanh(POSITIVE)])


def test_a_gradient_is_pickled_as_its_op(backend):
    copy = pickle.loads(pickle.dumps(lk.grad(lk.multiply, "y")))
    assert_agree([on(backend, copy, POSITIVE, X, Y)], [POSITIVE * X])
    second = lk.grad(lk.grad(lk.softmax), "x")
    assert pickle.loads(pickle.dumps(second)) is second


def test_16_bit_gradients_are_summed_in_float32_and_alike_on_every_run(backend):
    """Each term is 1 + 2^-7 + 2^-14, which bfloat16 would round, and a sum in it would stall at 256."""
    rows = 3000
    x = np.full((rows, 8), 1 + 2**-7, BF16)
    x[rows // 2 :] = -1
    dy = np.abs(x)
    dy[rows // 2 :], x[rows // 2 :] = 1, -(1 + 2**-6)
    backward, weight = lk.grad(lk.multiply, "y"), np.ones(8, BF16)
    lk.assert_close(on(backend, backward, dy, x, weight), np.full(8, rows // 2 * 2**-14, BF16))
    noise = RNG.normal(size=x.shape).astype(BF16)
    assert len({on(backend, backward, noise, x, weight).tobytes() for _ in range(5)}) == 1


def test_products_that_underflow_before_they_cancel_are_no_fault():
    def as_pytorch_does(dy, x):
        y = lk.softmax(x)
        return dy * y - y * (dy * y).sum(-1, keepdims=True)

    x = np.stack([np.zeros(4096), np.linspace(-104, -100, 4096)], 1).astype("float32")
    dy = np.stack([np.full(4096, 10), np.full(4096, 10.02)], 1).astype("float32")
    verdict = lk.check(lk.grad(lk.softmax), as_pytorch_does, cases=[lk.Case.of(dy, x)], backend="host")
    assert (verdict.passed, verdict.failures) == (1, [])


def test_each_gradient_has_its_inputs_dtype():
    inputs = [np.ones((3, 4), "float16"), np.ones((3, 4), "float16"), np.ones(4, "float32"), np.ones(4, BF16)]
    layouts = [layout_of(x.dtype, x.shape, x.strides, 0) for x in inputs]
    outputs = lk.grad(lk.layer_norm).contract({}).infer(layouts, {}).outputs
    assert [(x.dtype, x.shape) for x in outputs] == [(x.dtype, x.shape) for x in inputs[1:]]


OPAQUE = lk.elementwise("opaque", "x", inputs="x", reference=lambda x: x)
PAIR = lk.fuse(lambda x: (x, -x), name="pair")


def with_derivative(derivative):
    return lk.grad(lk.fuse(lambda x: x, name="own", derivative=derivative))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lk.grad(np.exp), TypeError, "takes an op, not ufunc"),
        (
            lambda: lk.grad(lk.declare("said", inputs="x[n]", reference=np.exp)),
            TypeError,
            "said has no deriv",
        ),
        (lambda: lk.grad(OPAQUE), TypeError, "opaque has no derivative"),
        (lambda: lk.grad(lk.fuse(lambda x: -OPAQUE(x), name="it"))(X, X), TypeError, "opaque, a step of it,"),
        (lambda: lk.grad(lk.argmax)(1.0, X), TypeError, "argmax has no derivative: it gives int64"),
        (lambda: lk.grad(lk.add, "z"), ValueError, "Unknown input of add 'z'"),
        (lambda: lk.grad(lk.add, 0), TypeError, "names of inputs"),
        (lambda: lk.grad(lk.add, "x x"), ValueError, "each once"),
        (lambda: lk.grad(lk.add, "y")(X, X, 2.0), TypeError, "y is a number"),
        (lambda: lk.grad(lk.where, "condition")(X, MASK, X, X), TypeError, "condition is bool"),
        (lambda: lk.grad(lk.abs)(X, X + 1j), TypeError, "real floats"),
        (lambda: lk.grad(lk.fuse(lambda x: abs(x * 1j)))(X, X), TypeError, "a step here is complex"),
        (lambda: lk.grad(lk.exp)(WEIGHT, X), ValueError, r"result's shape, \(3, 4\), not \(4,\)"),
        (lambda: lk.grad(lk.exp)(MASK, X), TypeError, "cotangent must be of real floats"),
        (lambda: lk.grad(PAIR)(X, X), TypeError, "tuple of 2"),
        (lambda: lk.grad(PAIR)((X, True), X), TypeError, "cotangent must be of real floats"),
        (lambda: with_derivative("2 * x"), TypeError, "own: derivative must be a function"),
        (lambda: with_derivative(lambda dy, x: (dy, dy))(X, X), TypeError, "each of its 1 inputs"),
        (lambda: with_derivative(lambda dy, x: lk.sum(dy, 1))(X, X), ValueError, "for an input of shape"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "name", ["divide", "masked_fill", "max", "softmax", "rms_norm", "layer_norm", "cross_entropy"]
)
def test_the_whole_check_passes_a_builtins_gradient(cuda, name):
    lk.check(lk.grad(BUILTINS[name]), dtypes="bfloat16", backend=cuda.name).require()
