"""clip, the bit operations and the shifts, against NumPy."""

import numpy as np
import pytest

import labkit as lk
from tests import numpy_rules as rules
from tests.transfer import run

slow = pytest.mark.slow
FLOATS = np.array([-np.inf, -2.5, 0.25, 1, 3, np.inf, np.nan], "float32")
BYTES = np.array([0, 1, 7, 200, 255], "uint8")


@pytest.mark.parametrize(
    ("x", "limits"),
    [
        (FLOATS, (-1, 2.5)),
        (FLOATS, (None, 0.1)),
        (FLOATS, (2.0, None)),
        (FLOATS, (None, None)),
        (FLOATS, (2, 1)),
        (FLOATS, (np.nan, 1)),
        (BYTES, (None, 7)),
        (BYTES, (-1, 300)),
        pytest.param(FLOATS, (FLOATS[:, None], FLOATS[:, None, None]), marks=slow),
        pytest.param(FLOATS, (0.1, FLOATS.astype(float)), marks=slow),
        pytest.param(BYTES, (1.5, None), marks=slow),
        pytest.param(BYTES, (np.int8(3), 300), marks=slow),
        pytest.param(BYTES > 3, (None, False), marks=slow),
    ],
)
def test_clip_is_numpys(backend, x, limits):
    lk.assert_close(run(backend, lk.clip, x, *limits), np.clip(x, *limits))


def test_a_limit_may_be_named_or_left_out():
    assert lk.clip(BYTES, max=7).tolist() == lk.fuse(lambda x: lk.clip(x, None, 7))(BYTES).tolist()
    assert lk.clip(BYTES, 7).tolist() == [7, 7, 7, 200, 255]


def test_a_limit_that_no_element_could_meet_is_refused():
    with pytest.raises(OverflowError, match="300"):
        lk.clip(BYTES, 300, None)


def test_a_check_of_clip_gives_both_limits():
    def only_above(x, min, max):
        return np.minimum(x, max)

    assert [x.name for x in lk.clip.contract({}).operands] == ["x", "min", "max"]
    cases = [lk.Case("f32[99]; f32[99]; f32[99]", values="signed")]
    lk.check(lk.clip, np.clip, cases=cases, backend="host").require()
    lk.check(lk.clip, only_above, cases=cases, backend="host").expect_failure()


def with_operators(x, y):
    return x & y, x | y, x ^ y, ~x, x << y, x >> y, 5 & x, 1 << y, 100 >> y


@pytest.mark.parametrize(
    "dtype", ["int8", *(pytest.param(x, marks=slow) for x in (bool, *rules.INTEGERS[1:]))], ids=str
)
def test_bit_operators_are_numpys_at_every_count(backend, dtype):
    counts = np.array([*range(-2, 67), 127, 256, 2**32, 2**32 + 1, -(2**63)]).astype(dtype)
    x, y = np.meshgrid(rules.random_values(0, 40, np.dtype(dtype)), counts)
    results = lk.fuse(with_operators)(backend.upload(x), backend.upload(y))
    for got, wanted in zip(results, with_operators(x, y), strict=True):
        lk.assert_close(backend.download(got), wanted)


@slow
@pytest.mark.parametrize("name", rules.ON_BITS)
def test_bit_operations_promote_as_in_numpy(backend, name):
    operands = [BYTES > 3] if name == "bitwise_not" else [BYTES, np.array([[3], [-1]], "int8")]
    lk.assert_close(run(backend, getattr(lk, name), *operands), getattr(np, name)(*operands))


@pytest.mark.parametrize(
    "call",
    [
        lambda: lk.bitwise_and(FLOATS, 1),
        lambda: lk.left_shift(BYTES, 1.0),
        lambda: lk.bitwise_or(np.ones(1, "uint64"), np.ones(1, "int64")),
        lambda: lk.fuse(lambda x: ~x)(FLOATS),
        lambda: lk.fuse(lambda x, flag: x & ~flag)(BYTES, True),
    ],
)
def test_bit_operations_refuse_what_has_no_bits(call):
    with pytest.raises(TypeError):
        call()


def test_a_declared_mask_is_not_taken_apart_into_bits():
    op = lk.fuse(lambda x, keep: lk.masked_fill(x, ~keep, 0), inputs="x keep:mask")
    assert op(BYTES, BYTES > 7).tolist() == [0, 0, 0, 200, 255]
    with pytest.raises(lk.TraceError, match="mask"):
        op(BYTES, BYTES)


def test_a_chain_that_unpacks_is_checked_on_integers():
    op = lk.fuse(lambda packed, scale: ((packed & 15) - (packed >> 4)) * scale)
    assert [x.role for x in op.contract({}).operands] == ["index", "value"]
