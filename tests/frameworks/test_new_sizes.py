"""`to_torch` on sizes that it has not seen: it plans nothing where that is safe, and is right everywhere."""

import math
import subprocess
import sys

import numpy as np
import pytest

import labkit as lk
from labkit.api.op import Op

torch = pytest.importorskip("torch")

F = torch.nn.functional


@pytest.fixture
def new(backend):
    torch.manual_seed(0)
    device = "cuda" if backend.name == "cuda" else "cpu"
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=device)


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each plan."""
    made, plan = [], Op._plan
    monkeypatch.setattr(Op, "_plan", lambda *args: made.append(None) or plan(*args))
    return made


def norm(x, weight):
    return weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def swiglu(x, weight):
    rows, width = x.shape
    gate, up = x.view(rows, 2, width // 2).unbind(1)
    return F.silu(gate) * up


def groups(x, weight):
    return x.view(x.shape[:-1].numel() * 4, -1).softmax(-1).view(x.shape)


@pytest.mark.parametrize(
    "function",
    [norm, pytest.param(swiglu, marks=pytest.mark.slow), pytest.param(groups, marks=pytest.mark.slow)],
)
def test_a_new_row_count_is_not_planned_in_either_pass(new, plans, function):
    weight = new(256).requires_grad_(function is norm)
    layer = lk.to_torch(lk.from_torch(function, new(4, 256), weight.detach()))
    for number, rows in enumerate((16, 17, 2, 256, 3, 1031)):
        x, cotangent = new(rows, 256).requires_grad_(), new(*function(new(rows, 256), weight).shape)
        results = [each(x, weight) for each in (layer, function)]
        gradients = [
            torch.autograd.grad(y, [v for v in (x, weight) if v.requires_grad], cotangent) for y in results
        ]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*gradients)
        assert not number or not plans
        plans.clear()


@pytest.mark.slow
def test_batch_and_sequence_may_both_change(new, plans):
    layer, weight = lk.to_torch(lk.fuse(lambda x, weight: lk.rms_norm(x, weight))), new(128)
    for number, shape in enumerate([(1, 12), (1, 1), (2, 1), (7, 7), (2, 3000), (900, 1)]):
        plans.clear()
        x = new(*shape, 128)
        torch.testing.assert_close(layer(x, weight), F.rms_norm(x, (128,), weight, 1e-5))
        assert number < 3 or not plans


BY_SIZE = {
    "divided": lambda x: x / x.shape[0],
    "at_one_size": lambda x: x * 2 if x.shape[0] == 7 else x * 3,
    "at_multiples": lambda x: x * 2 if len(x) % 4 == 0 else x * 3,
    "in_a_window": lambda x: x * 2 if 50 < x.numel() < 80 else x * 3,
    "after_a_reshape": lambda x: x * 2 if x.reshape(-1).size(0) % 56 == 0 else x * 3,
    "looked_up": lambda x: x * {7: 2}.get(x.shape[0], 3),
    "by_a_function": lambda x: x * 2 if math.isqrt(int(x.shape[0])) == 2 else x * 3,
    "by_c_code": lambda x: x / math.gcd(x.shape[0], 8),
    "by_numpy": lambda x: x * 2 if np.prod(x.shape[:-1]) % 4 == 0 else x * 3,
    "by_a_float": lambda x: x * 2 if 5.0 < x.shape[0] < 10.0 else x * 3,
    "rolled": lambda x: x.view(-1, 4, 2).roll(x.shape[0], -1) * 2,
    "in_pieces": lambda x: torch.cat([piece - piece.mean() for piece in x.split(8)]),
    "clamped_slice": lambda x: x[:6] * 2,
    "clamped_row": lambda x: x - x[:3][-1],
    "flipped": lambda x: x.flip(0) * 2,
    "column_mean": lambda x: x - x.mean(0),
    "squeezed": lambda x: x.squeeze() * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_SIZE)
def test_a_function_that_depends_on_the_size_is_right_at_each(new, name):
    layer = lk.to_torch(lk.from_torch(BY_SIZE[name], new(5, 8), inputs="x[n, d]"))
    for rows in (3, 9, 7, 8, 2, 1, 13):
        x = new(rows, 8)
        torch.testing.assert_close(layer(x), BY_SIZE[name](x))


def test_so_is_a_fused_function(new):
    layer = lk.to_torch(lk.fuse(lambda x: x * math.gcd((x + x).shape[0], 4)))
    for rows in (3, 9, 8):
        x = new(rows, 8)
        torch.testing.assert_close(layer(x), x * math.gcd(rows, 4))


def test_a_function_that_notes_its_sizes_is_left_with_real_ones(new):
    state = {"longest": 64}

    def rescaled(x):
        state["longest"] = max(state["longest"], x.shape[0])
        return x * (64 / state["longest"])

    def noting(x):
        state["last"] = x.shape
        return x * 2

    x = new(16, 8)
    torch.testing.assert_close(lk.to_torch(lk.fuse(rescaled))(x), x)
    lk.to_torch(lk.fuse(noting))(x)
    assert state == {"longest": 64, "last": (16, 8)}


@pytest.mark.slow
def test_a_step_for_each_row_is_not_traced_at_a_huge_size(new):
    x = new(2, 64)
    unbound = lk.from_torch(lambda x: math.prod(x.unbind(0)), x, inputs="x[2, d]")
    torch.testing.assert_close(lk.to_torch(unbound)(x), x[0] * x[1])
    looped = lk.fuse(lambda x: lk.stack([x[i] * 2 for i in range(x.shape[0])]))
    torch.testing.assert_close(lk.to_torch(looped)(x), x * 2)


@pytest.mark.slow
def test_two_norms_leave_different_numbers_of_partial_rows(new):
    def norms(q, k, first, second):
        return F.rms_norm(q, (128,), first, 1e-5), F.rms_norm(k, (128,), second, 1e-5)

    layer = lk.to_torch(lk.fuse(lambda q, k, first, second: (lk.rms_norm(q, first), lk.rms_norm(k, second))))
    for rows in (2, 16, 5, 512):
        inputs = [new(*shape).requires_grad_() for shape in ((rows, 8, 128), (rows, 2, 128), (128,), (128,))]
        cotangents = [new(*x.shape) for x in inputs[:2]]
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*inputs), inputs, cotangents) for f in (layer, norms))
        )


def test_a_change_between_the_passes_is_judged_at_the_calls_own_size(new):
    settings = {"short": False}
    layer = lk.to_torch(lk.fuse(lambda x: x * 3 if settings["short"] and x.shape[0] < 100 else x * 2))
    small, large = (layer(new(rows, 8).requires_grad_()).sum() for rows in (4, 200))
    settings["short"] = True
    large.backward()
    with pytest.raises(lk.TraceError, match="has changed since"):
        small.backward()


def test_a_range_follows_the_variables_that_its_function_reads(new):
    settings = {"scale": 2.0}
    layer, x = lk.to_torch(lk.fuse(lambda x: x * settings["scale"])), new(9, 8)
    layer(x[:3])
    settings["scale"] = 3.0
    torch.testing.assert_close(layer(x[:5]), x[:5] * 3)


def test_a_tensor_whose_storage_was_freed_is_refused_at_a_known_size(new):
    layer, x = lk.to_torch(lk.negative), new(4, 8)
    layer(x)
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed or resized"):
        layer(x)


@pytest.mark.slow
def test_an_eager_call_does_not_import_dynamo():
    script = """
import sys, torch, labkit as lk
x = torch.ones(4, 8, requires_grad=True)
lk.to_torch(lk.from_torch(lambda x: x.T * 2, x.detach()))(x).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
