"""Fused chains against the same ops called one by one."""

import math
import operator

import numpy as np
import pytest
from hypothesis import assume, strategies as st

import labkit as lk
from labkit.ops import BUILTINS
from tests.numpy_rules import BINARY, FLOATS, REAL, UNARY
from tests.strategies import for_examples, parts_of, shapes, views
from tests.transfer import run, upload_views

ARITY = {**dict.fromkeys(BINARY, 2), **dict.fromkeys(UNARY, 1), "where": 3, "astype": 1}


def random_chain(draw):
    """A function of two arrays and a scalar. Each step takes the one before, and any earlier value."""
    steps = []
    for number in range(draw(st.integers(2, 5))):
        name = draw(st.sampled_from(["add", "multiply", "divide", "where", *ARITY]))
        others = [draw(st.integers(0, number + 3)) for _ in range(ARITY[name] - 1)]
        steps.append((name, draw(st.permutations([-1, *others])), draw(st.sampled_from(REAL))))

    def chain(x, y, scalar):
        values = [y, scalar, 0.1, x]
        for name, picks, dtype in steps:
            operands = [values[pick] for pick in picks]
            if name == "where":
                operands[0] = lk.greater(operands[0] if picks[0] not in (1, 2) else y, 1)
            values.append(BUILTINS[name](*operands, *[dtype] * (name == "astype")))
        return values[-1]

    return chain


def test_random_chains_equal_their_steps_bit_for_bit(backend):
    @for_examples(backend, 14)
    def _(draw):
        shape, dtypes, chain = draw(shapes(most=2000)), st.sampled_from(FLOATS + REAL), random_chain(draw)
        x, y = upload_views(
            backend, draw(views(shape, draw(dtypes))), draw(views(draw(parts_of(shape)), draw(dtypes)))
        )
        scalar = draw(st.sampled_from([1.5, 3, np.float32(-2)]))
        fused = lk.fuse(chain)
        try:
            got = fused(x, y, scalar)
        except TypeError as error:
            assume("does not take bool" not in str(error))
            raise
        lk.assert_close(got, chain(x, y, scalar))


def test_operators_are_the_ops(backend):
    def chain(x, y):
        number = abs(-x) ** 2 / (1 + y) - np.float32(3) * (2 - x) + 2**y + 1 / +x
        return lk.where(((x < y) | (x >= 3)) & ~(y == 1) & (x != 4), number, (x > y).astype("f32") + (x <= y))

    x, y = np.array([1, 2, 4, 8], "f4"), np.array([[1], [3]], "f4")
    wanted = np.array([[1, 1, 1, 1], [6.25, 9.5, 1, 42.125]], "f4")
    lk.assert_close(run(backend, lk.fuse(chain), x, y), wanted, ulp=4)


def test_each_step_rounds_unless_wide(backend):
    def chain(x):
        return x * x / 512

    x = np.array([300], "f2")
    lk.assert_close(run(backend, lk.fuse(chain), x), np.array([np.inf], "f2"))
    lk.assert_close(run(backend, lk.fuse(chain, wide=True), x), np.array([175.75], "f2"))
    lk.assert_close(run(backend, lk.fuse(chain, wide=True).unfused, x), np.array([175.75], "f2"))
    steps = lk.fuse(chain).unfused.steps(*upload_views(backend, x))
    assert [(name, backend.download(step).item()) for name, step in steps] == [
        ("multiply", np.inf),
        ("divide", np.inf),
    ]


def test_wide_leaves_other_dtypes_alone(backend):
    op = lk.fuse(lambda x, y: x + y - x, wide=True)
    assert run(backend, op, np.array([2**24], "f4"), 1).tolist() == [0]
    assert run(backend, op, np.array([2048], "f2"), 1).tolist() == [1]


def test_a_product_and_a_sum_are_not_contracted(backend):
    x = np.array([1 + 2**-12], "f4")
    assert run(backend, lk.fuse(lambda x: x * x - 1), x).tolist() == [2**-11]


def test_scalar_arguments_cause_no_compile(backend):
    op, x = lk.fuse(lambda x, scale: x * (1 - scale) + scale / 2), np.array([8.0])
    assert [run(backend, op, x, scale).item() for scale in (0.5, 0.25)] == [4.25, 6.125]
    assert op.explain(x, 0.5).source == op.explain(x, 123.0).source


def test_keyword_only_arguments_steer_the_trace(backend):
    op = lk.fuse(lambda x, *, flip=False, by=0.0: (-x if flip else x) * by)
    results = [run(backend, op, np.ones(1), **given) for given in ({}, {"by": -0.0}, {"flip": True, "by": 2})]
    lk.assert_close(np.concatenate(results), [0.0, -0.0, -2.0])


def test_one_hot_a_users_op_and_a_fused_op_as_steps(backend):
    double = lk.elementwise("double", "x + x", inputs="x", reference=lambda x: x + x)
    smooth = lk.fuse(
        lambda labels, depth, eps: lk.one_hot(labels, depth, dtype="f16") * (1 - eps) + eps / depth
    )
    op = lk.fuse(lambda labels, depth: double(smooth(labels, depth, 0.5)))
    assert run(backend, op, np.array([1, 7]), 2).tolist() == [[0.5, 1.5], [0.5, 0.5]]
    assert run(backend, op, np.array([1, 7]), 4).tolist() == [[0.25, 1.25, 0.25, 0.25], [0.25] * 4]


def test_positions_make_a_causal_mask(backend):
    @lk.fuse
    def causal(scores, pad):
        at = lk.positions(scores.shape[-1])
        return lk.masked_fill(scores * 0.125, (at > at[:, None]) | (pad == 0), -1e4)

    got = run(backend, causal, np.full((3, 3), 8, "f2"), np.array([1, 0, 1]))
    assert got.tolist() == [[1, -1e4, -1e4], [1, -1e4, -1e4], [1, -1e4, 1]]


def test_a_fused_op_may_return_its_input_or_overlap_it(backend):
    (a,) = upload_views(backend, np.arange(4))
    assert backend.address(lk.fuse(lambda x: x)(a)) != backend.address(a)
    lk.fuse(lambda x: x[:, None][..., None] * 2)(a[::-1], out=a[:, None, None])
    assert backend.download(a).tolist() == [6, 4, 2, 0]


OUTSIDE = np.ones(3)
UNTRACEABLE = [
    lambda x: x if x > 0 else -x,
    lambda x: max(x, 0),
    lambda x: np.sin(x),
    lambda x: np.where(x > 0, x, 0),
    lambda x: np.asarray(x),
    lambda x: math.exp(x),
    lambda x: x.sum(),
    lambda x: x // 2,
    lambda x: operator.matmul(x, x),
    lambda x: x[[0]],
    lambda x: x[x > 0],
    lambda x: x & x,
    lambda x: len(x),
    lambda x: x + OUTSIDE,
    lambda x: lk.add(x, 1, out=x),
]


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_what_cannot_be_traced_names_its_line(function):
    with pytest.raises(
        lk.TraceError, match=rf"test_fusion\.py, line {function.__code__.co_firstlineno}: lambda"
    ):
        lk.fuse(function)(np.ones(3))


def test_a_fused_function_returns_traced_values():
    with pytest.raises(lk.TraceError, match="a tuple of them, not list"):
        lk.fuse(lambda x: [x, x])(np.ones(3))


def repeated(step, times, value):
    for _ in range(times):
        value = step(value)
    return value


@pytest.mark.parametrize("step", [operator.neg, operator.methodcaller("astype", "float32")])
def test_a_chain_that_is_too_deep_is_refused_at_its_line(step):
    deep = lk.fuse(lambda x: repeated(step, 2000, x))
    for op, operand in ((deep, np.ones(3)), (deep.unfused, np.ones(3)), (deep, 1.0)):
        with pytest.raises(lk.TraceError, match=r"(?s)at most 256 steps deep.*value = step\(value\)"):
            op(operand)


def test_the_deepest_chain_is_planned():
    assert lk.fuse(lambda x: repeated(operator.neg, 256, x)).explain(np.ones(3)).source


def test_a_scalar_that_is_used_twice_is_computed_once():
    op = lk.fuse(lambda x, scale: x * repeated(lambda s: s + s, 60, scale))
    assert [op(np.ones(1), scale)[0] for scale in (1.0, 3.0)] == [2.0**60, 3 * 2.0**60]


def test_a_wide_op_inside_another_rounds_its_result_under_a_new_axis_too():
    inner = lk.fuse(lambda x: (x * x)[:, None], wide=True)
    assert lk.fuse(lambda x: inner(x).astype("float32"))(np.array([300], "float16")).tolist() == [[math.inf]]


def test_a_one_element_array_stays_strong_as_a_keyword_only_argument():
    result = lk.fuse(lambda x, *, scale: x * scale)(
        np.array([300], "float16"), scale=np.array(300, "float32")
    )
    lk.assert_close(result, np.array([90000], "float32"))
