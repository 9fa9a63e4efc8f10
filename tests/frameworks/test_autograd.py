"""A differentiable PyTorch function as an impl of a gradient."""

import pickle
from functools import partial

import pytest

import labkit as lk
from labkit.harness.pickling import dumps
from labkit.impls.binding import for_op
from labkit.impls.peers import gradient_peer, peer_for

torch = pytest.importorskip("torch")

PAIR = [lk.Case("f32[8x64]; f32[8x64]; f32[8x64]", values="signed")]
ONE = [lk.Case("f32[8x64]; f32[8x64]", values="signed")]
NORM = [lk.Case("f32[8x64]; f32[8x64]; f32[64]", values="signed")]


class Product(torch.autograd.Function):
    """Its backward pass leaves the gradients in what it has saved."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, dz):
        x, y = ctx.saved_tensors
        return y.mul_(dz), x.mul_(dz)


class Exp(torch.autograd.Function):
    """Both passes work in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.exp_())
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy.mul_(ctx.saved_tensors[0])


def rms_norm(x, weight, *, eps=1e-5):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def check(backend, op, impl, cases):
    return lk.check(op, impl, cases=cases, backend=backend.name)


def sweep(backend, op, impls, cases, peers=None):
    run = lk.sweep(op, impls, cases=cases, peers=peers, rounds=2, backend=backend.name)
    return {row["impl"]: row for row in run.rows}


@pytest.mark.parametrize("wrt", [None, "weight", "weight x"])
def test_it_gives_the_gradients_that_the_op_does(backend, wrt):
    op, impl = lk.grad(lk.rms_norm, wrt), lk.impl(rms_norm, autograd=True)
    check(backend, op, impl, NORM).require()
    check(backend, op, pickle.loads(dumps(for_op(impl, op))), NORM).require()
    check(backend, op, partial(impl, eps=1e-5), NORM).require()
    assert check(backend, op, partial(impl, eps=0.1), NORM).failures[0].index is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "impl"),
    [
        (lk.rms_norm, lk.impl(lambda x, w, *, eps=1e-5: torch.rms_norm(x, w.shape, w, eps), autograd=True)),
        (lk.exp, lk.impl(lambda x: x.exp(), autograd=True)),
    ],
)
def test_on_the_generated_cases(backend, op, impl):
    lk.check(lk.grad(op), impl, dtypes="float32", backend=backend.name).require()


@pytest.mark.parametrize(
    ("op", "function", "cases", "names"),
    [(lk.multiply, Product.apply, PAIR, "x y"), (lk.exp, Exp.apply, ONE, "cotangent x")],
)
def test_passes_that_work_in_place(backend, op, function, cases, names):
    undeclared = check(backend, lk.grad(op), lk.impl(function, autograd=True), cases)
    assert f'overwrites="{names}"' in undeclared.hints[0]
    impl = lk.impl(function, autograd=True, overwrites=names)
    assert check(backend, lk.grad(op), impl, cases).require().guarded
    rows = sweep(backend, lk.grad(op), {"mine": impl}, cases, "torch")
    assert [row["status"] for row in rows.values()] == ["ok", "ok"], rows
    assert "plain array" not in rows["mine"]["warning"]
    assert {row["method"] for row in rows.values()} == {"graph" if backend.name == "cuda" else "wall"}


def test_what_a_backward_pass_allocates_is_guarded(backend):
    class Lazy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)
        backward = staticmethod(lambda ctx, dy: torch.empty_like(dy))

    verdict = check(backend, lk.grad(lk.negative), lk.impl(Lazy.apply, autograd=True), ONE)
    assert "unwritten" in verdict.failures[0].traits


def test_integers_unused_inputs_and_absent_cotangents():
    impl = lk.impl(lambda x, unused, n: (x * n, x.argmax(), x * x), autograd=True)
    x, dy = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 5.0])
    for cotangent, wanted in [
        ((dy, None, dy), [12, 30]),
        ((dy, dy), [12, 30]),
        ((None, None, dy), [6, 20]),
        ((1.0, None, None), [2, 2]),
        ((None, None, None), [0, 0]),
    ]:
        dx, unused = impl(cotangent, x, torch.ones(3), torch.tensor(2))
        assert (dx.tolist(), unused.tolist()) == (wanted, [0, 0, 0])
    assert not x.requires_grad
    with pytest.raises(TypeError, match="2 float results for 1"):
        impl(dy, x, x, 2)


def test_a_tuple_of_cotangents_is_overwritten_by_one_name(backend):
    op = lk.grad(lk.fuse(lambda x, y: (lk.exp(x), lk.exp(y))))
    impl = lk.impl(lambda x, y: (Exp.apply(x), Exp.apply(y)), autograd=True, overwrites="x y cotangent")
    check(backend, op, impl, [lk.Case("f32[8x64]; f32[8x64]; f32[8x64]; f32[8x64]")]).require()


@pytest.mark.parametrize("both_passes", [False, True])
def test_a_peer_runs_its_forward_pass_under_the_clock_only_if_asked(host, both_passes):
    forwards = []

    def function(x, y):
        forwards.append(1)
        return x.argmax(), x * y

    peer = gradient_peer("torch", function, (1,), both_passes)
    call = peer.adapter.bind([host.xp.full(4, value, "float32") for value in (2, 3, 5)], {})
    assert [call().tolist() for _ in range(3)] == [[6] * 4] * 3
    assert len(forwards) == (3 if both_passes else 1)


def test_the_rows_say_who_ran_both_passes(backend):
    op = lk.grad(lk.rms_norm)
    rows = sweep(backend, op, {"mine": lk.impl(rms_norm, autograd=True), "labkit": op}, NORM, "torch, jax")
    assert [name for name, row in rows.items() if "forward" in row["checked"]] == ["mine", "torch"]
    assert [name for name, row in rows.items() if "both passes" in row["warning"]] == ["labkit"]
    assert rows["jax"]["status"] == "unsupported"
    alone = sweep(backend, op, {"labkit": op}, NORM, "torch")
    assert not any("forward" in row["checked"] or "passes" in row["warning"] for row in alone.values())


@pytest.mark.slow
@pytest.mark.parametrize("autograd", [True, False])
def test_the_compiled_peer(backend, autograd):
    op = lk.grad(lk.rms_norm)
    mine = lk.impl(rms_norm, autograd=True) if autograd else op
    row = sweep(backend, op, {"mine": mine}, NORM, "torch.compile")["torch.compile"]
    assert row["status"] in ("ok", "inexact"), row["detail"]
    assert ("forward" in row["checked"]) == autograd


def test_a_peer_of_both_passes_reaches_a_worker():
    peer = pickle.loads(dumps(peer_for("liger", lk.grad(lk.cross_entropy), both_passes=True)))
    assert (peer.autograd, peer.overwrites) == (True, ("logits",))


def test_what_cannot_be_differentiated_is_refused():
    impl = lk.impl(rms_norm, autograd=True)
    for entry in (lk.check, lk.sweep):
        with pytest.raises(TypeError, match="is not a gradient"):
            entry(lk.rms_norm, impl)
    with pytest.raises(TypeError, match="jax"):
        lk.impl(rms_norm, autograd=True, arrays="jax")
    with pytest.raises(TypeError, match="`out`"):
        lk.impl(lambda x, out: None, autograd=True)
