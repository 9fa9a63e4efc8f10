"""A kernel may choose among ties, but its indices are distinct, in range and of the right values."""

import numpy as np
import pytest

import labkit as lk

K = 3
CASES = [lk.Case("f32[6x40]", values=values) for values in ("tied", "constant", "signed")]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_argsort(scores):
    return np.argsort(-scores, -1)[:, :K]


def by_row(scores):
    ids = np.zeros_like(scores, "int64", shape=(len(scores), K))
    for row in range(len(scores)):
        ids[row] = np.argsort(scores[row])[::-1][:K]
    return ids


def by_argmax(scores):
    scores, ids = scores.copy(), []
    for _ in range(K):
        ids.append(scores.argmax(-1))
        scores[np.arange(len(scores)), ids[-1]] = -np.inf
    return np.stack(ids, -1)


def last_first(scores):
    return np.argsort(scores, -1, kind="stable")[:, ::-1][:, :K]


def on_ties(change):
    def pick(scores):
        ids = last_first(scores).copy()
        top = np.take_along_axis(scores, ids, -1)
        ids[:, 1] = np.where(top[:, 0] == top[:, 1], change(ids, scores), ids[:, 1])
        return ids

    return pick


WRONG = {
    "repeated": on_ties(lambda ids, scores: ids[:, 0]),
    "negative": on_ties(lambda ids, scores: -7),
    "wrapped": on_ties(lambda ids, scores: ids[:, 1] - scores.shape[1]),
    "past the end": on_ties(lambda ids, scores: scores.shape[1]),
    "the least": on_ties(lambda ids, scores: scores.argmin(-1)),
    "ascending": lambda scores: last_first(scores)[:, ::-1],
}


def routing(pick, score=softmax):
    def route(x):
        ids = pick(score(x))
        return np.take_along_axis(score(x), ids % x.shape[1], -1), ids.astype("int32")

    return route


def declare(reference, **more):
    outputs = f"weights[n, {K}] ids[n, {K}]:int32"
    return lk.declare("route", inputs="x[n, d]", outputs=outputs, reference=reference, **more)


def reference_of(pick, score=softmax):
    def route(x):
        ids = pick(score(x))
        return np.take_along_axis(score(x), ids, -1), ids

    return route


def check(op, impl):
    return lk.check(op, impl, cases=CASES, backend="host")


@pytest.mark.parametrize(
    ("pick", "score"),
    [(by_argsort, softmax), (by_row, softmax), (by_argmax, softmax), (by_argsort, np.positive)],
)
def test_any_right_choice_passes_and_no_wrong_one(pick, score):
    op = declare(reference_of(pick, score))
    verdict = check(op, routing(last_first, score)).require()
    assert (verdict.passed, verdict.unjudged) == (len(CASES), 0)
    assert [name for name, wrong in WRONG.items() if not check(op, routing(wrong, score)).failures] == []


@pytest.mark.parametrize("score", [softmax, np.positive])
def test_indices_may_have_an_offset(score):
    def flat(pick):
        return lambda x: pick(score(x)) + x.shape[1] * np.arange(len(x))[:, None]

    op = lk.declare("flat", inputs="x[n, d]", outputs=f"ids[n, {K}]:int64", reference=flat(by_argsort))
    assert check(op, flat(last_first))
    assert [name for name, wrong in WRONG.items() if not check(op, flat(wrong)).failures] == []


def test_ties_are_free_under_a_number_for_ulp_and_after_argpartition():
    def partitioned(x):
        return np.sort(np.argpartition(-x, K, axis=-1)[:, :K])

    op = declare(reference_of(partitioned, np.positive), ulp=0)
    assert check(op, routing(lambda x: np.sort(last_first(x)), np.positive))
    assert check(op, routing(lambda x: np.sort(WRONG["repeated"](x)), np.positive)).failures


def test_a_mask_may_be_written_at_indices_that_tie():
    def grouped(scores, pick=by_argsort):
        groups = scores.reshape(len(scores), 10, -1).max(-1)
        is_kept = np.zeros_like(groups, bool)
        np.put_along_axis(is_kept, pick(groups), True, -1)
        return pick(np.where(np.repeat(is_kept, scores.shape[1] // 10, -1), scores, -1))

    op = declare(reference_of(grouped))
    assert check(op, routing(lambda scores: grouped(scores, last_first))).failures == []
    assert check(op, routing(lambda scores: WRONG["negative"](scores))).failures


def test_a_stable_sort_of_inputs_keeps_its_order():
    op = declare(reference_of(lambda x: np.argsort(-x, -1, kind="stable")[:, :K], np.positive))
    assert check(op, routing(last_first, np.positive)).failures


def test_what_is_gathered_must_follow_the_kernels_own_indices():
    def pairs(x, pick=by_argsort, gather=by_argsort):
        payload = x + np.arange(x.shape[1], dtype=x.dtype)
        return np.take_along_axis(payload, gather(x), -1), pick(x).astype("int32")

    def reference(x):
        ids = by_argsort(x)
        return np.take_along_axis(x + np.arange(x.shape[1]), ids, -1), ids

    op = declare(reference)
    assert check(op, lambda x: pairs(x, last_first, last_first))
    assert check(op, lambda x: pairs(x, last_first, by_argmax)).failures


def test_an_argmax_of_computed_values_is_in_range_on_a_tie():
    op = lk.declare(
        "pick", inputs="x[n, d]", outputs="at[n]:int64", reference=lambda x: softmax(x).argmax(-1)
    )
    assert check(op, lambda x: last_first(x)[:, 0])
    assert check(op, lambda x: np.where(x.std(-1) < 1e-3, -7, x.argmax(-1))).failures


def test_a_sweep_follows_the_kernels_choices():
    def coarse(x):
        return np.floor(x * 4)

    op = declare(reference_of(by_argsort, coarse))
    impls = {"right": routing(last_first, coarse), "wrong": routing(WRONG["repeated"], coarse)}
    run = lk.sweep(op, impls, shapes="64x40", dtypes="f32", backend="host", rounds=1)
    assert [row["status"] for row in run.rows] == ["ok", "wrong"]


def by_id(weights, ids):
    order = np.argsort(ids, -1)
    return np.take_along_axis(weights, order, -1), np.take_along_axis(ids, order, -1)


@pytest.mark.parametrize("score", [softmax, np.positive])
def test_canonical_frees_the_order_and_nothing_else(score):
    op, right = declare(reference_of(by_argsort, score), canonical=by_id), routing(last_first, score)
    assert check(op, routing(WRONG["ascending"], score)).require().unjudged == 0
    passing = [name for name, wrong in WRONG.items() if not check(op, routing(wrong, score)).failures]
    assert passing == ["ascending"]
    assert check(op, lambda x: (right(x)[0], right(x)[1][:, ::-1])).failures


def test_a_reference_may_sort_its_indices():
    op = declare(reference_of(lambda scores: np.sort(by_argsort(scores))))
    assert check(op, routing(lambda scores: np.sort(last_first(scores))))
    assert check(op, routing(last_first)).failures
    assert check(op, routing(lambda scores: np.sort(WRONG["repeated"](scores)))).failures


def test_canonical_holds_in_a_large_sweep():
    op, rng = (
        lk.declare("copy", inputs="x[n, d]", reference=np.copy, canonical=np.sort),
        np.random.default_rng(0),
    )
    impls = {"right": lambda x: rng.permuted(x, axis=1), "wrong": lambda x: x[:, [0, 0, 2, 3]]}
    run = lk.sweep(op, impls, shapes=[(2**19, 4)], dtypes="f32", backend="host", rounds=1)
    assert [row["status"] for row in run.rows] == ["ok", "wrong"]


@pytest.mark.parametrize("canonical", [3, lambda ids: ids, lambda weights, ids: ids])
def test_a_canonical_that_does_not_fit_is_refused(canonical):
    with pytest.raises(TypeError, match="canonical"):
        check(declare(reference_of(by_argsort), canonical=canonical), routing(last_first))
