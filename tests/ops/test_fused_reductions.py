"""Chains that reduce: their results, their stages, and how they are checked."""

import numpy as np
import pytest
from hypothesis import strategies as st

import labkit as lk
from tests.strategies import axes_of, for_examples, parts_of, shapes, views
from tests.transfer import upload_views

STEPS = ["sum", "max", "min", "argmax", "subtract", "multiply", "maximum"]


def test_random_chains_equal_numpy(backend):
    """In integers, which wrap, so that no order of summation matters."""

    @for_examples(backend, 14)
    def _(draw):
        shape = draw(shapes(most=3000).filter(all))
        dtype = np.dtype(draw(st.sampled_from(["int32", "int64", "int8"])))
        arrays = [draw(views(shape, dtype)), draw(views(draw(parts_of(shape)), dtype))]
        usual, wanted, steps = draw(axes_of(len(shape), several=False)), list(arrays), []
        for _ in range(draw(st.integers(2, 7))):
            name = draw(st.sampled_from(STEPS))
            picks = [draw(st.sampled_from([len(wanted) - 1, *range(len(wanted))])) for _ in range(2)]
            rank, keywords = np.ndim(wanted[picks[0]]), {}
            if name in STEPS[:4]:
                axis = usual if rank == len(shape) and draw(st.integers(0, 3)) else draw(axes_of(rank, False))
                picks, keywords = picks[:1], {"axis": axis, "keepdims": bool(draw(st.integers(0, 3)))}
            try:
                with np.errstate(over="ignore"):
                    wanted.append(np.asarray(getattr(np, name)(*(wanted[i] for i in picks), **keywords)))
            except ValueError:  # they do not broadcast
                continue
            steps.append((name, picks, keywords))
        chosen = [len(wanted) - 1, *draw(st.lists(st.integers(0, len(wanted) - 1), min_size=1, max_size=2))]

        def chain(x, y):
            values = [x, y]
            for name, picks, keywords in steps:
                values.append(getattr(lk, name)(*(values[i] for i in picks), **keywords))
            return tuple(values[i] for i in chosen)

        op = lk.fuse(chain) if draw(st.integers(0, 5)) else lk.fuse(chain).unfused
        for got, i in zip(op(*upload_views(backend, *arrays)), chosen, strict=True):
            lk.assert_close(got, wanted[i].copy())


@lk.fuse
def add_rms_norm(x, residual, weight):
    total = x + residual
    return lk.rms_norm(total, weight), total


@lk.fuse
def scaled_both_ways(x):
    return x / lk.max(x, 0, keepdims=True) / lk.max(x, 1, keepdims=True)


X, WEIGHT = np.random.default_rng(0).uniform(1, 2, (2, 40, 64)).astype("float16"), np.ones(64, "float16")


def launches(op, *args):
    return op.explain(*args).summary().count("grid:")


def test_reductions_that_share_their_axes_take_one_launch():
    assert launches(add_rms_norm, *X, WEIGHT) == launches(lk.layer_norm, X, WEIGHT, WEIGHT) == 1
    assert launches(lk.fuse(lambda x: (lk.mean(x, 1), lk.argmax(x, 1))), X) == 1
    assert launches(lk.fuse(lambda x, y: (x + y, x - y)), *X) == 1
    assert launches(scaled_both_ways, X[0]) == 2


def test_a_row_is_not_given_another_rows_total(backend):
    (x,) = upload_views(backend, square := np.arange(25).reshape(5, 5) ** 2)
    lk.assert_close(lk.fuse(lambda x: x - lk.sum(x, 1))(x), square - square.sum(1))


def test_steps_round_as_they_would_alone(backend):
    def chain(x):
        return lk.sum(x) / 4

    (x,) = upload_views(backend, np.full(4, 30_000, "float16"))
    lk.assert_close(lk.fuse(chain)(x), np.float16(np.inf))
    lk.assert_close(lk.fuse(chain, wide=True)(x), np.float16(30_000))


def test_several_results_may_take_their_inputs_places(backend):
    x, residual, weight = upload_views(backend, X[0].copy(), X[1].copy(), WEIGHT)
    wanted = [backend.download(each) for each in add_rms_norm(x, residual, weight)]
    add_rms_norm(x, residual, weight, out=(residual[::-1], x))
    lk.assert_close(residual[::-1], wanted[0])
    lk.assert_close(x, wanted[1])
    with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] share memory"):
        add_rms_norm(x, residual, weight, out=(x, x))
    with pytest.raises(TypeError, match="2 results"):
        add_rms_norm(x, residual, weight, out=x)


def test_a_later_stage_reads_an_input_as_it_was(backend):
    op = lk.fuse(lambda x: (x - lk.max(x, 0), lk.sum(lk.sum(x, 1)) + x))
    (x,) = upload_views(backend, given := np.arange(12).reshape(3, 4))
    for first in (0, 1):
        outs = [x.copy(), x.copy()]
        op(outs[first], out=tuple(outs))
        lk.assert_close(outs[0], given - given.max(0))
        lk.assert_close(outs[1], given.sum() + given)


def test_a_chain_is_checked_against_its_steps_references(backend):
    def wrong(x, residual, weight):
        total = lk.add(x, residual)
        return lk.rms_norm(total, weight, eps=1e-3), total

    cases = [lk.Case("float32[5x67]; float32[5x67]; float32[67]", values=each) for each in ("signed", "tiny")]
    assert lk.check(add_rms_norm, cases=cases, backend=backend.name).passed == 2
    verdict = lk.check(add_rms_norm, wrong, cases=cases, backend=backend.name)
    assert "in result 0" in verdict.failures[0].what


def test_a_chains_operands_take_the_dimensions_that_its_steps_ask_for():
    def in_numpy(logits, bias, target):
        shifted = (logits + bias).astype(float) - (logits + bias).max(-1, keepdims=True)
        picked = np.take_along_axis(shifted, np.maximum(target, 0)[..., None], -1)[..., 0]
        return np.where(target == -100, 0, np.log(np.exp(shifted).sum(-1)) - picked).astype(logits.dtype)

    op = lk.fuse(lambda logits, bias, target: lk.cross_entropy(logits + bias, target))
    (row,) = lk.sweep(op, in_numpy, shapes="9x33", values="signed", backend="host", rounds=1).rows
    assert (row["status"], row["bytes"]) == ("ok", 2 * 9 * 33 * 4 + 9 * 8 + 9 * 4)


def test_an_operand_with_a_value_for_each_row_is_found():
    def smoothed(x, target):
        return lk.sum(lk.log_softmax(x) * lk.one_hot(target, x.shape[-1]), -1)

    for chain in (smoothed, lambda x, target: lk.mean(lk.argmax(x, -1) == target)):
        (row,) = lk.sweep(lk.fuse(chain), shapes="9x33", backend="host", rounds=1).rows
        assert (row["status"], row["shape"]) == ("ok", "9x33; 9")


def test_a_chain_that_refuses_most_cases_is_not_passed_on_the_rest():
    def off_diagonal(x):
        at = lk.positions(x.shape[-1])
        return lk.sum(lk.masked_fill(x, at == at[:, None], 0), -1)

    with pytest.raises(TypeError, match="Give its operands' dimensions"):
        lk.check(lk.fuse(off_diagonal), dtypes="float32", backend="host")
