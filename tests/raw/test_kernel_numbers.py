from pathlib import Path

import numpy as np
import pytest

from labkit import dtypes
from labkit.dtypes import BFLOAT16, FLOAT16
from labkit.raw.kernel import Kernel

SOURCE = Path(__file__).parent / "kernels" / "numbers.cu"

both_formats = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


def every_value(dtype):
    return np.arange(2**16, dtype="uint16").view(dtype)


def convert(backend, values, dtype):
    out = backend.upload(np.zeros(values.size, dtype))
    Kernel(SOURCE, "convert")[-(-values.size // 256), 256](backend.upload(values), out, values.size)
    return backend.download(out)


def assert_same_bits(actual, expected):
    is_nan = np.isnan(dtypes.widen(expected))
    np.testing.assert_array_equal(np.isnan(dtypes.widen(actual)), is_nan)
    np.testing.assert_array_equal(dtypes.bits(actual)[~is_nan], dtypes.bits(expected)[~is_nan])


@both_formats
def test_every_16_bit_value_widens_exactly(backend, dtype):
    values = every_value(dtype)
    assert_same_bits(convert(backend, values, "float32"), dtypes.cast(values, dtypes.FLOAT32))


@both_formats
def test_doubles_round_once_at_and_around_every_tie(backend, dtype):
    exact = dtypes.widen(every_value(dtype))
    with np.errstate(invalid="ignore"):
        ties = (exact[1:] + exact[:-1]) / 2
        extremes = [65519.9, 65520, 3.4e38, 1e300, -1e300, 1e-300, 5e-324]
        values = np.concatenate(
            [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), extremes]
        )
    assert_same_bits(convert(backend, values, dtype), dtypes.cast(values, dtype))


@both_formats
def test_16_bit_arithmetic(backend, dtype):
    x = every_value(dtype)
    y = np.random.default_rng(0).permutation(x)
    out = backend.upload(np.zeros((3, x.size), dtype))
    Kernel(SOURCE, "arithmetic")[256, 256](backend.upload(x), backend.upload(y), out, x.size)
    a, b = dtypes.widen(x), dtypes.widen(y)
    with np.errstate(invalid="ignore"):
        expected = np.stack([a + b, a * b, np.where(a < b, a, -b)])
    assert_same_bits(backend.download(out), dtypes.cast(expected, dtype))


def test_conversions_into_bfloat16_round_once(backend):
    just_above_a_tie = np.array([2**60 + 2**52 + 1])
    assert float(convert(backend, just_above_a_tie, BFLOAT16)[0]) == 2**60 + 2**53
    halves = every_value(FLOAT16)
    assert_same_bits(convert(backend, halves, BFLOAT16), dtypes.cast(halves, BFLOAT16))


def test_pair_types_and_vectors(backend):
    x, y = np.array([1, -3], FLOAT16), np.array([-2, 7], BFLOAT16)
    out = backend.upload(np.zeros(4, "float32"))
    Kernel(SOURCE, "pairs")[1, 1](backend.upload(x), backend.upload(y), out)
    assert backend.download(out).tolist() == [2.5, -5.75, 0, 7]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (2049.5, [2050, 2048, 2048, 2050]),
        (-2048.5, [-2048, -2048, -2050, -2048]),
        (1e6, [np.inf, 65504, 65504, np.inf]),
        (1e-20, [0, 0, 0, 2**-24]),
    ],
)
def test_directed_rounding(backend, x, expected):
    out = backend.upload(np.zeros(4, FLOAT16))
    Kernel(SOURCE, "directed")[1, 1](x, out)
    assert backend.download(out).tolist() == expected


def test_intrinsics_and_standard_headers(backend):
    out = backend.upload(np.zeros(7))
    Kernel(SOURCE, "intrinsics")[1, 1](2.5, 0x1234, out)
    assert backend.download(out).tolist() == [2, -3, 2**31 - 1, 31905, 0x2C2C3412, np.finfo("float32").max, 2]


def test_these_kernels_are_real_cuda():
    assert Kernel(SOURCE, "arithmetic").specialize(T="bf16").inspect(arch="sm_80").registers > 0
