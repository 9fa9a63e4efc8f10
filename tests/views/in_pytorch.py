"""The random functions in PyTorch, which has no negative steps."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def _indexed(x, index):
    for axis, item in reversed(list(enumerate(index[:-1]))):
        if isinstance(item, slice) and (item.step or 1) < 0:
            x, item = x.flip(axis), slice(None, None, -item.step)
        x = x[(*[slice(None)] * axis, item)]
    return x


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("concatenate", "stack", "sum", "argmax", "where")},
    max=torch.amax,
    transpose=torch.permute,
    indexed=_indexed,
    s_=np.s_,
)


def function_of(program):
    text = re.sub(r"= (\w+)(\[.*\.\.\.\])$", r"= m.indexed(\1, m.s_\2)", program.text, flags=re.MULTILINE)
    return program._replace(text=text).function(TORCH)


def gradients(program, arrays):
    """Cotangents, and the gradients that they give."""
    inputs, rng = [torch.tensor(x, requires_grad=True) for x in arrays], np.random.default_rng(1)
    results = function_of(program)(*inputs)
    cotangents = [np.array(rng.integers(-3, 4, x.shape), arrays[0].dtype) for x in results]
    found = torch.autograd.grad(results, inputs, list(map(torch.tensor, cotangents)), materialize_grads=True)
    return cotangents, [x.numpy() for x in found]
