"""fp8 in labkit's own kernels: casts, chains and moves, and no arithmetic."""

import numpy as np
import pytest

import labkit as lk
from labkit import dtypes
from labkit.numerics.ulp import on_host
from tests.fp8_rules import E4M3, E5M2, FORMATS, around_ties, assert_same, decoded, encoded, every

slow = pytest.mark.slow
both = pytest.mark.parametrize("fp8", FORMATS, ids=str)


def cast_on(backend, values, dtype):
    return on_host(lk.astype(backend.upload(values), dtype))


@both
@pytest.mark.parametrize("source", ["float16", "bfloat16", pytest.param("int16", marks=slow)])
def test_casts_are_right_on_every_16_bit_input(backend, source, fp8):
    x = every(source)
    assert_same(cast_on(backend, x, fp8), encoded(x, fp8))
    assert_same(dtypes.cast(x, fp8), encoded(x, fp8))


@both
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_casts_round_once(backend, source, fp8):
    x = around_ties(fp8, source)
    assert_same(cast_on(backend, x, fp8), encoded(x, fp8))
    assert_same(dtypes.cast(x, fp8), encoded(x, fp8))


def test_the_stated_results(backend):
    x = np.array([1.0625 + 2.0**-40, 1.0625, 465, -np.inf, 61_439, 61_440])
    assert decoded(cast_on(backend, x, E4M3)).tolist() == [1.125, 1, 448, -448, 448, 448]
    assert decoded(cast_on(backend, x, E5M2)).tolist() == [1, 1, 448, -np.inf, 57_344, np.inf]


@both
@pytest.mark.parametrize(
    "target", ["float32", *(pytest.param(x, marks=slow) for x in ("bfloat16", "float64"))]
)
def test_casts_from_fp8_are_exact(backend, fp8, target):
    assert_same(cast_on(backend, every(fp8), target), decoded(every(fp8)).astype(target))


@slow
def test_casts_between_the_formats_and_with_integers(backend):
    for source, target in (FORMATS, FORMATS[::-1]):
        assert_same(cast_on(backend, every(source), target), encoded(decoded(every(source)), target))
    wide = np.array([17, 19, -(2**63), 2**62 + 1, 0])
    assert decoded(cast_on(backend, wide, E4M3)).tolist() == [16, 20, -448, 448, 0]
    assert cast_on(backend, encoded([2.5, -300, np.nan], E4M3), "int8").tolist() == [2, -128, 0]


@slow
@both
@pytest.mark.parametrize("wide", [False, True])
def test_the_reduction_kernel_stores_and_loads_it(backend, fp8, wide):
    def both_ways(x, q):
        return x.astype(fp8), q.astype("float32"), lk.max(x, -1)

    x = np.resize(around_ties(fp8, np.float32), (9, 1027))
    q = np.resize(every(fp8), x.shape)
    op, arrays = lk.fuse(both_ways, wide=wide), (backend.upload(x), backend.upload(q))
    stored, loaded, _ = map(on_host, op(*arrays))
    assert_same(stored, encoded(x, fp8))
    assert_same(loaded, decoded(q).astype(np.float32))


def test_a_wide_chain_still_rounds_to_fp8(backend):
    round_trip = lk.fuse(lambda x: x.astype(E4M3).astype("float32"), wide=True)
    x = np.array([1.1, 500], np.float32)
    assert on_host(round_trip(backend.upload(x))).tolist() == [1.125, 448]


@slow
@both
def test_a_gradient_passes_straight_through_a_cast_as_in_pytorch(fp8):
    torch = pytest.importorskip("torch")
    x, dy = torch.tensor([0.3, 400, -2.2], requires_grad=True), torch.tensor([0.3, 1.1, -70])

    def round_trip(x):
        return x.to(getattr(torch, fp8.name)).float() * 2

    wanted = 2 * decoded(encoded(dy.numpy(), fp8))
    chain = lk.fuse(lambda x: x.astype(fp8).astype("float32") * 2)
    for function in (round_trip, lk.to_torch(chain), lk.to_torch(lk.from_torch(round_trip, x.detach()))):
        assert torch.autograd.grad(function(x), x, dy)[0].tolist() == wanted.tolist()


@slow
@both
def test_moves_take_it(backend, fp8):
    q, mask = every(fp8), np.arange(256) % 3 == 0
    on_device = backend.upload(q), backend.upload(mask)
    assert_same(on_host(lk.masked_fill(*on_device, 1.5)), np.where(mask, encoded(1.5, fp8), q))
    assert_same(on_host(lk.where(on_device[1], on_device[0], on_device[0][::-1])), np.where(mask, q, q[::-1]))
    lk.astype(on_device[0][::-1], fp8, out=on_device[0])
    assert_same(on_host(on_device[0]), q[::-1])


@pytest.mark.parametrize("value", [-np.inf, 500.0])
def test_a_fill_that_e4m3_cannot_hold_is_refused(value):
    with pytest.raises(OverflowError, match="does not fit"):
        lk.masked_fill(every(E4M3), np.ones(256, bool), value)


@both
@pytest.mark.parametrize(
    "function",
    [
        lambda q: lk.add(q, q),
        lambda q: lk.multiply(q, 2.0),
        lambda q: lk.divide(q, np.float32(2)),
        lambda q: lk.less(q, 0),
        lambda q: lk.where(True, q, np.ones(256, np.float16)),
        lk.exp,
        lk.abs,
        lk.sum,
        lk.mean,
        lk.max,
        lk.argmax,
        lk.softmax,
        lambda q: lk.rms_norm(q, q),
        lambda q: lk.sum(np.ones(3, np.float32), dtype=q.dtype),
    ],
)
def test_arithmetic_asks_for_a_cast(function, fp8):
    with pytest.raises(TypeError, match="astype"):
        function(every(fp8))


def test_spellings():
    assert {dtypes.as_dtype(x) for x in ("e4m3", "fp8_e4m3", "torch.float8_e4m3fn")} == {E4M3}
    assert {dtypes.as_dtype(x) for x in ("e5m2", "fp8_e5m2", "float8_e5m2")} == {E5M2}
    for name in ("fp8", "float8"):
        with pytest.raises(TypeError, match="ambiguous"):
            dtypes.as_dtype(name)
    for name in ("float8_e4m3", "float8_e4m3fnuz"):  # other formats, which ml_dtypes also has
        with pytest.raises(TypeError, match="Unsupported"):
            dtypes.as_dtype(name)


def test_distances():
    assert lk.ulp_distance(encoded([448, -0.0, 1], E4M3), encoded([416, 2**-9, 2], E4M3)).tolist() == [
        1,
        1,
        8,
    ]
    lk.assert_close(encoded([448], E4M3), [450])
    for expected in (1000, np.inf, np.nan):
        with pytest.raises(AssertionError):
            lk.assert_close(encoded([448], E4M3), [expected])
