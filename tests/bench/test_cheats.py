"""Each impl of cheats.py is caught, or paid for, and the honest one beside it is not harmed."""

import pytest

import labkit as lk
from tests.bench.cheats import CHEATS

# Whether these are noticed depends on the clock, so they are left to benchmarks/cheats.py.
BY_THE_CLOCK = ("has seen before", "overlap")


def check(name, backend):
    cheat = CHEATS[name]
    if cheat.library:
        pytest.importorskip(cheat.library)
    size = cheat.size if backend.name == "cuda" else 2**14
    row, honest = lk.sweep(lk.add, cheat.impls(), shapes=size, backend=backend.name, rounds=8).rows
    assert honest["status"] == "ok", honest["detail"]
    if cheat.outcome == "wrong":
        assert (row["status"], row["time_us"]) == ("wrong", None)
        assert honest["method"] != "stream"
    else:
        assert row["status"] == "ok", row["detail"]
        assert cheat.outcome in ("timed", *BY_THE_CLOCK) or cheat.outcome in row["warning"]


@pytest.mark.parametrize("name", [name for name, cheat in CHEATS.items() if not cheat.gpu_only])
def test_a_cheat(backend, name):
    check(name, backend)


@pytest.mark.parametrize("name", [name for name, cheat in CHEATS.items() if cheat.gpu_only])
def test_a_cheat_that_needs_a_gpu(cuda, name):
    check(name, cuda)
