"""Outputs and scratch memory that an impl allocates with PyTorch."""

import ctypes
import weakref

import pytest

import labkit as lk
from labkit.checks.allocations.blocks import Blocks
from labkit.checks.trial import Trial
from labkit.reference.oracle import Oracle

torch = pytest.importorskip("torch")

CASE = lk.Case("float32[33]; float32[33]")
FACTORIES = {
    "empty": lambda x: torch.empty(33, device=x.device),
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(33),
    "empty_strided": lambda x: torch.empty_strided((33,), (1,), device=x.device),
    "zeros": lambda x: torch.zeros(33, device=x.device),
    "ones_like": torch.ones_like,
    "new_full": lambda x: x.new_full((33,), 2.0),
    "clone": torch.clone,
}


def checked(backend, function, op=lk.add, cases=(CASE,)):
    return lk.check(op, lk.impl(function, arrays="torch"), cases=cases, backend=backend.name)


def attempted(backend, function, **keywords):
    trial = Trial(Oracle(lk.add, CASE), backend, large=False, **keywords)
    trial.load()
    outcome = trial.attempt(lk.impl(function, arrays="torch"), False)
    assert outcome.passed, outcome.failure
    return outcome


def zero_at(tensor, index):
    """At any index, as a kernel would."""
    address = tensor.data_ptr() + index * tensor.itemsize
    if tensor.is_cuda:
        lk.get_backend("cuda").xp.cuda.runtime.memset(address, 0, tensor.itemsize)
    else:
        ctypes.memset(address, 0, tensor.itemsize)


def skips_the_last(right):
    out = torch.empty_like(right)
    out[:-1] = right[:-1]
    return out


@pytest.mark.parametrize(
    ("op", "form", "dtype"),
    [
        (lk.add, torch.add, "float32"),
        (lk.add, torch.add, "bfloat16"),
        (lk.add, torch.add, "int64"),
        (lk.less, torch.lt, "float32"),
        (lk.greater, torch.gt, "float32"),
    ],
)
def test_a_skipped_element_was_never_written(backend, op, form, dtype):
    case = lk.Case(f"{dtype}[33]; {dtype}[33]")
    (found,) = checked(backend, lambda x, y: skips_the_last(form(x, y)), op, [case]).failures
    assert ("never written" in found.what, found.index) == (True, (32,))


@pytest.mark.parametrize("make", FACTORIES)
@pytest.mark.parametrize(("where", "index"), [("output", 33), ("scratch", -1)])
def test_a_write_past_either_end_fails(backend, make, where, index):
    def strays(x, y):
        out = torch.add(x, y, out=FACTORIES[make](x))
        zero_at(out, index)
        return out if where == "output" else out * 1

    (found,) = checked(backend, strays).failures
    assert f"wrote outside its {where}" in found.what
    assert f"byte {4 * index} " in found.what


def test_an_impl_of_arrays_may_use_torch_inside(backend):
    def add(x, y):
        return skips_the_last(torch.from_dlpack(x) + torch.from_dlpack(y))

    assert "never written" in str(lk.check(lk.add, add, cases=[CASE], backend=backend.name))


def test_an_impl_with_out_has_its_scratch_memory_poisoned(backend):
    def accumulates(x, y, out):
        torch.zeros_like(x)  # so that recycled memory would do
        out.copy_(torch.empty_like(x) + x + y)

    assert checked(backend, accumulates).failures[0].index == (0,)


def test_allocations_in_a_backward_pass_are_guarded(backend):
    class Skips(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: skips_the_last(gradient))

    def add(x, y):
        leaf = x.detach().requires_grad_()
        Skips.apply(leaf).backward(x + y)
        return leaf.grad

    assert "never written" in str(checked(backend, add))


def test_allocations_in_a_custom_op_are_guarded(backend):
    name = f"labkit_test_guards::skips_{backend.name}"
    skips = torch.library.custom_op(name, skips_the_last, mutates_args=[], schema="(Tensor x) -> Tensor")
    assert "never written" in str(checked(backend, torch.inference_mode()(lambda x, y: skips(x + y))))


def test_a_guarded_tensor_is_like_any_other(backend):
    def add(x, y):
        out = torch.empty(5, device=x.device)
        storage = out.untyped_storage()
        assert (out.storage_offset(), out._base, out._version, storage.nbytes()) == (0, None, 0, 20)
        assert out.data_ptr() == storage.data_ptr()
        assert out.data_ptr() % (512 if x.is_cuda else 64) == 0
        assert torch.empty(2, 3, 4, 5, memory_format=torch.channels_last).stride() == (60, 1, 15, 3)
        assert torch.empty(3, device="meta").is_meta
        assert torch.zeros(3, requires_grad=True, device=x.device).is_leaf
        assert torch.vmap(lambda row: row + torch.ones_like(row))(x).equal(x + 1)
        assert x.to_sparse().to_dense().equal(x)
        torch.ones_like(x).untyped_storage().resize_(0)
        out.copy_((x + y)[:5]).resize_(33)[5:] = (x + y)[5:]
        return x.new_empty(7).set_(out)

    attempted(backend, add)


def test_only_a_result_that_the_call_allocated_counts_as_guarded(backend):
    def allocates(x, y):
        return torch.add(x, y, out=torch.empty_like(x))

    def caches(x, y):
        return torch.add(x, y, out=cache.setdefault("out", torch.empty_like(x)))

    cache = {}
    assert attempted(backend, allocates).guarded
    assert not attempted(backend, allocates, guard=0).guarded
    assert [attempted(backend, caches).guarded for _ in range(2)] == [True, False]


def test_a_cached_buffer_stays_valid_and_guarded(backend):
    cache = {}

    def add(x, y):
        if not cache:
            cache.update(counts=torch.zeros(64, device=x.device))
        zero_at(cache["counts"], x.numel() - 1)
        return x + y + cache["counts"].sum()

    cases = [lk.Case(f"float32[{n}]; float32[{n}]") for n in (8, 64, 65, 9)]
    assert [each.passed for each in checked(backend, add, cases=cases).outcomes] == [True, True, False, True]


@pytest.mark.parametrize("strays", [False, True])
def test_freed_memory_does_not_pile_up_and_is_still_examined(backend, monkeypatch, strays):
    owners, most, add = weakref.WeakSet(), [], Blocks.add
    monkeypatch.setattr(
        Blocks, "add", lambda self, owner, *rest: (owners.add(owner), add(self, owner, *rest))
    )

    def churns(x, y):
        zero_at(torch.empty_like(x), 32 + strays)
        for _ in range(1000):
            torch.empty_like(x)
        most.append(len(owners))
        return x + y

    assert checked(backend, churns).ok != strays
    assert 0 < max(most) < 500
    assert not owners


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_impl_runs_the_same_graphs_with_and_without_guards(backend):
    compiles, runs = [], []

    def compiler(graph, inputs):
        compiles.append(graph)
        return lambda *args: (runs.append(graph), graph(*args))[1]

    @torch.compile(backend=compiler)
    def add(x, y):
        total = x + y
        torch._dynamo.graph_break()
        out = total.new_empty(total.nonzero().shape[0])  # it runs between two graphs
        torch._dynamo.graph_break()
        return out.copy_(total)

    assert attempted(backend, add).guarded
    graphs, per_call = len(compiles), len(runs)
    attempted(backend, add, guard=0)
    attempted(backend, add)
    assert (len(compiles), len(runs)) == (graphs, 3 * per_call)
    assert per_call >= 2


def test_an_impl_may_capture_a_graph_and_use_a_side_stream(cuda):
    def add(x, y):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            total = torch.add(x, y, out=torch.empty_like(x))
        graph.replay()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = total.clone()
        side.synchronize()
        return out

    checked(cuda, add).require()


@pytest.mark.slow
def test_inductors_buffers_are_guarded_once_it_has_compiled(backend):
    name = f"labkit_test_guards::copy_{backend.name}"

    @torch.library.custom_op(name, mutates_args=["out"])
    def copy(x: torch.Tensor, out: torch.Tensor) -> None:
        out[:-1] = x[:-1]

    @torch.compile(fullgraph=True)
    def skips(x, y):
        out = torch.empty_like(x)
        copy(x + y, out)
        return out

    checked(backend, skips)
    assert "never written" in str(checked(backend, skips))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_right_compiled_impl_passes(cuda, mode):
    @torch.library.custom_op(f"labkit_test_guards::clone_{mode[:6]}", mutates_args=[])
    def clone(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    clone.register_fake(lambda x: torch.empty_like(x))
    add = torch.compile(lambda x, y: clone(x + y), mode=mode, fullgraph=True)
    checked(cuda, add, cases=[CASE] * 3).require()
