"""Every op against NumPy, over random dtypes, ranks, strides and offsets."""

import numpy as np
import pytest
from hypothesis import strategies as st

import labkit as lk
from labkit.ops import BUILTINS
from tests import numpy_rules as rules
from tests.numpy_rules import ALL, BF16, INTEGERS, REAL, cast, plain
from tests.strategies import for_examples, parts_of, shapes, views
from tests.transfer import owner, run, upload_views


def test_every_op_has_a_test_here():
    others = {"where", "masked_fill", "full_like", "astype", "one_hot", *rules.OF_LAYERS}
    others |= {"gelu", "clip", *rules.ON_BITS}  # in test_activations.py and test_clip_and_bits.py
    assert set(BUILTINS) == {*rules.UNARY, *rules.BINARY, *others, *rules.REDUCTIONS, *rules.ROW_OPS}


def operands(draw, name):
    dtypes = REAL if name in rules.REAL_ONLY else ALL
    dtypes = st.sampled_from(dtypes[:0:-1] if name in ("subtract", "negative") else dtypes[::-1])
    shape, dtype = draw(shapes()), draw(dtypes)
    if name in rules.UNARY + rules.OF_LAYERS:
        return [draw(views(shape, dtype))]
    kind = draw(st.sampled_from(["mixed", "same", "same", "mixed", "scalar"]))
    if kind == "scalar":
        second = draw(st.sampled_from([3, 0.1, True, np.float32(2.5), np.int16(2)]))
    else:
        second = draw(views(draw(parts_of(shape)), dtype if kind == "same" else draw(dtypes)))
    return draw(st.permutations([draw(views(draw(parts_of(shape)), dtype)), second]))


@pytest.mark.parametrize(
    "name", [*rules.UNARY, *rules.BINARY, *(pytest.param(x, marks=pytest.mark.slow) for x in rules.OF_LAYERS)]
)
def test_unary_and_binary_ops(backend, name):
    @for_examples(backend, 6)
    def _(draw):
        given = operands(draw, name)
        rules.assert_within(run(backend, BUILTINS[name], *given), *rules.expected(name, *given))


def test_astype(backend):
    @for_examples(backend, 25)
    def _(draw):
        x, dtype = draw(views(draw(shapes()), draw(st.sampled_from(ALL)))), draw(st.sampled_from(ALL))
        lk.assert_close(run(backend, lk.astype, x, dtype), cast(x, dtype))


def test_where(backend):
    @for_examples(backend, 12)
    def _(draw):
        shape = draw(shapes())
        kinds = [draw(st.sampled_from(choices)) for choices in (REAL[:9], ALL, ALL)]
        mask, x, y = (draw(views(draw(parts_of(shape)), dtype)) for dtype in kinds)
        dtype = rules.promoted(x, y)
        wanted = np.where(mask != 0, plain(cast(x, dtype)), plain(cast(y, dtype)))
        lk.assert_close(run(backend, lk.where, mask, x, y), cast(wanted, dtype))


def test_masked_fill_and_full_like(backend):
    @for_examples(backend, 8)
    def _(draw):
        shape, dtype = draw(shapes()), draw(st.sampled_from(ALL))
        x = draw(views(draw(parts_of(shape)), dtype))
        mask = draw(views(draw(parts_of(shape)), draw(st.sampled_from(REAL[:9]))))
        value = draw(st.sampled_from([100.7, 3, -0.0]) | views((), draw(st.sampled_from(ALL))))
        filled = plain(cast(value, dtype))
        lk.assert_close(
            run(backend, lk.masked_fill, x, mask, value), cast(np.where(mask, filled, plain(x)), dtype)
        )
        lk.assert_close(run(backend, lk.full_like, x, value), cast(np.full(x.shape, filled), dtype))


def test_one_hot(backend):
    @for_examples(backend, 25)
    def _(draw):
        indices = draw(views(draw(shapes(most=300)), draw(st.sampled_from(INTEGERS))))
        depth = draw(st.sampled_from([3, 1, 2, 5, 16, 17, 300]))
        axis = draw(st.just(-1) | st.integers(-indices.ndim - 1, indices.ndim))
        wrap, dtype = draw(st.booleans()), draw(st.sampled_from(ALL))
        on, off = draw(st.sampled_from([(1, 0), (7, 2)]))
        exact = indices.astype(object)[..., None]
        hot = (exact == np.arange(depth)) | ((exact == np.arange(-depth, 0)) & wrap)
        settings = {
            "axis": axis,
            "on_value": on,
            "off_value": off,
            "out_of_range": "wrap" if wrap else "zero",
        }
        got = run(backend, lk.one_hot, indices, depth, dtype=dtype, **settings)
        lk.assert_close(got, cast(np.where(np.moveaxis(hot, -1, axis), on, off), dtype))


def test_out_of_any_layout_and_dtype_is_all_that_is_written(backend):
    @for_examples(backend, 20)
    def _(draw):
        shape, dtypes = draw(shapes()), st.sampled_from(ALL[1:])
        x, y = (draw(views(draw(parts_of(shape)), draw(dtypes))) for _ in range(2))
        wanted, _ = rules.expected("subtract", x, y)
        fitting = [
            dtype
            for dtype in ALL
            if np.can_cast(plain(wanted).dtype, plain(np.zeros(1, dtype)).dtype, "same_kind")
        ]
        out = draw(views(shape, draw(st.sampled_from(fitting)), writable=True))
        *moved, moved_out, memory = upload_views(backend, x, y, out, owner(out))
        assert lk.subtract(*moved, out=moved_out) is moved_out
        out[...] = cast(wanted, out.dtype)
        lk.assert_close(backend.download(memory), owner(out))


def test_overlap_gives_the_result_of_a_copy(backend):
    @for_examples(backend, 12)
    def _(draw):
        side = draw(st.sampled_from([40, 3, 96]))
        memory = rules.random_values(0, (2 * side + 2) ** 2, draw(st.sampled_from(INTEGERS)))
        square = memory.reshape(2 * side + 2, -1)

        def window():
            top, left, step = draw(st.integers(0, 2)), draw(st.integers(0, 2)), draw(st.integers(1, 2))
            part = square[top:, left::step][:side, :side]
            return draw(st.sampled_from([part, part.T, part[::-1], part[:, ::-1]]))

        x, out = window(), window()
        y = draw(st.sampled_from([out, out[0], out[:, :1], out[1, 1, ...]]))
        *moved, moved_out, whole = upload_views(backend, x, y, out, memory)
        lk.subtract(*moved, out=moved_out)
        out[...] = x - y
        lk.assert_close(backend.download(whole), memory)


def test_the_result_keeps_numpys_memory_order(backend, monkeypatch):
    monkeypatch.setattr(backend, "launcher", lambda *_: None)  # only the allocation matters
    subtract = lk.fuse(lambda x, y: x - y)  # an op of its own, as it will remember that launcher

    @for_examples(backend, 200)
    def _(draw):
        shape = draw(shapes(most=500))
        x, y = draw(views(shape, np.dtype("i4"))), draw(views(draw(parts_of(shape)), np.dtype("i4")))
        got, wanted = subtract(*upload_views(backend, x, y)), np.asarray(x - y)
        moving = [axis for axis, n in enumerate(shape) if n > 1 and wanted.size]
        assert [got.strides[axis] for axis in moving] == [wanted.strides[axis] for axis in moving]


@pytest.mark.parametrize("name", ["add", "divide", "power", "equal", "maximum"])
def test_promotion(name):
    dtypes = REAL if name in rules.REAL_ONLY else ALL
    weak = [True, 2, 2.0] if name in rules.REAL_ONLY else [True, 2, 2.0, 2j]
    for first in dtypes:
        x = np.zeros(0, first)
        strong = [np.ones((), dtype) for dtype in dtypes]
        for y in [*weak, *strong, *(each[()] for each in strong)]:
            wanted = rules.expected(name, x, y)[0].dtype
            assert BUILTINS[name](x, y).dtype == BUILTINS[name](y, x).dtype == wanted, (first, y)


def test_bfloat16_promotion_written_out():
    x = np.zeros(0, BF16)
    others = [
        1,
        1.5,
        True,
        np.int8(1),
        np.uint8(1),
        np.float16(1),
        np.int16(1),
        np.int32(1),
        np.uint64(1),
        1j,
    ]
    wanted = ["bfloat16"] * 5 + ["float32"] * 2 + ["float64"] * 2 + ["complex64"]
    assert [lk.add(x, y).dtype.name for y in others] == wanted
