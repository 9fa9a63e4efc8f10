"""References as the authors of serving and training libraries write them."""

import pytest

import labkit as lk

torch = pytest.importorskip("torch")
nn, randn = torch.nn, torch.randn


def check(op, impl, *operands):
    return lk.check(op, impl, cases=[lk.Case.of(*operands)], backend="host")


def with_zero_point(x):
    scale = (x.amax(-1, True) - x.amin(-1, True)) / 15
    return (x / scale).round_().add_((-x.amin(-1, True) / scale).round()).clamp_(0, 15).to(torch.uint8)


def packed(x):
    q = ((x * 3).round().clamp(-8, 7) + 8).to(torch.uint8)
    return q[:, ::2] | (q[:, 1::2] << 4)


@pytest.mark.parametrize("quantise", [with_zero_point, packed])
def test_a_quantiser_is_held_to_its_integers(quantise):
    x = randn(8, 64)
    op = lk.from_torch(quantise, x)
    assert check(op, quantise, x).passed == 1
    assert check(op, lambda x: quantise(x) ^ 1, x).failures


def test_a_count_is_drawn_from_1_to_the_whole_row():
    def kth(x, k):
        return x.sort(descending=True)[0].gather(1, k[:, None] - 1)

    op, cases = (
        lk.from_torch(kth, randn(3, 100), torch.tensor([2, 9, 4])),
        [lk.Case("float32[9x300]; int64[9]", values="signed")],
    )
    assert lk.check(op, kth, cases=cases, backend="host").passed == 1
    assert lk.check(op, lambda x, k: kth(x, k.clamp(max=299)), cases=cases, backend="host").failures


def test_an_index_whose_end_has_no_formula_is_not_held_to_a_small_call():
    with pytest.raises(ValueError, match=r"start.*inputs"):
        lk.from_torch(lambda x, start: x[start * 3 + 2], randn(100), torch.tensor([5, 9]))


def test_unique_slots_limit_no_size():
    def write(cache, slots, rows):
        cache[slots] = rows

    op = lk.from_torch(write, randn(20, 8), torch.tensor([5, 2, 11]), randn(3, 8))
    assert "unique=True" in str(op)
    assert not op.definition.limits


def test_a_case_without_params_gives_the_impl_those_of_the_examples():
    def scale(x, by=2.0):
        return x * by

    op = lk.from_torch(scale, randn(4, 8), 3.0)
    assert check(op, scale, randn(4, 8)).passed == 1
    run = lk.sweep(op, scale, cases=[lk.Case("float32[4x8]")], peers=[], backend="host")
    assert [row["status"] for row in run.rows] == ["ok"]


def test_a_result_that_is_none_is_left_out():
    def norm(x, residual=None):
        return x.softmax(-1), residual

    op = lk.from_torch(norm, randn(4, 8))
    assert check(op, norm, randn(4, 8)).passed == 1
    assert check(op, lambda x, residual=None: (x * 1, None), randn(4, 8)).failures
    assert [row["status"] for row in lk.sweep(op, norm, peers=[], backend="host").rows] == ["ok"]


def test_a_view_in_inference_mode():
    softmax = torch.inference_mode()(lambda x: x.unsqueeze(0).softmax(-1))
    assert check(lk.from_torch(softmax, randn(4, 8)), softmax, randn(4, 8)).passed == 1


def test_the_bits_of_a_narrow_input_can_be_read():
    def exponents(x):
        return x.abs().amax(-1).float().view(torch.int32) >> 23

    x = randn(4, 32).bfloat16()
    assert check(lk.from_torch(exponents, x), exponents, x).passed == 1


def test_writes_that_cannot_be_followed_are_named():
    def step(p, g):
        p.data = p - g
        return p * 2

    with pytest.raises(lk.TraceError, match="data"):
        lk.from_torch(step, randn(8), randn(8))
    with pytest.raises(lk.TraceError, match="_foreach_add_"):
        lk.from_torch(lambda p, g: torch._foreach_add_([p], [g]) and None, randn(8), randn(8))


def test_a_router_with_a_near_tie_has_a_gradient():
    def route(x):
        return x.gather(1, (x * 1.1).topk(2)[1])

    x, dy = torch.tensor([[5, 1, 1 + 2**-7, 0], [0, 1, 2, 3]]).bfloat16(), randn(2, 2).bfloat16()
    op = lk.grad(lk.from_torch(route, x))
    assert check(op, lk.impl(route, autograd=True), dy, x).passed == 1
    assert check(op, lk.impl(lambda x: 2 * route(x), autograd=True), dy, x).failures


def test_an_encoder_layer_has_a_gradient_and_the_cost_of_its_scores():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), randn(2, 5, 8)
    op = lk.from_torch(layer, x)
    assert op.contract({}).cost.largest_step({"n": 1, "m": 4096}) >= 4096**2
    weights = [each.detach() for each in layer.parameters()]
    assert check(lk.grad(op), lk.impl(layer, autograd=True), randn(2, 5, 8), x, *weights).passed == 1


def test_a_length_that_picks_the_last_token_is_never_0():
    op = lk.from_torch(lambda x, n: x[torch.arange(len(x)), n - 1], randn(3, 9), torch.tensor([2, 9, 4]))
    assert "n positive" in str(op)


@pytest.mark.slow
def test_a_compiled_step_runs_as_written_and_still_compiles_afterwards():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def gate(x):
        return x * x.sigmoid()

    op = lk.from_torch(lambda x: gate(x) + 1, randn(4, 8))
    assert check(op, lambda x: x * x.sigmoid() + 1, randn(4, 8)).passed == 1
    assert not graphs
    gate(randn(4, 8))
    assert len(graphs) == 1


def test_an_index_into_integers_may_be_0():
    assert "positive" not in str(
        lk.from_torch(lambda table, i: table[i], torch.arange(9), torch.tensor([2, 4]))
    )
