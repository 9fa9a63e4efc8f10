"""What `declare` can state, and what it refuses."""

import functools
import pickle

import numpy as np
import pytest

import labkit as lk
from labkit.cases.calls import infer
from labkit.checks.check import generate
from labkit.checks.checker import Checker


def declare(inputs="x[rows, d]", reference=lambda x: x, **more):
    return lk.declare("op", inputs=inputs, reference=reference, **more)


def cases_of(op, impl=np.copy, dtypes="f32", huge=False):
    return generate(op, lk.impl(impl), dtypes, None, 0, huge)[0]


def check(op, impl, case):
    return lk.check(op, impl, cases=[lk.Case(case) if isinstance(case, str) else case], backend="host")


@pytest.mark.parametrize(
    ("dims", "given", "made"),
    [
        ("x[n, 2*d] -> y[n, d]", "3x10", (3, 5)),
        ("x[ n ,d * 2 + 1 ] -> y[d-1, 4]", "3x11", (4, 4)),
        ("x[n d] -> y[d,n]", "3x10", (10, 3)),
        ("x[..., d] -> y[...]", "2x3x10", (2, 3)),
        ("x[…, d] -> y[..., 2*d]", "10", (20,)),
        ("x[n] -> y[]", "10", ()),
    ],
)
def test_dimensions_give_the_outputs_shape(dims, given, made):
    inputs, outputs = dims.split(" -> ")
    assert infer(declare(inputs, outputs=outputs), lk.Case(f"f32[{given}]")).outputs[0].shape == made


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"inputs": f"x[{dim}]"}, "Cannot read the dimension")
            for dim in ("d/2", "n//d", "d//0", "d**2", "d, ...", "f(d)", "0*d", "2d")
        ),
        ({"inputs": "x[d]:flaot32"}, "Did you mean 'float32'"),
        ({"inputs": "x[d]:index(d, skip=1)"}, "ignore=-100"),
        ({"inputs": "x[d]:index:float32"}, "cannot be float32"),
        ({"inputs": "x[d]:f32:f16"}, "one role and one dtype"),
        ({"outputs": "y[row]"}, "Did you mean 'rows'"),
        ({"outputs": "y[d]:mask"}, "not a role"),
        ({"outputs": ""}, "needs an output"),
        ({"mutates": "x"}, "outputs=''"),
        ({"outputs": "", "mutates": "y"}, "Unknown input array 'y'"),
        ({"outputs": "mean[rows]", "ulp": {"maen": 1}}, "Did you mean 'mean'"),
        ({"ulp": "automatic"}, '"auto"'),
        ({"atol": {"f16": -1}}, "none negative"),
        ({"values": {"x": "postive"}}, "Did you mean 'positive'"),
        ({"values": {"y": "finite"}}, "Unknown input array"),
        ({"flops": lambda row, d: row * d}, "Did you mean 'rows'"),
        ({"bytes": 100}, "functions of the dimensions"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare(**arguments)


@pytest.mark.parametrize(
    ("op", "case", "message"),
    [
        (declare("x[n, 2*d]", outputs="y[n, d]"), "f32[3x7]", r"2\*d cannot be 7"),
        (declare("x[n, d] w[d]", np.add, outputs="y[n, d]"), "f32[3x7]; f32[6]", "and d is 7"),
        (declare("x[n] w[n]:f32", np.add), "f16[3]; f16[3]", "w is declared as float32"),
        (declare(reference=lambda x: (x, x)), "f32[3x7]", "returns a tuple"),
        (declare(outputs="y[rows, d] z[rows]"), "f32[3x7]", "must return y, z, but gives an array"),
        (declare(outputs="y[rows]"), "f32[3x7]", r"shape \(3, 7\), but its dimensions make it \(3,\)"),
    ],
)
def test_a_call_or_a_reference_that_does_not_fit_is_named(op, case, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(op, np.copy, case)


def test_each_output_and_dtype_has_its_own_tolerance():
    op = declare(
        "x[n] scale[n]:float32",
        outputs="y[n] stat[]:float32 q[n]:int8",
        ulp={"floats": 1, "y": {"f16": 2}, "stat": "auto"},
        atol={"q": 1},
    )
    for dtype, budget in (("float16", 2), ("bfloat16", 1)):
        outputs = infer(op, lk.Case(f"{dtype}[4]; f32[4]")).outputs
        assert [(x.dtype.name, x.ulp, x.auto, x.atol) for x in outputs] == [
            (dtype, budget, False, 0),
            ("float32", 0, True, 0),
            ("int8", 0, False, 1),
        ]


def added(x, residual):
    residual += x
    return 2 * residual, residual


ADD = declare("x[..., d] residual[..., d]", added, outputs="y[..., d]", mutates="residual", ulp="auto")


def test_a_mutated_input_is_judged_and_the_others_must_stay():
    def forgets(x, residual):
        return 2 * (x + residual)

    def spoils(x, residual):
        x[...] = added(x, residual)[0]
        return x

    def overruns(x, residual):
        np.lib.stride_tricks.as_strided(residual, (16,), (4,))[-1] = 0
        return added(x, residual)[0]

    lk.check(ADD, lambda x, residual: added(x, residual)[0], dtypes="f32", backend="host").require()
    for impl, what in ((forgets, "in residual, "), (spoils, "input `x`"), (overruns, "outside `residual`")):
        assert what in check(ADD, impl, "f32[3x5]; f32[3x5]").failures[0].what


def test_several_outputs_are_each_guarded_and_named():
    def unfinished(x, *, out):
        out[0][...] = -x

    op = declare(reference=lambda x: (-x, x.max(-1)), outputs="y[rows, d] top[rows]:float32")
    verdict = check(op, unfinished, "f16[3x5]")
    assert verdict.failures[0].what.startswith("in top")
    assert "never written" in verdict.hints[0]


def test_an_index_has_both_ends_and_its_ignored_value_but_not_when_it_is_timed():
    seen = []

    def picked(x, at):
        seen.append(set(at.tolist()))
        return np.where(at < 0, 0, x[np.arange(len(x)), np.maximum(at, 0)])

    def reference(x, at):
        return np.where(at < 0, 0, x[np.arange(len(x)), np.maximum(at, 0)])

    op = declare("x[n, c] at[n]:index(c, ignore=-100):int32", reference, outputs="y[n]")
    assert check(op, picked, lk.Case("f32[3x32000]; i32[3]", values="signed"))
    assert seen[0] == {0, 31_999, -100}
    assert lk.sweep(op, picked, shapes="64x100", backend="host", rounds=1).ok
    assert any(-100 in each for each in seen[2:])
    assert -100 not in seen[-1]


def test_constraints_hold_in_every_case_and_the_verdict_says_so():
    def impl(x, variance, p):
        assert np.isfinite(x).all()
        assert (variance > 0).all()
        assert not p.size or np.allclose(p.sum(-1), 1)
        return x.copy()

    def probabilities(rng, shape):
        weights = rng.random(shape)
        return weights / weights.sum(-1, keepdims=True)

    constraints = {"x": "finite", "variance": "positive", "p": probabilities}
    op = declare("x[n] variance[n] p[n]", lambda x, variance, p: x, values=constraints)
    assert "`variance` had no zero" in str(lk.check(op, impl, dtypes="f32", backend="host").require())
    assert lk.sweep(op, impl, shapes=999, backend="host", rounds=1).ok


def test_the_sizes_that_the_manual_promises():
    shapes = {tuple(x.shape for x in case.arrays) for case in cases_of(declare("a[m, k] b[k, n]", np.matmul))}
    sizes = [(a[0], a[1], b[1]) for a, b in shapes]
    for dim in range(3):
        assert {0, 33, 4097, 65_539, 131_075} <= {each[dim] for each in sizes}
    assert any(128 < min(each) < 256 for each in sizes)
    assert (3, 50_257, 3) in sizes
    huge = [case for case in cases_of(declare(), huge=True) if case.name == "huge"]
    assert [case.arrays[0].nbytes // 4 >> 31 for case in huge] == [1, 2]


def test_cases_are_made_to_fit_multiples_and_a_sweep_leaves_the_rest_out():
    op, impl = declare(), functools.partial(lk.impl(np.copy, multiples={"d": 8}))
    lengths = {case.arrays[0].shape[1] for case in cases_of(op, pickle.loads(pickle.dumps(impl)))}
    assert {length % 8 for length in lengths} == {0}
    assert {8, 16, 4104, 131_080} <= lengths
    run = lk.sweep(op, impl, shapes="4x8, 4x9", backend="host", rounds=1)
    assert [row["status"] for row in run.rows] == ["ok", "unsupported"]
    with pytest.raises(ValueError, match="Did you mean 'rows'"):
        lk.check(op, lk.impl(np.copy, multiples={"row": 8}))


@pytest.mark.parametrize("outputs", [None, "y[rows, d]"])
def test_in_place_is_tried_and_replays(outputs):
    def flip(x, *, out):
        half = x.shape[1] // 2
        out[:, :half] = x[:, ::-1][:, :half]
        out[:, half:] = x[:, ::-1][:, half:]

    op = declare(reference=lambda x: x[:, ::-1], outputs=outputs)
    verdict = lk.check(op, lk.impl(flip, in_place=True), dtypes="f32", backend="host")
    assert {failure.case.out for failure in verdict.failures} == {"in:x"}
    assert "read after it was written" in verdict.hints[-1]
    assert not eval(verdict.replay)


def test_in_place_is_refused_where_it_cannot_be_tried():
    with pytest.raises(TypeError, match="takes no `out`"):
        lk.impl(lambda x: x, in_place=True)
    with pytest.raises(ValueError, match="cannot be tried"):
        lk.check(declare(reference=lambda x: x.sum(1)), lk.impl(lambda x, out: None, in_place=True))


def test_nothing_is_skipped_in_silence():
    def nearest(x):
        return np.abs(x[:, None] - x).max(1)

    op = declare("x[n]", nearest)
    cases = [case for case in cases_of(op) if case.arrays[0].shape[0] in (0, 3, 65_539)]
    outcomes = Checker(op, lk.impl(nearest), lk.get_backend("host"), ()).run_all(cases)
    reasons = {each.case.arrays[0].shape[0]: each.left_out for each in outcomes}
    assert "zero-size array" in reasons[0]
    assert (reasons[3], reasons[65_539]) == ("", "they are too large for the reference")


def test_rows_that_are_shorter_than_k_are_skipped_in_a_top_k():
    def top(x, k=2):
        return np.sort(x, -1)[:, -k:]

    op = declare(reference=top, outputs="top[rows, k]")
    verdict = lk.check(op, top, dtypes="f32", backend="host").require()
    assert any("shorter than a parameter" in reason for reason in verdict.left_out)


def test_a_huge_product_has_a_huge_result_too():
    op = declare("a[m, k] b[k, n]", np.matmul, outputs="c[m, n]")
    assert max(infer(op, case).elements for case in cases_of(op, huge=True)) > 2**32


def test_work_is_counted_as_declared():
    op = declare("x[..., d]", flops=lambda d: 5 * d, bytes=lambda d, itemsize: d * itemsize)
    run = lk.sweep(
        op, {"a": np.copy, "b": np.array}, shapes="4x8x100", dtypes="f16", backend="host", rounds=2
    )
    row = run.rows[0]
    assert (row["bytes"], row["tflops"]) == (6400, pytest.approx(16_000 / row["time_us"] / 1e6))
    assert "b, TFLOP/s" in lk.compare(run, "a", "b").to_markdown()
    assert "TFLOP/s" in run._repr_html_()
