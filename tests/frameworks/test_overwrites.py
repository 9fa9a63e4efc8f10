"""An impl that uses its inputs as scratch space."""

import pickle
from functools import partial

import numpy as np
import pytest

import labkit as lk

CASES = [lk.Case("f32[8x64]; f32[8x64]")]


def add_into_x(x, y):
    x += y
    return x


def add_and_spoil(x, y):
    total = x + y
    x[...], y[...] = -7, -7
    return total


def check(backend, impl, cases=CASES, op=lk.add):
    return lk.check(op, impl, cases=cases, backend=backend.name)


def sweep(backend, impls, cases=CASES, op=lk.add):
    return {row["impl"]: row for row in lk.sweep(op, impls, cases=cases, rounds=2, backend=backend.name).rows}


def test_a_result_may_lie_in_an_input_that_is_named(backend):
    verdict = check(backend, lk.impl(add_into_x, overwrites="x")).require()
    assert verdict.guarded
    assert "may overwrite x" in str(verdict)


def test_the_hint_names_every_input_that_was_written(backend):
    assert 'overwrites="x y"' in check(backend, add_and_spoil).hints[0]
    assert "`y`" in check(backend, lk.impl(add_and_spoil, overwrites="x")).failures[0].what
    check(backend, lk.impl(add_and_spoil, overwrites="x, y")).require()


@pytest.mark.parametrize(("layout", "index"), [("dense", 64), ("dense", -1), ("strided", 1)])
def test_the_memory_around_and_between_its_elements_is_still_guarded(host, layout, index):
    def strays(x, y):
        total = x + y
        np.lib.stride_tricks.as_strided(x, (2,), (4 * index,))[1] = 0
        return total

    cases = [lk.Case(f"f32[64] {layout}; f32[64]")]
    assert "wrote outside `x`" in check(host, lk.impl(strays, overwrites="x"), cases).failures[0].what
    assert not any("overwrites" in hint for hint in check(host, strays, cases).hints)


def test_every_call_of_a_sweep_starts_from_fresh_data(host):
    least = []

    def watched(function, x, y):
        least.append(min(x.min(), y.min()))
        return function(x, y)

    impls = {
        "spoils": lk.impl(partial(watched, add_and_spoil), overwrites="x y"),
        "rival": partial(watched, np.add),
    }
    assert {row["status"] for row in sweep(host, impls).values()} == {"ok"}
    assert len(least) > 50
    assert -7 not in least


def test_a_result_in_an_input_is_timed_with_no_copy(backend):
    rows = sweep(backend, {"mine": lk.impl(add_into_x, overwrites="x"), "labkit": lk.add, "not": add_into_x})
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "wrong"]
    assert "plain array" not in rows["mine"]["warning"]
    assert "may overwrite x" in rows["mine"]["checked"]


def test_an_input_that_is_returned_as_it_came_is_copied_under_the_clock(backend):
    same = lk.declare("same", inputs="x[n]", reference=lambda x: x.copy())
    row = sweep(backend, {"idle": lk.impl(lambda x: x, overwrites="x")}, [lk.Case("f32[512]")], same)["idle"]
    assert "plain array" in row["warning"]


def test_an_impl_that_stops_working_under_the_clock_gets_no_time(host):
    calls = []

    def tires(x, y):
        calls.append(1)
        return add_into_x(x, y) if len(calls) < 30 else x

    assert sweep(host, lk.impl(tires, overwrites="x"))["tires"]["status"] == "wrong"


def test_it_survives_wrapping_and_pickling(host):
    impl = lk.impl(add_into_x, overwrites=["x"])
    for each in (partial(impl), lk.dense_only(impl), pickle.loads(pickle.dumps(impl))):
        check(host, each).require()


def test_what_cannot_be_meant_is_refused(host):
    with pytest.raises(ValueError, match="Did you mean 'cotangent'"):
        lk.check(lk.grad(lk.exp), lk.impl(add_into_x, overwrites="cotangnet"))
    with pytest.raises(TypeError, match="names of inputs"):
        lk.impl(add_into_x, overwrites=True)
    with pytest.raises(TypeError, match="jax"):
        lk.impl(add_into_x, arrays="jax", overwrites="x")

    def double(x):
        x *= 2

    op = lk.declare("double", inputs="x[n]", outputs="", reference=double, mutates="x")
    with pytest.raises(ValueError, match="mutates `x`"):
        lk.check(op, lk.impl(double, overwrites="x"))
