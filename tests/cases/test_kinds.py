"""The table of case kinds, and what a case's name has to do with it: nothing."""

from dataclasses import replace

import numpy as np
import pytest

import labkit as lk
from labkit.cases import generator
from labkit.cases.case import Kind, Tag
from labkit.cases.kinds import KINDS

NAMES = sorted({kind.name for kind, _ in KINDS})


def pairs(x):
    return x.reshape(len(x), -1, 2).sum(-1)


def cached():
    results = {}
    return lambda x: results.setdefault(x.shape, -x)


SUBJECTS = {
    "a cache": (lk.negative, cached, "f32[64]"),
    "a dense impl": (lk.add, lambda: lk.dense_only(lambda x, y: x + y), "f32[64]; f16[64]"),
    "a wrong impl": (lk.negative, lambda: lambda x: x, "f32[64] strided"),
    "a budget": (
        lk.declare("sum", inputs="x[n, d]", reference=lambda x: x.sum(1), ulp=1),
        lambda: lambda x: x.cumsum(1)[:, -1],
        "f32[9x3000]",
    ),
}


@pytest.mark.parametrize(("op", "make_impl", "text"), SUBJECTS.values(), ids=SUBJECTS)
def test_a_name_changes_no_verdict(op, make_impl, text):
    def verdict(name):
        cases = [lk.Case(text, name=name), lk.Case(text.replace("64", "0").replace("3000", "1"))]
        found = lk.check(op, make_impl(), cases=cases, backend="host")
        return (
            found.ok,
            found.passed,
            found.left_out,
            found.hints,
            found.budgets,
            list(map(str, found.failures)),
        )

    plain = verdict("")
    assert [name for name in NAMES if verdict(name) != plain] == []


@pytest.mark.parametrize("name", ["", *NAMES])
def test_no_name_excuses_a_reference_that_raises(name):
    op = lk.declare("pairs", inputs="x[n, d]", reference=pairs)
    with pytest.raises(ValueError, match="reshape"):
        lk.check(op, pairs, cases=[lk.Case("f32[3x5]", name=name)], backend="host")


def test_an_entry_brings_its_cases_and_its_hint(monkeypatch):
    entry = Kind("prime", Tag.ONE_CALL, "only at that prime"), lambda b: [b.sized({"...": 7919})]
    monkeypatch.setattr(generator, "KINDS", [*KINDS, entry])
    verdict = lk.check(
        lk.negative, lambda x: x if x.size == 7919 else np.negative(x), dtypes="i32", backend="host"
    )
    assert ([each.case.text for each in verdict.failures], verdict.hints) == (
        ["int32[7919]"],
        [entry[0].hint],
    )
    assert replace(verdict.failures[0].case, name="") == lk.Case("int32[7919]", values="wide")


def test_a_dimension_that_is_a_number_gets_hard_rows():
    def normed(x, eps=1e-12):
        wide = x.astype("f8")
        return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps)).astype(x.dtype)

    def reference(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-12)

    op = lk.declare("norm", inputs="x[4, 128]", reference=reference)
    assert lk.check(op, normed, dtypes="f32", backend="host")
    verdict = lk.check(op, lambda x: normed(x, eps=0), dtypes="f32", backend="host")
    assert "zero" in {each.case.values for each in verdict.failures}


def below(x):
    return np.where(x < 11, x, 0).astype(x.dtype)


WITH_A_THRESHOLD = {
    "declared": lambda: lk.declare("below", inputs="x[n]", reference=below, dtypes="f32 i32"),
    "fused": lambda: lk.fuse(lambda x: lk.where(x < 11, x, 0)),
    "elementwise": lambda: lk.elementwise(
        "below", "x < 11 ? x : 0", inputs="x", reference=below, dtypes="f32 i32"
    ),
}


@pytest.mark.parametrize("make", WITH_A_THRESHOLD.values(), ids=WITH_A_THRESHOLD)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_threshold_of_the_reference_gets_a_case(make, dtype):
    op, wrong = make(), lambda x: np.where(x <= 11, x, 0).astype(x.dtype)
    verdict = lk.check(op, wrong, dtypes=dtype, backend="host")
    (case,) = [each.case for each in verdict.failures if each.case.values == "around 11 in x"]
    assert lk.check(op, below, cases=[eval(f"lk.{case!r}")], backend="host")
