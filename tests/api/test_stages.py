"""Programs of several stages and several outputs, and an op's own kernel."""

import numpy as np
import pytest

import labkit as lk
from tests.transfer import upload_views


def total_and_more(x, y):
    total = x + y
    return total * total, total, x, total


@pytest.mark.parametrize("fused", [True, False])
def test_each_output_gets_its_own_array(backend, fused):
    op = lk.fuse(total_and_more)
    op = op if fused else op.unfused
    x, y = upload_views(backend, np.array([1, 2]), np.array([[10], [20]]))
    for results in (op(x, y), op(x, y), op.prepare(x, y)()):
        total = [[11, 12], [21, 22]]
        assert [backend.download(r).tolist() for r in results] == [
            [[121, 144], [441, 484]],
            total,
            [1, 2],
            total,
        ]
        assert len({backend.address(array) for array in (*results, x)}) == 5
    with pytest.raises(TypeError, match="4 results"):
        op(x, y, out=x)


@pytest.mark.parametrize("size", [300, 200_000])
def test_every_output_is_judged(backend, size):
    op = lk.fuse(lambda x: (-x, x > 1))

    def right(x, *, out):
        lk.negative(x, out=out[0])
        lk.greater(x, 1, out=out[1])

    impls = {"right": right, "wrong": lambda x: (-x, x > 2), "short": lambda x: -x}
    run = lk.sweep(op, impls, shapes=size, backend=backend.name, rounds=1)
    assert [(row["status"], row["bytes"]) for row in run.rows] == [
        (status, 9 * size) for status in ("ok", "wrong", "wrong")
    ]


def test_an_unfused_call_is_prepared_and_explained_stage_by_stage(backend):
    op = lk.fuse(lambda x: x[..., None] * 2 + 1).unfused
    (x,) = upload_views(backend, np.arange(3))
    op.prepare(x[::-1], out=x[:, None])()
    assert backend.download(x).tolist() == [5, 3, 1]
    assert op.explain(x).summary().count("grid:") == 2


REVERSE_ROWS = """
struct Sizes { int columns; };
extern "C" __global__ void reverse_rows(float* out, const float* x, const Sizes sizes) {
  extern __shared__ float row[];
  const int start = (blockIdx.z * gridDim.y + blockIdx.y) * sizes.columns;
  const int first = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  for (int i = first; i < sizes.columns; i += threads) row[i] = x[start + i];
  __syncthreads();
  for (int i = first; i < sizes.columns; i += threads) out[start + i] = row[sizes.columns - 1 - i];
}"""


@pytest.mark.parametrize("columns", [100, 20_000])  # the second needs more than 48 KiB
def test_an_ops_own_kernel_takes_a_3d_grid_and_dynamic_shared_memory(backend, columns):
    def kernel(out, x):
        grid, constants = (1, x.shape[1], x.shape[0]), np.int32(columns).tobytes()
        return lk.Launch(REVERSE_ROWS, "reverse_rows", grid, (16, 4), constants, shared_bytes=4 * columns)

    x = np.arange(6 * columns, dtype="float32").reshape(2, 3, columns)
    op = lk.fuse(lambda x: x, kernel=kernel)
    lk.assert_close(op(backend.upload(x)), x[..., ::-1])
    lk.assert_close(op.prepare(backend.upload(x))(), x[..., ::-1])
