from pathlib import Path

import numpy as np
import pytest

from labkit.raw.kernel import Kernel

SOURCE = Path(__file__).parent / "kernels" / "cooperation.cu"


def test_static_shared_memory_and_barrier(backend):
    x = np.arange(512, dtype="int32")
    out = backend.upload(np.zeros_like(x))
    Kernel(SOURCE, "reverse_blocks")[4, 128](backend.upload(x), out)
    np.testing.assert_array_equal(backend.download(out), x.reshape(4, 128)[:, ::-1].ravel())


@pytest.mark.parametrize(("block", "shared_bytes"), [(32, 256), (1024, 8192), (256, 60_000)])
def test_dynamic_shared_memory(backend, block, shared_bytes):
    total = backend.upload(np.zeros(1))
    Kernel(SOURCE, "tree_sum")[-(-5000 // block), block, shared_bytes](
        backend.upload(np.arange(5000.0)), total, 5000
    )
    assert backend.download(total)[0] == 12_497_500


def test_shuffles_and_votes(backend):
    out = backend.upload(np.zeros((64, 8), "int32"))
    Kernel(SOURCE, "shuffles")[1, (16, 4)](out)
    t = np.arange(64)
    expected = [
        t // 8 * 8 + 3,
        np.where(t % 16 >= 2, t - 2, t),
        np.where(t % 32 < 27, t + 5, t),
        t ^ 9,
        np.full(64, 0x11111111),
        np.where(t < 32, 2, 1),
        np.full(64, 22),
        np.repeat([120, 120, 0x00FF, 0xFF00, 632, 632, 0x00FF, 0xFF00], 8),
    ]
    np.testing.assert_array_equal(backend.download(out).T, expected)


def test_atomics(backend):
    cells = backend.upload(np.zeros(5, "int32"))
    Kernel(SOURCE, "atomics")[3, 50](cells)
    assert backend.download(cells).tolist() == [149, -149, 255, 150 % 7, 300]


def test_each_thread_of_a_3d_grid_runs_once(backend):
    out = backend.upload(np.zeros((8, 9, 10), "int32"))
    Kernel(SOURCE, "coordinates")[(2, 3, 4), (5, 3, 2)](out)
    z, y, x = np.indices((8, 9, 10))
    np.testing.assert_array_equal(backend.download(out), 10000 * z + 100 * y + x)


def test_a_barrier_does_not_wait_for_threads_that_returned(backend):
    out = backend.upload(np.zeros(96, "int32"))
    Kernel(SOURCE, "early_return")[1, 96](out, 40)
    assert backend.download(out).tolist() == [40] * 40 + [0] * 56


@pytest.mark.parametrize("name", ["shuffles", "atomics"])
def test_these_kernels_are_real_cuda(name):
    assert Kernel(SOURCE, name).inspect(arch="sm_80").registers > 0
