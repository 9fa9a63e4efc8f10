"""ulp_distance and assert_close."""

import numpy as np
import pytest
from numpy import array, inf, nan

import labkit as lk
from tests.numpy_rules import BF16, FLOATS

FARTHEST = 2**64 - 1


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "distance"),
    [
        (1, 1 + 2**-10, "f2", 1),
        (1, 1 + 2**-7, BF16, 1),
        (1, 2, "f4", 2**23),
        (65504, inf, "f2", 1),
        (-(2**-24), 2**-24, "f2", 2),
        (0.0, -0.0, "f4", 0),
        (nan, -nan, "f8", 0),
        (nan, inf, "f2", FARTHEST),
        (-inf, inf, "f8", 2 * 0x7FF0000000000000),
        (2**53, 2**53 + 1, "i8", 1),
        (-(2**63), 2**63 - 1, "i8", FARTHEST),
        (-128, 127, "i1", 255),
        (0, 2**64 - 1, "u8", FARTHEST),
        (True, False, bool, 1),
        (1 + 3j * 2**-23, 1, "c8", 3),
        (complex(nan, 0), 1, "c16", FARTHEST),
    ],
)
def test_distance(actual, expected, dtype, distance):
    got = lk.ulp_distance(array([actual], dtype), array([expected], dtype))
    assert (got.dtype, got.tolist()) == (np.uint64, [distance])


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_neighbouring_16_bit_floats_are_one_apart(dtype):
    infinity = array(inf, dtype).view("u2").item()
    ascending = array([*range(0x8000 + infinity, 0x8000, -1), *range(infinity + 1)], "u2").view(dtype)
    assert set(lk.ulp_distance(ascending[1:], ascending[:-1]).tolist()) == {1}


def test_distance_broadcasts_within_one_dtype(backend):
    assert lk.ulp_distance(backend.upload(array([[1], [2]])), array([1, 4])).tolist() == [[0, 3], [1, 2]]
    with pytest.raises(TypeError, match="float32 and float64"):
        lk.ulp_distance(np.ones(1, "f4"), np.ones(1))


@pytest.mark.parametrize(
    ("actual", "expected", "ulp", "message"),
    [
        (array([0.0]), array([5e-9]), 1000, "got 0.0, wanted 5e-09"),
        (array([2**53]), array([2**53 + 1]), 0, "1 ULP apart"),
        (array([0.0]), array([-0.0]), 2**64, "the sign of zero"),
        (array([0j]), array([complex(0, -0.0)]), 2**64, "the sign of zero"),
        (np.ones(1, "f2"), np.ones(1), 2**64, "float16.*float64"),
        (np.ones(3), np.ones((3, 1)), 2**64, r"\(3,\).*\(3, 1\)"),
        (array([inf], "f2"), array([65504], "f2"), 2**64, "got inf"),
        (array([65504], "f2"), array([inf], "f2"), 2**64, "wanted inf"),
        (array([[1, 1], [1, nan]]), np.ones((2, 2)), 2**64, r"1 of 4 .*\(1, 1\).*NaN against a number"),
        (array([-(2**63)]), array([2**63 - 1]), 0, "18446744073709551615 ULP apart"),
        (array([44], "u1"), [300], 0, "uint8.*int64"),
        (array([1]), [1.5], 0, "int64.*float64"),
        (array([1]), [nan], 0, "int64.*float64"),
    ],
)
def test_assert_close_rejects(actual, expected, ulp, message):
    with pytest.raises(AssertionError, match=message):
        lk.assert_close(actual, expected, ulp=ulp)


def test_assert_close_allows_exactly_its_budget():
    actual, expected = array([1 + 2**-22, nan, -inf], "f4"), [1, nan, -inf]
    lk.assert_close(actual, expected, ulp=2)
    with pytest.raises(AssertionError, match="2 ULP apart"):
        lk.assert_close(actual, expected, ulp=1)
    with pytest.raises(ValueError, match="0 or more"):
        lk.assert_close(actual, expected, ulp=-1)


def test_python_numbers_take_the_dtype_of_the_result():
    assert lk.ulp_distance(array([1, 2**64 - 2], "u8"), [1, 2**64 - 1]).tolist() == [0, 1]
    assert lk.ulp_distance(array(0.1, "f2"), 0.1) == 0


@pytest.mark.parametrize(("got", "wanted"), [(np.inf, 1e9), (0, 5e-9)])
def test_a_python_number_is_not_rounded_to_infinity_or_zero(got, wanted):
    with pytest.raises(AssertionError):
        lk.assert_close(np.array([got], "float16"), [wanted])
    lk.assert_close(np.array([got, 0.1], "float16"), [got, 0.1])
