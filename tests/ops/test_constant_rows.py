"""layer_norm divides by a row's deviation, so it magnifies any error in the mean of a constant row."""

import numpy as np
import pytest

import labkit as lk
from labkit.dtypes import finfo
from tests.numpy_rules import FLOATS, cast
from tests.transfer import upload_views

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
PATHS = [
    {"walk": "rows", "hold": "shared"},
    {"walk": "rows", "hold": "none", "team": 1},
    {"walk": "columns", "team": 3},
    {"walk": "interleaved", "hold": "shared"},
    {"splits": 300},  # some parts are empty
    {"walk": "rows", "cluster": 4},
]


def constant_rows(dtype, width):
    """From the least magnitude to the greatest, with all of the significand in use."""
    limits = finfo(dtype)
    least, most = float(limits.smallest_subnormal), float(limits.max)
    levels = np.array([0, 3 * least, 0.1, -1000.7, 54_321.9, most**0.5 / 3, most / 3, most, -most])
    return cast(levels[:, None].repeat(width, 1), dtype)


def normed(backend, x, op=lk.layer_norm, **keywords):
    ones = np.ones(x.shape[-1], x.dtype)
    result = op(*upload_views(backend, x, ones, np.zeros_like(ones)), **keywords)
    return backend.download(result).astype(float)


@every_float
@pytest.mark.parametrize("width", [7, 768, 5120, 8191, 70_001])
def test_a_constant_row_gives_zeros(backend, dtype, width):
    np.testing.assert_array_equal(normed(backend, constant_rows(dtype, width)), 0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("path", PATHS, ids=str)
def test_on_every_path(backend, dtype, path):
    if path.get("cluster", 1) > backend.capacity().cluster:
        pytest.skip("the device has no clusters")
    x = constant_rows(np.dtype(dtype), 8203 if dtype == "float16" and "hold" not in path else 771)
    np.testing.assert_array_equal(normed(backend, x, tuning=lk.Tuning(**path)), 0)


def test_step_by_step(backend):
    x = constant_rows(np.dtype("float32"), 771)
    np.testing.assert_array_equal(normed(backend, x, lk.layer_norm.unfused), 0)


def test_an_unrounded_step_of_a_wide_chain(backend):
    chain = lk.fuse(lambda x, weight, bias: lk.layer_norm(x * 0.7, weight, bias), wide=True)
    np.testing.assert_array_equal(normed(backend, constant_rows(np.dtype("float16"), 771), chain), 0)


def test_a_nearly_constant_row(backend):
    x = np.linspace(1e6, 2e6, 16, dtype="float32")[:, None].repeat(5120, 1)
    x[:, 5] = np.nextafter(x[:, 5], np.inf)
    exact = x.astype(float)
    wanted = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(normed(backend, x), wanted, atol=0.02)  # the mean's last half ULP


@every_float
def test_the_gradient(backend, dtype):
    x = constant_rows(dtype, 771)
    dy = cast(np.random.default_rng(0).normal(size=x.shape), dtype)
    ones = np.ones(771, dtype)
    gradients = lk.grad(lk.layer_norm)(*upload_views(backend, dy, x, ones, ones), eps=0.25)
    dx, dweight, _ = (backend.download(each).astype(float) for each in gradients)
    np.testing.assert_array_equal(dweight, 0)
    wanted = 2 * (dy.astype(float) - dy.astype(float).mean(1, keepdims=True))
    error = float(finfo(dtype).eps)
    np.testing.assert_allclose(dx, wanted, 4 * error, 4 * error)
