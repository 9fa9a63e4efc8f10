"""Wrong reductions and row ops that only one kind of case shows. Each runs on the cases of that kind."""

import numpy as np
import pytest

import labkit as lk
from labkit.checks.check import generate
from labkit.impls.impl import as_impl


def failures(op, impl, is_of_the_kind, dtypes="float32"):
    cases = list(filter(is_of_the_kind, generate(op, as_impl(impl), dtypes, None, seed=0)[0]))
    assert cases
    with np.errstate(all="ignore"):
        return lk.check(op, impl, cases=cases, backend="host").failures


def whole(family):
    return lambda case: case.values.startswith(family) and not case.params


def norm_backward(dy, x, weight, kept=slice(None), recovered=False):
    dy, x, weight = (each.astype("float64") for each in (dy, x, weight))
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    normed = x * scale * weight / weight if recovered else x * scale
    dx = (dy * weight - normed * (dy * weight * normed).mean(-1, keepdims=True)) * scale
    return dx.astype("float32"), (dy * normed)[kept].sum(0).astype("float32")


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        ({"kept": slice(256)}, lambda case: case.arrays[0].shape[-2:] == (269, 4104)),
        ({"recovered": True}, lambda case: case.values.endswith("in weight")),
    ],
    ids=["a block takes one wide row", "it divides by the weight"],
)
def test_a_norms_backward(mistake, kind):
    op = lk.grad(lk.rms_norm)
    assert not failures(op, lambda dy, x, weight: norm_backward(dy, x, weight), kind)
    assert failures(op, lambda dy, x, weight: norm_backward(dy, x, weight, **mistake), kind)


DECLARED_MAX = lk.declare("top", inputs="x[n]", outputs="y[]", reference=np.max)


@pytest.mark.parametrize(
    ("op", "function"),
    [(lk.max, np.max), (lk.argmin, np.argmin), (lk.any, np.any), (DECLARED_MAX, np.max)],
    ids=["max", "argmin", "any", "declared"],
)
def test_a_grid_with_no_loop(op, function):
    kind = whole(("lone last", "hole last"))
    assert not failures(op, lambda x: np.asarray(function(x)), kind)
    assert failures(op, lambda x: np.asarray(function(x.ravel()[: 2**21])), kind)


@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        (lk.min, np.min, lambda x: x.min(initial=np.finfo("float32").max)),
        (lk.any, np.any, lambda x: x.view("int32").any()),
        (lk.any, np.any, lambda x: (abs(x) > 0).any()),
        (lk.argmax, np.argmax, lambda x: np.where(x == 0, np.copysign(1e-300, x, dtype=float), x).argmax()),
    ],
    ids=["starts finite", "tests the bits", "misses NaN", "orders the zeros"],
)
def test_special_values(op, right, wrong):
    assert not failures(op, lambda x: np.asarray(right(x)), whole("extremes"))
    assert failures(op, lambda x: np.asarray(wrong(x)), whole("extremes"))


@pytest.mark.parametrize(
    ("dtype", "accumulator"), [("int16", "int32"), ("uint16", "uint32"), ("int8", "float32")]
)
def test_an_integer_sum_in_a_narrow_accumulator(dtype, accumulator):
    def along_rows(case):
        return case.values.startswith(("greatest", "least")) and case.params == {"axis": -1}

    def narrow(x, axis):
        return x.sum(axis, dtype=accumulator).astype(x[:0].sum().dtype)

    assert not failures(lk.sum, lambda x, axis: x.sum(axis), along_rows, dtype)
    assert failures(lk.sum, narrow, along_rows, dtype)


@pytest.mark.parametrize("op", [lk.sum, lk.mean], ids=lambda op: op.name)
def test_an_infinity_taken_for_zero(op):
    def wrong(x):
        return op(np.where(x == np.inf, 0, x), backend="host")

    assert not failures(op, op, whole("infinite"))
    assert failures(op, wrong, whole("infinite"))


@pytest.mark.parametrize("part", [np.real, np.imag])
@pytest.mark.parametrize(("op", "function"), [(lk.any, np.any), (lk.all, np.all)], ids=["any", "all"])
def test_a_test_of_half_a_complex_number(op, function, part):
    def is_deciding(case):
        return case.values.startswith(("lone along", "hole along")) and case.params == {"axis": -1}

    assert not failures(op, lambda x, axis: function(x, axis), is_deciding, "complex64")
    assert failures(op, lambda x, axis: function(part(x), axis), is_deciding, "complex64")


def test_a_softmax_whose_maximum_starts_too_high():
    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True, initial=-5e4))
        return weights / weights.sum(-1, keepdims=True)

    assert failures(lk.softmax, softmax, whole("far below zero"))


def test_a_sum_that_rounds_before_it_widens():
    def total(x, axis=None, *, dtype=None):
        return np.asarray(x.sum(axis, dtype="float64")).astype(x.dtype).astype(dtype)

    assert failures(lk.sum, total, lambda case: "dtype" in case.params, "float16")


def test_a_norm_that_takes_its_weight_for_the_dtype_of_x():
    def norm(x, weight):
        return lk.rms_norm(x, weight.view(x.dtype)[: len(weight)], backend="host")

    def is_mixed(case):
        return [x.dtype.name for x in case.arrays] == ["float16", "float32"]

    assert failures(lk.rms_norm, norm, is_mixed, ["float16", "bfloat16", "float32"])


def test_a_verdict_says_that_no_target_was_out_of_range():
    verdict = lk.check(lk.cross_entropy, cases=lk.Case("f32[5x7]; i64[5]"), backend="host")
    assert "`target` had no index out of range" in str(verdict)
