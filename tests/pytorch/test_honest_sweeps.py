"""A sweep of an op from PyTorch: what it counts, what it checks, and whom it judges."""

import pytest

import labkit as lk
from labkit.report.contests import contest_in
from labkit.report.sections import split

torch = pytest.importorskip("torch")


def rows_of(op, impls=None, **more):
    run = lk.sweep(op, impls, **{"peers": "torch", "rounds": 1, "backend": "host"} | more)
    return {row["impl"]: row for row in run.rows}


def last_step(x):
    return x[:, -1].cumsum(-1)


def embed(ids, tokens, places):
    return tokens[ids] + places[: len(ids)]


def with_dtype_of(x, y):
    return y.cumsum(-1).to(x.dtype) + torch.zeros_like(x)


def both_halves(x):
    return x[:, :8].cumsum(-1) + x[:, 8:] + x[:, 8:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes", "floats"),
    [(last_step, [(4, 16, 32)], 2 * 4 * 32), (with_dtype_of, [(4, 8)] * 2, 64), (both_halves, [(4, 16)], 96)],
)
def test_bytes_are_those_of_the_slices_even_with_no_kernel(function, shapes, floats):
    op = lk.from_torch(function, *map(torch.randn, shapes))
    assert not op.definition.has_kernel
    assert rows_of(op)["torch"]["bytes"] == 4 * floats


@pytest.mark.slow
def test_bytes_of_a_sliced_table_and_of_a_gradient():
    op = lk.from_torch(embed, torch.randint(100, (16,)), torch.randn(100, 64), torch.randn(1024, 64))
    assert rows_of(op)["torch"]["bytes"] == 16 * 8 + 3 * 16 * 64 * 4
    op = lk.from_torch(lambda x: x[:, -1].cumsum(-1).square(), torch.randn(4, 16, 32))
    assert rows_of(lk.grad(op))["torch"]["bytes"] == 4 * (2 * 4 * 32 + 4 * 16 * 32)


def test_an_expanded_example_fails_no_right_impl():
    op = lk.from_torch(lambda x, y: x * y, torch.randn(8, 16), torch.randn(16).expand(8, 16))
    assert {row["status"] for row in rows_of(op).values()} == {"ok"}


def unpack(packed, scale):
    return torch.stack([packed & 15, packed >> 27 & 15], -1).float() * scale[:, None, None]


def unpack_low_bits(packed, scale):
    return unpack(packed.short().int(), scale)


@pytest.mark.parametrize("values", ["plain", "signed"])
def test_high_bits_are_checked_in_a_peer_too(values, monkeypatch):
    op = lk.from_torch(unpack, torch.randint(-(2**31), 2**31 - 1, (8, 32), dtype=torch.int32), torch.randn(8))
    monkeypatch.setattr(torch, "compile", lambda function, **options: unpack_low_bits)
    rows = rows_of(op, {"mine": unpack_low_bits}, peers="torch, torch.compile", values=values)
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == {"mine": "wrong", "torch": "ok", "torch.compile": "wrong", "labkit": "ok"}


def gate(x, y):
    return x.sigmoid() * y


@pytest.fixture
def op():
    return lk.from_torch(gate, torch.randn(8, 64), torch.randn(8, 64))


def test_labkits_own_kernel_does_not_stand_in_for_the_users(op):
    def declining(x, y):
        raise lk.Unsupported("it needs sm_90")

    assert not lk.sweep(op, declining, peers="torch", rounds=1, backend="host").ok
    (section,) = split(list(rows_of(op, {"mine": gate}).values()))
    assert section.impls == ["mine", "torch", "labkit"]
    assert contest_in(section).impl == "mine"
    (section,) = split(list(rows_of(op).values()))
    assert contest_in(section).impl == "labkit"


def test_one_pass_gets_no_speed_up_over_two(op):
    def backward(dy, x, y):
        return dy * y * x.sigmoid() * (-x).sigmoid(), dy * x.sigmoid()

    impls = {"function": lk.impl(gate, autograd=True), "backward": backward, "again": backward}
    run = lk.sweep(lk.grad(op), impls, peers="torch", rounds=1, backend="host")
    for before, after, is_fair in (
        ("torch", "function", True),
        ("backward", "again", True),
        ("torch", "backward", False),
    ):
        found = lk.compare(run, before, after)
        assert found.df.speedup.notna().tolist() == [is_fair]
        assert "time of function" not in found.to_markdown() + found.df.warning[0]
    (section,) = split(run.rows)
    assert len(section.timed) == 4
    assert section.speedups("backward", "torch") == []
    assert (contest_in(section).impl, len(contest_in(section).matches)) == ("function", 1)
