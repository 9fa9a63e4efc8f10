"""Sums across rows, in the kernel that reduces along them."""

import numpy as np
import pytest
from hypothesis import strategies as st

import labkit as lk
from tests.engine.test_reduction_walks import A100, H100, stages_on
from tests.strategies import for_examples, views
from tests.transfer import upload_views


@lk.fuse
def both_ways(x, y):
    below = lk.max(x, -1, keepdims=True) - x
    leading = tuple(range(x.ndim - 1))
    return below * y, lk.sum(below * y, leading), lk.sum(x, leading), lk.sum(below, -1)


@lk.fuse
def margins(x):
    return lk.sum(x, 0), lk.sum(x, 1)


def in_numpy(x, y):
    below = x.max(-1, keepdims=True) - x
    leading = tuple(range(x.ndim - 1))
    return below * y, (below * y).sum(leading), x.sum(leading), below.sum(-1)


PATHS = {
    "registers": [{}, {"hold": "registers", "turns": 1}, {"team": 64, "hold": "registers"}],
    "shared": [{"hold": "shared", "team": 32}, {"hold": "shared", "team": 96, "index_bits": 64}],
    "read again": [{"hold": "none"}, {"hold": "none", "team": 1, "turns": 3}],
    "cluster": [{"hold": hold, "cluster": 4} for hold in ("registers", "shared", "none")],
}


@pytest.mark.parametrize("path", PATHS)
def test_any_path_on_any_view(backend, path):
    if path == "cluster" and backend.capacity().cluster < 4:
        pytest.skip("the device has no clusters")
    crossed = []

    @for_examples(backend, 3)
    def _(draw):
        shape = draw(st.sampled_from([(37, 67), (5, 8, 64), (131, 3), (3, 1031), (9, 21, 7), (1100, 22)]))
        dtype = np.dtype(draw(st.sampled_from(["float32", "float64"])))
        x, y = draw(views(shape, dtype)), draw(views(draw(st.sampled_from([shape, shape[-1:]])), dtype))
        for each in (x, y):  # whole numbers, whose sums are exact in any order
            each[...] = np.random.default_rng(each.size).integers(-9, 9, each.shape)
        x = x if draw(st.booleans()) else x.copy()
        arrays, tuning = upload_views(backend, x, y), lk.Tuning(**draw(st.sampled_from(PATHS[path])))
        try:
            results = both_ways(*arrays, tuning=tuning)
        except ValueError as error:
            if "cannot be honoured" not in str(error):
                raise
            return
        if "summed across" in both_ways.explain(*arrays, tuning=tuning).summary():
            crossed.append(tuning)
        for got, wanted in zip(results, in_numpy(x, y), strict=True):
            np.testing.assert_array_equal(backend.download(got), wanted)

    assert crossed


def test_partial_rows_of_odd_length_are_not_stored_as_vectors(backend):
    x = np.arange(131 * 3.0).reshape(131, 3)
    results = both_ways(*upload_views(backend, x, x), tuning=lk.Tuning(hold="registers", turns=1))
    for got, wanted in zip(results, in_numpy(x, x), strict=True):
        np.testing.assert_array_equal(backend.download(got), wanted)


@pytest.mark.parametrize("transposed", [False, True])
def test_both_margins_take_one_reading(backend, transposed):
    x = np.random.default_rng(0).integers(-4, 4, (45, 203)).astype("float16")
    x = x.T if transposed else x
    (array,) = upload_views(backend, x)
    assert margins.explain(array).summary().count("\nx: ") == 1
    for axis, got in enumerate(margins(array)):
        np.testing.assert_array_equal(backend.download(got), x.sum(axis))


@pytest.mark.parametrize("capacity", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("length", [2, 128, 768, 1001, 4096, 8192, 12_289])
def test_a_norms_backward_reads_its_large_inputs_once(capacity, length):
    large = f"bf16[{2**26 // length}x{length}]"
    case = lk.Case(f"{large}; {large}; bf16[{length}]; bf16[{length}]", op="grad.layer_norm")
    first, merge = stages_on(capacity, case)
    assert min(place.position for place in merge.reads) > 4  # partial rows alone
    assert first.plan.hold != "none"
    assert first.outs[1].size < 2**26 / 16
