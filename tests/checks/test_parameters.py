"""A kernel that has a parameter's default written into it must not pass unremarked."""

import numpy as np
import pytest

import labkit as lk
from labkit.checks.check import generate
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


def test_a_verdict_names_a_parameter_that_no_case_varied():
    def scaled(x, scale=2.0):
        return x * scale

    op = lk.declare("scaled", reference=scaled, inputs="x[n]")
    assert "untried: `scale` was only 2.0" in str(check(op, scaled))
    assert "untried" not in str(check(op, scaled, params={"scale": [2.0, 4.0]}))
