"""Every way through the engine gives the same elements, and touches nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, strategies as st

import labkit as lk
from labkit.compiler.cutting import Cutter
from labkit.layout import layout_of
from labkit.trace.nodes import stand_ins
from tests.numpy_rules import random_values
from tests.strategies import for_examples, parts_of, shapes, views
from tests.transfer import owner, upload_views

DTYPES = [np.dtype(name) for name in ("u2", "u1", "u4", "u8")]


def numbers(shape, dtype="u2", skip=0):
    count = int(np.prod(shape))
    return random_values(count, count + skip, np.dtype(dtype))[skip:].reshape(shape)


def subtract_exactly(backend, x, y, out, tuning):
    """Compares all of out's buffer with NumPy's, and returns the plan."""
    *moved, moved_out, memory = upload_views(backend, x, y, out, owner(out))
    lk.subtract(*moved, out=moved_out, tuning=tuning)
    np.subtract(x, y, out=out)
    lk.assert_close(backend.download(memory), owner(out))
    layouts = [layout_of(a.dtype, a.shape, a.strides, backend.address(a)) for a in (*moved, moved_out)]
    inputs = stand_ins(layouts[:2])
    cutter = Cutter("xy", backend.capacity(), tuning)
    cutter.cut(lk.subtract.definition.trace(inputs, {}), layouts[2:], fused=True)
    return cutter.stages[0].plan


def traits(plan):
    """Of the walk, and of how the second input is read."""
    read = plan.accesses()[2]
    flags = {"spans": read.spans, "gathered": read.short, "held": 1 in plan.held}
    flags |= {"shared": 1 in plan.staged, "chunked": plan.chunked}
    walk, rank = type(plan.walk).__name__.lower(), len(plan.space.extents)
    return {walk, read.mode, f"rank {rank}", *(name for name, holds in flags.items() if holds)}


# By the plan's traits: the second operand of a dense one of this shape, and the choices that lead there.
PATHS = {
    "flat": ((5003,), numbers(5003), {}),
    "shifted": ((5003,), numbers(5003, skip=1), {}),
    "run": ((5003,), numbers(5003, "u4", skip=1), {}),
    "shifted, spans": ((5, 2051), numbers((5, 2060))[:, 1:2052], {"walk": "flat"}),
    "strided": ((5003,), numbers(10006)[::-2], {}),
    "splat, held": ((5003,), numbers(()), {}),
    "splat, spans": ((70, 37), numbers((70, 1)), {"vector": 8, "walk": "flat"}),
    "run, spans": ((70, 37), numbers((70, 40))[:, :37], {"vector": 8, "walk": "flat"}),
    "gathered": ((700, 3), numbers((700, 4))[:, :3], {"vector": 8, "walk": "flat"}),
    "strips": ((301, 40), numbers(40), {"walk": "strips"}),
    "tiles": ((131, 77), numbers((77, 131)).T, {"walk": "tiles"}),
    "shared, chunked": ((136, 200), numbers((200, 136)).T, {"shared": True}),
    "shared": ((137, 203), numbers((203, 137), skip=1).T, {"shared": True}),  # ragged and misaligned
    "vector, held": ((301, 64), numbers(64), {"walk": "strips", "turns": 3}),
    "rank 3": ((3, 5, 64), numbers((3, 5, 64)), {"merge": False}),
}


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("path", PATHS)
def test_each_path(backend, path, bits):
    shape, y, choices = PATHS[path]
    x, out = numbers(shape, y.dtype), numbers((2, *shape), y.dtype)[0]
    plan = subtract_exactly(backend, x, y, out, lk.Tuning(index_bits=bits, **choices))
    assert set(path.split(", ")) <= traits(plan)
    assert plan.index_bits == bits


def operands(draw, walk):
    dtypes = [draw(st.sampled_from(DTYPES))]
    dtypes.append(draw(st.sampled_from([dtypes[0], *DTYPES])))
    if walk == "shared":
        unit, skip = draw(st.sampled_from([(16, 0), (1, 0), (1, 1)]))
        shape = (draw(st.sampled_from([1, 3])), *(unit * draw(st.integers(2, 208 // unit)) for _ in range(2)))
        x = numbers(draw(parts_of(shape)), dtypes[0])
        y = numbers((shape[0], shape[2], shape[1]), dtypes[1], skip).transpose(0, 2, 1)
        return x, y, numbers((2, *shape), np.result_type(x, y), skip)[0]
    shape = draw(shapes(most=40_000).filter(lambda shape: np.prod(shape) > 8))
    if walk != "flat":
        shape = (draw(st.sampled_from([37, 2, 8, 3])), *shape[-3:])
    x = draw(views(draw(parts_of(shape)), dtypes[0]))
    if walk == "tiles":
        y = numbers(shape[::-1], dtypes[1], draw(st.integers(0, 1))).T
    else:
        y = draw(views(draw(parts_of(shape[walk == "strips" :])), dtypes[1]))
    dtype = np.result_type(x, y)
    dense = numbers((2, *shape), dtype, draw(st.sampled_from([0, 0, 1, 5])))[0]
    return x, y, dense if draw(st.integers(0, 3)) < 3 else draw(views(shape, dtype, writable=True))


def tunings(draw, walk):
    def maybe(*choices):
        return draw(st.sampled_from([None, *choices]))

    tuning = lk.Tuning(
        vector=maybe(1, 2, 4, 8, 16),
        block=maybe(32, 64, 128, 512),
        unroll=maybe(1, 2, 3, 4, 8),
        merge=maybe(None, False),
        index_bits=maybe(64),
        overlap=maybe(False),
    )
    if walk in ("flat", "strips"):
        return replace(tuning, walk=walk, turns=maybe(1, 2, 5) if walk == "strips" else None)
    return replace(
        tuning, walk="tiles", shared=walk == "shared", tile=maybe(4, 8, 32), warp=maybe(None, 2, 4)
    )


@pytest.mark.parametrize("walk", ["flat", "strips", "tiles", "shared"])
def test_random_tunings(backend, walk):
    @for_examples(backend, 18)
    def _(draw):
        arrays, tuning = operands(draw, walk), tunings(draw, walk)
        try:
            plan = subtract_exactly(backend, *arrays, tuning)
        except ValueError as error:
            assume("cannot be honoured" not in str(error))
            raise
        assert walk in traits(plan)


def test_an_explained_tuning_gives_the_same_kernel_again():
    for shape, y, choices in PATHS.values():
        explained = lk.subtract.explain(numbers(shape), y, tuning=lk.Tuning(**choices))
        assert lk.subtract.explain(numbers(shape), y, tuning=explained.tuning).source == explained.source


@pytest.mark.parametrize(
    ("choices", "reason"),
    [
        ({"walk": "strips"}, "strips need"),
        ({"walk": "tiles"}, "memory order"),
        ({"shared": True}, "memory order"),
        ({"walk": "flat", "tile": 8}, "no other walk"),
    ],
)
def test_a_tuning_that_cannot_be_honoured_raises(choices, reason):
    x, out = np.ones((64, 64)), np.zeros((64, 64))
    with pytest.raises(ValueError, match=f"cannot be honoured.*{reason}"):
        lk.add(x, x, out=out, tuning=lk.Tuning(**choices))
    assert not out.any()


def test_32_bit_indices_are_refused_past_their_reach():
    x = np.broadcast_to(np.uint8(1), (2**16, 2**15))
    assert lk.abs.explain(x).tuning.index_bits == 64
    with pytest.raises(ValueError, match=r"past 2\^31"):
        lk.abs.explain(x, tuning=lk.Tuning(index_bits=32))


@pytest.mark.parametrize(
    "choices", [{"vector": 3}, {"block": 2048}, {"unroll": True}, {"merge": 1}, {"walk": "x"}]
)
def test_an_impossible_tuning_lists_the_choices(choices):
    with pytest.raises(ValueError, match="Choose from"):
        lk.Tuning(**choices)


@pytest.mark.parametrize("columns", [65, 91, 111, 203, 1031, 1040])
def test_transposed_bytes(backend, columns):
    x, y = numbers((53, columns), "u1"), numbers((columns, 53), "u1", skip=1).T
    assert subtract_exactly(backend, x, y, np.zeros_like(x), lk.Tuning()).staged == {1}


@pytest.mark.parametrize(("dtype", "columns"), [("u8", 97), ("u4", 195), ("u2", 159)])
def test_unaligned_tiles_store_long_runs(backend, dtype, columns):
    x, y = numbers((76, columns), dtype), numbers((columns, 76), dtype).T
    assert subtract_exactly(backend, x, y, np.zeros_like(x), lk.Tuning()).walk.across >= 16


def test_bytes_take_shorter_vectors_if_two_inputs_span_rows(backend):
    x, y = numbers((9, 409), "u1")[:, :407], numbers((9, 414), "u1")[:, :407]
    out = np.zeros(x.shape, "u1")
    assert subtract_exactly(backend, x, y, out, lk.Tuning()).walk.lanes == 8
    assert subtract_exactly(backend, x.copy(), y, out, lk.Tuning()).walk.lanes == 16


def test_a_forced_warp_gets_a_tile_that_it_fills(backend):
    x, y = numbers((111, 82), "u4"), numbers((82, 111), "u4").T
    assert subtract_exactly(backend, x, y, np.zeros_like(x), lk.Tuning(block=64, warp=8)).walk.across == 8
