from types import SimpleNamespace

import numpy as np
import pytest

import labkit as lk
from labkit.bench import timer

NEGATE = lk.Kernel("""
template <int ITEMS>
__global__ void negate(const float* x, float* out, size_t n) {
  size_t first = (blockIdx.x * size_t(blockDim.x) + threadIdx.x) * ITEMS;
  if (first + ITEMS <= n)  // drops the tail, unless ITEMS is 1
    for (int k = 0; k < ITEMS; ++k) out[first + k] = -x[first + k];
}""")


def launcher(items, block):
    kernel = NEGATE.specialize(ITEMS=items)
    return lk.dense_only(lambda x, *, out: kernel[-(-x.size // (items * block)), block](x, out, x.size))


def with_numpy(flaw):
    if flaw == "unbuildable":
        raise ValueError("<b>too wide</b>")
    return lambda x: np.abs(x) if flaw == "wrong" else np.negative(x)


@pytest.fixture
def dictate_times(monkeypatch):
    """Each race in turn gives its contenders these times."""

    def dictate(*races):
        remaining = iter(races)

        def interleave(samplers, rounds, seed):
            return [[time] * rounds for _, time in zip(samplers, next(remaining), strict=True)]

        monkeypatch.setattr(timer, "interleave", interleave)
        monkeypatch.setattr(timer, "copy_speed", lambda backend: 100.0)

    return dictate


def test_a_candidate_that_is_wrong_or_cannot_launch_cannot_win(backend, dictate_times):
    # The one that drops a tail is the fastest, and is right on the shape that is timed.
    dictate_times([9.0, 1.0], [10.0])
    grid = {"items": [1, 4], "block": [256, 2048]}
    tuned = lk.tune(lk.negative, launcher, grid=grid, shapes=4096, backend=backend.name)

    assert tuned.best == {"items": 1, "block": 256}
    table = tuned.df.set_index(["items", "block"])
    assert table.status.to_dict() == {
        (1, 256): "ok",
        (4, 256): "wrong",
        (1, 2048): "error",
        (4, 2048): "error",
    }
    assert table.time_us.isna().tolist() == [False, True, True, True]
    assert "2048" in table.detail[1, 2048]
    x, out = backend.upload(np.float32([1, -2, 3])), backend.upload(np.zeros(3, "float32"))
    tuned.impl(x, out=out)
    assert backend.download(out).tolist() == [-1, 2, -3]
    assert "3 rejected" in repr(tuned)


def test_the_least_geometric_mean_wins_and_is_timed_afresh(dictate_times):
    dictate_times([1.0, 2.0, 8.0], [100.0, 20.0, 10.0], [3.0, 3.0], [60.0, 30.0])
    tuned = lk.tune(lk.negative, with_numpy, grid={"flaw": ["a", "b", "c"]}, shapes=[8, 64], backend="host")

    assert tuned.best == {"flaw": "b"}
    assert tuned.df.time_us.tolist() == pytest.approx([40**0.5, 80**0.5, 10])
    assert lk.compare(tuned.run, "flaw=a", "flaw=b").df.speedup.tolist() == [1, 2]
    assert "1.414×" in repr(tuned)


def test_tunes_the_engine_against_the_planners_choice(backend):
    grid = {"vector": [2, 3], "walk": ["flat", "tiles"]}
    tuned = lk.tune("negative", grid=grid, shapes=4096, backend=backend.name)

    assert tuned.best == {"vector": 2, "walk": "flat"}
    assert tuned.df.status.tolist() == ["ok", "error", "error", "error"]
    assert "cannot be honoured" in tuned.df.detail[1]
    assert tuned.run.df.impl.tolist() == ["labkit", "vector=2 walk=flat"]
    assert tuned.run.ok


def test_a_winner_that_fails_afresh_is_not_handed_out(monkeypatch):
    races = []

    def interleave(samplers, rounds, seed):
        races.append(rounds)
        return [[1.0] * rounds for _ in samplers]

    monkeypatch.setattr(timer, "interleave", interleave)
    with pytest.raises(ValueError, match="won the search, but was wrong when timed afresh"):
        lk.tune(
            lk.negative,
            lambda n: lambda x: x if 24 in races else -x,
            grid={"n": 1},
            shapes=8,
            backend="host",
        )


def test_a_batch_run_sees_only_the_final_race(install_harness):
    rows, verdicts = [], []

    def record(jobs, executor):
        rows.extend(row for job in jobs for row in job.run())
        return lk.Run(rows, {})

    install_harness(recorder=SimpleNamespace(sweep=record, verdict=verdicts.append))
    grid = {"flaw": ["wrong", "unbuildable", "none"]}
    tuned = lk.tune(lk.negative, with_numpy, grid=grid, shapes=64, backend="host")

    assert [(row["impl"], row["status"]) for row in rows] == [("flaw=none", "ok")]
    assert not verdicts
    assert "&lt;b&gt;too wide" in tuned._repr_html_()


@pytest.mark.parametrize(
    ("build", "grid", "error", "message"),
    [
        (with_numpy, {"flaw": ["wrong", "unbuildable"]}, ValueError, "(?s)none can win.*too wide"),
        (with_numpy, {"flaw": "unbuildable"}, ValueError, "none can win"),
        (with_numpy, {"flaws": [1]}, TypeError, "must take the grid's names, flaws"),
        (with_numpy, {"flaw": []}, ValueError, "no values for 'flaw'"),
        (with_numpy, {"flaw": range(10**9)}, ValueError, "the limit is 256"),
        (with_numpy, [1, 2], TypeError, "grid maps names to values"),
        (lambda flaw: None, {"flaw": 1}, TypeError, "must return an impl"),
        (None, {"vectors": [1]}, ValueError, "'vector'"),
    ],
)
def test_refusals_name_the_cause(build, grid, error, message):
    with pytest.raises(error, match=message):
        lk.tune(lk.negative, build, grid=grid, shapes=64, backend="host")
