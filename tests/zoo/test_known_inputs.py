"""Inputs whose right answer is known without the reference: the twin gives it, and the fault is rejected."""

from dataclasses import replace

import numpy as np
import pytest

import labkit as lk
from tests.zoo import launchers as kernels

INF, NAN = np.inf, np.nan


def f16(values):
    return np.array(values, "float16")


def f32(values):
    return np.array(values, "float32")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def spike_last(rows, d):
    """Half of the softmax's weight is in the last column."""
    x = np.zeros((rows, d), "float32")
    x[:, -1] = np.log(d - 1)
    return x


def near_one(rows, d):
    return f16(np.random.default_rng(0).uniform(0.97, 1.03, (rows, d)))


# The kernel, its fault, the case, and the first wrong element's index and right value.
KNOWN = [
    (kernels.online_softmax, "INF_MINUS_INF", lk.Case.of(f32([[-INF, 0, 0]])), (0, 0), 0),
    (kernels.softmax, "MAX_FROM_ZERO", lk.Case.of(f32([[-200, -201]])), (0, 0), 0.731),
    (kernels.rms_norm, "SQUARES_IN_HALF", lk.Case.of(f16([[300, -300]]), f16([1, 1])), (0, 0), 1),
    (kernels.rms_norm, "NO_EPSILON", lk.Case.of(f16([[0, 0]]), f16([1, 1])), (0, 0), 0),
    (kernels.argmax, "STEPS_OVER_NAN", lk.Case.of(f32([[1, NAN, 3]])), (0,), 1),
    (kernels.softmax, "FIRST_8192_COLUMNS", lk.Case.of(spike_last(3, 131_073)), (0, 8192), 2**-18),
    (kernels.online_softmax, "CHUNKS_NOT_RESCALED", lk.Case.of(spike_last(3, 131_073)), (0, 0), 2**-18),
    (kernels.matmul, "FIRST_TILE_ROW_AND_COLUMN", lk.Case.of(ones(129, 130), ones(130, 131)), (64, 64), 130),
    (kernels.integer_sum, "INT32_ACCUMULATOR", lk.Case.of(np.array([[2**40]])), (0,), 2**40),
    (kernels.axis_sum, "AXIS_IGNORED", lk.Case.of(f32([[1, 2], [4, 8]]), axis=0), (0,), 5),
    (
        kernels.cross_entropy,
        "TARGET_IN_8_BITS",
        lk.Case.of(spike_last(1, 32_000), np.array([31_999])),
        (0,),
        np.log(2),
    ),
    (
        kernels.cross_entropy,
        "NO_IGNORE_INDEX",
        lk.Case.of(0 * ones(2, 128), np.array([1, -100])),
        (1,),
        0,
    ),
    (kernels.rope, "REREADS", replace(lk.Case.of(f32([[1, 0]]), f32([[1]])), out="in:x"), (0, 1), 0.8415),
    (
        kernels.gather,
        "OUT_STRIDES_IGNORED",
        replace(lk.Case.of(f32([[1, 2], [3, 4]]), np.array([0, 1])), out="transposed"),
        (0, 1),
        2,
    ),
]


def failure_of(launcher, switch, case, backend):
    """Once the twin has passed."""
    lk.check(launcher.op, launcher.impl(), cases=case, backend=backend.name).require()
    (failure,) = lk.check(launcher.op, launcher.impl(switch), cases=case, backend=backend.name).failures
    return failure


@pytest.mark.parametrize(
    ("launcher", "switch", "case", "index", "right"), KNOWN, ids=[each[1].lower() for each in KNOWN]
)
def test_the_failure_names_the_right_value(backend, launcher, switch, case, index, right):
    failure = failure_of(launcher, switch, case, backend)
    assert failure.index == index
    assert failure.wanted == pytest.approx(right, rel=1e-3)


@pytest.mark.parametrize(
    ("launcher", "operands", "right"),
    [
        (kernels.online_softmax, [f32([[-INF, 0, 0]])], [[0, 0.5, 0.5]]),
        (kernels.softmax, [f32([[-200, -201]])], [[0.731, 0.269]]),
        (kernels.rms_norm, [f16([[300, -300], [0, 0]]), f16([1, 1])], [[1, -1], [0, 0]]),
        (kernels.cross_entropy, [0 * ones(2, 128), np.array([1, -100])], [4.852, 0]),
        (kernels.rope, [f32([[1, 0]]), f32([[1]])], [[0.5403, 0.8415]]),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_twin_gives_the_right_values(backend, launcher, operands, right):
    out = backend.upload(np.full(np.shape(right), NAN, operands[0].dtype))
    launcher.impl()(*map(backend.upload, operands), out=out)
    np.testing.assert_allclose(backend.download(out), right, rtol=1e-3)


def test_the_mean_of_squares_loses_a_small_variance(backend):
    operands = f16([[1000] * 63 + [1000.5]]), ones(64, dtype="float16"), np.zeros(64, "float16")
    failure = failure_of(kernels.layer_norm, "MEAN_OF_SQUARES", lk.Case.of(*operands), backend)
    assert failure.what.startswith("in y,")
    out = tuple(map(backend.upload, [0 * operands[0], f32([0]), f32([0])]))
    kernels.layer_norm.impl()(*map(backend.upload, operands), out=out)
    assert float(backend.download(out[0])[0, -1]) == pytest.approx(7.93, abs=0.01)


def test_a_half_accumulator_shows_in_a_long_row(backend):
    failure = failure_of(kernels.softmax, "HALF_ACCUMULATOR", lk.Case.of(near_one(4, 50_257)), backend)
    assert float(failure.wanted) == pytest.approx(2e-5, rel=0.05)


def test_rows_on_the_grids_y_cannot_be_launched(backend):
    failure = failure_of(kernels.online_softmax, "ROWS_ON_GRID_Y", lk.Case.of(ones(65_539, 2)), backend)
    assert "LaunchError" in failure.what
    assert "65539" in failure.what.replace(",", "")


def test_an_address_that_is_aligned_to_8_bytes_takes_no_float4(host):
    buffer = ones(32)
    start = (8 - buffer.ctypes.data) % 16 // 4
    case = lk.Case.of(buffer[start : start + 8].reshape(1, 8))
    assert "8 bytes off" in failure_of(kernels.silu_and_mul, "ALIGNED_TO_8", case, host).what
