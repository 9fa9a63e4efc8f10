"""Small inputs that other libraries got wrong, with the right results written out."""

import numpy as np
import pytest
from numpy import array, inf, nan

import labkit as lk
from tests.numpy_rules import BF16, plain
from tests.transfer import run, upload_views

YES = array([True])
T, F = True, False
BYTES = array([0, 1, 2, 255], "u1").view(bool)

# name: op, arguments, result
ROWS = {
    "fill through a float": (lk.masked_fill, [array([0]), YES, 2**53 + 1], array([9007199254740993])),
    "fill past int64": (lk.full_like, [array([0], "u8"), 2**64 - 1], array([18446744073709551615], "u8")),
    "fill by memset": (lk.masked_fill, [array([1], "f4"), YES, -0.0], array([0x80000000], "u4").view("f4")),
    "fill that just fits": (lk.masked_fill, [array([1], "f2"), YES, 65519.0], array([65504], "f2")),
    "infinite fill": (lk.masked_fill, [array([1], "f2"), YES, -inf], array([-inf], "f2")),
    "fill rounds once": (lk.masked_fill, [array([1], "f2"), YES, 2049 + 2**-20], array([2050], "f2")),
    "float fill truncates": (lk.masked_fill, [array([0]), YES, -2.9], array([-2])),
    "array fill saturates": (lk.masked_fill, [array([0], "u1"), YES, array([[300.0]])], array([255], "u1")),
    "any mask value": (lk.masked_fill, [array([1, 1, 1]), array([0, 256, -(2**63)]), 7], array([1, 7, 7])),
    "mask larger than x": (
        lk.masked_fill,
        [np.zeros((2, 4), "i8"), np.ones((2, 1, 2, 4), bool), 5],
        np.full((2, 1, 2, 4), 5),
    ),
    "0-d": (lk.add, [array(1, "f2"), array(2, "f2")], array(3, "f2")),
    "both broadcast": (
        lk.divide,
        [array([[0, 1, 2, 3]]), array([[1], [2], [4]])],
        array([[0, 1, 2, 3], [0, 0.5, 1, 1.5], [0, 0.25, 0.5, 0.75]]),
    ),
    "ties, shorter first": (
        lk.less,
        [np.arange(5), array([[5], [3], [2]])],
        array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]], bool),
    ),
    "no tolerance": (
        lk.equal,
        [array([1e-9, inf, nan, 0], "f4"), array([2e-9, inf, nan, -0.0], "f4")],
        array([F, T, F, T]),
    ),
    "NaN in half": (lk.not_equal, [array([nan], "f2"), array([nan], "f2")], YES),
    "signed and unsigned": (
        lk.less,
        [array([2**63 - 1, -1]), array([2**63, 2**64 - 1], "u8")],
        array([T, T]),
    ),
    "scalar does not wrap": (lk.less, [array([0, 200], "u1"), 300], array([T, T])),
    "negative scalar": (lk.less, [array([0, 200], "u1"), -1], array([F, F])),
    "enormous scalar": (lk.less, [array([0, 2**64 - 1], "u8"), 2**200], array([T, T])),
    "bool bytes": (lk.astype, [BYTES, "float32"], array([0, 1, 1, 1], "f4")),
    "bool bytes compared": (lk.equal, [BYTES, np.ones(4, bool)], array([F, T, T, T])),
    "subnormal result": (lk.divide, [array([2.0**-126], "f4"), 2], array([5.877472e-39], "f4")),
    "subnormal input": (lk.greater, [array([1e-45], "f4"), 0], YES),
    "integer power": (lk.power, [array([3]), 39], array([4052555153018976267])),
    "negative exponents": (lk.power, [array([2, 1, -1, -1]), array([-1, -5, -3, -2])], array([0, 1, -1, 1])),
    "product overflows int": (lk.multiply, [array([65535], "u2"), array([65535], "u2")], array([1], "u2")),
    "abs of the minimum": (lk.abs, [array([-(2**31)], "i4")], array([-2147483648], "i4")),
    "complex abs": (lk.abs, [array([(3 + 4j) * 2.0**100], "c8")], array([5 * 2.0**100], "f4")),
    "complex quotient": (lk.divide, [array([2.0**1000 * (2 + 2j)]), 2.0**1000 * (1 + 1j)], array([2 + 0j])),
    "float16 rounds once": (lk.astype, [array([2049 + 2**-20]), "float16"], array([2050], "f2")),
    "saturation": (lk.astype, [array([1e9, -inf, nan, -1.9], "f4"), "int8"], array([127, -128, 0, -1], "i1")),
    "signed zeros": (lk.maximum, [array([0.0, -0.0, nan]), array([-0.0, 0.0, 1])], array([0.0, 0.0, nan])),
}


@pytest.mark.parametrize("row", ROWS)
def test_literal_result(backend, row):
    op, arguments, wanted = ROWS[row]
    lk.assert_close(run(backend, op, *arguments), wanted)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("f2", -1e9, r"-inf.*finfo\.min"),
        ("f2", 65520.0, "inf"),
        ("u1", 300, "0 to 255"),
        ("i8", inf, "int64"),
    ],
)
def test_a_fill_that_does_not_fit_raises(backend, dtype, value, message):
    x = np.ones(1, dtype)
    for op, arguments in [(lk.masked_fill, [x, YES, value]), (lk.full_like, [x, value])]:
        with pytest.raises(OverflowError, match=message):
            run(backend, op, *arguments)
    if value != inf:
        with pytest.raises(OverflowError, match=message):
            run(backend, lk.where, YES, x, value)


def test_a_zero_length_axis_launches_nothing(backend, monkeypatch):
    monkeypatch.setattr(backend, "launcher", None)
    assert run(backend, lk.masked_fill, np.ones((2, 1, 3)), np.ones((2, 0, 3), bool), 1).shape == (2, 0, 3)


@pytest.mark.parametrize("shifted", ["x", "y", "out"])
def test_misaligned_views(backend, shifted):
    def placed(name, values):
        return array([99] * (name == shifted) + list(values), "f2")[name == shifted :]

    got = run(backend, lk.add, placed("x", range(1, 9)), placed("y", range(8)), out=placed("out", [0] * 8))
    assert got.tolist() == [1, 3, 5, 7, 9, 11, 13, 15]


def test_negative_stride(backend):
    a = np.arange(5, dtype="i4")
    assert run(backend, lk.subtract, a[::-1], a).tolist() == [4, 2, 0, -2, -4]


@pytest.mark.parametrize("size", [5, 300_001])
def test_out_overlaps_an_input(backend, size):
    a = backend.upload(np.arange(1, size + 1))
    lk.add(a[:-1], a[1:], out=a[1:])
    assert backend.download(a).tolist() == list(range(1, 2 * size, 2))


def test_out_that_overlaps_itself_raises(backend):
    with pytest.raises(ValueError, match="overlaps itself"):
        run(backend, lk.add, np.ones((2, 2)), 1, out=np.ndarray((2, 2), "f8", np.zeros(2), 0, (0, 8)))


def test_out_does_not_widen_the_arithmetic(backend):
    assert run(backend, lk.add, array([100], "i1"), array([100], "i1"), out=np.zeros(1, "i4")).tolist() == [
        -56
    ]


def test_merging_three_operands(backend):
    condition, x = np.arange(20).reshape(2, 5, 2) % 3 == 0, array([-1, -2]).reshape(2, 1, 1)
    got = run(backend, lk.where, condition, x, np.arange(20).reshape(2, 5, 2))
    assert got.ravel().tolist() == [-1, 1, 2, -1, 4, 5, -1, 7, 8, -1, 10, 11, -2, 13, 14, -2, 16, 17, -2, 19]


@pytest.mark.parametrize("dtype", ["f2", BF16, "f4", "f8"])
def test_a_power_of_one_half_is_no_square_root(backend, dtype):
    got = run(backend, lk.power, array([-0.0, -inf]).astype(dtype), 0.5)
    lk.assert_close(plain(got).astype("f8"), array([0.0, inf]))


def test_bfloat16_rounds_once(backend):
    assert plain(run(backend, lk.astype, array([257 + 2**-20]), "bfloat16")).tolist() == [258]
    assert plain(run(backend, lk.astype, array([2**60 + 2**52 + 1]), "bfloat16")).tolist() == [2**60 + 2**53]
    assert plain(run(backend, lk.full_like, np.zeros(1, BF16), 257 + 2**-20)).tolist() == [258]


def test_one_hot_out_of_range(backend):
    indices = array([0, -1, 3, -4])
    assert run(backend, lk.one_hot, indices, 3).tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]]
    wrapped = run(backend, lk.one_hot, indices, 3, out_of_range="wrap")
    assert wrapped.tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]


def test_one_hot_depth_may_be_an_array(backend):
    for depth, wanted in [(2, [[0, 1]]), (3, [[0, 1, 0]])]:
        assert run(backend, lk.one_hot, array([1]), array([depth])).tolist() == wanted


def test_axis_says_where_either_shorter_operand_starts(backend):
    long, short = np.zeros((2, 3, 2), "i8"), array([1, 2, 3])
    assert run(backend, lk.subtract, long, short, axis=1)[1].tolist() == [[-1, -1], [-2, -2], [-3, -3]]
    assert run(backend, lk.subtract, short, long, axis=1)[1].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert run(backend, lk.subtract, long, short[:2], axis=-1)[1].tolist() == [[-1, -2]] * 3


def test_rank_32(backend):
    x = np.arange(256, dtype="i4").reshape((2, 1, 1, 1) * 8)
    lk.assert_close(run(backend, lk.subtract, x, x.T), x - x.T)


def test_three_elements_2_to_the_30_bytes_apart(backend):
    buffer = backend.buffer(2**31 + 1)  # three pages of it are touched
    for i in range(3):
        backend.fill(buffer[i * 2**30 :][:1], 10 + i)
    spread = backend.view(buffer, 0, np.dtype("u1"), (3,), (2**30,))
    (dense,) = upload_views(backend, array([1, 2, 3], "u1"))
    assert backend.download(lk.add(spread, dense)).tolist() == [11, 13, 15]
    assert backend.download(lk.add(spread[::-1], dense)).tolist() == [13, 13, 13]
    lk.add(dense, dense, out=spread)
    assert [backend.download(buffer[i * 2**30 :][:1]).item() for i in range(3)] == [2, 4, 6]


def test_one_hot_checks_the_range_of_a_scalar_index_at_every_call():
    assert lk.one_hot(np.int64(2), 3, out_of_range="raise").tolist() == [0, 0, 1]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        lk.one_hot(np.int64(3), 3, out_of_range="raise")


def test_logic_tests_each_operand_in_its_own_type(backend):
    x = backend.upload(np.array([0, 2, np.nan], "float16"))
    assert backend.download(lk.logical_and(x, 1e-10)).tolist() == [False, True, True]
    assert backend.download(lk.logical_or(x, 0j)).tolist() == [False, True, True]


def test_tuning_takes_numpy_integers(backend):
    x = backend.upload(np.arange(5, dtype="int32"))
    tuning = lk.Tuning(vector=np.int64(2), block=np.int32(64))
    assert backend.download(lk.add(x, x, tuning=tuning)).tolist() == [0, 2, 4, 6, 8]
