"""A tensor whose elements do not lie at its address is refused, wherever it is passed."""

import pytest

import labkit as lk
from tests.frameworks.test_tensors import WAYS, device_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's own, about these tensors


class Wrapper(torch.Tensor):
    """Made as a DTensor is."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return wrapped(args[0])


class Plain(torch.Tensor):
    pass


def wrapped(x):
    return torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, dtype=x.dtype, device=x.device)


def fake(x):
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode().from_tensor(x)


def with_storage(x, nbytes):
    x.untyped_storage().resize_(nbytes)
    return x


BAD = {
    "meta": (lambda x: x.to("meta"), "meta device"),
    "meta slice": (lambda x: torch.empty(12, device="meta")[4:], "meta device"),
    "fake": (fake, "FakeTensor"),
    "wrapper": (wrapped, "Wrapper"),
    "functional": (torch._to_functional_tensor, "no memory"),
    "sparse": (lambda x: x.to_sparse(), "sparse|doesn't have storage"),
    "nested": (lambda x: torch.nested.nested_tensor([x] * 8), "[Nn]ested"),
    "freed": (lambda x: with_storage(x, 0), "storage has 0"),
    "shrunk": (lambda x: with_storage(x, 28), "storage has 28"),
    "shrunk slice": (lambda x: with_storage(x.new_ones(12)[4:], 44), "storage has 44"),
}
ENTRIES = {
    **{f"{name}, input": lambda bad, good, way=way: way(bad, good) for name, way in WAYS.items()},
    **{f"{name}, out": lambda bad, good, way=way: way(good, bad) for name, way in WAYS.items()},
    "several outs": lambda bad, good: lk.fuse(lambda x: (x + 1, x + 2))(good, out=(good.clone(), bad)),
    "case": lambda bad, good: lk.Case.of(bad),
}


@pytest.mark.parametrize("kind", BAD)
def test_it_is_refused_even_after_a_good_tensor_of_its_shape(backend, kind):
    spoil, cause = BAD[kind]
    good = torch.ones(8, device=device_of(backend))
    for entry in ENTRIES.values():
        for earlier in (good.clone(), good.new_ones(12)[4:]):
            entry(earlier, good)
        for _ in range(2):  # its type is known the second time
            bad = spoil(good.clone())
            with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
                entry(bad, good)


def test_a_dtensor_is_refused():
    distributed = pytest.importorskip("torch.distributed.tensor")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = distributed.DTensor.from_local(torch.ones(4), distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match="DTensor"):
            lk.add(x, 1)
        assert lk.add(x.to_local(), 1).tolist() == [2] * 4
    finally:
        torch.distributed.destroy_process_group()


def test_to_torch_refuses_a_freed_tensor(backend):
    x = torch.ones(8, device=device_of(backend))
    lk.to_torch(lk.exp)(x)
    with_storage(x, 0)
    with pytest.raises(ValueError, match="storage has 0"):
        lk.to_torch(lk.exp)(x)


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "out"])
@pytest.mark.parametrize("change", [lambda x: with_storage(x, 0), lambda x: x.set_(x.clone())])
def test_a_prepared_call_notices_that_memory_has_gone(backend, changed, change):
    x, out = tensors = [torch.ones(8, device=device_of(backend)) for _ in range(2)]
    call = lk.add.prepare(x, 1, out=out)
    assert call().tolist() == [2] * 8
    change(tensors[changed])
    with pytest.raises(ValueError, match="Prepare it again"):
        call()


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("kind", [lambda x: torch.nn.Parameter(x, False), lambda x: x.as_subclass(Plain)])
def test_a_subclass_with_memory_works(backend, way, kind):
    x = kind(torch.ones(8, device=device_of(backend)))
    for wanted in (2, 3):
        way(x, x)
        assert x.tolist() == [wanted] * 8
