"""What `check` covers, counts and says."""

import functools

import numpy as np
import pytest

import labkit as lk
from labkit.checks.sanitizer import read_log
from labkit.errors import Unsupported
from labkit.ops import BUILTINS
from tests import numpy_rules as rules
from tests.checks import impls

on_host = functools.partial(lk.check, backend="host")
LINE = [lk.Case("float32[300]; float32[300]", values="wide")]


@pytest.mark.parametrize("name", BUILTINS)
def test_every_built_in_passes_on_a_gpu(cuda, name):
    other = rules.REAL[1 + list(BUILTINS).index(name) % (len(rules.REAL) - 1)]
    dtypes = ["float16", "float32" if name in rules.ROW_OPS else other.name]
    verdict = lk.check(name, dtypes=["uint8", "int64"] if name in rules.ON_BITS else dtypes).require()
    assert all("no elements" in reason or "could be judged" in reason for reason in verdict.left_out)
    assert not verdict.left_out or name in rules.REDUCTIONS + rules.ROW_OPS


def test_a_built_in_passes_with_nothing_skipped(backend):
    verdict = lk.check(lk.masked_fill, dtypes="bf16", backend=backend.name).require()
    assert (verdict.impl, verdict.backend, verdict.left_out, verdict.guarded) == (
        "labkit",
        backend.name,
        {},
        True,
    )


@pytest.mark.parametrize("name", rules.UNARY + rules.BINARY + rules.OF_LAYERS)
def test_each_reference_agrees_with_an_independent_one(name):
    """On the special values, where libraries have their quirks."""

    def independent(*operands):
        return rules.expected(name, *operands)[0]

    arity = len(BUILTINS[name].definition.signature.inputs)
    cases = [lk.Case("; ".join([f"{dtype}[4096]"] * arity), values="special") for dtype in rules.REAL[1:]]
    assert on_host(name, independent, cases=cases).require().passed == len(cases)


@pytest.mark.parametrize(
    ("op", "impl", "dtypes"),
    [
        (lk.divide, np.divide, "float16, uint64"),
        (lk.less_equal, lambda x, y: x <= y, "int64, uint64"),
        (lk.where, np.where, "float32"),
        (lk.one_hot, lambda indices, depth: (indices[..., None] == np.arange(depth)).astype("f4"), "int32"),
    ],
)
def test_right_numpy_expressions_pass(op, impl, dtypes):
    assert on_host(op, impl, dtypes=dtypes).require().passed >= 60


def test_the_cases_cover_what_the_manual_promises():
    seen = []

    def spy(x, y, out=None, axis=None):
        seen.append((x, y, axis))
        raise RuntimeError

    on_host(lk.add, spy, dtypes="float16, int64")
    pairs = [(x, y) for x, y, _ in seen if np.ndim(x) and np.ndim(y) and x.dtype == y.dtype == "f2"]
    assert {0, 1, 7, 8, 9, 255, 256, 257, 1023, 1025} <= {x.size for x, _ in pairs}
    assert max(x.size for x, _ in pairs) > 10**6
    assert {np.ndim(x) for x, _, _ in seen} == set(range(7))
    assert {(x.ctypes.data % 16, y.ctypes.data % 16) for x, y in pairs if x.strides == y.strides == (2,)} == {
        pair for skip in range(0, 16, 2) for pair in ((skip, 0), (0, skip), (skip, skip))
    }
    for operand in (0, 1):
        assert {(4,), (-2,), (2, 74)} <= {pair[operand].strides for pair in pairs}
        assert any(pair[operand].ndim < pair[1 - operand].ndim for pair in pairs)
    assert any(axis == 0 for *_, axis in seen)
    assert any(np.result_type(x) != np.result_type(y) for x, y, _ in seen if np.ndim(x) and np.ndim(y))
    assert any(type(y) is int and y == 2**53 + 1 for _, y, _ in seen)
    met = {
        pair
        for x, y in pairs
        if x.shape == y.shape == (8192,)
        for pair in zip(x.view("u2"), y.view("u2"), strict=True)
    }
    special = [0x0000, 0x8000, 0x0001, 0x7BFF, 0x7C00, 0xFC00, 0x7E00]
    assert {(x, y) for x in special for y in special} <= met


def test_what_is_skipped_is_counted_and_never_passes():
    whole, dense = (on_host(lk.add, impl, dtypes="int8") for impl in (np.add, lk.dense_only(np.add)))
    assert dense.ok
    assert dense.passed + dense.left_out.total() == whole.passed + whole.left_out.total()
    assert f"skipped: {whole.passed - dense.passed} cases, as it takes dense arrays only" in str(dense)
    nothing = on_host(lk.add, lk.dense_only(np.add), cases=[lk.Case("int8[4] strided; int8[4]")])
    assert not nothing
    assert str(nothing).startswith("NOTHING WAS CHECKED: numpy.add as add")


def test_more_rows_than_a_grid_has_blocks_along_y_are_tried():
    def a_block_a_row(x, y):
        if np.ndim(x) == 2 and len(x) > 65_535:
            raise lk.LaunchError("invalid configuration")
        return x + y

    assert on_host(lk.add, a_block_a_row, dtypes="int8").hints == ["only when an operand is broadcast"]


def test_an_argument_that_was_asked_for_is_never_skipped():
    verdict = on_host(lk.add, lambda x, y: x + y, dtypes="int8", params={"axis": 0})
    assert "unexpected keyword argument 'axis'" in verdict.failures[0].what


@pytest.mark.parametrize(
    ("impl", "message"),
    [
        (lambda x, y: x.astype("f8") + y, "returned float64 of shape (300,), not float32"),
        (lambda x, y: (x + y)[None], "of shape (1, 300), not"),
        (lambda x, y: None, "returned NoneType"),
        (lambda x, y: np.add(x, y, out=x), "changed its input `x`"),
        (lambda x, y: 1 // 0, "raised ZeroDivisionError"),
        (lambda x, y, out: x + y, "never written"),
        (lambda x, y, out=None: x - y if out is None else np.add(x, y, out=out), "elements are wrong"),
    ],
)
def test_guards(impl, message):
    with pytest.raises(AssertionError, match=r"^FAILED: impl as add") as raised:
        on_host(lk.add, impl, cases=LINE).require()
    assert message in str(raised.value)
    assert "replay: lk.check(lk.add, impl, cases=" in str(raised.value)


def test_a_kernel_that_does_not_compile_is_tried_once_a_dtype():
    def impl(x):
        raise lk.CompileError("oops is undefined")

    verdict = on_host(lk.abs, impl, dtypes="int8, float32")
    assert [failure.what for failure in verdict.failures] == ["raised CompileError: oops is undefined"] * 2
    assert verdict.left_out["the kernel did not compile for their dtypes"] > 100


def test_complex_quotients_are_judged_by_their_modulus_on_finite_inputs(backend):
    cases = [lk.Case(f"{dtype}[20000]; {dtype}[20000]", values="special") for dtype in ("c64", "c128")]
    assert "overflow" not in str(lk.check(lk.divide, cases=cases, backend=backend.name).require())
    textbook = on_host(lk.divide, lambda x, y: x * y.conj() / (y * y.conj()).real, cases=cases)
    assert len(textbook.failures) == 2


def test_a_write_between_the_elements_of_a_strided_output_is_seen():
    def fills_the_gaps(x, y, out):
        np.lib.stride_tricks.as_strided(out, (2 * out.size - 1,), (out.itemsize,))[...] = 0
        np.add(x, y, out=out)

    verdict = on_host(lk.add, fills_the_gaps, cases=[lk.Case("int32[9]; int32[9]", out="strided")])
    assert "outside its output, at byte 4 " in verdict.failures[0].what


def test_a_scalar_is_shown_under_its_own_name():
    verdict = on_host(lk.subtract, lambda x, y: y - x, cases=[lk.Case("100; int8[1]")])
    (failure,) = verdict.failures
    assert str(failure).startswith(
        f"1 of 1 elements is wrong; at (0,): x = 100, y = {100 - failure.wanted}, got"
    )


def test_the_budget_is_exact_and_an_overflow_within_it_is_counted():
    op = lk.elementwise("same", "x", inputs="x", reference=np.positive, ulp={"float16": 2})

    def nudged(ulps):
        def impl(x):
            bits = x.view("u2")
            return np.where(np.isfinite(x), np.minimum(bits + ulps, bits & 0x8000 | 0x7C00), bits).view("f2")

        return on_host(op, impl, cases=[lk.Case("float16[99]", values="special")])

    assert (nudged(2).ok, nudged(2).max_ulp, nudged(3).ok) == (True, 2, False)
    assert "overflow:" in str(nudged(2))


def test_an_absolute_allowance_passes_a_cancelling_formula_and_is_printed():
    def verdict(atol):
        op = lk.elementwise("tanh", "tanh(x)", inputs="x", reference=np.tanh, ulp=2, atol=atol)
        return on_host(
            op, lambda x: 1 - 2 / (np.exp(2 * x) + 1), cases=[lk.Case("float32[999]", values="wide")]
        )

    assert "an absolute error of 1e-06 passes" in str(verdict(1e-6).require())
    assert not verdict(0)
    assert not verdict(1e-9)


def row_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.slow
def test_an_op_declared_by_its_reference_checks_several_launches(backend):
    op = lk.declare(
        "softmax", inputs="x[rows, columns]", reference=row_softmax, dtypes="f32", ulp=8, atol=1e-7
    )
    assert lk.check(op, impls.softmax(shifted=True), backend=backend.name).require().passed > 60
    overflowing = lk.check(op, impls.softmax(shifted=False), backend=backend.name)
    assert "NaN against a number" in "".join(map(str, overflowing.failures))


def test_named_dimensions_tie_the_operands_shapes_together():
    def scaled_sums(x, weight, scale=1):
        return (x * weight).sum(-1) * scale

    op = lk.declare("sums", inputs="x[rows, columns] weight[columns]", reference=scaled_sums, dtypes="int64")
    on_host(op, lambda x, weight, scale: x @ weight * scale, params={"scale": [2, 3]}).require()
    verdict = on_host(op, lambda x, weight: x[:, :1024] @ weight[:1024])
    assert verdict.failures[0].case.text == "int64[3x1025]; int64[1025]"


def test_a_fused_op_is_checked_against_its_unfused_chain(backend):
    def chain(x, y):
        return x * y + x

    stepwise, wide = lk.fuse(chain), lk.fuse(chain, wide=True)
    cases = [lk.Case("float16[999]; float16[999]", values="wide"), lk.Case("float16[9x33]; 0.1")]
    lk.check(stepwise, cases=cases, backend=backend.name).require()
    lk.check(wide, cases=cases, backend=backend.name).require()
    assert len(lk.check(stepwise, wide, cases=cases, backend=backend.name).failures) == 2


def test_a_fused_functions_masks_are_found_by_trying():
    op = lk.fuse(lambda x, hide: lk.masked_fill(x, hide, 3))
    verdict = on_host(op, lk.dense_only(lambda x, hide: np.where(hide, np.float32(3), x)), dtypes="float32")
    assert verdict.require().passed >= 50


def test_a_chain_is_checked_on_the_ranks_that_it_takes():
    op = lk.fuse(lambda x: x * x.shape[-6])
    verdict = on_host(op, lambda x: x * x.shape[0], dtypes="int32").require()
    assert {len(outcome.case.arrays[0].shape) for outcome in verdict.outcomes} == {6}


def test_an_outer_product_is_not_tried_on_a_million_by_a_million():
    op = lk.fuse(lambda x: x[..., None] < x)
    verdict = on_host(op, lk.dense_only(lambda x: x[..., None] < x), dtypes="int8").require()
    assert verdict.left_out["their results are too large"] == 12


def test_a_verdict_shows_a_users_text_as_text():
    def impl(x, y):
        raise ValueError("<b>bold")

    verdict = on_host(lk.add, impl, cases=LINE)
    assert "&lt;b&gt;bold" in verdict._repr_html_()
    assert ">max ULP</th>" in verdict._repr_html_()
    assert verdict.record().items() >= {"ok": False, "passed": 0, "failed": 1, "text": str(verdict)}.items()


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (["ad"], {}, ValueError, "Did you mean 'add'"),
        ([np.add], {}, TypeError, "Expected an op"),
        ([lk.add, 3], {}, TypeError, "callable"),
        ([lk.less], {"dtypes": "complex64"}, TypeError, "does not take complex64"),
        ([lk.one_hot], {"params": {"dept": 3}}, ValueError, "Did you mean 'depth'"),
        ([lk.one_hot], {"params": {"depth": -1}}, ValueError, "positive"),
        ([lk.add], {"cases": ["int8[3]; int8[3]"]}, TypeError, r"lk\.Case"),
        ([lk.add], {"cases": LINE, "dtypes": "int8"}, TypeError, "Leave out dtypes"),
        ([lk.add], {"cases": [lk.Case("int8[3]; int8[4]")]}, ValueError, "do not broadcast"),
        ([lk.add], {"huge": True}, lk.BackendError, "cuda"),
        ([lk.declare("total", inputs="x[n]", reference=np.sum)], {}, TypeError, "Give check an impl"),
    ],
)
def test_bad_arguments(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        on_host(*arguments, **keywords)


def test_a_sanitizers_log_is_read_and_a_failure_to_run_is_no_pass():
    start = "========= COMPUTE-SANITIZER\nlabkit: case 0\nlabkit: case 1\n"
    assert read_log(0, f"{start}========= ERROR SUMMARY: 0 errors") is None
    finding = "========= Invalid read\n=========     at add+0x90\n=========\nlabkit: case 2\n"
    assert read_log(86, start + finding) == (1, "Invalid read; at add+0x90")
    with pytest.raises(lk.BackendError, match="could not run"):
        read_log(1, f"{start}ImportError\n========= ERROR SUMMARY: 0 errors")


def plain_one_hot(indices, depth):
    return (indices[..., None] == np.arange(depth)).astype("float32")


def test_an_impl_need_not_take_an_argument_that_is_at_its_default():
    assert on_host(lk.one_hot, plain_one_hot, dtypes="float32").require().passed > 50
    case = lk.Case("int64[9]", {"depth": 3, "dtype": "float16"})
    assert on_host(lk.one_hot, plain_one_hot, cases=[case]).passed == 0


def test_an_impl_that_requires_an_optional_argument_is_given_the_default():
    def impl(indices, depth, dtype):
        return plain_one_hot(indices, depth).astype(dtype)

    on_host(lk.one_hot, impl, cases=[lk.Case("int64[9]", {"depth": 3})]).require()


@pytest.mark.parametrize("axis", [0, 2])
def test_an_impl_that_ignores_the_axis_that_was_asked_for_fails(axis):
    verdict = on_host(lk.add, lambda x, y, axis: x + y, dtypes="int8", params={"axis": axis})
    assert len(verdict.failures) == 2


def test_by_default_the_dtypes_are_those_that_hold_a_given_scalar():
    def impl(x, mask, value):
        raise Unsupported("only the dtypes count")

    verdict = on_host(lk.masked_fill, impl, params={"value": 1e300})
    checked = {outcome.case.arrays[0].dtype.name for outcome in verdict.outcomes}
    assert checked == {"bool", "float64", "complex128"}


def test_a_case_spells_its_dtype_parameter_in_full():
    for given in ("f16", np.float16):
        assert lk.Case("float32[8]", {"dtype": given}).key == "float32[8] dtype=float16"
