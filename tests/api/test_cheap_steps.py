"""The cheaper steps of a kernel from PyTorch: as accurate as they say, and as short."""

from functools import partial

import numpy as np
import pytest

import labkit as lk
from labkit.trace.aten.formulas import shared_divide
from labkit.trace.rough import rough
from tests.fp8_rules import every
from tests.numpy_rules import BF16
from tests.transfer import run

torch = pytest.importorskip("torch")

F = torch.nn.functional
ACTIVATIONS = {
    "exp": lambda x: x.exp(),
    "sigmoid": lambda x: x.sigmoid(),
    "silu": lambda x: F.silu(x),
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
divide = lk.fuse(lambda x, y: shared_divide(x, y))


def next_to_ties(step):
    """With `step` 1, all the significands whose quotient is within 7 / 2y ULP of a tie: x 2^k = y t + d.

    Any other is further off than the last step's error, which is under 3 / 2^24 ULP.
    """
    for twos in range(3):
        odd = np.arange((2**23 >> twos) + 1, 2**24 >> twos, 2 * step, dtype=np.int64)
        odd[-1] = (2**24 >> twos) - 1
        inverse = odd
        for _ in range(4):
            inverse = inverse * (2 - odd * inverse % 2**25) % 2**25
        for k in (24, 25):
            period = 2 ** (k - twos)
            for d in range(-(7 >> twos), 8 >> twos, 2):
                for start in range(2**24 // period * period, 2**25, period):
                    tie = start + -d * inverse % period
                    x = (odd * tie + d) >> (k - twos)
                    yield x.astype("float32"), (odd << twos).astype("float32")


def assert_divides(backend, x, y):
    with np.errstate(all="ignore"):
        got, wanted = run(backend, divide, x, y), x / y
    is_rounded = ~((abs(wanted) < 2.0**-100) & (x != 0) & np.isfinite(y))
    at_the_edge = (abs(wanted) >= np.finfo("float32").max) & np.isfinite(x) & (y != 0)
    lk.assert_close(got[is_rounded & ~at_the_edge], wanted[is_rounded & ~at_the_edge])
    assert lk.ulp_distance(got, wanted).max() <= 2
    assert lk.ulp_distance(got[at_the_edge], wanted[at_the_edge]).max(initial=0) <= 1
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_a_shared_divisor_rounds_right_next_to_ties(backend):
    for x, y in next_to_ties(1 if backend.name == "cuda" else 499):
        assert np.array_equal(run(backend, divide, x, y), x / y)


def test_a_shared_divisor_takes_any_floats(backend):
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 2**19), "uint32").view("float32")
    assert_divides(backend, x, y)
    edges = np.array(
        [0, 2**-149, 2**-127, 2**-126, 0.75, 1 - 2**-24, 1, 3, 2**127, 2**128 - 2**104], "float32"
    )
    edges = np.concatenate([edges, -edges, np.array([np.inf, -np.inf, np.nan], "float32")])
    assert_divides(backend, *(each.ravel() for each in np.meshgrid(edges, edges)))


def to_fp8(x):
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (wide / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.slow
def test_a_quantiser_equals_eager_pytorch_bit_for_bit(backend):
    """Each significand of bfloat16 meets each as the row's greatest, at every exponent that fp8 can tell."""
    values = torch.arange(0x3F80 - 20 * 128, 0x4000, dtype=torch.int16).view(torch.bfloat16)
    rows = torch.minimum(values, values[-128:, None])
    x = torch.cat([rows, rows * -(2.0**100), rows * 2.0**-40, rows * 0])
    x = x.to("cuda" if backend.name == "cuda" else "cpu")
    for got, wanted in zip(lk.to_torch(lk.from_torch(to_fp8, x))(x), to_fp8(x), strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_both_passes_are_within_the_bound_on_every_16_bit_input(backend, name, dtype):
    x = every(dtype)
    op = lk.from_torch(ACTIVATIONS[name], torch.ones(8, dtype=getattr(torch, dtype)))
    lk.check(op, cases=[lk.Case.of(x)], backend=backend.name).require()
    lk.check(lk.grad(op), cases=[lk.Case.of(np.full_like(x, -1.375), x)], backend=backend.name).require()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BF16], ids=str)
def test_a_rough_step_keeps_its_budget_on_any_float32(backend, dtype):
    steps = [lk.exp, lk.sigmoid, lk.silu, lk.gelu, partial(lk.gelu, approximate="tanh")]
    x = np.concatenate([np.linspace(-110, 88, 20_001), np.linspace(-15, 5, 20_001)]).astype("float32")
    op = lk.fuse(lambda x: tuple(rough(step(x), dtype) for step in steps))
    for got, step in zip(op(backend.upload(x)), steps, strict=True):
        wanted = step(x.astype(float))
        assert (abs(backend.download(got) - wanted) <= np.maximum(2.0**-14 * abs(wanted), 2.0**-126)).all()


def divergence(x, y):
    p, q = y.float().log_softmax(-1), x.float().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1), p.exp()


@pytest.mark.slow
def test_the_exp_of_a_log_softmax_is_within_the_bound(backend):
    op = lk.from_torch(divergence, torch.ones(6, 40), torch.ones(6, 40))
    styles = ("plain", "signed", "wide", "constant", "masked", "spike last")
    cases = [lk.Case(f"f32[99x{n}]; f32[99x{n}]", values=style) for n in (2, 700) for style in styles]
    lk.check(op, cases=cases, backend=backend.name).require()


@pytest.mark.slow
def test_swiglu_into_fp8_has_no_slow_path_and_one_sigmoid_an_element():
    x = torch.ones(4096, 128, dtype=torch.bfloat16)
    plan = lk.from_torch(lambda x, y: to_fp8(F.silu(x) * y), x, x).explain(x, x)
    sass, elements = plan.inspect("sm_90").sass, plan.tuning.vector * plan.tuning.unroll
    assert "CALL" not in sass
    assert sass.count("MUFU.EX2") == elements
    assert sass.count("MUFU.RCP") < 1.5 * elements
    assert sass.count("FSEL") < elements
