"""Graphs with their views taken out, run step by step in NumPy. That needs no compiler, so many are tried."""

import os

import numpy as np
import pytest

import labkit as lk
from labkit.compiler.views.regions import Regions
from labkit.layout import Layout, dense_strides, layout_of
from labkit.trace.footprint import shares_read
from labkit.trace.nodes import Argument, Expanded, Positions, Scalar, stand_ins
from labkit.trace.reduced import Reduced
from labkit.trace.views import held_dtype
from tests.views.programs import LABKIT, random_program

EXAMPLES = int(os.environ.get("LABKIT_TEST_EXAMPLES", 1))


class Interpreter:
    """NumPy refuses any part that reaches outside its array."""

    def __init__(self, arrays):
        self.arrays, self.writes = list(arrays), {}

    def new_array(self, _, layout):
        self.arrays.append(np.full(layout.shape, 99, layout.dtype))
        self.writes[len(self.arrays) - 1] = 0
        return Argument(layout.dtype, layout.shape, len(self.arrays) - 1, layout)

    def part(self, x):
        return np.ndarray(x.shape, x.dtype, self.arrays[x.position], x.offset, x.layout.byte_strides)

    def emit(self, writes):
        self.known = {}
        for value, array in writes:
            assert value.shape == array.shape
            self.part(array)[...] = self.value(value)
            self.writes[array.position] += self.part(array).nbytes

    def value(self, node):
        if id(node) not in self.known:
            self.known[id(node)] = np.broadcast_to(self._value(node), node.shape)
        return self.known[id(node)]

    def _value(self, node):
        if isinstance(node, Argument):
            return self.part(node)
        if isinstance(node, Scalar):
            return node.sample
        if isinstance(node, Positions):
            return sum(map(np.multiply, np.indices(node.shape), node.strides))
        if isinstance(node, Expanded):
            return self.value(node.source).reshape(node.shape)
        if isinstance(node, Reduced):
            return self._reduced(node)
        name, first = node.formula.name, node.operands[0]
        if name == "gather":
            whole, offsets = self.arrays[first.array.position].reshape(-1), self.value(node.operands[1])
            low, high = first.array.layout.reach()
            assert low <= offsets.min() <= offsets.max() < high
            return whole[first.array.offset // whole.itemsize + offsets]
        values = [self.value(x) for x in node.operands]
        if name == "part":
            return values[0].copy()[..., None].view(node.dtype)[..., int(node.formula.expression[-2])]
        if name == "join":
            return np.stack(values, -1).view(node.dtype)[..., 0]
        return np.asarray(node.formula.reference(*values)).astype(held_dtype(node))

    def _reduced(self, node):
        values = np.broadcast_arrays(*map(self.value, node.operands))
        terms = [np.stack(values[i :: node.arity], -1) for i in range(node.arity)]
        axes = (*node.axes, -1)
        if not node.finds_index:
            return node.reducer.reference(terms[0], axes).astype(node.dtype)
        is_best = terms[0] == terms[0].max(axes, keepdims=True)
        return np.where(is_best, terms[1], 2**30).min(axes)


def interpreted(op, arrays):
    layouts = [layout_of(x.dtype, x.shape, x.strides, x.ctypes.data) for x in arrays]
    roots, machine = op.definition.trace(stand_ins(layouts), {}), Interpreter(arrays)
    outs = [machine.new_array(x, Layout(x.dtype, x.shape, dense_strides(x.shape))) for x in roots]
    Regions(machine.new_array, machine.emit).write(list(zip(roots, outs, strict=True)))
    assert all(written >= machine.arrays[position].nbytes for position, written in machine.writes.items())
    return [machine.arrays[out.position] for out in outs]


@pytest.mark.parametrize("group", range(3 * EXAMPLES))
def test_random_functions_equal_numpys(group):
    for seed in range(100 * group, 100 * group + 100):
        program = random_program(seed)
        arrays = program.inputs("float32")
        results = interpreted(lk.fuse(program.function(LABKIT)), arrays)
        for got, expected in zip(results, program.function(np)(*arrays), strict=True):
            np.testing.assert_array_equal(got, expected, f"{program.text}\n{program.shapes}", strict=True)


@pytest.mark.parametrize("group", range(2 * EXAMPLES))
def test_their_gradients_equal_pytorchs(group):
    from tests.views.in_pytorch import gradients

    for seed in range(50 * group, 50 * group + 50):
        program = random_program(seed)
        arrays = program.inputs("float64")
        cotangents, expected = gradients(program, arrays)
        op = lk.grad(lk.fuse(program.function(LABKIT)))._taking([tuple(cotangents)])
        for got, wanted in zip(interpreted(op, [*cotangents, *arrays]), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-12, 1e-9, err_msg=f"{program.text}\n{program.shapes}")


def rolls(x, xp):
    return sum(xp.concatenate([x[:, 3 * i + 1 :], x[:, : 3 * i + 1]], -1) for i in range(24))


def long_chain(x, xp):
    x = x[:, ::-1]
    for _ in range(250):
        x = -x
    return x


@pytest.mark.parametrize("function", [rolls, long_chain])
def test_a_chain_too_large_for_one_kernel_is_cut(function):
    op, x = lk.fuse(lambda x: function(x, lk)), np.arange(800, dtype=np.float32).reshape(8, 100)
    assert "grid" in op.explain(x).summary()
    assert np.array_equal(interpreted(op, [x])[0], function(x, np))


def test_the_shares_needed_are_those_on_which_the_results_depend():
    """Each function that has no argmax and no choice passes on the NaN of any element that it reads."""
    tried = 0
    for seed in range(400):
        program = random_program(seed)
        arrays = program.inputs("float64")
        if "arg" in program.text or "where" in program.text or sum(x.size for x in arrays) > 300:
            continue
        inputs = stand_ins([layout_of(x.dtype, x.shape, x.strides, 0) for x in arrays])
        shares = shares_read(inputs, lk.fuse(program.function(LABKIT)).definition.trace(inputs, {}))
        for position, x in enumerate(arrays):
            reached = 0
            for index in np.ndindex(x.shape):
                spoiled = [each.copy() for each in arrays]
                spoiled[position][index] = np.nan
                reached += any(np.isnan(y).any() for y in program.function(np)(*spoiled))
            assert shares[position] * x.size == pytest.approx(reached), program.text
        tried += 1
    assert tried > 40
