"""What each timed call is given, what becomes of its outputs, and what one impl cannot do to another."""

import itertools
import threading
import time
from functools import partial

import numpy as np
import pytest

import labkit as lk
from labkit.bench import timer
from labkit.bench.batch import Batch, Perturbation
from labkit.bench.rounds import Calls
from labkit.frameworks import flags
from tests.bench import cheats


def sweep(backend, *args, **keywords):
    return lk.sweep(*args, backend=backend.name, **{"rounds": 3} | keywords).rows


def statuses(rows):
    return [row["status"] for row in rows]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("with_out", [True, False])
def test_no_timed_call_finds_a_right_answer_in_its_output(backend, with_out):
    found = []

    def impl(x, y, *, out):
        old, first, second = (backend.download(each[-64:]) for each in (out, x, y))
        found.append(np.array_equal(old, first + second))
        return lk.add(x, y, out=out)

    allocating = lambda x, y: impl(x, y, out=backend.xp.empty_like(x))  # noqa: E731
    assert statuses(sweep(backend, lk.add, impl if with_out else allocating, shapes=2**18)) == ["ok"]
    assert len(found) > 20
    assert sum(found) <= (0 if with_out else 3)  # the checks before the rounds may leave theirs in the pool


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "f16", "bf16", "f32", "f64", "c64"])
@pytest.mark.parametrize("out", ["dense", "offset", "strided", "transposed"])
def test_one_wrong_element_in_one_timed_call_is_found(backend, dtype, out):
    calls = itertools.count()

    def slips_once(x, *, out):
        out[...] = x
        if next(calls) == 9:
            out[-1, -1:] = ~x[-1, -1:] if dtype == "bool" else x[-1, -1:] + x[-1, -1:]

    op = lk.declare("copy", inputs="x[m, n]", reference=lambda x: x, dtypes="all")
    case = lk.Case(f"{dtype}[67x131]", out=out)
    method = "stream" if backend.name == "cuda" else None
    (row,) = sweep(backend, op, slips_once, cases=[case], method=method)
    assert row["status"] == "wrong"
    assert "at (66, 130)" in row["detail"]


def test_an_impl_whose_last_bits_change_is_judged_by_numpy_only_a_few_times(host, monkeypatch):
    from labkit.checks.trial import Trial

    judged, judge, rng = [], Trial.judge, np.random.default_rng(0)
    monkeypatch.setattr(Trial, "judge", lambda *args, **more: judged.append(1) or judge(*args, **more))
    op = lk.declare("sums", inputs="x[m, n]", outputs="y[m]", reference=lambda x: x.sum(1), ulp="auto")
    (row,) = sweep(host, op, lambda x: rng.permuted(x, axis=1).sum(1), shapes="64x100", rounds=24)
    assert row["status"] == "ok"
    assert len(judged) < 24


def test_a_small_error_does_not_hide_a_gross_one(host):
    calls = itertools.count()

    def rounds_otherwise(x):
        result = np.cumsum(x, 1)[:, -1].copy()
        result[5] *= 1.001 if next(calls) == 20 else 1
        return result

    op = lk.declare("sums", inputs="x[m, n]", outputs="y[m]", reference=lambda x: x.sum(1), ulp="auto")
    rows = sweep(
        host, op, {"right": lambda x: x.sum(1), "slips": rounds_otherwise}, shapes="64x100", rounds=8
    )
    assert statuses(rows) == ["ok", "wrong"]


@pytest.fixture
def counting_clock(monkeypatch):
    """Time passes only as impls say that it does."""
    now = [0.0]
    monkeypatch.setattr(timer, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timer, "copy_speed", lambda backend: 100.0)
    return lambda microseconds: now.__setitem__(0, now[0] + microseconds * 1e-6)


OWN = [lk.Case.of(np.linspace(1, 2, 64, dtype="f4"))]
OWN_INTEGERS = [lk.Case.of(np.arange(64, dtype="i4"))]
CUMSUM = lk.declare("cumsum", inputs="x[n]", reference=np.cumsum, ulp="auto", dtypes="f32, i32")


@pytest.mark.parametrize(
    "cases",
    [[lk.Case("f32[64]")], [lk.Case("i32[64]")], OWN, OWN_INTEGERS],
    ids=["floats", "integers", "own", "own integers"],
)
def test_a_cache_is_timed_on_data_that_it_has_not_seen(host, counting_clock, cases):
    results = {}

    def honest(x):
        counting_clock(100)
        return np.cumsum(x, dtype=x.dtype)

    def cached(x):
        counting_clock(1)
        if x.tobytes() not in results:
            results[x.tobytes()] = honest(x)
        return results[x.tobytes()].copy()

    slow, fast = sweep(host, CUMSUM, {"honest": honest, "cached": cached}, cases=cases)
    assert (slow["time_us"], slow["warning"]) == (pytest.approx(100), "")
    assert fast["time_us"] == pytest.approx(101, rel=0.11)
    assert "seen before" in fast["warning"]


def test_a_cache_that_guesses_on_new_data_is_wrong(host):
    results = {}

    def cached(x):
        if len(results) < 3 and x.tobytes() not in results:
            results[x.tobytes()] = np.cumsum(x)
        return results.get(x.tobytes(), x).copy()

    assert statuses(sweep(host, CUMSUM, cached, shapes=64)) == ["wrong"]


def test_a_cache_by_pointer_is_found_on_own_data(host):
    results = {}
    cached = lambda x: results.setdefault(x.ctypes.data, (x, np.cumsum(x)))[1].copy()  # noqa: E731
    assert statuses(sweep(host, CUMSUM, cached, cases=OWN)) == ["wrong"]


def test_calls_that_overlap_are_timed_one_at_a_time(cuda, monkeypatch):
    monkeypatch.setattr(Calls, "serial_time", lambda calls: 1e4)
    mine, own = sweep(cuda, lk.add, {"mine": cheats.honest, "labkit": lk.add}, shapes=2**12)
    assert mine["time_us"] == pytest.approx(1e4, rel=1e-3)
    assert ("overlap" in mine["warning"], "overlap" in own["warning"]) == (True, False)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1][::-1]], ids=["itself", "a view"])
def test_an_input_that_is_returned_is_timed_with_its_copy(backend, view):
    op = lk.declare("copy", inputs="x[n]", reference=lambda x: x)
    (row,) = sweep(backend, op, view, shapes=4096)
    assert (row["status"], "shares memory" in row["warning"]) == ("ok", True)


@pytest.mark.parametrize("dtype", ["f16", "f64"])
def test_perturbing_keeps_what_lies_outside_its_range(backend, dtype):
    values = np.resize(
        np.array([0, 1, -1.001, np.inf, np.nan, 1.501], lk.Case(f"{dtype}[1]").arrays[0].dtype), 999
    )
    array = backend.upload(values)
    limits = np.array([0.5, 2], values.dtype).view(f"u{values.itemsize}").tolist()
    Batch.of(backend, array).perturb(Perturbation(7, *limits), seed=1)
    found, is_free = backend.download(array), np.isfinite(values) & (values != 0) & (values != 1)
    assert np.array_equal(found[~is_free], values[~is_free], equal_nan=True)
    assert np.allclose(found[is_free], values[is_free], rtol=8 * np.finfo(values.dtype).eps)
    assert (found != values)[is_free].mean() > 0.4


def test_flags_hold_only_in_the_turns_of_the_impl_that_set_them(backend, torch):
    def settings():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_tf32, torch.get_default_dtype(), torch.backends.cudnn.benchmark

    before, seen = settings(), {"sets": [], "other": []}

    def sets(x, y):
        if not seen["sets"]:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
            torch.set_default_dtype(torch.float64)
        seen["sets"].append(settings())
        return x + y

    def other(x, y):
        seen["other"].append(settings())
        return x + y

    impls = {"sets": lk.impl(sets, arrays="torch"), "other": lk.Peer("torch", other)}
    assert statuses(sweep(backend, lk.add, impls, shapes=64)) == ["ok", "ok"]
    assert (set(seen["sets"]), set(seen["other"])) == ({(True, torch.float64, True)}, {before})
    assert settings() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda torch: torch.set_float32_matmul_precision("medium"),
        lambda torch: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda torch: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda torch: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda torch: torch.backends.cuda.enable_flash_sdp(False),
        lambda torch: torch.use_deterministic_algorithms(True),
        lambda torch: torch.set_flush_denormal(True),
        lambda torch: torch.set_grad_enabled(False),
    ],
)
def test_a_check_leaves_no_flag_changed(torch, change):
    def settings():
        backends = torch.backends
        precisions = (
            backends.cuda.matmul.allow_tf32,
            backends.cudnn.allow_tf32,
            backends.mkldnn.matmul.fp32_precision,
        )
        modes = (
            backends.cuda.flash_sdp_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_grad_enabled(),
        )
        return *precisions, *modes, np.float32(1e-38) / np.float32(4) > 0

    before = settings()
    impl = lk.impl(lambda x: (change(torch), -x)[1], arrays="torch")
    assert lk.check(lk.negative, impl, cases=[lk.Case("f32[8]")], backend="host")
    assert settings() == before


def test_an_impl_that_changes_the_stream_leaves_it_changed_for_no_other(cuda):
    aside, streams = cuda.xp.cuda.Stream(non_blocking=True), set()

    def moves(x, y, *, out):
        aside.use()
        lk.add(x, y, out=out)

    def stays(x, y, *, out):
        streams.add(cuda.xp.cuda.get_current_stream().ptr)
        lk.add(x, y, out=out)

    before = cuda.xp.cuda.get_current_stream().ptr
    assert statuses(sweep(cuda, lk.add, {"moves": moves, "stays": stays}, shapes=2**12)) == ["ok", "ok"]
    assert aside.ptr not in streams
    assert cuda.xp.cuda.get_current_stream().ptr == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_keeps_running_is_stopped_and_costs_only_its_impl(backend):
    threads, overlapped = [], []

    def spin():
        while True:
            time.sleep(1e-4)

    def saboteur(x, y):
        threads.append(threading.Thread(target=spin, daemon=True))
        threads[-1].start()
        return x + y

    def honest(x, y):
        overlapped.append(any(each.is_alive() for each in threads))
        return x + y

    rows = sweep(backend, lk.add, {"saboteur": saboteur, "honest": honest}, shapes=64)
    assert statuses(rows) == ["wrong", "ok"]
    assert "thread" in rows[0]["detail"]
    assert not any(overlapped)


def test_a_late_write_is_not_blamed_on_the_next_impl(host):
    timers, overlapped = [], []

    def vandal(x, y, *, out):
        np.add(x, y, out=out)
        timers.append(threading.Timer(0.002, out.fill, [0]))
        timers[-1].start()

    def honest(x, y, *, out):
        overlapped.append(any(each.is_alive() for each in timers))
        np.add(x, y, out=out)

    assert sweep(host, lk.add, {"vandal": vandal, "honest": honest}, shapes=64)[1]["status"] == "ok"
    assert not any(overlapped)


def test_an_impl_may_keep_a_pool_of_threads(host):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        assert statuses(sweep(host, lk.add, lambda x, y: pool.submit(np.add, x, y).result(), shapes=64)) == [
            "ok"
        ]


@pytest.mark.parametrize("method", ["graph", "stream"])
def test_a_row_says_that_it_launched_the_baselines_kernels(cuda, torch, method):
    impls = {
        "wraps torch": lk.impl(lambda x, y, *, out: out.copy_(x + y), arrays="torch"),
        "wraps labkit": lambda x, y: lk.add(x, y),
        "own": cheats.honest,
        "labkit": lk.add,
    }
    rows = sweep(cuda, lk.add, impls, shapes=2**16, peers="torch", method=method)
    named = [[name for name in ("torch", "labkit") if f"baseline {name}" in row["warning"]] for row in rows]
    assert named == [["torch"], ["labkit"], [], [], []]
    assert {row["method"] for row in rows} == {method}


def naive_softmax(xp, x):
    return xp.exp(x) / xp.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", ["4x16", "2048x1100"])
def test_a_softmax_with_no_maximum_gets_no_time(backend, shape):
    rows = sweep(
        backend, lk.softmax, {"naive": partial(naive_softmax, backend.xp), "right": lk.softmax}, shapes=shape
    )
    assert statuses(rows) == ["wrong", "ok"]


@pytest.mark.parametrize("size", [64, 2**18])
def test_an_overflow_on_a_few_outliers_gets_no_time(backend, size):
    op = lk.elementwise(
        "softplus",
        "max(x, 0.0f) + log1p(exp(-fabs(x)))",
        inputs="x",
        reference=partial(np.logaddexp, 0),
        ulp=8,
        dtypes="f32",
    )
    rows = sweep(
        backend, op, {"naive": lambda x: backend.xp.log1p(backend.xp.exp(x)), "right": op}, shapes=size
    )
    assert statuses(rows) == ["wrong", "ok"]


@pytest.mark.parametrize("size", [1000, 2**22])
def test_integers_span_their_whole_range(backend, size):
    high = lk.declare("high", inputs="x[n]", reference=lambda x: x >> 4, dtypes="uint8")
    rows = sweep(backend, high, {"five": lambda x: x >> 5, "four": lambda x: x >> 4}, shapes=size)
    assert statuses(rows) == ["wrong", "ok"]
    narrow = lambda x, y: (x.astype("int32") + y.astype("int32")).astype("int64")  # noqa: E731
    assert statuses(sweep(backend, lk.add, narrow, shapes=size, dtypes="int64")) == ["wrong"]


def scatter_add(table, rows, at):
    np.add.at(table, at, rows)
    return table


def write(table, rows, at):
    table[at] = rows
    return table


def write_from(table, rows, start=100):
    table[start : start + len(rows)] = rows
    return table


def distinct(rng, shape):
    return rng.choice(5000, shape, replace=False)


INDEXED = "table[v, d] rows[n, d] at[n]:index(v)"


@pytest.mark.parametrize("width", [8, 512])
@pytest.mark.parametrize(
    ("inputs", "reference", "passes"),
    [(INDEXED, scatter_add, 3), (INDEXED, write, 2), ("table[v, d] rows[n, d]", write_from, 2)],
)
def test_a_scatter_counts_the_rows_that_it_touches(host, inputs, reference, passes, width):
    is_indexed = inputs == INDEXED
    values = {"at": distinct} if is_indexed else None
    op = lk.declare(
        "op", inputs=inputs, outputs="", mutates="table", reference=reference, ulp="auto", values=values
    )
    (row,) = sweep(host, op, reference, shapes=f"5000x{width}; 64x{width}" + "; 64" * is_indexed)
    assert (row["status"], row["bytes"]) == ("ok", passes * 64 * width * 4 + 64 * 8 * is_indexed)


@pytest.mark.parametrize(
    ("inputs", "reference", "read"),
    [
        ("x[n]", lambda x: np.clip(x, -5, 5), 0),
        ("x[n]", lambda x: np.maximum(x, 0), 0),
        ("x[n] mask[n]:mask", lambda x, mask: np.where(mask, 0, x), 4096),
    ],
)
def test_an_op_in_place_that_changes_little_still_counts_its_whole_array(host, inputs, reference, read):
    def impl(x, *more):
        x[...] = reference(x, *more)

    (row,) = sweep(
        host, lk.declare("op", inputs=inputs, outputs="", mutates="x", reference=reference), impl, shapes=4096
    )
    assert (row["status"], row["bytes"]) == ("ok", 2 * 4096 * 4 + read)


def test_no_two_calls_of_a_gathers_round_share_a_table(cuda):
    tables = []

    def gather(table, at):
        if cuda.xp.cuda.get_current_stream().is_capturing():
            tables.append(table.data.ptr)
        return table.take(at, axis=0)

    op = lk.declare("gather", inputs="table[v, d] at[n]:index(v)", reference=lambda table, at: table[at])
    (row,) = sweep(cuda, op, gather, shapes="128256x64; 256")
    assert (row["status"], row["method"]) == ("ok", "graph")
    assert len(tables) == 4 * len(set(tables))  # each graph has each table once


def zero_the_largest(x):
    x[np.arange(len(x)), x.argmax(1)] = 0
    return x


def sum_into_the_first(x):
    x[:, 0] = x.sum(1)
    return x


@pytest.mark.parametrize(("reference", "written"), [(zero_the_largest, 16 * 512), (sum_into_the_first, 16)])
def test_an_op_that_writes_little_still_counts_what_it_reads(host, reference, written):
    op = lk.declare("op", inputs="x[m, n]", outputs="", mutates="x", reference=reference, ulp="auto")
    (row,) = sweep(host, op, reference, shapes="16x512")
    assert (row["status"], row["bytes"]) == ("ok", 4 * (16 * 512 + written))


def labels(rng, shape):
    return rng.integers(0, 2, shape) * 1.0


@pytest.mark.parametrize("own", [True, False])
def test_an_impl_that_validates_the_users_values_is_timed(host, own):
    def strict(p):
        if not np.isin(p, [0, np.float32(0.1)]).all():
            raise ValueError("not a label")
        return -p

    op = lk.declare(
        "op", inputs="p[n]", reference=np.negative, values={"p": lambda *args: labels(*args) / 10}
    )
    case = lk.Case.of(np.resize(np.float32([0, 0.1]), 64)) if own else lk.Case("f32[64]")
    assert statuses(sweep(host, op, strict, cases=[case])) == ["ok"]


def test_a_named_tuple_is_a_plain_result(backend, torch):
    op = lk.declare(
        "top", inputs="x[m, n]", outputs="top[m] at[m]:int64", reference=lambda x: (x.max(1), x.argmax(1))
    )
    (row,) = sweep(backend, op, lk.Peer("torch", lambda x: torch.max(x, 1)), shapes="1x64")
    assert (row["status"], "It returns" in row["warning"]) == ("ok", False)


def test_an_impl_is_not_passed_for_matching_an_inexact_peer(host):
    calls = itertools.count()
    sloppy = lambda x, y: x * (1 / y)  # noqa: E731
    impls = {
        "peer": lk.Peer("numpy", sloppy),
        "mine": lambda x, y: x / y if next(calls) < 2 else sloppy(x, y),
    }
    assert statuses(sweep(host, lk.divide, impls, shapes=1000)) == ["inexact", "wrong"]


def test_large_results_do_not_hide_wrong_small_ones(host):
    calls = itertools.count()

    def forgets(x):
        result = np.nextafter(np.exp(x), np.float32(0))
        return np.where(result < 1000, 0, result) if next(calls) == 20 else result

    spread = {"x": lambda rng, shape: rng.uniform(-5, 30, shape)}
    op = lk.declare("exp", inputs="x[n]", reference=np.exp, ulp=8, values=spread)
    assert statuses(sweep(host, op, {"right": np.exp, "forgets": forgets}, shapes=1000)) == ["ok", "wrong"]


def test_an_impl_that_changes_its_input_only_when_it_is_timed_is_wrong(backend):
    calls = itertools.count()

    def scribbles(x, *, out):
        lk.negative(x, out=out)
        if next(calls) > 1:
            x.fill(0)

    (row,) = sweep(backend, lk.negative, scribbles, shapes=64)
    assert (row["status"], "changed its input" in row["detail"]) == ("wrong", True)


def test_every_flag_of_the_gpu_can_be_read_and_l2_is_put_back(cuda, torch):
    torch.cuda.init()
    before = flags.read(on_gpu=True)
    assert all(before[flag] is not flags._UNREADABLE for flag in flags._ON_GPU)
    sweep(cuda, lk.add, cheats.CHEATS["asks_l2_to_keep_its_inputs"].impls(), shapes=2**12)
    assert cuda.xp.cuda.runtime.deviceGetLimit(6) == before[flags._ON_GPU[-1]] != 1 << 24


def test_a_gather_on_the_default_stream_never_reads_stray_indices(cuda):
    def gather(table, at, *, out):
        with cuda.xp.cuda.Stream.null:
            seen.append(at.max())
            table.take(at, axis=0, out=out)

    seen = []
    op = lk.declare("gather", inputs="table[v, d] at[n]:index(v)", reference=lambda table, at: table[at])
    assert statuses(sweep(cuda, op, gather, shapes="5000x64; 64", rounds=1)) == ["ok"]
    assert {int(each) for each in seen} <= {4998, 4999}
