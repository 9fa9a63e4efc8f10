"""sweep: what it measures, and what it refuses to."""

import numpy as np
import pytest

import labkit as lk
from labkit.bench import timer


def rows_of(run):
    return {row["impl"]: row for row in run.rows}


def quickly(backend, *args, **keywords):
    return lk.sweep(*args, backend=backend.name, **{"rounds": 3} | keywords)


def test_a_row_describes_its_case_and_derives_its_figures(backend):
    run = quickly(backend, lk.masked_fill, shapes=[((64, 32), (32,))], dtypes="f16", peers="cupy")
    row, peer = run.rows
    assert (row["impl"], peer["impl"]) == ("labkit", {"host": "numpy", "cuda": "cupy"}[backend.name])
    assert (row["shape"], row["dtype"]) == ("64x32; 32; scalar", "float16; bool; scalar")
    assert (row["status"], row["max_ulp"], row["out_dtype"], peer["status"]) == ("ok", 0, "float16", "ok")
    assert row["bytes"] == 4096 + 32 + 4096
    assert row["method"] == peer["method"] == {"host": "wall", "cuda": "graph"}[backend.name]
    assert row["time_us"] == sorted(row["samples_us"])[1]
    assert row["gbps"] == pytest.approx(8224 / row["time_us"] / 1e3)
    assert row["pct_of_copy"] == pytest.approx(100 * row["gbps"] / row["copy_gbps"])
    assert run.meta["backend"] == backend.name


def test_an_operand_that_is_not_read_counts_no_bytes(backend):
    assert quickly(backend, "full_like", shapes=[1000], peers=[]).rows[0]["bytes"] == 4000


@pytest.mark.parametrize("size", [1000, 300_000])
def test_a_wrong_impl_gets_no_time(backend, size):
    def one_wrong(x, y, *, out):
        lk.add(x, y, out=out)[size // 3] = 0

    def clobbers(x, y):
        return lk.add(x, y, out=x)

    def stale(x, y, memory={}):  # noqa: B006
        return memory.setdefault("sum", lk.add(x, y))

    impls = {
        "one": one_wrong,
        "clobbers": clobbers,
        "stale": stale,
        "raises": lambda x, y: 1 / 0,
        "right": lk.add,
    }
    run = quickly(backend, lk.add, impls, shapes=[size])
    statuses = {name: (row["status"], row["time_us"] is None) for name, row in rows_of(run).items()}
    assert statuses == {
        **dict.fromkeys(["one", "clobbers", "stale"], ("wrong", True)),
        **{"raises": ("error", True), "right": ("ok", False)},
    }
    assert f"at ({size // 3},)" in rows_of(run)["one"]["detail"]
    assert not run.ok


def test_a_peer_outside_the_budget_keeps_its_time(backend):
    library = backend.xp.__name__
    peers = {
        "reciprocal": lk.Peer(library, lambda x, y: x * (1 / y)),
        "widens": lk.Peer(library, lambda x, y: x.astype("float64") / y),
        "refuses": lk.Peer(library, lambda x, y: x.no_such_method(y)),
    }
    run = quickly(backend, lk.divide, peers, shapes=[5000])
    rows = rows_of(run)
    assert (rows["reciprocal"]["status"], rows["reciprocal"]["max_ulp"]) == ("inexact", 1)
    assert rows["reciprocal"]["time_us"] > 0
    assert [rows[name]["status"] for name in ("widens", "refuses")] == ["wrong", "error"]
    assert run.ok


def test_calls_rotate_through_buffers_and_results_stay_alive(backend):
    seen, results = set(), []

    def impl(x, y):
        seen.add(backend.address(x))
        results.append(backend.address(result := lk.add(x, y)))
        return result

    row = quickly(backend, lk.add, impl, shapes=[2**20], rounds=1).rows[0]
    assert len(seen) * row["bytes"] >= timer.ROTATION * timer.cache_bytes(backend)
    assert len(set(results)) * row["bytes"] >= timer.ROTATION * timer.cache_bytes(backend)
    assert row["guarded"]


def test_layouts_and_params_multiply(host):
    run = quickly(
        host,
        "one_hot, less",
        shapes="2^6",
        dtypes="i32",
        layouts="dense, outer",
        params="depth=2,3",
        peers=[],
    )
    assert list(run.df["case"]) == [
        "one_hot int32[64] depth=2",
        "one_hot int32[8x8] depth=2",
        "one_hot int32[64] depth=3",
        "one_hot int32[8x8] depth=3",
        "less int32[64]; int32[64]",
        "less int32[8x1]; int32[8]",
    ]


def test_a_table_of_cases(host, tmp_path):
    (table := tmp_path / "cases.csv").write_text(
        'op,shape,dtype,depth\nadd,"4x8; 8",f16,\none_hot,16,i32,5\n'
    )
    run = quickly(host, cases=table, peers=[])
    assert list(run.df["case"]) == ["add float16[4x8]; float16[8]", "one_hot int32[16] depth=5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "ad"}, "Did you mean 'add'"),
        ({"layouts": "transpose"}, "Did you mean 'transposed'"),
        ({"peers": "pytorch"}, "Did you mean 'torch'"),
        ({"params": {"axes": 0}}, "Did you mean 'axis'"),
        ({"shapes": "4x8; 4"}, "do not broadcast"),
        ({"op": "less", "dtypes": "c64"}, "does not take complex64"),
        ({"rounds": 0}, "rounds"),
        ({"method": "graph"}, "timing method for the host"),
        ({"impls": [lk.add]}, "maps names to callables"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(host, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quickly(host, **{"op": "add", "shapes": [8]} | arguments)


def test_interleaving_gives_every_contender_every_round():
    order = []
    samples = timer.interleave([lambda n=n: order.append(n) or n for n in range(3)], rounds=8, seed=0)
    assert samples == [[0] * 8, [1] * 8, [2] * 8]
    rounds = np.reshape(order[3:], (8, 3))
    assert (np.sort(rounds) == [0, 1, 2]).all()
    assert len(set(rounds[:, 0])) > 1


def test_work_that_escapes_the_graph_is_timed_another_way(cuda):
    other = cuda.xp.cuda.Stream(non_blocking=True)

    def elsewhere(x, y, *, out):
        with other:
            lk.add(x, y, out=out)

    def synchronises(x, y):
        return lk.add(x, y) if x.get().size else None

    for impl in (elsewhere, synchronises):
        run = quickly(cuda, lk.add, {"odd": impl, "plain": lk.add}, shapes=[2**22])
        assert [(row["status"], row["method"]) for row in run.rows] == [("ok", "stream")] * 2


def test_all_four_peers_run_on_a_view(cuda):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    run = quickly(cuda, lk.add, shapes="512x512", layouts="transposed", dtypes="bf16")
    assert list(run.df["impl"]) == ["labkit", "cupy", "torch", "torch.compile", "jax"]
    assert set(run.df["status"]) == {"ok"}
    assert set(run.df["method"]) == {"stream"}


def test_the_suites():
    scoreboard = {case.name: case for case in lk.suite("scoreboard")}
    assert len(scoreboard) == 35
    assert scoreboard["view.add.columns.f16"].arrays[0].as_layout().strides == (2048, 1)
    drawn = lk.suite("random", seed=1)
    assert len({case.key for case in drawn}) == 120
    assert drawn == lk.suite("random", seed=1) != lk.suite("random", seed=2)
    assert max(len(x.shape) for case in drawn for x in case.arrays) == 6
    assert {x.dtype.itemsize for case in drawn for x in case.arrays} == {1, 2, 4, 8, 16}


def test_a_sample_of_the_random_suite_is_right(backend):
    run = quickly(backend, cases=lk.suite("random", largest=20_000)[::8], peers=[], rounds=1)
    assert list(run.df["status"]) == ["ok"] * 15


def test_one_hot_is_swept_with_an_impl_that_takes_only_a_depth(host):
    impls = {"plain": lambda indices, depth: np.eye(depth, dtype="float32")[indices]}
    run = quickly(host, lk.one_hot, impls, shapes=[8], params={"depth": [3, 10]})
    assert [(row["status"], row["elements"]) for row in run.rows] == [("ok", 24), ("ok", 80)]


@pytest.mark.parametrize("several", [tuple, np.array, iter])
def test_params_come_in_any_sequence(host, several):
    run = quickly(host, lk.add, np.add, shapes=[8], params={"y": several([2, 3])})
    assert [row["params"] for row in run.rows] == ["y=2", "y=3"]


def test_shapes_may_be_an_array_and_layouts_have_their_usual_names(host):
    run = quickly(
        host, lk.add, np.add, shapes=np.array([4, 9]), layouts=["contiguous", "misaligned", "broadcast"]
    )
    assert [row["shape"] for row in run.rows] == ["4; 4", "9; 9", "4; 4", "9; 9", "2x2; 2", "3x3; 3"]
    assert run.rows[2]["layout"] == "dense; offset"


def test_nothing_is_dropped_in_silence(host):
    with pytest.raises(ValueError, match="Two ops are called 'fused'"):
        quickly(host, [lk.fuse(lambda x: x + 1), lk.fuse(lambda x: x * 2)], shapes=[8])
    with pytest.raises(ValueError, match="no value for 'depth'"):
        quickly(host, lk.one_hot, params={"depth": []})


def test_an_impl_that_raises_under_the_timer_costs_only_its_case(host):
    calls = []

    def tires(x, y):
        calls.append(x.size)
        return lk.add(x, y) if x.size == 16 or calls.count(8) < 3 else 1 / 0

    run = quickly(host, lk.add, {"tires": tires, "wrong": np.subtract}, shapes=[8, 16])
    assert list(run.df["status"]) == ["error", "wrong", "ok", "wrong"]
    assert "ZeroDivisionError" in run.rows[0]["detail"]


def test_a_peer_aligns_operands_at_an_axis(host):
    cases = [lk.Case(f"f32[5x6x7]; {other}", {"axis": 0}) for other in ("f32[5x6]", "2.5")]
    assert list(quickly(host, lk.add, cases=cases).df["status"]) == ["ok"] * 4


def test_results_that_cannot_be_judged_on_signed_values_get_no_time(host):
    def reference(x):
        return x if (x / 3 > 0).all() else np.vectorize(lambda v: max(v, v / 3))(x)

    op = lk.declare("leaky", inputs="x[n]", reference=reference)
    (row,) = quickly(host, op, np.copy, shapes=256).rows
    assert (row["status"], row["time_us"]) == ("error", None)
    assert "TraceError" in row["detail"]


def test_a_harmless_difference_in_one_output_hides_no_fault_in_another(host):
    op = lk.declare("both", inputs="x[n]", outputs="a[n] b[n]", reference=lambda x: (x**0.5, abs(x)), ulp=2)
    impls = {"right": lambda x: (abs(x) ** 0.5, abs(x)), "wrong": lambda x: (abs(x) ** 0.5, x.copy())}
    assert [row["status"] for row in quickly(host, op, impls, shapes=256).rows] == ["ok", "wrong"]


def test_a_deep_one_hot_is_tried_on_many_indices(host):
    seen = []

    def impl(indices, depth):
        seen.append(len(set(indices)))
        return lk.one_hot(indices, depth)

    assert quickly(host, lk.one_hot, impl, shapes=256, params={"depth": 20_000}, rounds=1).ok
    assert min(seen) > 100
