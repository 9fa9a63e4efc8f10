"""Outputs and scratch memory that an impl allocates with NumPy or CuPy."""

import ctypes

import numpy as np
import pytest

import labkit as lk
from labkit.checks.trial import Trial
from labkit.impls.impl import as_impl
from labkit.reference.oracle import Oracle

CASE = lk.Case("float32[33]; float32[33]")


def failure(backend, function, op=lk.add, cases=(CASE,)):
    verdict = lk.check(op, function, cases=cases, backend=backend.name)
    assert verdict.failures, verdict
    return verdict.failures[0]


def attempted(backend, function, **keywords):
    trial = Trial(Oracle(lk.add, CASE), backend, large=False, **keywords)
    trial.load()
    outcome = trial.attempt(as_impl(function), False)
    assert outcome.passed
    return outcome


def beside(backend, array, index):
    """The element at any index, as a kernel reaches it."""
    address = backend.address(array) + index * array.itemsize
    if backend.name == "host":
        return np.frombuffer((ctypes.c_char * array.itemsize).from_address(address), array.dtype)
    return backend.xp.ndarray(1, array.dtype, array.data + index * array.itemsize)


@pytest.mark.parametrize(
    ("op", "form", "dtype"),
    [
        (lk.add, lambda x, y: x + y, "float32"),
        (lk.add, lambda x, y: x + y, "int8"),
        (lk.equal, lambda x, y: x == y, "int32"),
        (lk.less, lambda x, y: x < y, "float32"),
    ],
)
def test_a_skipped_element_was_never_written(backend, op, form, dtype):
    def skips(x, y):
        right = form(x, y)
        out = backend.xp.empty_like(right)
        out[:-1] = right[:-1]
        return out

    found = failure(backend, skips, op, [lk.Case(f"{dtype}[33]; {dtype}[33]")])
    assert ("never written" in found.what, found.index) == (True, (32,))


@pytest.mark.parametrize("index", [-1, 33, 2000])
@pytest.mark.parametrize("make", ["empty", "zeros"])
@pytest.mark.parametrize("where", ["output", "scratch"])
def test_a_write_past_either_end_fails(backend, where, make, index):
    def strays(x, y):
        out = getattr(backend.xp, make)(33, x.dtype)
        out[...] = x + y
        beside(backend, out, index)[...] = 0
        return out if where == "output" else out.copy()

    what = failure(backend, strays).what
    assert f"wrote outside its {where}" in what
    assert f"byte {4 * index} " in what


def test_a_copy_past_the_ends_of_two_buffers_fails(backend):
    def copies_too_much(x, y):
        scratch = x + y
        out = scratch.copy()
        beside(backend, out, 33)[...] = beside(backend, scratch, 33)
        return out

    assert "wrote outside" in failure(backend, copies_too_much).what


def test_scratch_memory_that_was_not_zeroed_shows(backend):
    def accumulates(x, y):
        backend.xp.zeros_like(x)  # so that recycled memory would do
        return backend.xp.empty_like(x) + x + y

    assert failure(backend, accumulates).index == (0,)


def test_a_cached_buffer_stays_valid_and_guarded(backend):
    cache = {}

    def add(x, y):
        if not cache:
            cache.update(ones=backend.xp.ones(64, x.dtype))
        beside(backend, cache["ones"], x.size - 1)[...] = 1
        return (x + y) * cache["ones"][0]

    cases = [lk.Case(f"float32[{n}]; float32[{n}]") for n in (8, 64, 65, 9)]
    verdict = lk.check(lk.add, add, cases=cases, backend=backend.name)
    assert [outcome.passed for outcome in verdict.outcomes] == [True, True, False, True]


def test_only_a_result_that_the_call_allocated_counts_as_guarded(backend):
    kept = backend.xp.empty(33, np.float32)
    assert attempted(backend, lambda x, y: x + y).guarded
    assert not attempted(backend, lambda x, y: backend.xp.add(x, y, out=kept)).guarded
    assert not attempted(backend, lambda x, y: x + y, guard=0).guarded


def test_timed_calls_are_not_guarded(host):
    handlers = []

    def add(x, y):
        result = x + y
        handlers.append(np._core.multiarray.get_handler_name(result))
        return result

    (row,) = lk.sweep(lk.add, add, shapes=33, backend="host", rounds=1).rows
    assert row["status"] == "ok"
    assert handlers[0] != handlers[-1] == "default_allocator"
    assert handlers.count(handlers[0]) < 5


def test_a_guarded_numpy_array_is_like_any_other(host):
    def add(x, y):
        out = np.zeros(5, x.dtype)
        assert (out.base, out.flags.owndata, out.ctypes.data % 16, out.any()) == (None, True, 0, False)
        out[:] = (x + y)[:5]
        out.resize(33, refcheck=False)
        out[5:] += (x + y)[5:]
        return out

    assert attempted(host, add).guarded


@pytest.mark.parametrize(("extra", "message"), [(0, ""), (-1, "never written"), (1, "wrote out")])
def test_a_kernel_on_an_array_of_the_impls_own(backend, extra, message):
    source = """__global__ void add(const float* x, const float* y, float* out, int n) {
      if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x % 33] + y[threadIdx.x % 33];
    }"""
    kernel = lk.Kernel(source, "add")

    def add(x, y):
        out = backend.xp.empty_like(x)
        kernel[1, 64](x, y, out, x.size + extra)
        return out

    verdict = lk.check(lk.add, add, cases=[CASE], backend=backend.name)
    assert verdict.ok == (not extra)
    assert message in str(verdict)


def test_cupys_memory_does_not_pile_up(cuda):
    pool, used = cuda.xp.get_default_memory_pool(), []

    def churns(x, y):
        for _ in range(100):
            assert cuda.xp.empty(32 << 20, np.uint8).data.ptr % 512 == 0
            used.append(pool.used_bytes())
        return x + y

    attempted(cuda, churns)
    assert max(used) - used[0] <= 256 << 20


def test_uninitialised_memory_shows_even_when_it_is_multiplied_by_zero(backend):
    def with_out(x, *, out):
        out[...] = abs(x) + 0 * out

    def with_its_own(x):
        return abs(x) + 0 * backend.xp.empty_like(x)

    case = lk.Case("f32[33]")
    for impl in (with_out, with_its_own):
        assert "initialised" in lk.check(lk.abs, impl, cases=case, backend=backend.name).failures[0].what
        assert lk.sweep(lk.abs, impl, cases=[case], backend=backend.name).rows[0]["status"] == "wrong"


def test_a_result_in_an_older_buffer_is_said_to_be_unguarded(backend):
    kept, case = backend.xp.zeros(33, "f4"), lk.Case("f32[33]")
    for impl, is_guarded in ((lambda x: backend.xp.abs(x, kept), False), (lambda x: abs(x), True)):
        verdict = lk.check(lk.abs, impl, cases=case, backend=backend.name).require()
        assert (verdict.guarded, "unguarded" not in str(verdict)) == (is_guarded, is_guarded)
