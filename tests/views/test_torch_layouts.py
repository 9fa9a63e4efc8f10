"""What strides and slices mean for an op from PyTorch."""

import pytest

import labkit as lk

torch = pytest.importorskip("torch")
F = torch.nn.functional


def flattened(x):
    y = x * 2
    y.flatten()[::2] = 0
    return y


def made_contiguous(x):
    y = x * 2
    y.contiguous().mul_(3)
    return y


def padded(x):
    y = F.pad(x.t() * 2, (1, 1))
    y.flatten()[::2] = 0
    return y


def whole_numbers(*shape):
    return torch.randint(1, 9, shape).float()


@pytest.mark.parametrize("function", [flattened, made_contiguous, padded])
def test_a_write_reaches_what_it_does_in_pytorch_at_any_strides(function):
    op = lk.to_torch(lk.from_torch(function, whole_numbers(6, 4)))
    for x in (whole_numbers(6, 4), whole_numbers(4, 6).t()):
        own, eager = (x.detach().requires_grad_() for _ in range(2))
        got, expected = op(own), function(eager)
        assert torch.equal(got, expected)
        assert torch.equal(*torch.autograd.grad(got.sum() + expected.sum(), (own, eager)))


def test_strides_that_change_what_the_reference_computes_are_not_judged():
    op = lk.from_torch(flattened, whole_numbers(6, 4))
    with pytest.raises(ValueError, match="copies at some strides"):
        lk.check(op, flattened, cases=[lk.Case.of(whole_numbers(4, 6).t())], backend="host")
    assert lk.check(op, flattened, dtypes="float32", backend="host")


def test_a_view_that_needs_the_examples_strides_says_so():
    x = whole_numbers(2, 3, 4, 5).to(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="runs a reference on dense tensors"):
        lk.from_torch(lambda x: x.permute(0, 2, 3, 1).view(-1, x.shape[1]), x)


def test_a_slice_counts_its_own_bytes():
    op = lk.from_torch(lambda x: x[:8] * x[:8], whole_numbers(64, 16))
    part, whole = lk.Case("f32[8x16]; f32[4096x16]").layouts
    assert op.contract({}).infer([whole], {}).bytes_read == 8 * 16 * 4
    assert lk.grad(op).contract({}).infer([part, whole], {}).bytes_read == 2 * 8 * 16 * 4


@pytest.mark.parametrize("batch", [1, 2])
def test_one_image_is_channels_last_too(batch):
    def doubled(x):
        y = torch.cat([x, x], 1)
        y.reshape(-1).mul_(2)
        return y

    x = whole_numbers(batch, 4, 6, 8).contiguous(memory_format=torch.channels_last)
    assert torch.equal(lk.to_torch(lk.from_torch(doubled, whole_numbers(2, 4, 6, 8)))(x), doubled(x))


def test_a_function_that_reads_requires_grad_gets_no_derived_backward_pass():
    def fake_quantise(x):
        return x + (x.round() - x).detach() if x.requires_grad else x.round()

    layer = lk.to_torch(lk.from_torch(fake_quantise, torch.randn(4, 8)))
    x = torch.randn(4, 8)
    assert torch.equal(layer(x), x.round())
    with pytest.raises(TypeError, match="requires_grad"):
        layer(x.requires_grad_()).sum().backward()


def test_a_function_whose_results_follow_the_grad_mode_has_no_kernel():
    op = lk.from_torch(lambda x: x * (2 if torch.is_grad_enabled() else 3), torch.randn(4, 8))
    with pytest.raises(TypeError, match="gradients are enabled"):
        lk.to_torch(op)
