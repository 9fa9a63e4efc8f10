import os
from pathlib import Path

import numpy as np
import pytest

from labkit.backends.host import compiler, order, sandbox
from labkit.errors import LaunchError
from labkit.raw.kernel import Kernel

SOURCE = Path(__file__).parent / "kernels" / "races.cu"
BLOCKS, THREADS = 5, 128
X = np.random.default_rng(0).integers(1, 100, (BLOCKS, THREADS)).astype("float32")


def in_each_order(run):
    results = []
    for each in order.ORDERS:
        with order.use(each):
            results.append(run())
    return results


def sums_are_right(backend, kernel, *arguments):
    out = backend.upload(np.zeros_like(X))
    kernel[BLOCKS, THREADS](backend.upload(X), out, *arguments)
    return bool((backend.download(out) == X.sum(axis=1, keepdims=True)).all())


def grid_sum_is_right(backend, counter):
    sums, out = (backend.upload(np.zeros(size, "float32")) for size in (BLOCKS, 1))
    Kernel(SOURCE, "grid_sum")[BLOCKS, THREADS](backend.upload(X), sums, out, counter)
    return backend.download(out)[0] == X.sum()


def tickets(grid, threads):
    taken = np.full(np.prod(grid) * threads, -1, "int32")
    Kernel(SOURCE, "take_tickets")[grid, threads](np.zeros(1, "int32"), taken)
    return taken.tolist()


def test_right_kernels_are_right_in_every_order(backend):
    whole = Kernel(SOURCE, "sum").specialize(WITHOUT=0)
    assert all(in_each_order(lambda: sums_are_right(backend, whole)))
    assert all(in_each_order(lambda: sums_are_right(backend, Kernel(SOURCE, "two_sums"), True)))
    assert all(in_each_order(lambda: grid_sum_is_right(backend, counter=True)))


@pytest.mark.parametrize("without", [1, 2])
def test_a_missing_barrier_shows(host, without):
    racy = Kernel(SOURCE, "sum").specialize(WITHOUT=without)
    assert not all(in_each_order(lambda: sums_are_right(host, racy)))


def test_reuse_of_shared_memory_without_a_barrier_shows(host):
    assert not any(in_each_order(lambda: sums_are_right(host, Kernel(SOURCE, "two_sums"), False)))


def test_a_dependence_between_blocks_shows(host):
    assert in_each_order(lambda: grid_sum_is_right(host, counter=False))[:2] == [True, False]


@pytest.mark.parametrize(("grid", "threads"), [(1, 70), (64, 1), ((5, 3, 2), 33)])
def test_each_order_runs_every_thread_once(grid, threads):
    forward, backward, shuffled = in_each_order(lambda: tickets(grid, threads))
    assert forward == sorted(shuffled) == backward[::-1] == list(range(len(forward)))
    assert shuffled not in (forward, backward)
    assert in_each_order(lambda: tickets(grid, threads))[2] == shuffled


def test_a_warp_that_polls_lets_the_others_run(backend):
    out = backend.upload(np.zeros(64, "int32"))
    Kernel(SOURCE, "poll")[1, 64](out)
    assert backend.download(out).tolist() == [7] * 64


def test_shared_memory_is_poisoned_for_every_block():
    def first_reads():
        out = np.zeros((3, 5), "float32")
        Kernel(SOURCE, "read_then_write")[3, 1, 8](out)
        return out

    forward, backward, shuffled = in_each_order(first_reads)
    assert np.isnan(forward).all()
    assert (backward > 1e38).all()  # fmaxf would pass over a NaN
    assert (shuffled < -1e38).all()


@pytest.mark.parametrize(
    ("is_static", "at", "message"),
    [
        (False, 4, "past the end of its dynamic shared memory"),
        (True, 500, "outside a __shared__ array"),
        (True, -500, "outside a __shared__ array"),
    ],
)
def test_a_write_outside_shared_memory_is_caught(is_static, at, message):
    launch, out = Kernel(SOURCE, "write_shared")[1, 1, 16], np.zeros(1, "int32")
    with pytest.raises(LaunchError, match=message):
        launch(out, is_static, at)
    launch(out, is_static, 0)
    assert out[0] == 1


def test_launches_are_counted_in_every_open_context():
    with order.use(order.ORDERS[1]) as outer:
        with order.use(order.ORDERS[0]) as inner:
            assert tickets(2, 1) == [0, 1]
        assert tickets(2, 1) == [1, 0]
    assert tickets(2, 1) == [0, 1]
    assert (outer.launches, inner.launches) == (2, 1)


def test_an_unknown_order_is_refused():
    with pytest.raises(ValueError, match="Unknown order 'sideways'"), order.use("sideways"):
        pass


def test_the_fibers_of_other_processors_work(host, monkeypatch):
    monkeypatch.setenv(
        "CXX", f"{os.environ.get('CXX') or compiler._compiler()[0][0]} -DLABKIT_PORTABLE_FIBERS"
    )
    monkeypatch.setattr(sandbox, "_sandbox", None)
    try:
        assert all(in_each_order(lambda: sums_are_right(host, Kernel(SOURCE, "two_sums"), True)))
    finally:
        sandbox._close()


def test_these_kernels_are_real_cuda():
    assert Kernel(SOURCE, "sum").specialize(WITHOUT=0).inspect().registers > 0
