"""Reductions and row ops against NumPy, over random dtypes, axes, strides and offsets."""

import numpy as np
import pytest
from hypothesis import strategies as st

import labkit as lk
from labkit.checks.check import generate
from labkit.checks.checker import Checker
from tests.numpy_rules import ALL, BF16, FLOATS, REAL, cast, plain
from tests.strategies import axes_of, for_examples, shapes, views
from tests.transfer import run, upload_views

EXACT = ["max", "min", "argmax", "argmin", "any", "all"]
INF, NAN = np.inf, np.nan


def tame(x):
    """The same view, with small whole numbers for floats, whose sums are exact in any order."""
    if x.dtype in FLOATS or x.dtype.kind == "c":
        whole = x.base.view(np.uint8).view(x.dtype)
        whole[...] = cast(np.random.default_rng(0).integers(-4, 5, whole.size), x.dtype)
    return x


def wide(x):
    return plain(x).astype(np.result_type(plain(x), "float64"))


@pytest.mark.parametrize("name", EXACT)
def test_exact_reductions(backend, name):
    @for_examples(backend, 5)
    def _(draw):
        x = draw(views(draw(shapes()), draw(st.sampled_from(ALL if name in ("any", "all") else REAL))))
        given = {"axis": draw(axes_of(x.ndim, several="arg" not in name)), "keepdims": draw(st.booleans())}
        try:
            wanted = np.asarray(getattr(np, name)(plain(x), **given))
        except ValueError:
            with pytest.raises(ValueError, match="no elements"):
                run(backend, getattr(lk, name), x, **given)
            return
        got = run(backend, getattr(lk, name), x, **given)
        assert got.dtype == (x.dtype if name in ("max", "min") else wanted.dtype)
        np.testing.assert_array_equal(plain(got), wanted, strict=True)


def test_sums_and_means(backend):
    @for_examples(backend, 12)
    def _(draw):
        x = tame(draw(views(draw(shapes()), draw(st.sampled_from(ALL)))))
        given = {"axis": draw(axes_of(x.ndim)), "keepdims": draw(st.booleans())}
        is_whole = x.dtype.kind in "biu"
        total = np.asarray(np.sum(x if is_whole else wide(x), **given))
        lk.assert_close(run(backend, lk.sum, x, **given), total if is_whole else cast(total, x.dtype))
        if x.size:
            mean, dtype = np.mean(wide(x), **given), np.dtype("float64") if is_whole else x.dtype
            got = run(backend, lk.mean, x, **given)
            assert (got.dtype, got.shape) == (dtype, mean.shape)
            scale = 1e-14 * np.abs(wide(x)).max() if is_whole else 0
            np.testing.assert_allclose(wide(got), wide(cast(mean, dtype)), 1e-6, scale)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def assert_rounded(got, wanted, dtype):
    """Within float32's or float64's error of the exact result, and then rounded."""
    assert (got.dtype, got.shape) == (dtype, wanted.shape)
    error = 1e-12 if dtype == "float64" else 2e-5
    rounding = {"float16": 2.0**-11, "bfloat16": 2.0**-8}.get(dtype.name, 0)
    np.testing.assert_allclose(wide(got), wanted, rounding + error, max(error / 10, 1e-7 * (rounding > 0)))


def test_softmax_along_any_axes(backend):
    @for_examples(backend, 8)
    def _(draw):
        x = tame(draw(views(draw(shapes().filter(all)), draw(st.sampled_from(FLOATS)))))
        axis = draw(axes_of(x.ndim))
        name, finish = draw(st.sampled_from([("softmax", np.exp), ("log_softmax", np.asarray)]))
        assert_rounded(run(backend, getattr(lk, name), x, axis), finish(log_softmax(wide(x), axis)), x.dtype)


def test_norms_and_cross_entropy(backend):
    @for_examples(backend, 3)
    def _(draw):
        shape, dtype = draw(shapes().filter(lambda s: s and all(s))), draw(st.sampled_from(FLOATS))
        x, weight, bias = (tame(draw(views(each, dtype))) for each in (shape, shape[-1:], shape[-1:]))
        v, w, b = map(wide, (x, weight, bias))
        scaled = v / np.sqrt((v * v).mean(-1, keepdims=True) + 0.5) * w
        assert_rounded(run(backend, lk.rms_norm, x, weight, eps=0.5), scaled, dtype)
        normed = (v - v.mean(-1, keepdims=True)) / np.sqrt(v.var(-1, keepdims=True) + 1e-5) * w + b
        assert_rounded(run(backend, lk.layer_norm, x, weight, bias), normed, dtype)
        target = np.asarray(np.random.default_rng(0).integers(0, shape[-1], shape[:-1]))
        loss = -np.take_along_axis(log_softmax(v, -1), target[..., None], -1)[..., 0]
        assert_rounded(run(backend, lk.cross_entropy, x, target), loss, dtype)


def f32(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize(
    ("op", "args", "keywords", "wanted"),
    [
        (lk.sum, [np.ones(4099, "float16")], {}, np.float16(4100)),  # one by one it would stop at 2,048
        (lk.mean, [np.full(3, 60_000, "float16")], {}, np.float16(60_000)),
        (lk.sum, [np.full(3, 100, "int8")], {"dtype": "int8"}, np.int8(44)),
        (lk.sum, [f32(1.5, 2.5)], {"dtype": "int32"}, np.int32(3)),
        (lk.sum, [np.array([255, 255], "uint8")], {}, np.uint64(510)),
        (lk.sum, [np.array([2, 0, 7], "uint8").view(bool)], {}, np.int64(2)),
        (lk.sum, [2.5], {}, np.float64(2.5)),
        (lk.sum, [np.empty((2, 0), "float32"), 1], {}, f32(0, 0)),
        (lk.mean, [np.empty((2, 0), "float32"), 1], {}, f32(NAN, NAN)),
        (lk.all, [np.empty((2, 0)), 1], {}, np.array([True, True])),
        (lk.any, [np.empty(0)], {}, np.False_),
        (lk.max, [np.empty((0, 3), "float32"), 1], {}, f32()),
        (lk.max, [f32(-0.0, 0.0, -0.0)], {}, np.float32(0.0)),
        (lk.min, [f32(0.0, -0.0, 0.0)], {}, np.float32(-0.0)),
        (lk.max, [f32(1, NAN, INF)], {}, np.float32(NAN)),
        (lk.argmax, [f32(1, INF, NAN, NAN)], {}, np.int64(2)),
        (lk.argmax, [f32(-INF, -INF, -INF, -INF)], {}, np.int64(0)),
        (lk.argmin, [f32(1, 0.0, -0.0, 0.0)], {}, np.int64(1)),
        (lk.argmax, [np.array([[0, 1], [1, 0]], "int8").T], {}, np.int64(1)),  # in C order, not in memory's
        (lk.softmax, [f32([-INF, -INF], [-INF, 3], [INF, 0])], {}, f32([NAN, NAN], [0, 1], [NAN, NAN])),
        (lk.softmax, [np.empty((2, 0), "float32")], {}, np.empty((2, 0), "float32")),
        (lk.rms_norm, [cast([[3, -3]], BF16), f32(1, 2)], {"eps": 0}, cast([[1, -2]], BF16)),
        (
            lk.cross_entropy,
            [f32(*[[0, -INF]] * 5, [NAN, 0]), np.array([0, 1, 2, -1, 2**32, -100])],
            {},
            f32(0, INF, NAN, NAN, NAN, 0),
        ),
        (lk.cross_entropy, [f32([0, -INF]), np.array([1], "uint8")], {"ignore_index": 1}, f32(0)),
    ],
)
def test_known_values(backend, op, args, keywords, wanted):
    got = op(*upload_views(backend, *args), **keywords, backend=backend.name)
    lk.assert_close(got, np.asarray(wanted))


X = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: lk.sum(X, 2), ValueError, "sum: axis.*out of bounds"),
        (lambda: lk.sum(X, (0, -2)), ValueError, "repeated axis"),
        (lambda: lk.sum(X, 1.0), TypeError, "axis must be"),
        (lambda: lk.sum(X, [0]), TypeError, "axis must be"),
        (lambda: lk.sum(X, keepdims="no"), TypeError, "True or False"),
        (lambda: lk.argmax(X, (0, 1)), TypeError, "an integer or None"),
        (lambda: lk.max(X[:, :0], 1), ValueError, "max of no elements"),
        (lambda: lk.max(X.astype(complex)), TypeError, "no order"),
        (lambda: (lk.sum(X), lk.sum(X, out=())), TypeError, "`out` is 0 arrays"),
        (lambda: lk.sum(X, 1, out=X), ValueError, "`out` has shape"),
        (lambda: lk.softmax(X.astype(int)), TypeError, "takes an array of floats"),
        (lambda: lk.rms_norm(X, X[:, 0]), ValueError, "as long as the last axis"),
        (lambda: lk.layer_norm(X, X[0], X[0], eps=-1), ValueError, "eps must be"),
        (lambda: lk.cross_entropy(X, X[:, 0]), TypeError, "integer dtype"),
        (lambda: lk.cross_entropy(X, np.arange(3)), ValueError, r"must have shape \(2,\)"),
        (lambda: lk.fuse(lambda x: x.sum(-1))(X), lk.TraceError, r"Write lk\.sum"),
        (lambda: lk.fuse(lambda x, e: lk.rms_norm(x, x, eps=e))(X[0], 1.0), lk.TraceError, "keyword-only"),
        (lambda: lk.softmax(X, tuning=lk.Tuning(hold="registers", splits=2)), ValueError, "split over"),
        (lambda: lk.sum(X, tuning=lk.Tuning(tile=8)), ValueError, "only reductions"),
        (lambda: lk.add(X, X, tuning=lk.Tuning(team=8)), ValueError, "no reduction"),
        (lambda: lk.sum(X, tuning=lk.Tuning(hold="shared")), ValueError, "several passes"),
        (lambda: lk.sum(X, tuning=lk.Tuning(walk="rows", cluster=2)), ValueError, "clusters have at most 1"),
    ],
)
def test_bad_input_is_named(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_out_may_be_the_input_or_a_part_of_it(backend):
    x = np.random.default_rng(0).integers(-4, 5, (300, 40)).astype("float32")
    (moved,) = upload_views(backend, x)
    lk.sum(moved, 1, out=moved[::-1, 0])
    lk.assert_close(moved[::-1, 0], x.sum(1))
    (moved,) = upload_views(backend, x)
    wanted = backend.download(lk.softmax(moved))
    assert lk.softmax(moved, out=moved) is moved
    lk.assert_close(moved, wanted)


def test_a_star_import_leaves_pythons_names_alone():
    names = {}
    exec("from labkit import *", names)
    assert {"mean", "softmax"} <= names.keys()
    assert not names.keys() & {"sum", "max", "min", "any", "all"}


def test_a_tuple_of_axes_is_one_value_in_a_sweep():
    run = lk.sweep(lk.sum, shapes="3x4x5", params={"axis": (0, 2)}, peers=[], backend="host", rounds=1)
    assert [(row["params"], row["status"]) for row in run.rows] == [("axis=(0, 2)", "ok")]


@pytest.mark.parametrize(
    ("impl", "takes_axis"),
    [
        (lambda x: x.sum(), False),
        (lambda x, out: x.sum(out=out), False),
        (lambda x, *, axis=None: x.sum(axis), True),
        (lambda x, dim=None: x.sum(dim), True),
        (lambda x, keepdims=False, axis=None: x.sum(axis, keepdims=keepdims), True),
    ],
)
def test_an_impl_gets_the_axis_where_it_takes_it(host, impl, takes_axis):
    cases = [lk.Case("int64[3x5]", params) for params in ({}, {"axis": 1})]
    first, second = Checker(lk.sum, lk.impl(impl), host, asked=()).run_all(cases)
    assert first.passed
    assert second.passed if takes_axis else second.left_out == "it takes no `axis`"


def reading_only(count, name):
    def lazy(x, axis=None):
        return np.asarray(getattr(np, name)(x.ravel()[:count] if axis is None else x[..., :count], axis))

    return lazy


@pytest.mark.parametrize(("name", "dtype"), [("any", "bool"), ("all", "float32"), ("any", "int8")])
@pytest.mark.parametrize("axis", [None, -1])
def test_a_check_has_rows_that_one_late_element_decides(name, dtype, axis):
    op, lazy = getattr(lk, name), reading_only(4000, name)
    cases = [
        case for case in generate(op, lk.impl(lazy), dtype, {"axis": axis}, 0)[0] if "5x8200" in case.text
    ]
    assert lk.check(op, lazy, cases=cases, backend="host").failures


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("max", "bfloat16"), ("min", "uint8"), ("argmax", "uint8"), ("any", "bool"), ("all", "int8")],
)
@pytest.mark.parametrize("axis", [None, -1])
def test_a_sweep_does_not_time_an_impl_that_reads_half_of_each_row(name, dtype, axis):
    impls = {"whole": reading_only(None, name), "half": reading_only(8192, name)}
    run = lk.sweep(
        name, impls, shapes="16x16384", dtypes=dtype, params={"axis": axis}, backend="host", rounds=1
    )
    assert [row["status"] for row in run.rows] == ["ok", "wrong"]


def test_a_wider_out_gets_the_unrounded_sum(backend):
    x, out = upload_views(backend, np.full(3000, 100, "float16"), np.zeros((), "float32"))
    lk.assert_close(lk.sum(x, out=out), np.float32(300_000))


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("into", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("x", [np.full(3, 2**62), np.full(3, -(2**63)), np.full(3, 2**63, "uint64")], ids=str)
def test_integers_do_not_wrap_on_their_way_to_a_float_out(backend, name, into, x):
    wanted = getattr(np, name)(x, out=np.zeros((), "float64")).astype(into)
    moved, out = upload_views(backend, x, np.zeros((), into))
    lk.assert_close(getattr(lk, name)(moved, out=out), wanted)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32"])
@pytest.mark.parametrize("into", ["int64", "float64"])
def test_narrow_integers_into_a_wider_out(backend, dtype, into):
    x = np.full(70_000, 1 if dtype == "bool" else np.iinfo(dtype).max, dtype)
    moved, out = upload_views(backend, x, np.zeros((), into))
    lk.assert_close(lk.sum(moved, out=out), np.sum(x, out=np.zeros((), into)))


@pytest.mark.parametrize("tuning", [{}, {"hold": "none"}, {"splits": 2}], ids=str)
@pytest.mark.parametrize("ignored", [-100, 1])
def test_an_ignored_row_may_hold_anything(backend, tuning, ignored):
    logits = f32([-INF] * 4, [NAN, 0, 0, 0], [0, INF, 0, 0], [0] * 4, [0] * 4)
    target, dy = np.array([ignored] * 4 + [2]), f32(1, 1, 1, NAN, 1)
    dy, logits, target = upload_views(backend, dy, logits, target)
    keywords = {"ignore_index": ignored, "tuning": lk.Tuning(**tuning)}
    assert backend.download(lk.cross_entropy(logits, target, **keywords))[:4].tolist() == [0] * 4
    gradient = lk.grad(lk.cross_entropy)
    wanted = [[0] * 4] * 4 + [[0.25, 0.25, -0.75, 0.25]]
    assert backend.download(gradient(dy, logits, target, **keywords)).tolist() == wanted
    second = lk.grad(gradient, "logits")(
        backend.upload(np.ones((5, 4), "float32")), dy, logits, target, **keywords
    )
    assert backend.download(second)[:4].tolist() == wanted[:4]
