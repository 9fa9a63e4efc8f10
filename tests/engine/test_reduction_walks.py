"""Every path of the reduction kernel gives the same results, and the planner picks the one that suits."""

import re
from itertools import product

import numpy as np
import pytest
from hypothesis import strategies as st

import labkit as lk
from labkit.backends.base import NVRTC_OPTIONS, Capacity
from labkit.backends.cuda import nvrtc
from labkit.backends.cuda.inspection import inspect_kernel
from labkit.cases.calls import as_op
from labkit.compiler.arguments import each_of
from labkit.compiler.cutting import Cutter
from labkit.trace.nodes import stand_ins
from tests.strategies import for_examples, views
from tests.transfer import run, upload_views

H100, A100 = Capacity(132, 227 << 10, 8), Capacity(108, 163 << 10, 1)


@lk.fuse
def once(x, y, *, axis):
    return lk.sum(x, axis), lk.argmin(x + y, axis), x - y


@lk.fuse
def thrice(x, y, *, axis):
    below = lk.max(x + y, axis, keepdims=True) - x
    return below * lk.min(below, axis, keepdims=True) + y, lk.sum(below, axis)


def in_numpy(op, x, y, axis):
    if op is once:
        return x.sum(axis), (x + y).argmin(axis), x - y
    below = (x + y).max(axis, keepdims=True) - x
    return below * below.min(axis, keepdims=True) + y, below.sum(axis)


PATHS = {
    "rows": (once, [{"walk": "rows", "team": team} for team in (1, 8, 32, 96)]),
    "short": (once, [{"walk": "short", "team": team, "turns": 2} for team in (1, 4)]),
    "columns": (once, [{"walk": "columns", "team": team} for team in (1, 3, 16)]),
    "interleaved": (once, [{"walk": "interleaved", "team": team} for team in (1, 3, 16)]),
    "transposed": (thrice, [{"walk": "interleaved", "hold": "shared", "team": team} for team in (1, 3, 8)]),
    "splits": (once, [{"walk": walk, "splits": 3} for walk in ("rows", "columns", "interleaved")]),
    "staged": (thrice, [{"splits": 2}]),
    "registers": (
        thrice,
        [{"walk": walk, "hold": "registers"} for walk in ("rows", "short", "columns", "interleaved")],
    ),
    "shared": (thrice, [{"walk": walk, "hold": "shared"} for walk in ("rows", "columns")]),
    "read again": (thrice, [{"walk": walk, "hold": "none", "index_bits": 64} for walk in ("rows", "short")]),
    "cluster": (
        thrice,
        [
            {"walk": walk, "hold": hold, "cluster": 4}
            for walk, hold in product(("rows", "columns", "interleaved"), ("registers", "shared", "none"))
        ],
    ),
}


@pytest.mark.parametrize("path", PATHS)
def test_any_path_on_any_view(backend, path):
    if path == "cluster" and backend.capacity().cluster < 4:
        pytest.skip("the device has no clusters")
    op, tunings = PATHS[path]
    ran = []

    @for_examples(backend, 4)
    def _(draw):
        shape = draw(st.sampled_from([(37, 67), (5, 8, 64), (130, 3), (3, 1031), (9, 21, 7), (48, 200)]))
        dtype = np.dtype(draw(st.sampled_from(["int16", "uint8", "int32", "int64"])))
        x, y = draw(views(shape, dtype)), draw(views(draw(st.sampled_from([shape, shape[-1:]])), dtype))
        axis = draw(st.sampled_from([-1, 0, 1, None]))
        tuning = lk.Tuning(**draw(st.sampled_from(tunings)))
        try:
            results = op(*upload_views(backend, x, y), axis=axis, tuning=tuning)
        except ValueError as error:
            if "cannot be honoured" not in str(error):
                raise
            return
        ran.append(tuning)
        for got, wanted in zip(results, in_numpy(op, x, y, axis), strict=True):
            lk.assert_close(got, np.asarray(wanted))

    assert ran


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_ragged_columns_write_each_result_once(backend, dtype):
    x = np.random.default_rng(0).integers(-9, 9, (3, 70, 75)).astype(dtype)
    for name in ("sum", "argmax", "argmin"):
        op = getattr(lk, name)
        assert "shifted" in op.explain(x, 1, tuning=lk.Tuning(walk="columns")).summary()
        got = run(backend, op, x, axis=1, tuning=lk.Tuning(walk="columns"))
        np.testing.assert_array_equal(got, getattr(np, name)(x, 1))


@pytest.mark.parametrize(("rows", "splits"), [(3, 1), (70, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_ragged_columns_store_whole_vectors_only_where_they_are_aligned(backend, dtype, rows, splits):
    x = np.random.default_rng(0).integers(0, 99, (rows, 1031)).astype(dtype)
    tuning = lk.Tuning(walk="columns", splits=splits)
    assert "shifted" in lk.max.explain(backend.upload(x), 0, tuning=tuning).summary()
    np.testing.assert_array_equal(run(backend, lk.max, x, axis=0, tuning=tuning), x.max(0))
    buffer = backend.upload(np.full(1040, 111, dtype))
    for start in (0, 1):
        lk.max(backend.upload(x), 0, out=buffer[start : start + 1031], tuning=tuning)
        np.testing.assert_array_equal(backend.download(buffer)[start:], [*x.max(0), *[111] * (9 - start)])


@pytest.mark.parametrize("length", [32_768, 32_769, 65_537])
def test_narrow_integers_at_the_ends_of_a_registers_room(backend, length):
    x = np.array([[-(2**15)], [2**15 - 1], [0]], "int16").repeat(length, 1)
    x[2, -2:] = 2**15 - 1, -(2**15)
    for name, values in product(("sum", "argmax", "argmin"), (x, x.view("uint16"))):
        got = run(backend, getattr(lk, name), values, axis=1)
        np.testing.assert_array_equal(got, getattr(np, name)(values, 1))


@pytest.mark.parametrize("tuning", [{"hold": "shared"}, {"hold": "none", "team": 4}, {"splits": 5}], ids=str)
def test_a_softmax_in_one_pass_survives_masks_and_spikes(backend, tuning):
    x = np.random.default_rng(0).normal(size=(6, 1031)).astype("float32")
    x[0], x[1, :-1], x[2, 500], x[3, -1], x[4, 7] = -np.inf, -np.inf, np.nan, 80, np.inf
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype(float) - x.max(1, keepdims=True))
    got = run(backend, lk.softmax, x, tuning=lk.Tuning(**tuning))
    np.testing.assert_allclose(got, weights / weights.sum(1, keepdims=True), 1e-5)


def stages_on(capacity, case):
    definition = as_op(case.op).definition
    inputs, params = definition.signature.complete([x.as_layout() for x in case.arrays], case.params)
    cutter = Cutter(definition.signature.input_names, capacity, lk.Tuning())
    cutter.cut(definition.trace(stand_ins(inputs), params), None, fused=True)
    return cutter.stages


@pytest.mark.parametrize("capacity", [H100, A100], ids=["H100", "A100"])
def test_the_suites_need_no_array_of_their_inputs_size(capacity):
    for case in [*lk.suite("reductions"), *lk.suite("random_reductions", seed=3)]:
        *earlier, _ = stages = stages_on(capacity, case)
        partial = sum(out.size * out.dtype.itemsize for stage in earlier for out in stage.outs)
        assert partial < case.arrays[0].nbytes / 16, case
        assert all(stage.launch.shared_bytes <= capacity.shared_bytes for stage in stages)


def test_a_block_that_is_alone_on_its_multiprocessor_is_full():
    for length, threads in ((200_001, 512), (290_001, 1024)):
        (stage,) = stages_on(H100, lk.Case(f"f32[199x{length}]; f32[{length}]", op="rms_norm"))
        assert (2 * stage.launch.shared_bytes > H100.shared_bytes) == (threads == 1024)
        assert (stage.plan.threads, stage.plan.steps) == (threads, 4)


def test_sizes_stay_out_of_the_text():
    cases = (
        lk.Case(f"bf16[{rows}x{length}]", op="softmax") for rows in (999, 4096) for length in (49_999, 50_257)
    )
    assert len({stages_on(H100, case)[0].launch.source for case in cases}) == 1


@pytest.mark.parametrize(
    ("text", "capacity", "arch"),
    [("bf16[999x131072]", H100, "sm_90"), ("f16[9999x49]", A100, "sm_80"), ("f32[999x9001]", A100, "sm_75")],
)
def test_nvrtc_compiles_a_softmax_with_whole_vectors_and_no_spills(text, capacity, arch):
    (stage,) = stages_on(capacity, lk.Case(text, op="softmax"))
    found = inspect_kernel(stage.launch.source, stage.launch.entry, NVRTC_OPTIONS, arch)
    assert "st.global.v4" in found.ptx
    assert ".local" not in found.ptx


def test_an_explanations_choices_give_the_same_kernel():
    x = np.ones((50, 777), "float16")
    for op, axis in product((lk.softmax, lk.argmax), (0, 1)):
        explained = op.explain(x, axis)
        assert op.explain(x, axis, tuning=explained.tuning).launch == explained.launch
        assert "threads a row" in explained.summary()


@pytest.mark.parametrize(
    ("shape", "axis", "forced"),
    [
        ((500, 64), 1, {"block": 32}),
        ((77, 512), 0, {"block": 64}),
        ((77, 331), 0, {"block": 64, "walk": "interleaved"}),
        ((5000, 7), 1, {"turns": 3}),
    ],
    ids=str,
)
def test_an_explanation_keeps_a_forced_block_and_turns(shape, axis, forced):
    x = np.ones(shape, "float16")
    explained = lk.softmax.explain(x, axis, tuning=lk.Tuning(**forced))
    assert {name: getattr(explained.tuning, name) for name in forced} == forced
    assert lk.softmax.explain(x, axis, tuning=explained.tuning).launch == explained.launch


def test_a_row_that_takes_more_registers_than_unroll_can_ask_for_is_explained():
    x = np.ones((2, 100_000), "float32")
    explained = lk.softmax.explain(x, tuning=lk.Tuning(hold="registers"))
    assert lk.softmax.explain(x, tuning=explained.tuning).launch == explained.launch


@pytest.mark.parametrize("capacity", [H100, Capacity(128, 99 << 10, 1), Capacity(1, 64 << 10, 1)], ids=str)
def test_the_planner_has_a_plan_for_any_call(capacity):
    rng = np.random.default_rng(0)
    for _ in range(400):
        shape = np.exp(rng.uniform(0, 8, rng.integers(2, 5))).astype(int)
        layout = rng.choice(["dense", "transposed", "cropped:0,1", "offset", "strided"])
        op, axis = rng.choice(["sum", "argmax", "softmax"]), [None, 0, 1, -1][rng.integers(4)]
        text = f"{rng.choice(['f16', 'f32', 'f64'])}[{'x'.join(map(str, shape))}] {layout}"
        assert all(stage.launch for stage in stages_on(capacity, lk.Case(text, {"axis": axis}, str(op))))


@pytest.mark.parametrize("op", [lk.softmax, lk.grad(lk.rms_norm)], ids=lambda op: op.name)
def test_a_result_in_another_order_is_left_to_the_elementwise_kernel(backend, op):
    x = np.random.default_rng(0).normal(size=(1031, 1100 if backend.name == "cuda" else 67)).T
    inputs = upload_views(backend, *([x] if op is lk.softmax else [x, x, x[0]]))
    wanted = each_of(op(*inputs))
    outs = tuple(backend.xp.empty(each.shape) for each in wanted)
    out = outs if len(outs) > 1 else outs[0]
    assert "tiles" in op.explain(*inputs, out=out).summary()
    assert "tiles" not in op.explain(*inputs).summary()
    op(*inputs, out=out)
    for got, each in zip(outs, wanted, strict=True):
        np.testing.assert_allclose(backend.download(got), backend.download(each), atol=1e-9)


@pytest.mark.parametrize("length", [64, 71, 123, 568, 1277])
def test_short_16_bit_rows_are_transposed_in_one_launch(backend, length):
    if length > 128 and backend.capacity().cluster < 4:
        pytest.skip("the device has no clusters")
    rows = 17_001 if backend.name == "cuda" else 133
    x = np.random.default_rng(0).normal(size=(rows, length)).astype("float16")
    for op, others in ((lk.softmax, []), (lk.layer_norm, [x[0], x[1]])):
        inputs, out = upload_views(backend, x, *others), backend.xp.empty((length, rows), "float16").T
        explained = op.explain(*inputs, out=out)
        assert explained.tuning.walk == "interleaved"
        assert op.explain(*inputs, out=out, tuning=explained.tuning).launch == explained.launch
        op(*inputs, out=out)
        np.testing.assert_allclose(backend.download(out), backend.download(op(*inputs)), 2e-3, 1e-5)


def test_fewer_rows_are_transposed_where_shared_memory_is_short(backend):
    x = np.random.default_rng(0).normal(size=(37, 9001)).astype("float32")
    got = run(backend, lk.softmax, x, tuning=lk.Tuning(walk="interleaved", hold="shared"))
    np.testing.assert_allclose(got, run(backend, lk.softmax, x), 1e-4)


@pytest.mark.parametrize(("dtype", "length", "width"), [("float16", 4801, 131), ("float32", 1801, 21)])
def test_longer_columns_of_odd_width_are_read_twice_unless_a_hold_is_forced(backend, dtype, length, width):
    slabs = 31 if backend.name == "cuda" else 2
    x = np.random.default_rng(0).normal(size=(slabs, length, width)).astype(dtype)
    moved = backend.upload(x)
    assert "hold='shared'" not in lk.softmax.explain(moved, 1).summary()
    assert lk.softmax.explain(moved, 1, tuning=lk.Tuning(hold="none")).tuning.splits == 1
    weights = np.exp(x.astype(float))
    wanted = weights / weights.sum(1, keepdims=True)
    lk.softmax(moved, 1, out=moved)
    np.testing.assert_allclose(backend.download(moved), wanted, 8 * np.finfo(dtype).eps, 1e-7)


@pytest.mark.parametrize(
    ("text", "launches"),
    [
        ("f16[21x9001x777]", 3),
        ("f32[1983x1801x21]", 3),
        ("f16[21x9001x776]", 1),
        ("f32[9999x552x15]", 1),
        ("f32[1x1801x21]", 1),
    ],
)
def test_only_large_calls_on_long_odd_columns_give_up_their_single_read(text, launches):
    assert len(stages_on(H100, lk.Case(text, {"axis": 1}, "softmax"))) == launches


@pytest.mark.parametrize(
    "chain",
    [lambda x: (lk.softmax(x, 1), x * 2), lambda x: lk.softmax(x - lk.mean(x, 1, keepdims=True), 1)],
    ids=["a plain result", "three passes"],
)
def test_other_chains_on_long_odd_columns_keep_their_single_read(chain):
    assert lk.fuse(chain).explain(np.ones((20, 1801, 21), "float32")).tuning.hold == "shared"


@pytest.mark.parametrize(("dtype", "length"), [("float16", 70), ("float16", 999), ("float32", 301)])
def test_a_row_op_down_long_columns_of_odd_width_is_interleaved(backend, dtype, length):
    if length > 512 and backend.capacity().cluster < 2:
        pytest.skip("the device has no clusters")
    x = np.random.default_rng(0).normal(size=(2, length, 331)).astype(dtype)
    moved = backend.upload(x)
    explained = lk.softmax.explain(moved, 1)
    assert explained.tuning.walk == "interleaved"
    assert lk.softmax.explain(moved, 1, tuning=explained.tuning).launch == explained.launch
    weights = np.exp(x.astype(float))
    wanted = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(run(backend, lk.softmax, x, axis=1), wanted, 8 * np.finfo(dtype).eps, 1e-7)


def test_a_team_down_a_tiles_columns_does_not_crowd_the_banks():
    def plan(op):
        return stages_on(H100, lk.Case("f16[30000x600x16]", {"axis": 1}, op))[0].plan

    assert (plan("sum").walk, plan("sum").team) == ("short", 4)
    assert plan("softmax").walk == "columns"


@pytest.mark.parametrize(("slab", "team"), [("16x4", 2), ("32x2", 4), ("16x8", 1), ("15x4", 1)])
def test_slabs_that_start_in_the_same_bank_take_larger_teams(slab, team):
    (stage,) = stages_on(H100, lk.Case(f"f16[300000x{slab}]", {"axis": 1}, "softmax"))
    assert (stage.plan.walk, stage.plan.team) == ("short", team)


@pytest.mark.parametrize("kibibytes", [99, 163, 227])
@pytest.mark.parametrize("length", [700, 850])
def test_two_blocks_that_hold_columns_fit_on_a_multiprocessor(kibibytes, length):
    case = lk.Case(f"f16[64x{length}x4096]", {"axis": 1}, "softmax")
    (stage,) = stages_on(Capacity(128, kibibytes << 10, 1), case)
    assert stage.plan.hold == "shared"
    assert 2 * stage.plan.shared_bytes <= kibibytes << 10


@pytest.mark.parametrize("release", [(12, 1), (13, 0)])
def test_a_cluster_acquires_its_blocks_totals_at_its_own_scope(release):
    try:
        if nvrtc.release() < release:
            pytest.skip(f"NVRTC {nvrtc.version()} is too old")
    except lk.BackendError as error:
        pytest.skip(str(error))
    (stage,) = stages_on(H100, lk.Case("bf16[2048x128256]", op="softmax"))
    source = stage.launch.source.replace(
        "__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__", str(release[0] * 100 + release[1])
    )
    ptx = nvrtc.compile_cubin(source, "sm_90", NVRTC_OPTIONS).ptx
    waits = re.findall(r"mbarrier\.try_wait\S*", ptx)
    assert waits
    assert all(".cluster." in wait for wait in waits)
    assert sum(".relaxed." in wait for wait in waits) == ptx.count("fence.acquire")
    assert ("sync_restrict" in ptx) == (release >= (12, 8))


def test_an_nvrtc_without_asynchronous_stores_gets_no_clusters(cuda, monkeypatch):
    from labkit.backends.cuda.backend import _capacity

    if cuda.capacity().cluster == 1:
        pytest.skip("the device has no clusters")
    monkeypatch.setattr(nvrtc, "release", lambda: (12, 0))
    assert _capacity.__wrapped__(0).cluster == 1
