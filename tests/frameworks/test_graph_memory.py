"""What a captured call allocates for itself is the graph's for as long as the graph lives, and no longer."""

import gc
import time

import numpy as np
import pytest

import labkit as lk

SIZE = 1 << 24
# Each writes a sum of x to `out`, through scratch memory.
WAYS = {
    "op": lambda x, out: lk.sum(x, out=out),
    "prepared": lambda x, out: lk.sum.prepare(x, out=out)(),
    "unfused": lambda x, out: lk.fuse(lambda x: lk.sum(x + 1 - 1)).unfused(x, out=out),
}


def bystanders(cp):
    """Of every size, so that they take up whatever the current stream's part of the pool has free."""
    return [cp.zeros(1 << bits, "uint8") for bits in range(27, 8, -1) for _ in range(3)]


def captured(stream, work):
    stream.synchronize()
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()
    return graph


@pytest.fixture
def stream(cuda):
    cuda.synchronize()
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        yield stream
    cuda.synchronize()
    cuda.release()


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_scratch_under_cupys_capture(cuda, stream, way):
    x, out = cuda.xp.ones(SIZE, "int64"), cuda.xp.zeros((), "int64")
    way(x, out)
    graph = captured(stream, lambda: way(x, out))
    gc.collect()
    later = bystanders(cuda.xp)
    x.fill(3)
    graph.launch(stream)
    assert out.item() == 3 * SIZE
    assert not any(each.any() for each in later)


def test_a_call_that_was_prepared_before_the_capture_and_then_dropped(cuda, stream):
    x, out = cuda.xp.ones(SIZE, "int64"), cuda.xp.zeros((), "int64")
    call = lk.sum.prepare(x, out=out)
    call()
    graph = captured(stream, call)
    del call
    gc.collect()
    later = bystanders(cuda.xp)
    x.fill(3)
    graph.launch(stream)
    assert out.item() == 3 * SIZE
    assert not any(each.any() for each in later)


def test_the_copy_of_an_overlapped_input(cuda, stream):
    x = cuda.xp.ones(4096, "int64")
    lk.add(x[::-1], 1, out=x)
    graph = captured(stream, lambda: lk.add(x[::-1], 1, out=x))
    later = bystanders(cuda.xp)
    graph.launch(stream)
    np.testing.assert_array_equal(x.get(), 3)
    assert not any(each.any() for each in later)


def test_calls_in_one_graph_share_scratch_which_is_given_back_after_it(cuda, stream):
    x, out = cuda.xp.ones(SIZE, "int64"), cuda.xp.zeros((), "int64")
    WAYS["unfused"](x, out)
    gc.collect()
    cuda.synchronize()
    cuda.release()
    pool = cuda.xp.get_default_memory_pool()
    before = pool.used_bytes()
    graph = captured(stream, lambda: [WAYS["unfused"](x, out) for _ in range(5)])
    cuda.release()
    assert x.nbytes < pool.used_bytes() - before < 3 * x.nbytes
    del graph
    gc.collect()
    deadline = time.monotonic() + 10  # the driver tells of it from a thread of its own
    while pool.used_bytes() > before and time.monotonic() < deadline:
        cuda.synchronize()
        cuda.release()
    assert pool.used_bytes() <= before


@pytest.mark.parametrize("name", ["to_torch", "tensors", "cupy arrays"])
def test_pytorchs_capture_on_a_stream_that_cupy_also_uses(cuda, stream, name):
    torch = pytest.importorskip("torch")
    theirs = torch.cuda.ExternalStream(stream.ptr)
    with torch.cuda.stream(theirs):
        x = torch.ones(SIZE, dtype=torch.int64, device="cuda")
        array = cuda.xp.ones(SIZE, "int64")
        work = {
            "to_torch": lambda: lk.to_torch(lk.sum)(x),
            "tensors": lambda: lk.sum(lk.add(x, 0)),
            "cupy arrays": lambda: lk.sum(array),
        }[name]
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=theirs):
            total = work()
        later = bystanders(cuda.xp)
        x.fill_(3)
        array.fill(3)
        graph.replay()
        assert total.item() == 3 * SIZE
        assert not any(each.any() for each in later)
