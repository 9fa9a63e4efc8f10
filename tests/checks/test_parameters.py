"""A kernel that has a parameter's default written into it must not pass unremarked."""

import numpy as np
import pytest

import labkit as lk
from labkit.checks.check import generate, verdict_fields
from labkit.checks.checker import Checker
from labkit.impls.impl import as_impl


def check(op, impl, params=None):
    """On the generated cases of one small shape, as each other would be compiled."""
    cases, _ = generate(op, as_impl(impl), "float16", params, seed=0)
    chosen = [case for case in cases if any(x.shape == (150, 5, 7) for x in case.arrays)]
    return lk.check(op, impl, cases=chosen or cases[:20], backend="host")


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (lk.rms_norm, "eps"),
        (lk.layer_norm, "eps"),
        (lk.cross_entropy, "ignore_index"),
        (lk.grad(lk.rms_norm), "eps"),
        (lk.grad(lk.cross_entropy), "ignore_index"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_an_impl_that_ignores_a_parameter_fails(op, name):
    verdict = check(op, lambda *arrays, **unused: op(*arrays, backend="host"))
    assert verdict.failures
    assert all(name in each.case.params for each in verdict.failures)
    assert "only where a parameter is not at its default: is it ignored?" in verdict.hints


def test_an_impl_without_the_parameter_passes_and_is_told():
    def norm(x, weight):
        x = x.astype("float64")
        return (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight).astype(weight.dtype)

    with np.errstate(all="ignore"):
        verdict = lk.check(lk.rms_norm, norm, dtypes="float16", backend="host")
    assert verdict.ok
    assert "it takes no `eps`" in verdict.left_out


def test_an_impl_that_ignores_every_negative_target_and_no_other_fails():
    def loss(logits, target, *, ignore_index=-100):
        return lk.cross_entropy(logits, np.where(target < 0, -100, target), backend="host")

    assert {each.case.params["ignore_index"] for each in check(lk.cross_entropy, loss).failures} == {1}


def declared_loss(logits, target, ignore_index=-100):
    return np.where(target == ignore_index, 0, logits[np.arange(len(target)), np.maximum(target, 0)])


@pytest.mark.parametrize(
    ("op", "params"),
    [
        (lk.cross_entropy, {"ignore_index": -7}),
        (lk.fuse(lambda logits, target: lk.cross_entropy(logits, target, ignore_index=-7)), None),
        (
            lk.declare(
                "loss",
                reference=declared_loss,
                inputs="logits[n, d] target[n]:index(d, ignore=-100)",
                outputs="loss[n]",
            ),
            {"ignore_index": -7},
        ),
    ],
    ids=["built-in", "fused", "declared"],
)
def test_targets_hold_the_value_that_the_call_ignores(op, params):
    negative = set()

    def record(logits, target, ignore_index=None):
        negative.update(target[target < 0].tolist())
        raise lk.Unsupported("it only looks")

    lk.check(op, record, dtypes="float16", params=params, backend="host")
    assert negative == {-7}


def check_own(op, impl, params=None, dtype="float16"):
    """On the cases that vary parameters."""
    cases, asked = generate(op, as_impl(impl), dtype, params, seed=0)
    chosen = [case for case in cases if case.name == "parameter"] or cases[:20]
    outcomes = Checker(op, as_impl(impl), lk.get_backend("host"), asked).run_all(chosen)
    return lk.Verdict(**verdict_fields(op, impl, lk.get_backend("host"), outcomes))


def scaled(x, scale=2.0):
    return x * scale


def norm(x, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def window_sum(x, causal=True, window=-1):
    ahead = np.arange(len(x)) - np.arange(len(x))[:, None]
    seen = ((ahead <= 0) | (not causal)) & ((window < 0) | (abs(ahead) <= window))
    return np.where(seen, x, 0).sum(-1)


def adam(p, m, v, lr=1e-3, betas=(0.9, 0.999), decay=0.0, step=1):
    return p * (1 - lr * decay) - lr * m / (1 - betas[0] ** step) / np.sqrt(v / (1 - betas[1] ** step))


def top(x, k=8):
    return np.sort(x, -1)[:, -k:]


def capped(x, cap: float | None = None):
    return x if cap is None else np.minimum(x, cap)


def head_sums(x, d=64):
    return x.reshape(len(x), x.shape[1] // d, d).sum(-1)


def declare(reference, inputs, **more):
    return lk.declare(reference.__name__, reference=reference, inputs=inputs, **more)


OWN = [
    declare(scaled, "x[n]"),
    declare(norm, "x[n, d]"),
    declare(window_sum, "x[t]"),
    declare(adam, "p[n] m[n] v[n]", values={"v": "positive"}),
    declare(top, "x[n, e]", outputs="top[n, k]"),
    declare(capped, "x[n]"),
    declare(head_sums, "x[t, h*d]", outputs="y[t, h]"),
]


def in_float32(op, stuck=lambda arrays, params: params):
    def impl(*args, **params):
        arrays, params = op.definition.signature.bind(args, params)
        wide = [x.astype("float32") for x in arrays]
        return op.definition.reference(*wide, **stuck(arrays, params)).astype(arrays[0].dtype)

    return impl


@pytest.mark.parametrize("op", OWN, ids=lambda op: op.name)
def test_each_of_a_users_parameters_is_varied_and_a_right_kernel_passes(op):
    assert not any("was only" in note for note in check_own(op, in_float32(op)).require().untried)
    for name, default in op.definition.signature.param_defaults.items():
        verdict = check_own(op, in_float32(op, lambda _, params: params | {name: default}))  # noqa: B023
        assert verdict.failures, name
        assert all(name in each.case.params for each in verdict.failures)


@pytest.mark.parametrize("op", OWN[:3], ids=lambda op: op.name)
def test_values_that_are_cached_by_shape_fail(op):
    first = {}
    assert check_own(
        op, in_float32(op, lambda arrays, params: first.setdefault(arrays[0].shape, params))
    ).failures


@pytest.mark.parametrize("function", [scaled, lambda x, *, scale=2.0: lk.sum(x * scale, -1)])
@pytest.mark.parametrize("form", [lambda op: op, lk.grad])
def test_a_fused_op_and_its_gradient_are_varied(function, form):
    op = form(lk.fuse(function))
    assert check_own(op, op).ok
    count = len(op.contract({}).operands)
    assert check_own(op, lambda *args, **unused: op(*args[:count], backend="host")).failures


def test_values_stay_where_a_right_kernel_takes_them():
    def reference(x, beta=0.999, group=128, low=2.0, high=6.0, pad=-1):
        return np.clip(x, low, high)

    op = declare(reference, "x[n]:index(9, ignore=-1)", dtypes="int64")
    tried = [case.params for case in generate(op, as_impl(np.copy), "int64", None, 0)[0]]
    assert all(0 < each.get("beta", 0.5) < 1 for each in tried)
    assert {each.get("group") for each in tried} == {None, 16, 64}
    assert all(each.get("low", 2) < each.get("high", 6) and "pad" not in each for each in tried)


def test_a_value_that_the_reference_refuses_is_dropped():
    def picky(x, scale=2.0):
        assert scale >= 2
        return x * scale

    verdict = check_own(declare(picky, "x[n]"), picky).require()
    assert {each.case.params.get("scale") for each in verdict.outcomes} - {None} == {3.0}


def test_a_verdict_names_a_parameter_that_no_case_varied():
    op = OWN[0]
    for lacking in (lambda x: x * 2, lambda x, block=128: (x * 2)[: block << 20]):
        verdict = lk.check(op, lacking, dtypes="float16", backend="host").require()
        assert "it takes no `scale`" in verdict.left_out
        assert "`scale` was only 2.0" in str(verdict)
    assert not check_own(op, lambda x, by=2.0: x * by).require().untried
    assert (
        not lk.check(op, scaled, dtypes="float16", params={"scale": [2.0, 4.0]}, backend="host")
        .require()
        .untried
    )
    assert check(op, scaled, params={"scale": 2.0}).untried
