"""Large cases of declared ops: every element is judged, and what is overwritten is timed as it should be."""

import numpy as np
import pytest

import labkit as lk
from labkit.reference import pieces
from labkit.reference.oracle import Oracle
from labkit.reference.sampling import find_repetition


def declare(inputs, reference, **more):
    return lk.declare("op", inputs=inputs, reference=reference, ulp="auto", **more)


def sweep(backend, op, impls, **more):
    return lk.sweep(op, impls, backend=backend.name, rounds=2, **more).rows


def centred(x):
    return x - x.mean(-1, keepdims=True), x.max(-1), x.sum(0)


CENTRED = declare("x[rows, d]", centred, outputs="y[rows, d] top[rows] total[d]")
ROWS = "x[rows, d]"


@pytest.mark.parametrize(
    ("inputs", "reference", "case", "rows"),
    [
        (ROWS, lambda x: x / x.sum(1)[:, None], "f32[4099x3000]", 4099),
        (ROWS, lambda x: x / x.sum(0), "f32[4099x3000]", 3000),
        ("x[..., d]", lambda x: x.cumsum(-1), "f32[8x500x3000]", 4000),
        (ROWS, lambda x: x / x.max(), "f32[4099x3000]", None),
        (ROWS, lambda x: x.sum(0), "f32[4099x3000]", 3000),
        (ROWS, lambda x: np.tril(x), "f32[4099x3000]", None),
        (ROWS, lambda x: x.cumsum(1) * (np.arange(len(x)) < 4000)[:, None], "f32[4099x3000]", None),
        (ROWS, lambda x: x.cumsum(1) / len(x), "f32[4099x3000]", None),
        ("x[2*n, d]", lambda x: x[: len(x) // 2].cumsum(1) * x[len(x) // 2 :], "f32[4098x3000]", None),
        ("t[v, d] i[n]:index(v)", lambda t, i: t[i].max(1), "f32[50000x64]; i64[4000000]", None),
    ],
)
def test_rows_repeat_only_where_the_reference_allows(inputs, reference, case, rows):
    found = find_repetition(Oracle(declare(inputs, reference), lk.Case(case)))
    assert (found and found.rows) == rows


def test_one_wrong_element_is_found_and_located(backend):
    def spoilt(output, index, by):
        def impl(x):
            results = centred(x)
            results[output][index] += by
            return results

        return impl

    impls = {
        "right": centred,
        "above": spoilt(0, (1234, 77), 0.01),
        "below": spoilt(0, (2050, 1100), -0.01),
        "NaN": spoilt(1, 700, np.nan),
        "sum": spoilt(2, 5, 2),
        "neighbour": lambda x: centred(backend.xp.roll(x, 1, 0)),
    }
    right, *wrong = sweep(backend, CENTRED, impls, shapes="2051x1101", layouts="transposed")
    assert right["status"] == "ok", right["detail"]
    places = ("at (1234, 77)", "at (2050, 1100)", "at (700,)", "in total", "in y")
    for row, place in zip(wrong, places, strict=True):
        assert (row["status"], place in row["detail"]) == ("wrong", True), row["detail"]


def by_blocks(x, scale):
    blocks = x.reshape(len(scale), 4, -1)
    return (blocks * scale[:, None, None]).reshape(x.shape), blocks.max((1, 2))


BY_BLOCKS = declare("x[4*n, d] scale[n]", by_blocks, outputs="y[4*n, d] top[n]")


@pytest.mark.slow
def test_blocks_of_rows_repeat_and_one_wrong_element_is_located(backend):
    def spoilt(x, scale):
        y, top = by_blocks(x, scale)
        y[1234, 77] += 0.01
        return y, top

    def shifted(x, scale):
        return by_blocks(x, scale)[0], by_blocks(backend.xp.roll(x, 1, 0), scale)[1]

    case = lk.Case("f32[2052x1101] transposed; f32[513]")
    assert find_repetition(Oracle(BY_BLOCKS, case)).rows == 513
    right, *wrong = sweep(backend, BY_BLOCKS, {"right": by_blocks, "y": spoilt, "top": shifted}, cases=[case])
    assert right["status"] == "ok", right["detail"]
    for row, place in zip(wrong, ("at (1234, 77)", "in top"), strict=True):
        assert (row["status"], place in row["detail"]) == ("wrong", True), row["detail"]


def test_a_reference_runs_in_pieces_of_whole_blocks(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_AT_ONCE", 1000)
    host, rng = lk.get_backend("host"), np.random.default_rng(0)
    x, scale = rng.random((404, 50), np.float32), rng.random(101, np.float32)
    cut = pieces.in_pieces(Oracle(BY_BLOCKS, lk.Case.of(x, scale)), host)
    assert cut.work <= 1000
    for found, wanted in zip(cut.expected([x, scale], host).values, by_blocks(x, scale), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_reduction_must_read_every_part_of_a_large_array(backend):
    total = declare("x[n]", lambda x: x.sum(), outputs="total[]")
    impls = {
        "right": lambda x: x.sum(keepdims=True).reshape(()),
        "drops a 64th": lambda x: x[len(x) // 64 :].sum(keepdims=True).reshape(()),
        "reads a half twice": lambda x: (2 * x[: len(x) // 2].sum(keepdims=True)).reshape(()),
    }
    rows = sweep(backend, total, impls, shapes=2**22 + 5)
    assert [row["status"] for row in rows] == ["ok", "wrong", "wrong"]


def test_a_change_to_a_repeated_input_is_found(backend):
    def vandal(x):
        results = centred(x)
        x[2000, 3] = 9
        return results

    assert "changed its input" in sweep(backend, CENTRED, vandal, shapes="2051x1101")[0]["detail"]


@pytest.mark.parametrize("shape", ["64x100", "2051x1101"])
def test_an_op_that_mutates_is_timed_in_place_on_finite_values(backend, shape):
    op = declare(ROWS, lambda x: x * 16, outputs="", mutates="x")
    seen = {}

    def scale(x):
        seen[backend.address(x)] = x
        lk.multiply(x, 16, out=x)

    right, idle = sweep(backend, op, {"scale": scale, "idle": lambda x: None}, shapes=shape, dtypes="f16")
    assert (right["status"], idle["status"]) == ("ok", "wrong")
    assert right["method"] == ("graph" if backend.name == "cuda" else "wall")
    assert right["bytes"] == 4 * right["elements"]
    assert all(np.abs(backend.download(x)).max() <= 16 * 2.25 for x in seen.values())  # never scaled twice


def test_own_data_keep_their_values_strides_and_alignment(backend):
    whole = backend.upload(np.arange(60, dtype="f4").reshape(6, 10))
    x, weight = whole[1:, 7:2:-1], whole[0, 1:6]
    case, seen = lk.Case.of(x, weight, scale=3), []
    original = backend.download(x).copy()
    whole.fill(0)

    def impl(x, weight, scale):
        seen.append((backend.download(x).copy(), x.strides, backend.address(weight) % 16, scale))
        return x * weight * scale

    op = declare("x[n, d] weight[d]", lambda x, weight, scale: x * weight * scale)
    lk.check(op, impl, cases=[case], backend=backend.name).require()
    assert np.array_equal(seen[0][0], original)
    assert seen[0][1:] == ((40, -4), 4, 3)


def test_own_data_are_timed_but_a_cache_of_their_result_is_not(backend):
    case, cache = lk.Case.of(np.arange(64, dtype="f4")), []

    def cached(x, *, out):
        cache.append(cache[0] if cache else -x)
        out[...] = cache[0]

    rows = sweep(backend, lk.negative, {"labkit": lk.negative, "cached": cached}, cases=[case])
    assert [(row["status"], row["values"]) for row in rows] == [("ok", "own"), ("wrong", "own")]
    assert case != lk.Case.of(np.ones(64, "f4"))
    with pytest.raises(ValueError, match="cannot have wide values"):
        sweep(backend, lk.negative, None, cases=[case], values="wide")


def test_own_tensors(host):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-1, 1, 12, dtype=torch.bfloat16, requires_grad=True).reshape(3, 4).T
    case = lk.Case.of(x, torch.ones(3, dtype=torch.bfloat16).expand(4, 3))
    assert case.text == "bfloat16[4x3] view:0,1,4; bfloat16[4x3] view:0,0,1"
    assert lk.check(lk.add, lk.impl(lambda x, y: x + y, arrays="torch"), cases=[case], backend="host")


def test_a_check_gives_back_the_memory_of_its_large_cases(host, monkeypatch):
    events = []
    monkeypatch.setattr(host, "release", lambda: events.append("release"))
    op, case = declare(ROWS, lambda x: -x), lk.Case("f32[4100x2050]")
    assert lk.check(op, lambda x: events.append("call") or -x, cases=[case], backend="host")
    assert events[-2:] == ["call", "release"]
