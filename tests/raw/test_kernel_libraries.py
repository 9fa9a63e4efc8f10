from pathlib import Path

import numpy as np
import pytest

from labkit.backends.host import order
from labkit.errors import LaunchError
from labkit.raw import source
from labkit.raw.kernel import Kernel

KERNELS = Path(__file__).parent / "kernels"
BLOCK, WARPS, MISUSE = range(3)
X = np.random.default_rng(1).integers(-9, 10, 96).astype("float32")

reduce = Kernel(KERNELS / "cub.cu")
groups = Kernel(KERNELS / "groups.cu")


@pytest.fixture(params=order.ORDERS)
def _each_order(request):
    with order.use(request.param):
        yield


def reduced(backend, threads, how, valid=0):
    out = backend.upload(np.zeros(80, "float32"))
    reduce[1, threads](backend.upload(X), out, how, valid)
    return backend.download(out)


@pytest.mark.usefixtures("_each_order")
@pytest.mark.parametrize("valid", [1, 37, 80])
def test_block_reduce(backend, valid):
    x, some = X[:80], X[:valid]
    sums = [x.sum(), some.sum(), x.sum() + 80]
    expected = [*sums, x.max(), some.min(), some[-1], x.argmax(), x.argmin(), x @ x]
    np.testing.assert_array_equal(reduced(backend, 80, BLOCK, valid)[:9], expected)


@pytest.mark.usefixtures("_each_order")
@pytest.mark.parametrize("valid", [5, 32])
def test_warp_reduce(backend, valid):
    expected = [*X[:64].reshape(2, 32)[:, :valid].sum(axis=1), *X[:64].reshape(8, 8).max(axis=1)]
    np.testing.assert_array_equal(reduced(backend, 64, WARPS, valid)[:10], expected)


def test_only_thread_0_gets_a_blocks_result(host):
    out = reduced(host, 80, MISUSE)
    assert out[0] == X[:80].sum()
    assert np.isnan(out[1:]).all()


def test_reuse_of_the_storage_without_a_barrier_shows(host):
    with order.use(order.ORDERS[1]):
        assert reduced(host, 80, MISUSE)[0] != X[:80].sum()


def test_a_block_of_another_size_shows(host):
    assert np.isnan(reduced(host, 64, BLOCK, 64)[0])
    with pytest.raises(LaunchError, match=r"\(80, 1, 1\).*\(96, 1, 1\)"):
        reduced(host, 96, BLOCK, 80)


@pytest.mark.usefixtures("_each_order")
def test_cooperative_groups(backend):
    out = backend.upload(np.zeros((64, 14), "int32"))
    groups[1, (16, 4)](out)
    t = np.arange(64)
    first = t // 8 * 8
    expected = [
        64_000 + 100 * (t // 16),
        2000 + 100 * (t // 32) + t % 32,
        4008 + 100 * (t % 32 // 8),
        first + 3,
        np.where(t % 8 >= 2, t - 2, t),
        np.where(t % 8 < 7, t + 1, t),
        t ^ 17,
        0x11 + 1000 * (first == 8) + 2000 * (first == 0),
        np.repeat([496, 1520], 32),
        first + 7,
        first,
        np.full(64, 32),
        np.full(64, 69),
        t // 4 * 4 + 4,
    ]
    np.testing.assert_array_equal(backend.download(out).T, expected)


@pytest.mark.parametrize(("file", "entry"), [("cub.cu", "reduce"), ("groups.cu", "groups")])
def test_nvrtc_takes_these_kernels_and_no_macro_clashes(file, entry):
    cubin = source.compile_for_gpu(source.read(KERNELS / file, ()), entry, None)
    assert "redefinition" not in cubin.log
