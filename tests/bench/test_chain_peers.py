"""A user's fused chain, repeated by each peer in its own forms."""

import pytest

import labkit as lk
from labkit.frameworks import is_installed
from labkit.impls.peers.chain_form import chain_form
from labkit.impls.peers.forms import TorchForms


def attend(scores, scale):
    keys, queries = lk.positions(scores.shape[-1]), lk.positions(scores.shape[-2])
    return lk.softmax(lk.masked_fill(scale * scores, keys > queries[:, None], -1e4))


def centre(x, bias, *, axis=-1):
    moved = 2 - lk.tanh(x + bias)
    return moved - lk.mean(moved, axis, keepdims=True), lk.argmax(x, axis)


def smooth(labels):
    return lk.one_hot(labels, 50, dtype="float32") * 0.9 + 0.002


def normalise(pixels, mean):
    return pixels.astype(mean.dtype) * (1 / 255) - mean


def unpack(packed, x):
    nibbles = lk.clip(~packed >> 4 ^ packed & 15, None, 12).astype("float32")
    gated = lk.silu(x) + lk.gelu(x, "tanh") + lk.clip(lk.sin(x), lk.cos(x), 0.75)
    return lk.round(nibbles * 0.5) * lk.sum(gated, -1, keepdims=True), lk.clip(packed << 1, 3)


CASES = [
    pytest.param(lk.fuse(unpack), lk.Case("u8[6x33]; f32[6x33]"), marks=pytest.mark.slow),
    (lk.fuse(normalise), lk.Case("u8[40x3]; f32[3]")),
    (lk.fuse(attend), lk.Case("f32[3x9x9]; 0.125")),
    (lk.fuse(centre, wide=True), lk.Case("f32[6x33]; f32[33]", {"axis": 0})),
    (lk.fuse(smooth, inputs="labels:index"), lk.Case("i64[40]")),
]


@pytest.mark.parametrize("peer", ["cupy", "torch", "jax", "torch.compile"])
@pytest.mark.parametrize(("op", "case"), CASES, ids=lambda x: x.name if isinstance(x, lk.Op) else "")
def test_the_peer_gets_the_same_results(backend, op, case, peer):
    if peer != "cupy" and not is_installed(peer):
        pytest.skip(f"{peer} is not installed")
    if (peer, backend.name) == ("torch.compile", "host"):
        pytest.skip("compiling for the CPU takes most of a minute")
    own, other = lk.sweep(op, cases=[case], peers=peer, rounds=1, backend=backend.name).rows
    assert own["status"] == "ok"
    assert other["status"] in ("ok", "inexact"), other["detail"]


@pytest.mark.parametrize(("op", "case"), CASES, ids=lambda x: x.name if isinstance(x, lk.Op) else "")
def test_torch_compile_traces_it_whole(op, case):
    torch = pytest.importorskip("torch")
    form = chain_form(op, case, TorchForms("torch"))
    args = [
        torch.ones(x.shape, dtype=getattr(torch, x.dtype.name)) if hasattr(x, "shape") else x
        for x in case.operands
    ]
    torch.testing.assert_close(torch.compile(form, backend="eager", fullgraph=True)(*args), form(*args))


def test_a_step_of_the_users_own_has_no_form():
    cube = lk.elementwise("cube", "x * x * x", inputs="x", reference=lambda x: x**3, ulp=2)
    chain = lk.fuse(lambda x: cube(x) + 1)
    row = lk.sweep(chain, shapes=64, peers="numpy", rounds=1, backend="host").rows[1]
    assert row["status"] == "unsupported"
    assert "no built-in" in row["detail"]
    with pytest.raises(ValueError, match=r"Pass lk\.Peer"):
        lk.sweep(cube, shapes=64, peers="numpy", backend="host")
