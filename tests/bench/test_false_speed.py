"""Ways to get a time for work that is wrong, or was not done."""

import itertools
import time

import numpy as np
import pytest

import labkit as lk
from labkit.bench import timer


def sweep(backend, *args, **keywords):
    return lk.sweep(*args, backend=backend.name, **{"rounds": 3} | keywords)


def statuses(run):
    return [(row["status"], row["time_us"] is not None) for row in run.rows]


GARBAGE = {
    "NaN": lambda x, y: (x + y) * np.nan,
    "zeros": lambda x, y: x * 0,
    "a tenth off": lambda x, y: (x + y) * 1.1,
    "half done": lambda x, y: x + y * (x > 1.25),
}


@pytest.mark.parametrize("kind", GARBAGE)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_peer_keeps_no_time_for_garbage(backend, kind, dtype):
    library = backend.xp.__name__
    impls = {"before": lk.Peer(library, lambda x, y: x + y), "after": lk.Peer(library, GARBAGE[kind])}
    run = sweep(backend, lk.add, impls, shapes=[1000, 200_000], dtypes=dtype)
    assert statuses(run) == [("ok", True), ("wrong", False)] * 2
    comparison = lk.compare(run, "before", "after")
    assert set(comparison.df.verdict) == {"wrong after"}
    assert comparison.slower_than(5)


def test_a_peer_keeps_its_time_where_it_flushes_the_least_normal_number(host):
    op = lk.declare("least", inputs="x[n]", reference=lambda x: np.where(x > 1, x, 2.0**-126))
    peer = lk.Peer("numpy", lambda x: x * (x > 1))
    assert statuses(sweep(host, op, peer, shapes=64)) == [("inexact", True)]


def test_a_peer_keeps_its_time_where_it_only_flushes_subnormals(host):
    def flushing(x, y):
        x, y = (np.where(np.abs(each) < 2.0**-126, 0 * each, each) for each in (x, y))
        return x * y

    run = sweep(host, lk.multiply, lk.Peer("numpy", flushing), shapes=5000, values="wide")
    assert statuses(run) == [("inexact", True)]


@pytest.mark.parametrize("size", [1000, 200_000])
def test_a_sweep_also_tries_signed_values(backend, size):
    run = sweep(backend, lk.abs, {"copy": lambda x: x.copy(), "right": lk.abs}, shapes=size)
    assert statuses(run) == [("wrong", False), ("ok", True)]
    assert run.rows[0]["detail"].startswith("On signed values")
    assert run.rows[1]["checked"].startswith("plain and signed values")


def test_a_reference_of_positive_values_is_not_said_to_be_checked_on_signed_ones(host):
    def root(x):
        if (x < 0).any():
            raise ValueError("negative")
        return np.sqrt(x)

    (row,) = sweep(host, lk.declare("root", inputs="x[n]", reference=root), np.sqrt, shapes=64).rows
    assert (row["status"], row["checked"]) == ("ok", "plain values; again on fresh data")


def test_a_sum_over_many_operands_is_judged_as_check_judges_it(host):
    def column_sums(a, b, c, d, e):
        return (a * b * c * d * e).sum(0)

    distinct = []

    def in_order(a, b, c, d, e):
        distinct.append(len(np.unique(a)))
        return np.cumsum(a * b * c * d * e, 0)[-1]

    op = lk.declare("sums", inputs="a[n, d] b[n, d] c[n, d] d[n, d] e[n, d]", reference=column_sums, ulp=64)
    cases = [lk.Case("; ".join(["f32[4096x8]"] * 5))]
    lk.check(op, in_order, cases=cases, backend="host").require()
    assert statuses(sweep(host, op, in_order, cases=cases)) == [("ok", True)]
    assert sum(count <= 10_000 for count in distinct) == 2  # the calls on rare peaks and on rare dips


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lk.Peer("numpy", f)], ids=["impl", "peer"])
def test_an_impl_that_stops_working_once_it_is_checked_gets_no_time(host, wrap):
    calls = itertools.count()
    tires = wrap(lambda x, y: x + y if next(calls) < 5 else x)
    assert statuses(sweep(host, lk.add, tires, shapes=64)) == [("wrong", False)]


def test_an_impl_that_only_allocates_is_not_handed_anothers_result(backend):
    impls = {"right": lambda x, y: x + y, "lazy": lambda x, y: backend.xp.empty_like(x)}
    assert statuses(sweep(backend, lk.add, impls, shapes=[64, 4096])) == [("ok", True), ("wrong", False)] * 2


def test_a_speed_that_the_memory_cannot_reach_is_refused(backend, monkeypatch):
    monkeypatch.setattr(
        timer, "interleave", lambda samplers, rounds, seed: [[1e-3] * rounds, [50.0] * rounds]
    )
    monkeypatch.setattr(timer, "copy_speed", lambda backend: 1000.0)
    run = sweep(backend, lk.add, {"magic": lk.add, "plain": lk.add}, shapes=2**16)
    assert statuses(run) == [("error", False), ("ok", True)]
    assert "which the memory cannot reach" in run.rows[0]["detail"]


@pytest.mark.parametrize("kind", ["impl", "peer"])
def test_work_on_the_default_stream_gets_its_real_time(cuda, kind):
    def on_stream_0(x, y):
        with cuda.xp.cuda.Stream.null:
            return x + y

    odd = lk.Peer("cupy", on_stream_0) if kind == "peer" else on_stream_0
    run = sweep(cuda, lk.add, {"odd": odd, "plain": lk.add}, shapes=2**24)
    assert [(row["status"], row["method"]) for row in run.rows] == [("ok", "stream")] * 2


@pytest.mark.parametrize("arrays", ["torch", "jax"])
def test_a_cache_by_identity_gets_no_time(backend, arrays):
    pytest.importorskip(arrays)
    seen = {}

    def remembers(x, y):
        return seen.setdefault(id(x), (x, x + y))[1]

    assert statuses(sweep(backend, lk.add, lk.impl(remembers, arrays=arrays), shapes=64)) == [
        ("wrong", False)
    ]


def test_a_peer_that_is_wrong_only_on_small_results_gets_no_time(host):
    peer = lk.Peer("numpy", lambda x, y: np.where(abs(x * y) < 1e-3, -x * y, x * y))
    assert statuses(sweep(host, lk.multiply, peer, shapes=4096, values="wide")) == [("wrong", False)]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    ("reference", "impl"),
    [
        (lambda a, b: a * a + 2 * a * b + b * b, None),
        (lambda a, b: a / (a + b + b), None),
        (lambda a, b: np.sqrt(a) * b, lambda a, b: np.sqrt(np.abs(a)) * b),
    ],
    ids=["cancels", "has a pole", "has a domain"],
)
def test_signed_values_reject_no_right_impl(host, reference, impl, dtype):
    op = lk.declare("op", inputs="a[n] b[n]", reference=reference, ulp=4)

    def in_float32(a, b):
        return (impl or reference)(a.astype("f4"), b.astype("f4")).astype(a.dtype)

    assert statuses(sweep(host, op, in_float32, shapes=2**16, dtypes=dtype)) == [("ok", True)]


def test_a_few_wrong_results_on_signed_values_cost_the_time(host):
    op = lk.declare("op", inputs="a[n]", reference=np.tanh, ulp=4)
    impls = {"right": np.tanh, "wrong on outliers": lambda a: np.where(a < -119, 0, np.tanh(a))}
    assert statuses(sweep(host, op, impls, shapes=2**16)) == [("ok", True), ("wrong", False)]


def test_what_one_impl_damages_is_not_blamed_on_the_next(host):
    def vandal(x):
        x[0] = 9
        raise lk.Unsupported

    run = sweep(host, lk.abs, {"vandal": vandal, "right": np.abs}, shapes=64)
    assert statuses(run) == [("unsupported", False), ("ok", True)]


def test_zeros_are_garbage_even_where_every_result_is_subnormal(host):
    op = lk.declare("tiny", inputs="x[n]", reference=lambda x: x * 2.0**-18)
    assert statuses(sweep(host, op, lk.Peer("numpy", np.zeros_like), shapes=64, dtypes="f16")) == [
        ("wrong", False)
    ]


def test_a_time_that_is_the_hosts_says_so(cuda):
    def dawdling(x, y, *, out):
        time.sleep(2e-3)
        lk.add(x, y, out=out)

    (row,) = lk.sweep(lk.add, dawdling, shapes="2^24", dtypes="f32", method="stream", rounds=1).rows
    assert row["warning"]
