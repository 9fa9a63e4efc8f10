"""The tolerance stays tight in deep references, and knows what cancels."""

import math
from functools import partial

import numpy as np
import pytest

import labkit as lk
from tests.checks import networks

DEEP = [(networks.mlp, 5), (networks.mlp, 12), (networks.block, 6)]


def check(op, impl, *cases):
    return lk.check(op, impl, cases=cases, backend="host")


def case_of(dtype, matrices, width, values="whole range"):
    return lk.Case(f"{dtype}[16x{width}]; {dtype}[{matrices}x{width}x{width}]", values=values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("network", "matrices"), DEEP)
def test_a_deep_network_passes_and_is_rejected_when_it_is_off(network, matrices, dtype):
    op, right = networks.declare(network, matrices, 128), partial(networks.in_numpy, network)
    cases = [
        case_of(dtype, matrices, 128, values) for values in ("whole range", "constant", "offset", "tied")
    ]
    assert "statistical" in str(check(op, right, *cases).require())
    for factor in (0, 1.1, 1.1 if dtype == "bfloat16" else 1.002):
        assert check(op, lambda x, w, k=factor: (right(x, w) * k).astype(x.dtype), cases[0]).failures


@pytest.mark.parametrize(("layers", "factor"), [(5, 1.1), (6, 0)])
def test_wide_layers_that_the_worst_case_cannot_judge(layers, factor):
    op = networks.declare(networks.mlp, layers, 1024)
    verdict = check(op, lambda x, w: networks.mlp(x, w) * factor, case_of("float32", layers, 1024))
    assert verdict.failures


def test_a_deep_float64_network_is_not_computed_in_float32():
    op, case = networks.declare(networks.mlp, 8, 128), case_of("float64", 8, 128)
    assert check(op, networks.mlp, case)
    assert check(op, partial(networks.in_numpy, networks.mlp), case).failures


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_transformer_block_passes(backend, dtype):
    pytest.importorskip("torch")
    op, impl = networks.declare(networks.block, 6, 256), partial(networks.in_torch, networks.block)
    lk.check(op, lk.impl(impl, arrays="torch"), cases=case_of(dtype, 6, 256), backend=backend.name).require()


@pytest.mark.slow
def test_products_may_be_written_as_sums():
    def network(x, w):
        for weight in w:
            x = (np.maximum(x, 0)[:, None] * weight).sum(-1)
        return x

    op, case = networks.declare(network, 8, 128), case_of("float32", 8, 128)
    assert check(op, network, case)
    assert check(op, lambda x, w: network(x, w) * np.float32(1.01), case).failures


def test_no_perturbation_reaches_a_length():
    def reference(x, w, count):
        return np.tri(count[0]) @ networks.mlp(x, w)[: count[0]]

    op = lk.declare("part", inputs="x[n, d] w[l, d, d] count[1]:index(n)", reference=reference)
    case = lk.Case("f32[16x128]; f32[8x128x128]; i64[1]", values="whole range")
    assert check(op, lambda *arrays: 1.01 * reference(*arrays).astype("f4"), case).failures


def test_one_layer_is_judged_by_the_worst_case():
    op = networks.declare(networks.mlp, 1, 128)
    assert "statistical" not in str(check(op, networks.mlp, case_of("float32", 1, 128)).require())


def test_the_class_of_a_deep_network_is_judged():
    op = lk.declare(
        "classify",
        inputs="x[n, d] w[layers, d, d]",
        outputs="label[n]:int64",
        reference=lambda x, w: networks.mlp(x, w).argmax(-1),
    )
    case = case_of("float32", 8, 128)
    assert check(op, op.reference, case)
    assert check(op, lambda x, w: networks.mlp(x, w).argsort(-1)[:, -2], case).failures


def rotating(x, angle):
    real = imaginary = np.zeros_like(angle)
    y, cos, sin = np.zeros_like(x), np.cos(angle), np.sin(angle)
    for t in range(len(x)):
        real, imaginary = real * cos - imaginary * sin + x[t], real * sin + imaginary * cos
        y[t] = real
    return y


def test_a_recurrence_is_judged_to_its_end():
    op, case = (
        lk.declare("scan", inputs="x[t, d] angle[d]", reference=rotating),
        lk.Case("f32[96x16]; f32[16]"),
    )
    assert check(op, rotating, case)
    late = np.where(np.arange(96) < 90, 1, 1.05).astype("f4")[:, None]
    assert check(op, lambda x, angle: rotating(x, angle) * late, case).failures


def quantised(x, w, rounded=lk.rounded):
    for weight in w:
        scale = np.abs(x).max(-1, keepdims=True) / 7
        x = rounded(np.rint(x / scale) @ weight.T * scale)
    return x


def test_a_kernel_may_take_a_jump_that_no_perturbed_run_takes():
    op, right = networks.declare(quantised, 3, 64), partial(networks.in_numpy, quantised)
    cases = [lk.Case("bf16[256x64]; bf16[3x64x64]", seed=seed) for seed in range(6)]
    assert check(op, right, *cases).failures == []


def test_a_relu_that_is_written_as_a_product_has_no_jump():
    def network(x, w, rounded=lk.rounded):
        for weight in w:
            x = rounded(x @ weight.T)
            x = x * (x > 0)
        return x

    op, case = networks.declare(network, 6, 128), case_of("bfloat16", 6, 128)
    assert check(op, partial(networks.in_numpy, network), case).require().unjudged == 0


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def less_logsumexp(x):
    top = x.max(-1, keepdims=True)
    return x - (top + np.log(np.exp(x - top).sum(-1, keepdims=True)))


def test_equal_inputs_cancel_exactly():
    op = lk.declare("log_softmax", inputs="x[n, d]", reference=log_softmax)
    case = lk.Case.of(np.full((1, 3), -1e7, "f4"))
    assert check(op, log_softmax, case)
    assert check(op, less_logsumexp, case).failures[0].wanted == pytest.approx(-1.0986, abs=1e-4)


def scaled_moment(g, beta=0.999, step=1, root=math.sqrt, moment=float, correction=float):
    """As in Adam's first step. `moment` and `correction` are the types in which each holds beta."""
    moment = (1 - moment(beta)) * g * g
    return g / (np.sqrt(moment) / root(1 - correction(beta) ** step) + 1e-3)


@pytest.mark.parametrize("root", [math.sqrt, np.sqrt, lambda x: x**0.5])
@pytest.mark.parametrize(
    ("moment", "correction", "passes"),
    [
        (np.float32, np.float32, True),
        (np.float32, float, True),
        (float, np.float32, True),
        (np.float16, float, False),
    ],
)
def test_a_parameter_may_be_held_in_float32(root, moment, correction, passes):
    def reference(g, beta=0.999):
        return scaled_moment(g, beta, root=root, moment=lambda x: x, correction=lambda x: x)

    op = lk.declare("adam", inputs="g[n]", reference=reference)
    impl = partial(scaled_moment, moment=moment, correction=correction)
    verdict = check(op, lambda g: impl(g), lk.Case("f32[500]", values="signed"))
    assert (verdict.ok, bool(verdict.failures)) == (passes, not passes)


@pytest.mark.parametrize("step", [1, 2, 5, 7])
def test_parameters_in_a_tuple_and_their_powers_may_be_in_float32(step):
    def corrected(g, betas=(0.9, 0.999)):
        return (1 - betas[0]) * g / math.sqrt(1 - betas[1] ** step)

    op, case = lk.declare("adam", inputs="g[n]", reference=corrected), lk.Case("f32[500]")
    assert check(op, lambda g: corrected(g, np.array([0.9, 0.999], "f4")), case)
    assert check(op, lambda g: corrected(g, np.array([0.9, 0.999], "f2")), case).failures


def test_a_chain_may_hold_its_parameter_in_float32():
    op = lk.fuse(lambda x, *, beta=0.999: lk.sum(x * (1 - beta), axis=-1))
    case = lk.Case("f32[4x3]")
    assert check(op, lambda x: (x * (1 - np.float32(0.999))).sum(-1), case)
    assert check(op, lambda x: (x * (1 - np.float16(0.999))).sum(-1), case).failures
