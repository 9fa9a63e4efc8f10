"""Checks and sweeps of an op from PyTorch."""

import pytest

import labkit as lk
from labkit.cases.case import Tag
from labkit.checks.check import generate

torch = pytest.importorskip("torch")
F, nn, randn = torch.nn.functional, torch.nn, torch.randn


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused(x, weight, eps=1e-6):
    return rms_norm(x.float(), weight.float(), eps).to(x.dtype)


def truncating(x, weight, eps=1e-6):
    wide = rms_norm(x.float(), weight.float(), eps).contiguous()
    return (wide.view(torch.int32) & -65536).view(torch.float32).to(x.dtype)


def narrow_sum(x, weight, eps=1e-6):
    squares = x.new_zeros(len(x))
    for part in x.split(64, -1):
        squares += part.pow(2).sum(-1)
    return weight * (x.float() * torch.rsqrt(squares.float()[:, None] / x.shape[-1] + eps)).to(x.dtype)


@pytest.fixture(scope="module")
def norm():
    return lk.from_torch(rms_norm, randn(16, 96).bfloat16(), randn(96).bfloat16())


def check(op, impl, *cases, **options):
    chosen = [lk.Case(case, values="signed") for case in cases] or None
    return lk.check(op, impl, cases=chosen, backend="host", **options)


ROWS = "bfloat16[9x8192]; bfloat16[8192]"


def test_the_eager_kernel_and_a_fused_one_both_pass(norm):
    assert check(norm, rms_norm, ROWS)
    assert check(norm, fused, ROWS)
    assert check(norm, narrow_sum, ROWS).failures


def test_the_last_step_rounds_once():
    op = lk.from_torch(fused, randn(4, 8).bfloat16(), randn(8).bfloat16())
    assert check(op, fused, ROWS)
    assert check(op, truncating, ROWS).failures
    assert check(op, rms_norm, ROWS).failures


def test_float64_is_held_to_float64_but_for_the_steps_in_float32(norm):
    case = "float64[9x70]; float64[70]"
    assert check(norm, rms_norm, case)
    op = lk.from_torch(lambda x, w: x.softmax(-1) * w, randn(4, 8), randn(8))
    assert check(op, lambda x, w: x.float().softmax(-1) * w, case).failures


@pytest.mark.slow
def test_a_check_has_the_examples_dtype_and_the_hard_cases(norm, backend):
    verdict = lk.check(norm, fused, backend=backend.name).require()
    assert list(verdict.budgets) == ["bfloat16"]
    assert verdict.right_at_examples

    def at_the_default(x, weight, eps=1e-6):
        return fused(x, weight)

    verdict = lk.check(norm, lk.dense_only(at_the_default), dtypes="float32", backend=backend.name)
    assert {tuple(each.case.params) for each in verdict.failures} == {("eps",)}
    assert verdict.right_at_examples


@pytest.mark.slow
def test_a_fault_at_the_examples_shapes_alone_shows():
    op = lk.from_torch(torch.relu, randn(3, 1500))
    verdict = check(op, lambda x: x.relu() + (x.shape == (3, 1500)))
    assert verdict.right_at_examples is False
    assert len(verdict.failures) == 1


@pytest.mark.slow
def test_a_result_that_is_kept_at_the_examples_shapes_alone_shows():
    kept = []

    def remembering(x):
        if x.shape != (600, 1000):
            return x.relu()
        kept.append(x.relu())
        return kept[0].clone()

    assert check(lk.from_torch(torch.relu, randn(600, 1000)), remembering).right_at_examples is False


@pytest.mark.slow
def test_a_kernel_that_needs_two_sizes_equal_is_told_so():
    op = lk.from_torch(lambda x, y: x[:, None] - y, randn(8), randn(8))
    verdict = check(op, lambda x, y: (x[:, None] - y) + (len(x) != len(y)))
    assert verdict.right_at_examples
    assert any("n differs from m" in hint for hint in verdict.hints)


@pytest.mark.slow
def test_strides_that_the_reference_refuses_are_skipped():
    def flat(x):
        return x.view(-1) * 2

    assert check(lk.from_torch(flat, randn(3, 5)), flat)


def test_a_parameter_keeps_the_value_that_it_was_given():
    op = lk.from_torch(F.gelu, randn(9), params={"approximate": "tanh"})
    cases = [lk.Case("float32[99]", {"approximate": "tanh"}, values="signed")]
    assert lk.check(op, F.gelu, cases=cases, backend="host")
    assert lk.check(op, lambda x, approximate: F.gelu(x), cases=cases, backend="host").failures
    op = lk.from_torch(lambda x, k, scale=1: x.topk(k)[0] * scale, randn(3, 50), 40, params={"scale": [2, 3]})
    rows = lk.sweep(op, peers="torch", backend="host", rounds=1).rows
    assert [(row["params"], row["status"]) for row in rows] == [
        ("k=40 scale=2", "ok"),
        ("k=40 scale=3", "ok"),
    ]


def test_a_parameter_that_would_make_it_write_to_its_input_is_refused():
    with pytest.raises(ValueError, match="inplace"):
        lk.check(lk.from_torch(F.relu, randn(9)), F.relu, cases=[lk.Case("float32[9]", {"inplace": True})])


def test_a_dtype_reaches_the_function_as_pytorchs():
    def cast(x, dtype):
        return x.to(dtype)

    op = lk.from_torch(cast, randn(9), torch.float16)
    rows = lk.sweep(op, cast, peers=[], backend="host", rounds=1).rows
    assert [(row["status"], row["out_dtype"]) for row in rows] == [("ok", "float16")]


def test_a_mutated_input_is_a_result():
    def add_into(residual, x):
        residual += x
        return residual.relu()

    op, case = lk.from_torch(add_into, randn(4, 8), randn(4, 8)), "float32[5x9]; float32[5x9]"
    assert check(op, add_into, case)
    assert check(op, lambda residual, x: (residual + x).relu(), case).failures


def test_ties_may_be_broken_either_way():
    def last_of_equals(x):
        values, indices = x.flip(-1).topk(3)
        return values, x.shape[-1] - 1 - indices

    op, cases = lk.from_torch(lambda x: x.topk(3), randn(4, 9)), [lk.Case("float32[5x67]", values="tied")]
    assert lk.check(op, last_of_equals, cases=cases, backend="host")
    assert lk.check(
        op, lambda x: (x.topk(3)[0], x.topk(3)[1][:, [0, 0, 0]]), cases=cases, backend="host"
    ).failures


def test_padding_may_be_multiplied_or_skipped():
    def skipping(x, w):
        y = F.conv1d(x, w, padding=1)
        y[..., :1] = F.conv1d(x[..., :2], w[..., 1:])
        return y.tanh()

    x, w = randn(2, 3, 9), randn(4, 3, 3)
    w[0, 0, 0] = torch.nan
    op, cases = lk.from_torch(lambda x, w: F.conv1d(x, w, padding=1).tanh(), x, w), [lk.Case.of(x, w)]
    assert not lk.check(op, skipping, cases=cases, backend="host").failures
    assert lk.check(op, lambda x, w: skipping(x, w) + 1, cases=cases, backend="host").failures


def test_what_follows_an_overflow_is_not_judged():
    def reference(x):
        return (x * x - 2 * x * x).tanh()

    x = torch.tensor([1e30, 0.5, 0.25])
    assert reference(x)[0].isnan()
    verdict = lk.check(lk.from_torch(reference, x), reference, cases=[lk.Case.of(x)], backend="host")
    assert (verdict.ok, verdict.unjudged) == (True, 1)


def test_experts_are_chosen_by_the_data():
    def mixture(x, gate, experts):
        weights, chosen = (x @ gate).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for expert in range(len(experts)):
            rows, slots = torch.where(chosen == expert)
            out.index_add_(0, rows, (x[rows] @ experts[expert]) * weights[rows, slots, None])
        return out

    given = randn(9, 8), randn(8, 4), randn(4, 8, 8)
    op, cases = lk.from_torch(mixture, *given), [lk.Case.of(*given)]
    assert lk.check(op, mixture, cases=cases, backend="host")
    assert lk.check(op, lambda x, gate, e: mixture(x, gate, e.flip(0)), cases=cases, backend="host").failures


class Gated(nn.Module):
    def __init__(self, name="up"):
        super().__init__()
        self.name = name
        self.add_module(name, nn.Linear(6, 4))

    def forward(self, x):
        return F.silu(getattr(self, self.name)(x))


class WithoutBias(Gated):
    def forward(self, x):
        return F.silu(x @ self.up.weight.t())


def test_a_module_gets_the_same_weights_by_name():
    op, case = lk.from_torch(Gated(), randn(3, 6)), "float32[5x6]; float32[4x6]; float32[4]"
    assert check(op, Gated(), case)
    assert check(op, lk.dense_only(lk.impl(Gated())), case)
    assert check(op, lambda x, weight, bias: F.silu(F.linear(x, weight, bias)), case)
    assert check(op, WithoutBias(), case).failures
    with pytest.raises(ValueError, match=r"lacks up\.weight, up\.bias.*lacks down\.weight"):
        check(op, Gated("down"), case)
    with pytest.raises(ValueError, match=r"up\.weight is torch\.float32 in Gated and torch\.float16"):
        check(op, Gated().half(), case)
    verdict = check(lk.grad(op), lk.impl(Gated(), autograd=True), f"float32[5x4]; {case}")
    assert verdict
    assert any("forward pass" in note for note in verdict.untried)
    assert check(lk.grad(op), lk.impl(WithoutBias(), autograd=True), f"float32[5x4]; {case}").failures


def test_a_gradient_takes_the_cotangent_and_gives_those_asked_for():
    op = lk.from_torch(lambda x, w: F.conv1d(x, w, stride=2), randn(2, 3, 9), randn(4, 3, 3))

    def dw(dy, x, w):
        return torch.nn.grad.conv1d_weight(x, w.shape, dy, stride=2)

    rows = lk.sweep(lk.grad(op, "w"), dw, peers="torch", backend="host", rounds=1).rows
    assert [(row["impl"], row["status"]) for row in rows] == [("dw", "ok"), ("torch", "ok")]
    assert rows[0]["shape"] == "2x4x4; 2x3x9; 4x3x3"
    assert rows[0]["bytes"] == 4 * (32 + 54 + 36)  # w is not read


def test_a_layers_cases_keep_within_the_budget_backwards_too():
    op = lk.grad(lk.from_torch(lambda x: x * x.sum((1, 2), True), randn(2, 32, 128), inputs="x[n, 32, 128]"))
    cases, _ = generate(op, lk.impl(print), None, None, 0)
    affordable = [x.arrays[0].shape[0] for x in cases if not x.has(Tag.COSTLY)]
    assert 1000 < max(affordable) < 8000


def test_a_norms_statistics_have_no_gradient():
    op = lk.grad(lk.from_torch(nn.BatchNorm1d(3), randn(4, 3)))
    assert [x.name for x in op.definition.outputs] == ["dinput", "dweight", "dbias"]
    case = lk.Case("float32[9x3]; float32[9x3]" + "; float32[3]" * 4)
    assert lk.check(op, lk.impl(nn.BatchNorm1d(3), autograd=True), cases=[case], backend="host")


def test_lengths_are_timed_at_the_size_whose_bytes_count():
    def total(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)

    def mine(x, lengths):
        seen.append(lengths.tolist())
        return total(x, lengths)

    seen, op = [], lk.from_torch(total, randn(16, 90), torch.arange(16) + 3)
    impls = {"mine": mine, "ignores them": lambda x, lengths: x.sum(1)}
    rows = lk.sweep(op, impls, peers=[], backend="host", rounds=1).rows
    assert [row["status"] for row in rows] == ["ok", "wrong"]
    assert seen[-1] == [90] * 16


def test_a_sweep_times_the_examples_as_they_lie():
    op = lk.from_torch(lambda x: x.cumsum(-1), randn(7, 5).half().t())
    rows = lk.sweep(op, {"mine": lambda x: x.cumsum(1)}, peers="torch", backend="host", rounds=1).rows
    assert [(row["impl"], row["peer"], row["status"]) for row in rows] == [
        ("mine", False, "ok"),
        ("torch", True, "ok"),
    ]
    assert {(row["shape"], row["dtype"], row["layout"]) for row in rows} == {("5x7", "float16", "view:0,1,5")}


@pytest.mark.gpu
def test_a_sweep_has_eager_compiled_and_labkits_own(cuda):
    op = lk.from_torch(rms_norm, randn(4096, 4096).bfloat16(), randn(4096).bfloat16())
    for each, impl in ((op, fused), (lk.grad(op), None)):
        rows = {row["impl"]: row["status"] for row in lk.sweep(each, impl).rows}
        assert set(rows.values()) == {"ok"}, rows
        assert rows.keys() >= {"torch", "torch.compile", "labkit"}


@pytest.mark.gpu
def test_a_module_is_compiled_with_the_drawn_weights(cuda):
    rows = lk.sweep(lk.from_torch(Gated(), randn(512, 6)), Gated()).rows
    assert [(row["impl"], row["status"]) for row in rows] == [
        ("Gated", "ok"),
        ("torch", "ok"),
        ("torch.compile", "ok"),
    ]


def test_an_exhaustive_check_names_what_it_takes_instead():
    with pytest.raises(TypeError, match=r"PyTorch.*lk\.astype"):
        lk.check_exhaustive(lk.from_torch(lambda x: x.half(), randn(8).bfloat16()), backend="host")


def test_an_error_is_quoted_with_its_own_sizes_and_is_no_wrong_value():
    def impl(x):
        raise NotImplementedError("no build")

    verdict = lk.check(lk.from_torch(lambda x: F.max_pool1d(x, 3), randn(2, 4, 64)), impl, backend="host")
    refused = [each for each in verdict.outcomes if "max_pool1d" in each.left_out]
    (reason,) = {each.left_out for each in refused}
    assert str(list(refused[0].case.arrays[0].shape)) in reason
    (line,) = (line for line in str(verdict).splitlines() if line.startswith("examples' shapes"))
    assert "raised" in line
    assert "wrong" not in line
