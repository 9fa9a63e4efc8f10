import re
from pathlib import Path

import numpy as np
import pytest

import labkit as lk
from labkit.backends.host import order, races

SOURCE = Path(__file__).parent / "kernels" / "writes.cu"
RACY, RIGHT = (
    re.findall(r"\w+", names)
    for names in re.search(r"// Racy\.(.*?)// Right\.(.*?)\}", SOURCE.read_text(), re.S).groups()
)
WRITES = lk.Kernel(SOURCE)

SUMS = lk.Kernel("""
__global__ void sums(const int* x, int* out, int rows, int d, bool atomic) {
  for (int c = threadIdx.x; c < d; c += blockDim.x) {
    int value = x[blockIdx.x * size_t(d) + c];
    if (atomic) atomicAdd(out + blockIdx.x, value);
    else out[blockIdx.x] += value;
  }
}""")
ROW_SUM = lk.declare(
    "row_sum", inputs="x[n, d]:int32", outputs="y[n]:int32", reference=lambda x: x.sum(axis=1).astype("int32")
)


def row_sum(atomic):
    @lk.dense_only
    def impl(x, *, out):
        out[...] = 0
        SUMS[len(x), 64](x, out, *x.shape, atomic)

    return impl


def races_in(pattern, chosen=order.ORDERS[0]):
    with order.use(chosen), races.watch() as found:
        WRITES[3, 64, 32](np.zeros(256, "int32"), [*RACY, *RIGHT].index(pattern))
    return found


@pytest.mark.parametrize("pattern", RACY)
def test_a_race_is_found_in_every_order(pattern):
    assert [len(races_in(pattern, each)) for each in order.ORDERS] == [1, 1, 1]


@pytest.mark.parametrize("pattern", RIGHT)
def test_ordered_or_equal_writes_are_no_race(pattern):
    assert [races_in(pattern, each) for each in order.ORDERS] == [[], [], []]


@pytest.mark.parametrize(
    ("pattern", "place", "writers"),
    [
        ("INCREMENT", "element 5 of out", [(0, 0), (1, 0)]),
        ("IN_TWO_WARPS", "element 0 of out", [(3, 0), (35, 0)]),
        ("IN_TWO_BLOCKS", "element 0 of out", [(7, 1), (7, 2)]),
        ("VECTORS", "element 3 of out", [(0, 0), (1, 0)]),
        ("STATIC_HISTOGRAM", "static shared", [(0, 0), (8, 0)]),
        ("DYNAMIC_HISTOGRAM", "byte 8 of the dynamic shared", [(0, 0), (4, 0)]),
        ("DEVICE_VARIABLE", "__device__", [(0, 0), (1, 0)]),
        ("ZEROED_BESIDE_ATOMICS", "atomic", [(0, 0), (0, 1)]),
    ],
)
def test_a_race_names_its_place_and_its_threads(pattern, place, writers):
    (race,) = races_in(pattern)
    assert place in race
    named = re.findall(r"thread \((\d+), 0, 0\) of block \((\d+), 0, 0\)", race)
    assert [(int(thread), int(block)) for thread, block in named] == writers


def test_a_race_is_found_after_more_writes_than_are_tracked():
    kernel = lk.Kernel("""
    __global__ void fill(long long* out, int n) {
      for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = blockIdx.x;
    }""")
    out = np.zeros(1_200_000, "int64")
    for blocks in (1, 2):
        with races.watch() as found:
            kernel[blocks, 32](out, out.size)
        assert len(found) == blocks - 1


def test_a_lock_holds_after_more_writes_than_are_tracked():
    kernel = lk.Kernel("""
    __global__ void fill_then_count(int* sum, long long* out, int n, int* lock) {
      if (threadIdx.x == 0) *sum = 0;
      __threadfence();
      for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = i;
      __syncthreads();
      while (atomicCAS(lock, 0, 1)) {}
      *sum += 1;
      __threadfence();
      atomicExch(lock, 0);
    }""")
    total, out = np.zeros(1, "int32"), np.zeros(1_200_000, "int64")
    with races.watch() as found:
        kernel[1, 32](total, out, out.size, np.zeros(1, "int32"))
    assert (total[0], found) == (32, [])


def test_a_plain_launch_is_not_watched():
    out = np.zeros(1, "int32")
    with races.watch() as found:
        row_sum(atomic=True)(np.ones((1, 9), "int32"), out=out)
    row_sum(atomic=False)(np.ones((1, 70), "int32"), out=out)
    assert (out[0], found) == (70, [])


@pytest.mark.parametrize("cases", [[lk.Case("int32[3x70]")], pytest.param(None, marks=pytest.mark.slow)])
def test_a_check_fails_a_lost_update_and_passes_the_atomic(cases):
    verdict = lk.check(ROW_SUM, row_sum(atomic=False), cases=cases, backend="host")
    assert not verdict.ok
    assert any("race" in hint for hint in verdict.hints)
    assert all("of out" in failure.what for failure in verdict.failures)
    lk.check(ROW_SUM, row_sum(atomic=True), cases=cases, backend="host").require()


def test_a_race_is_named_when_the_values_are_wrong_too():
    @lk.dense_only
    def never_zeroed(x, *, out):
        SUMS[len(x), 64](x, out, *x.shape, False)

    (failure,) = lk.check(ROW_SUM, never_zeroed, cases=[lk.Case("int32[3x70]")], backend="host").failures
    assert failure.index == (0,)
    assert "race" in failure.traits


def test_the_patterns_are_real_cuda():
    assert WRITES.inspect().registers > 0


def test_a_sweep_times_only_the_atomic_and_in_the_plain_build():
    watched = []

    @lk.dense_only
    def atomic(x, *, out):
        watched.append(races.is_watching())
        row_sum(atomic=True)(x, out=out)

    impls = {"racy": row_sum(atomic=False), "atomic": atomic}
    racy, right = lk.sweep(ROW_SUM, impls, cases=[lk.Case("int32[30x700]")], backend="host", rounds=1).rows
    assert (racy["status"], right["status"]) == ("wrong", "ok")
    assert "race" in racy["detail"]
    assert (watched[0], watched[-1]) == (True, False)
