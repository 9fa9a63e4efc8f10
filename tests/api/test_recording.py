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


def test_a_copy_keeps_the_sign_of_zero():
    op, case = declare(lambda x: x[::-1], "x[n]"), lk.Case.of(np.array([-0.0, 1], "f4"))
    assert lk.check(op, lambda x: x[::-1] + 0, cases=[case], backend="host").failures


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_an_exact_op_needs_no_bound_in_any_dtype(dtype):
    op, case = declare(lambda x, y: x - y, dtypes=dtype), f"{dtype}[9x40]; {dtype}[9x40]"
    assert check(op, lambda x, y: x - y, case)
    assert check(op, lambda x, y: x - y + (x.real > 9), case).failures


ROUNDED = {
    "divide": (lambda x, y: x / y, lambda x, y: x * (1 / y)),
    "two steps": (lambda x, y: x * y + y, lambda x, y: (x + 1) * y),
    "a constant that is rounded": (lambda x, y: x * 0.1, lambda x, y: x / np.float32(10)),
    "a table": (
        lambda x, y: x * np.cos(np.arange(x.shape[1])),
        lambda x, y: x * np.cos(np.arange(40, dtype="f4")),
    ),
    "a sum": (lambda x, y: x.sum(1), lambda x, y: x.cumsum(1)[:, -1]),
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
