"""Functions of tensors and JAX arrays, on trial like any other."""

import functools

import pytest

import labkit as lk

LINE = [lk.Case("float32[300]; float32[300]", values="wide")]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_function_of_tensors_gets_a_guarded_out(backend, torch):
    @lk.impl(arrays="torch", dense=True)
    def add(x, y, *, out):
        assert all(isinstance(each, torch.Tensor) for each in (x, y, out))
        torch.add(x, y, out=out)

    verdict = lk.check(lk.add, add, dtypes="bf16", backend=backend.name).require()
    assert (verdict.impl, verdict.guarded) == ("add", True)
    (row,) = lk.sweep(lk.add, add, shapes=999, backend=backend.name, rounds=1).rows
    assert (row["status"], row["peer"], row["guarded"]) == ("ok", False, True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y, out: out[:-1].copy_((x + y)[:-1]), "never written"),
        (lambda x, y, out: out.copy_(x.add_(y)), "changed its input"),
        (lambda x, y: (x + y).double(), "returned float64"),
        (lambda x, y: x.view(7, -1), "raised RuntimeError"),
    ],
)
def test_a_wrong_function_of_tensors_fails(backend, torch, function, message):
    assert message in str(
        lk.check(lk.add, lk.impl(function, arrays="torch"), cases=LINE, backend=backend.name)
    )


def test_a_result_that_autograd_tracks_is_judged(host, torch):
    tracked = lk.impl(lambda x, y: (x + y) * torch.ones((), requires_grad=True), arrays="torch")
    lk.check(lk.add, tracked, cases=LINE, backend="host").require()


@pytest.mark.parametrize("error", [RuntimeError, MemoryError, NotImplementedError])
@pytest.mark.parametrize(
    "wrap", [lambda f: lk.Peer("torch", f), lk.impl(arrays="torch")], ids=["peer", "impl"]
)
def test_an_exception_is_a_failure(torch, wrap, error):
    def only_one_size(x, y):
        if getattr(x, "shape", None) != (64,):
            raise error("no")
        return x + y

    verdict = lk.check(lk.add, wrap(only_one_size), dtypes="f32", backend="host")
    assert len(verdict.failures) > 60
    assert not verdict


def test_unsupported_leaves_cases_out_and_empty_ones_alone_are_no_pass():
    def up_to(most):
        def add(x, y):
            if x.size > most:
                raise lk.Unsupported("it is too long")
            return x + y

        return lk.check(lk.add, lk.impl(add, dense=True), dtypes="int8", backend="host")

    assert up_to(100).require().left_out["it is too long"] > 20
    assert str(up_to(0)).startswith("NOTHING WAS CHECKED")


def test_unsupported_with_no_reason_is_no_pass():
    def declines(x):
        raise lk.Unsupported

    assert lk.check(lk.abs, declines, dtypes="f32", backend="host").passed == 0


def test_what_is_said_of_an_impl_survives_wrapping(torch):
    @lk.impl(arrays="torch", dense=True, name="mine")
    def scaled(x, y, by=1):
        return x + y.mul(by)

    @functools.wraps(scaled)
    def wrapper(*args, **keywords):
        return scaled(*args, **keywords)

    for each in (
        wrapper,
        functools.partial(scaled, by=1),
        lk.dense_only(scaled),
        lk.impl(functools.partial(wrapper)),
    ):
        verdict = lk.check(lk.add, each, cases=[*LINE, lk.Case("f32[8] strided; f32[8]")], backend="host")
        assert (verdict.impl, verdict.passed, verdict.left_out.total()) == ("mine", 1, 1)


def test_tune_takes_functions_of_tensors(torch):
    def build(alpha):
        return lk.impl(lambda x, y, out: torch.add(x, y, alpha=alpha, out=out), arrays="torch", dense=True)

    assert lk.tune(lk.add, build, grid={"alpha": [2, 1]}, shapes=64, backend="host").best == {"alpha": 1}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_function_of_jax_arrays_is_on_trial_and_jax_is_left_as_it_was(backend, dtype):
    jax = pytest.importorskip("jax")
    right, wrong = (lk.impl(jax.jit(f), arrays="jax") for f in (lambda x, y: x + y, lambda x, y: x - y))
    impls = {"right": right, "wrong": wrong}
    run = lk.sweep(
        lk.add,
        impls,
        shapes="9x8",
        dtypes=dtype,
        layouts="transposed",
        peers="jax",
        backend=backend.name,
        rounds=1,
    )
    assert [row["status"] for row in run.rows] == ["ok", "wrong", "ok"]
    assert jax.numpy.ones(1).dtype == "float32"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"arrays": "pytorch"}, "Did you mean 'torch'"),
        ({"dense": "no"}, "True or False"),
        ({"arrays": "jax"}, "cannot be written"),
    ],
)
def test_a_bad_impl_is_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.impl(lambda x, out: None, **keywords)


@pytest.mark.parametrize("kind", [tuple, list])
def test_one_result_may_come_in_a_tuple_or_a_list(backend, kind):
    arguments = {"cases": [lk.Case("f32[64]; f32[64]")], "backend": backend.name}
    lk.check(lk.add, lambda x, y: kind([x + y]), **arguments).require()
    assert lk.sweep(lk.add, lambda x, y: kind([x + y]), rounds=1, **arguments).ok
    assert lk.check(lk.add, lambda x, y: kind([x - y]), **arguments).failures
    assert lk.check(lk.add, lambda x, y: kind([x + y, x]), **arguments).failures
