"""Views in fused functions, as kernels."""

import os

import numpy as np
import pytest

import labkit as lk
from labkit.dtypes import BFLOAT16
from tests.transfer import run, upload_views
from tests.views.programs import LABKIT, random_program

EXAMPLES = int(os.environ.get("LABKIT_TEST_EXAMPLES", 1))
DTYPES = ["float32", "float16", "int8", "float64", BFLOAT16, "int64"]


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def halves(x, cos):
    half = x.shape[-1] // 2
    return x * cos + lk.concatenate([-x[..., half:], x[..., :half]], -1)


def pairs(x, cos):
    return lk.stack([x[..., ::2] * cos, x[..., 1::2] - cos], -1).reshape(x.shape)


def in_another_layout(x, kind):
    if kind == 1:
        return np.asfortranarray(x)
    if kind == 2:
        wider = np.zeros([n + 2 for n in x.shape], x.dtype)
        inside = wider[(slice(1, -1),) * x.ndim]
        inside[...] = x
        return inside
    return np.flip(np.flip(x).copy()) if kind == 3 else x


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1000 + 24 * EXAMPLES))
def test_random_functions_equal_numpys(backend, seed):
    reduces = seed % 2
    program = random_program(seed, reduces)
    arrays = program.inputs(DTYPES[seed // 2 % 2 * 3 if reduces else seed // 2 % len(DTYPES)])
    placed = [in_another_layout(x, (seed // 3 + i) % 6) for i, x in enumerate(arrays)]
    results = lk.fuse(program.function(LABKIT))(*upload_views(backend, *placed))
    for got, expected in zip(
        results if type(results) is tuple else [results], program.function(np)(*arrays), strict=True
    ):
        got, message = backend.download(got), f"{program.text}\n{program.shapes}"
        np.testing.assert_array_equal(got.astype(float), expected.astype(float), message, strict=True)


def test_the_example_of_the_manual(backend):
    op = lk.fuse(lambda x: lk.concatenate([-x[:, 3:], x[:, :3]], axis=-1).reshape(-1, 2, 3))
    x = whole_numbers(5, 12)
    assert np.array_equal(run(backend, op, x), np.concatenate([-x[:, 3:], x[:, :3]], -1).reshape(-1, 2, 3))
    assert op.explain(x).summary().count("grid:") == 1


def test_an_input_may_be_the_out_of_a_function_that_moves_its_elements(backend):
    roll = lk.fuse(lambda x: lk.concatenate([x[:, 3:], x[:, :3]], -1))
    for op, expected in ((roll, lambda x: np.roll(x, -3, -1)), (lk.fuse(lambda x: x[::-1]), np.flipud)):
        x = whole_numbers(700, 40)
        (moved,) = upload_views(backend, x)
        op(moved, out=moved)
        assert np.array_equal(backend.download(moved), expected(x))


def test_on_arrays_they_are_kernels(backend):
    x, y = whole_numbers(3, 4), whole_numbers(3, 2, dtype="int8")
    a, b = upload_views(backend, x, y)
    assert np.array_equal(backend.download(lk.concatenate([a, b], 1)), np.concatenate([x, y], 1))
    assert np.array_equal(backend.download(lk.stack((a, a), 1)), np.stack([x, x], 1))
    assert np.array_equal(backend.download(lk.flip(a, 1)), x[:, ::-1])


@pytest.mark.parametrize(("function", "width"), [(halves, 128), (pairs, 64)])
def test_halves_and_pairs_move_as_whole_vectors(function, width):
    x, cos = np.empty((64, 8, 128), BFLOAT16), np.empty((64, 1, width), BFLOAT16)
    x, cos = upload_views(lk.get_backend("host"), x, cos)
    for op, args in ((lk.fuse(function), (x, cos)), (lk.grad(lk.fuse(function), "x"), (x, x, cos))):
        ptx = op.explain(*args).inspect().ptx
        assert "ld.global.v4" in ptx or "ld.global.nc.v4" in ptx
        assert "st.global.v4" in ptx


@pytest.mark.parametrize(
    "function",
    [
        lambda x: halves(lk.rms_norm(x, x[0]), x[:1]),
        lambda x: pairs(lk.softmax(x), x[:, :1]),
        lambda x: lk.softmax(x).T,
        lambda x: lk.softmax(lk.concatenate([x, x[:, :1]], -1))[:, :-1] * 1,
        lambda x: (lambda g: ((g / lk.max(g, -1, keepdims=True)).reshape(x.shape), lk.max(g, -1).T))(
            x.reshape(64, 4, 32)
        ),
        lambda x: (lambda b: (b - lk.max(b, (1, 3), keepdims=True)).reshape(x.shape))(
            x.reshape(4, 16, 4, 32)
        ),
    ],
)
def test_no_value_is_copied_where_an_index_says_the_same(function):
    x = whole_numbers(64, 128)
    program = lk.fuse(function)._ready([x], None, {})[0]
    assert sum(out.size for stage in program.stages for out in stage.outs) <= x.size * 17 // 16


def test_a_butterfly_does_not_grow_without_bound(host):
    def hadamard(library, x):
        for level in range(8):
            parts = x.reshape(-1, 2, 2**level)
            x = library.stack([parts[:, 0] + parts[:, 1], parts[:, 0] - parts[:, 1]], 1).reshape(x.shape)
        return x

    program = lk.fuse(lambda x: hadamard(lk, x))._ready([whole_numbers(4, 256)], None, {})[0]
    assert len(program.stages) <= 8


def test_empty_views(backend):
    x = whole_numbers(3, 4)
    assert run(backend, lk.fuse(lambda x: x[:, 4:].T), x).shape == (0, 3)
    assert np.array_equal(run(backend, lk.fuse(lambda x: lk.sum(x[:, 4:], 1) + x[:, 0]), x), x[:, 0])


def test_pieces_are_promoted_and_only_a_wide_chain_keeps_them_wide(host):
    def function(x, y):
        return lk.concatenate([x * x, y]) / 512

    x, y = np.array([300], "float16"), np.array([1, 2], "int8")
    assert lk.fuse(function)(x, y).tolist() == [np.inf, 1 / 512, 2 / 512]
    assert lk.fuse(function, wide=True)(x, y).tolist() == [175.75, 1 / 512, 2 / 512]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x[[0, 1]], lk.TraceError),
        (lambda x: x[x > 0], lk.TraceError),
        (lambda x: x[True], lk.TraceError),
        (lambda x: x[3], IndexError),
        (lambda x: x[::0], ValueError),
        (lambda x: x.reshape(5, -1), ValueError),
        (lambda x: x.transpose(0, 0), ValueError),
        (lambda x: lk.concatenate([x, x.T]), ValueError),
        (lambda x: lk.concatenate([x, x], 2), np.exceptions.AxisError),
        (lambda x: lk.concatenate([]), ValueError),
        (lambda x: lk.concatenate(x), lk.TraceError),
        (lambda x: lk.stack([x, x[0]]), ValueError),
    ],
)
def test_what_is_refused(function, error):
    with pytest.raises(error):
        lk.fuse(function)(whole_numbers(3, 4))


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: x[:, :16] * 2, 16 + 16),
        (lambda x: x[:, 1:17] - x[:, :16], 17 + 16),
        (lambda x: lk.concatenate([x[:, :3], x[:, -2:]], 1), 5 + 5),
        (lambda x: x.T, 64 + 64),
        (lambda x: x[:, ::2] * 2, 32 + 32),
        (lambda x: x[::-1, 1::4] * 2, 16 + 16),
        (lambda x: lk.sum(x, -1, keepdims=True)[:5] + x[:5, :2], 32 + 1),
        (lambda x: (x + x[0]).reshape(-1)[5:105], 10.5 + 10),
    ],
)
def test_only_what_the_result_needs_counts_as_bytes(function, elements):
    layout = lk.Layout(np.dtype("float32"), (10, 64), (64, 1))
    assert lk.fuse(function).contract({}).infer([layout], {}).nbytes == 10 * elements * 4


def test_a_number_that_the_other_pieces_cannot_hold_is_refused(backend):
    op, x = lk.fuse(lambda number, x: lk.stack([number, x[0]])), backend.upload(np.ones(2, np.int8))
    assert backend.download(op(100, x)).tolist() == [100, 1]
    with pytest.raises(OverflowError, match="300 does not fit in int8"):
        op(300, x)
