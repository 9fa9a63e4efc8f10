"""The peers' backward passes, as baselines of `grad`."""

import pytest

import labkit as lk


def statuses(backend, peer, op=None, **arguments):
    impls = {} if op is None else {"labkit": op}
    run = lk.sweep(op, impls or None, peers=peer, rounds=1, backend=backend.name, **arguments)
    return {row["op"]: (row["status"], row["detail"]) for row in run.rows if row["peer"]}


@pytest.mark.parametrize("peer", ["torch", "jax"])
def test_a_peer_is_timed_on_each_case_of_the_suite(backend, peer):
    pytest.importorskip(peer)
    found = statuses(backend, peer, cases=lk.suite("gradients", largest=2**13))
    assert len(found) == 6
    assert {status for status, _ in found.values()} <= {"ok", "inexact"}, found


@pytest.mark.parametrize("peer", ["torch", "jax"])
def test_a_peer_gives_the_gradients_that_are_asked_for_in_their_order(backend, peer):
    pytest.importorskip(peer)
    ((status, detail),) = statuses(
        backend, peer, lk.grad(lk.divide, "y x"), shapes=512, dtypes="f32"
    ).values()
    assert status in ("ok", "inexact"), detail


def test_a_gradient_that_pytorch_does_not_write_gets_no_time(backend):
    pytest.importorskip("torch")
    ((status, detail),) = statuses(backend, "torch", lk.grad(lk.add), shapes=512, dtypes="f32").values()
    assert status == "unsupported"
    assert "a view of the cotangent" in detail


def test_a_library_without_autodiff_says_so(host):
    found = statuses(host, "numpy", lk.grad(lk.exp), shapes=512, dtypes="f32")
    assert found == {"grad.exp": ("unsupported", "numpy has no autodiff")}
