"""Wrong kernels that are easy to pass, and right ones that are easy to reject, under a default check."""

from pathlib import Path

import numpy as np
import pytest

import labkit as lk
from labkit.layout import ceil_div
from tests.checks.test_depth import less_logsumexp, log_softmax
from tests.zoo import serving_launchers, serving_ops

NEGATE = lk.declare("negate", inputs="x[n]", reference=np.negative, dtypes="float32")
FLOAT4 = Path(__file__).with_name("float4.cuh")


def check(op, impl, backend="host", **more):
    return lk.check(op, impl, dtypes="float32", backend=backend, **more)


def short(function):
    """Long rows take most of a check's time, and show none of these faults."""
    return lk.impl(function, sizes={"d": [3, 67]})


def test_log_softmax_that_adds_the_maximum_back():
    op = lk.declare("log_softmax", inputs="x[n, d]", reference=log_softmax, sizes={"n": [5]})
    check(op, short(log_softmax)).require()
    lost = [x for x in check(op, short(less_logsumexp)).failures if x.case.values == "far constant along d"]
    assert (lost[0].got, lost[0].wanted) == (-1, pytest.approx(-1.0986, abs=1e-4))


def rms_norm(x, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@np.errstate(all="ignore")
def test_no_epsilon_in_rows_of_a_fixed_length():
    op = lk.declare("rms_norm", inputs="x[n, 128]", reference=lambda x: rms_norm(x), sizes={"n": [5, 67]})
    check(op, lambda x: rms_norm(x)).require()
    failures = check(op, lambda x: rms_norm(x, eps=0)).failures
    assert any(x.case.values == "zero" and np.isnan(x.got) and x.wanted == 0 for x in failures)


@np.errstate(all="ignore")
def test_an_epsilon_that_is_ignored():
    op = lk.declare("rms_norm", inputs="x[n, d]", reference=rms_norm, sizes={"n": [5]})
    check(op, short(rms_norm)).require()
    failures = check(op, short(lambda x, eps=1e-5: rms_norm(x))).failures
    assert {"eps"} == {name for x in failures for name in x.case.params}


def test_merging_two_empty_states_gives_zero(backend):
    launcher, states = serving_launchers.merge_states, np.ones((1, 1, 4), "f2")
    empty = np.full((1, 1), -np.inf, "f4")
    on_them = {"cases": lk.Case.of(states, empty, states, empty), "backend": backend.name}
    assert lk.check(launcher.op, launcher.impl(), **on_them).passed == 1
    (failure,) = lk.check(launcher.op, launcher.impl("INF_MINUS_INF"), **on_them).failures
    assert np.isnan(failure.got)
    assert failure.wanted == 0


@pytest.mark.parametrize("factor", [1, 2])
def test_the_derivative_of_a_square(backend, factor):
    op = lk.elementwise(
        "square", "x * x", inputs="x", reference=np.square, derivative=lambda dy, x: factor * dy * x
    )
    verdict = lk.check(lk.grad(op), cases=lk.Case("f32[33]; f32[33]"), backend=backend.name)
    assert (verdict.ok, bool(verdict.failures)) == (factor == 2, factor == 1)


@pytest.mark.parametrize("unique", [True, False])
def test_a_cache_write_passes_where_its_slots_are_unique(unique):
    def write(new, cache, slots):
        cache[slots] = new
        return cache

    def first_wins(new, cache, slots):
        cache[slots[::-1]] = new[::-1]

    inputs = f"new[n, 4] cache[s, 4] slots[n]:index(s, unique={unique})"
    op = lk.declare(
        "write", inputs=inputs, outputs="", mutates="cache", reference=write, sizes={"n": [5, 67], "s": [128]}
    )
    verdict = check(op, first_wins)
    assert (verdict.ok, bool(verdict.failures)) == (unique, not unique)


@pytest.mark.slow
def test_pytorchs_fused_adamw(backend):
    torch = pytest.importorskip("torch")

    @lk.impl(arrays="torch", dense=True)
    def fused(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, step=1):
        optimizer = torch.optim.AdamW([p], lr, (beta1, beta2), eps, weight_decay, fused=True)
        steps = torch.tensor(step - 1.0, device=p.device)
        optimizer.state[p] = {"step": steps, "exp_avg": m, "exp_avg_sq": v}
        p.grad = g
        optimizer.step()

    check(serving_ops.adamw, fused, backend.name).require()


def negate(x, *, out):
    lk.Kernel(FLOAT4)[ceil_div(len(x), 4 * 64), 64](x, out, len(x))


def test_a_float4_kernel_passes_on_aligned_arrays(backend):
    check(NEGATE, lk.impl(negate, dense=True, aligned=16, sizes={"n": [3, 1031]}), backend.name).require()


def test_a_float4_kernel_is_told_to_ask_for_them(host):
    """On a GPU the fault would cost the context."""
    verdict = check(NEGATE, lk.impl(negate, dense=True, sizes={"n": [3, 1031]}))
    assert all("misaligned" in x.what for x in verdict.failures)
    assert any("aligned=16" in hint for hint in verdict.hints)
