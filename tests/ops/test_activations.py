"""exp, the activations, the waves and round: on every 16-bit input, and in their tails."""

import numpy as np
import pytest

import labkit as lk
from tests.transfer import run

TANH = {"approximate": "tanh"}
GATED = [("silu", {}), ("gelu", {}), ("gelu", TANH)]
OTHERS = [(name, {}) for name in ("exp", "sigmoid", "sin", "cos", "round")]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "params"), GATED + OTHERS, ids=str)
def test_every_16_bit_input(backend, name, params, dtype):
    survey = lk.check_exhaustive(name, dtype=dtype, params=params, backend=backend.name).require()
    assert survey.histogram[0] > 65_400  # the rest lie next to a tie


def exactly(name, params, values):
    mp = pytest.importorskip("mpmath")

    def gate(x):
        if name == "gelu" and not params:
            return mp.ncdf(x)
        u = mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3) if params else x
        return 1 / (1 + mp.exp(-u))

    with mp.workdps(40):
        return np.array([float(mp.nstr(x * gate(x), 30)) for x in map(mp.mpf, values.tolist())])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "params"), GATED, ids=str)
def test_the_negative_tail_keeps_its_digits_until_it_is_zero(backend, name, params, dtype):
    ends = [np.linspace(-end, 3, 150) for end in (11, 15, 22, 39, 110, 755)]
    x, op = np.concatenate(ends).astype(dtype), getattr(lk, name)
    wanted = exactly(name, params, x).astype(dtype)
    assert ((wanted != 0) & (abs(wanted) < np.finfo(dtype).tiny)).any()
    lk.assert_close(run(backend, op, x, **params), wanted, ulp=op.budget(x.dtype))


@pytest.mark.parametrize(("name", "params"), GATED, ids=str)
def test_special_values_are_pytorchs(backend, name, params):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38], "float32")
    wanted = np.array([0, -0.0, np.inf, np.nan, np.nan, 3e38, -0.0], "float32")
    lk.assert_close(run(backend, getattr(lk, name), x, **params), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, TANH], ids=str)
def test_gelu_passes_its_own_check(backend, params):
    texts = ["int32[999]", "int8[999]", "float32[999]", "float64[999]"]
    cases = [lk.Case(text, params, values=values) for text in texts for values in ("special", "signed")]
    assert lk.check(lk.gelu, cases=cases, backend=backend.name).require().passed == len(cases)


@pytest.mark.parametrize("approximate", ["erf", True, None, ["tanh"]])
def test_an_unknown_approximation_is_refused(approximate):
    with pytest.raises(ValueError, match="approximate"):
        lk.gelu(np.ones(3), approximate)


@pytest.mark.slow
def test_a_wide_chain_keeps_the_accuracy_of_float32(backend):
    x = np.linspace(-80, 8, 2000).astype("float16")
    steps = lk.fuse(lambda x: tuple(f(x).astype("float32") for f in (lk.silu, lk.gelu, lk.exp)), wide=True)
    results = map(backend.download, steps(backend.upload(x)))
    for got, op in zip(results, (lk.silu, lk.gelu, lk.exp), strict=True):
        lk.assert_close(got, op.reference(x.astype(float)).astype("float32"), ulp=op.budget(got.dtype))


def test_a_star_import_leaves_pythons_round_alone():
    names = {}
    exec("from labkit import *", names)
    assert "silu" in names
    assert "round" not in names
