"""What one recorded run of a reference tells of a declared op."""

import numpy as np
import pytest

import labkit as lk
from labkit.cases.calls import infer

PAIR = "x[n, d] y[n, d]"


def declare(reference, inputs=PAIR, **more):
    return lk.declare("op", inputs=inputs, reference=reference, **more)


def check(op, impl, case="f32[9x40]; f32[9x40]"):
    return lk.check(op, impl, cases=[lk.Case(case, values="signed")], backend="host")


def into_plain(x, y):
    out = np.zeros(x.shape, x.dtype)
    out[:, ::2] = y[:, ::2]
    return out


def into_filled(x, y):
    out = np.full((len(x) + 1, x.shape[1]), -1e4, x.dtype)
    out[:-1] = x + y
    return out


EXACT = {
    "transpose": lambda x, y: x.T,
    "negate": lambda x, y: -x,
    "pick": lambda x, y: np.where(x > y, x, y),
    "maximum": lambda x, y: np.maximum(x, y),
    "sort": lambda x, y: np.sort(x),
    "pad": lambda x, y: np.pad(x, 1, constant_values=-3),
    "add": lambda x, y: x + y,
    "multiply, then move": lambda x, y: (x * y)[::-1],
    "double": lambda x, y: 2 * x,
    "cast": lambda x, y: x.astype("float16").astype(x.dtype),
    "a function with no rule": lambda x, y: np.delete(x, 1, 1),
    "a plain array": into_plain,
    "a plain array, negated": lambda x, y: -np.asarray(x),
    "into a filled array": into_filled,
    "casts that lose nothing": lambda x, y: x.astype("float32") + y.astype("float32"),
    "add, then negate": lambda x, y: -(x + y),
    "add, then fill": lambda x, y: np.where(x > -99, x + y, -np.inf),
    "add and subtract side by side": lambda x, y: np.concatenate([x + y, x - y], 1),
    "add, then ReLU": lambda x, y: np.maximum(x + y, -99),
    "a selection with no rule": lambda x, y: np.sort(np.partition(x, 3)[:, :4]),
    "into uninitialised memory": lambda x, y: np.add(x, y, out=np.empty_like(x)),
    "behind a guard": lambda x, y: x + y if np.isfinite(x).all() else x,
    "square": lambda x, y: np.square(x),
}


@pytest.mark.parametrize("reference", EXACT.values(), ids=EXACT)
def test_an_exact_op_stays_exact_by_default(reference):
    def one_off(x, y):
        result = np.array(reference(x, y))
        result[1, 2] = np.nextafter(result[1, 2], np.float32(np.inf))
        return result

    assert check(declare(reference), reference)
    (failure,) = check(declare(reference), one_off).failures
    assert (failure.index, failure.ulp) == ((1, 2), 1)
    assert "auto" not in str(failure)


def next_up(values):
    return np.nextafter(values, values.dtype.type(np.inf))


@pytest.mark.parametrize(
    ("inputs", "reference", "case"),
    [
        ("t[v, d] i[n]:index(v) p[n, d]", lambda t, i, p: t[i] + p, "f32[20x40]; i64[9]; f32[9x40]"),
        ("x[n, d] s[]", lambda x, s: x * s, "f32[9x40]; f32[]"),
        ("q[n, d]:int8 s[d]", lambda q, s: q * s, "i8[9x40]; f32[40]"),
    ],
)
def test_one_step_is_exact_beside_an_index_a_scale_or_bytes(inputs, reference, case):
    op = declare(reference, inputs)
    assert check(op, reference, case).require().max_ulp == 0
    assert check(op, lambda *arrays: next_up(reference(*arrays)), case).failures


def test_each_output_is_exact_or_not_by_its_own_steps():
    op = declare(lambda x, y: (x + y, (x + y) / 3), outputs="s[n, d] third[n, d]")
    assert check(op, lambda x, y: (x + y, next_up((x + y) / 3)))
    assert check(op, lambda x, y: (next_up(x + y), (x + y) / 3)).failures


def truncate(x):
    return (x.view("uint32") & 0xFFFFE000).view("float32").astype("float16")


@pytest.mark.parametrize("before", [lambda x, y: x.clip(-9, 9), lambda x, y: x + y, lambda x, y: x / 3 + y])
def test_a_cast_in_the_reference_lets_no_truncation_pass(before):
    op = declare(lambda x, y: before(x, y).astype("float16"), out_dtype="float16")
    assert check(op, op.reference)
    assert check(op, lambda x, y: truncate(before(x, y))).failures


def test_a_selection_may_pick_either_zero():
    op, case = declare(lambda x: np.maximum(x, 0), "x[n]"), lk.Case.of(np.array([-0.0, 1], "f4"))
    for impl in (lambda x: np.where(x > 0, x, 0), lambda x: np.where(x < 0, 0, x)):
        assert lk.check(op, impl, cases=[case], backend="host")


def test_an_index_may_be_a_key():
    op = declare(lambda x, at: x[[{0: 1}.get(i, i) for i in at]] / 3, "x[n+2, d] at[m]:index(n)")
    assert check(op, op.reference, "f32[9x40]; i64[5]")


def test_a_cast_that_truncates_is_found_in_a_write_to_two_caches():
    def write(keys, values, k, v, cast=lambda x: x.astype("float16")):
        keys[:1], values[:1] = cast(k), cast(v)
        return keys, values

    inputs = "keys[s, d]:float16 values[s, d]:float16 k[1, d] v[1, d]"
    op = declare(lambda a, b, k, v: write(a, b, k, v), inputs, outputs="", mutates="keys values")
    case = "f16[9x40]; f16[9x40]; f32[1x40]; f32[1x40]"
    assert check(op, lambda a, b, k, v: write(a, b, k, v), case)
    assert check(op, lambda a, b, k, v: write(a, b, k, v, truncate), case).failures


def test_a_product_that_may_be_rounded_is_not_exact():
    op = declare(lambda x, y: lk.rounded(x * y), out_dtype="float32")
    for impl in (lambda x, y: (x * y).astype("f4"), lambda x, y: x.astype("f4") * y):
        assert check(op, impl, "f16[9x40]; f16[9x40]")


def test_complex_values_have_no_bound_and_are_judged_without_one():
    op, case = declare(lambda x, y: np.conj(x) * 2 + y, dtypes="all"), "c64[9x40]; c64[9x40]"
    assert check(op, op.reference, case)
    assert check(op, lambda x, y: x * 2 + y, case).failures


def test_a_copy_keeps_the_sign_of_zero():
    op, case = declare(lambda x: x[::-1], "x[n]"), lk.Case.of(np.array([-0.0, 1], "f4"))
    assert lk.check(op, lambda x: x[::-1] + 0, cases=[case], backend="host").failures


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_an_exact_op_needs_no_bound_in_any_dtype(dtype):
    op, case = declare(lambda x, y: x - y, dtypes=dtype), f"{dtype}[9x40]; {dtype}[9x40]"
    assert check(op, lambda x, y: x - y, case)
    assert check(op, lambda x, y: x - y + (x.real > 9), case).failures


def add_twice_through_a_view(x, y):
    total = x + y
    view = total[:]
    view += y
    return total


ROUNDED = {
    "divide": (lambda x, y: x / y, lambda x, y: x * (1 / y)),
    "two steps": (lambda x, y: x * y + y, lambda x, y: (x + 1) * y),
    "a constant that is rounded": (lambda x, y: x * 0.1, lambda x, y: x / np.float32(10)),
    "a table": (
        lambda x, y: x * np.cos(np.arange(x.shape[1])),
        lambda x, y: x * np.cos(np.arange(40, dtype="f4")),
    ),
    "a sum": (lambda x, y: x.sum(1), lambda x, y: x.cumsum(1)[:, -1]),
    "through a view": (add_twice_through_a_view, lambda x, y: x + 2 * y),
    "a branch": (lambda x, y: x / 3 if (x < 0).any() else x, lambda x, y: x * np.float32(1 / 3)),
}


@pytest.mark.parametrize(("reference", "impl"), ROUNDED.values(), ids=ROUNDED)
def test_any_other_op_has_a_derived_bound_by_default(reference, impl):
    assert check(declare(reference), impl).require().budgets == {"float32": "auto"}
    assert check(declare(reference), lambda x, y: impl(x, y) * np.float32(1.001)).failures


def in_blocks(x, y):
    total = x[:, :16]
    for start in range(16, x.shape[1] - 15, 16):
        total = total + x[:, start : start + 16]
    return total


def test_a_reference_that_rounds_only_on_larger_arrays_has_a_bound_there():
    op, case = declare(in_blocks), "f32[9x160]; f32[9x160]"
    assert check(op, lambda x, y: x.reshape(9, 10, 16)[:, ::-1].sum(1), case)
    assert check(op, lambda x, y: in_blocks(x, y) * np.float32(1.001), case).failures


def test_so_has_a_sum_of_one_term_on_small_arrays():
    op = declare(lambda x, y: x.astype("float32")[:, ::16].sum(1))
    assert check(op, lambda x, y: x[:, ::16][:, ::-1].cumsum(1)[:, -1], "f32[9x4096]; f32[9x4096]")


def test_so_has_a_mean_of_equal_terms():
    op = declare(
        lambda x, at: np.stack([row[: 1 + i].mean() for row, i in zip(x, at, strict=True)]),
        "x[n, d] at[n]:index(d)",
    )
    case = lk.Case.of(np.full((1, 1032), 1.7, "f4"), np.array([1031]))
    assert (
        lk.check(op, lambda x, at: x.cumsum(1)[:, -1] / 1032, cases=[case], backend="host").require().max_ulp
    )


def test_so_has_one_whose_loops_count_on_its_indices():
    def segments(x, ends):
        return np.stack([x[: int(end)].sum(0) for end in ends])

    op = declare(segments, "x[n, d] ends[b]:index(n)")
    assert check(op, lambda x, ends: np.stack([x[:end][::-1].sum(0) for end in ends]), "f32[90x40]; i64[6]")


def test_a_narrower_output_may_be_rounded_twice():
    op = declare(lambda x, y: x + y, out_dtype="float16")
    case = lk.Case.of(np.full((1, 1), 2049, "f4"), np.full((1, 1), 2.0**-20, "f4"))
    assert lk.check(op, lambda x, y: (x + y).astype("f2"), cases=[case], backend="host")


def test_it_tells_an_outputs_shape_and_the_largest_step():
    op = declare(lambda x, y: (x[:, None] * y).sum(1).T)
    call = infer(op, lk.Case("f32[300x20]; f32[300x20]"))
    assert (call.outputs[0].shape, call.largest_step) == ((20, 300), 300 * 300 * 20)


def test_the_references_result_overrules_the_forecast():
    op = declare(lambda x, y: x[:, :30])
    assert check(op, op.reference)


def test_a_reference_that_cuts_rows_into_heads_is_recorded_too():
    op = declare(lambda x, y, heads=8: x.reshape(len(x), heads, -1).swapaxes(1, 2))
    assert check(op, op.reference).require().budgets == {"float32": 0}


def test_a_check_records_once_and_the_next_one_again():
    runs, divisor = [], [1]

    def reference(x):
        runs.append(type(x).__name__)
        return x if divisor[0] == 1 else x / divisor[0]

    op, cases = declare(reference, "x[n]"), [lk.Case(f"f32[{n}]") for n in (3, 5, 800)]
    assert lk.check(op, np.copy, cases=cases, backend="host").budgets == {"float32": 0}
    assert runs.count("_Recorded") == 1
    divisor[0] = 3
    assert lk.check(op, lambda x: x * np.float32(1 / 3), cases=cases, backend="host")
