"""Reverse-mode differentiation of a traced graph. The gradients are more steps of the same graph."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from labkit import dtypes
from labkit.layout import broadcast
from labkit.spec.signature import PROMOTED, Signature
from labkit.trace.builtins import builtin
from labkit.trace.formula import COPY, Applied, Computed, Derivative
from labkit.trace.nodes import Expanded, Moved, Traced, View, as_traced
from labkit.trace.tracing import call_traced
from labkit.trace.views import Concatenated, overwritten, zeros

# Set while an op is traced for its gradient.
differentiating: ContextVar[bool] = ContextVar("differentiating", default=False)


@dataclass(frozen=True, eq=False)
class ChainCall:
    """Of a chain that has a derivative of its own, and so counts as one step."""

    signature: Signature
    derivative: Derivative
    inputs: Sequence[Traced]
    params: Mapping[str, Any]
    roots: Sequence[Traced]

    def results(self) -> tuple[Traced, ...]:
        roots = enumerate(self.roots)
        return tuple(_ChainResult(x.dtype, x.shape, x, tuple(range(x.ndim)), self, i) for i, x in roots)


@dataclass(eq=False, repr=False)
class _ChainResult(Expanded):
    """Adds no axes. It only marks where the value came from."""

    call: ChainCall
    number: int


_Step = Traced | ChainCall


class _Flow(NamedTuple):
    """What comes back to a step: the cotangent of one of its results."""

    result: int
    cotangent: Traced


class DerivativeUse(NamedTuple):
    """What a step's derivative was given, and the gradients that were taken from it, by input position."""

    step: Applied | ChainCall
    cotangents: Sequence[Traced]
    gradients: Mapping[int, Traced | None]


# While a gradient is traced for a check of its derivatives: each use of one.
derivative_uses: ContextVar[list[DerivativeUse] | None] = ContextVar("derivative_uses", default=None)


def variable(x: Traced) -> Traced:
    """The same value as a node of its own, so that an array that is passed twice gets two gradients."""
    return x.expanded(range(x.ndim), x.ndim)


def gradients(name: str, seeds: Sequence[tuple[Traced, Traced]], variables: Sequence[Traced]) -> list[Traced]:
    """Of the sum of each root times its cotangent, which has the root's shape or is a number."""
    order = _depending_on(name, variables, [root for root, _ in seeds])
    flows: dict[int, list[_Flow]] = {id(step): [] for step in (*variables, *order)}
    for root, cotangent in seeds:
        if id(root) in flows:
            flows[id(root)].append(_Flow(0, _fitted(cotangent, root)))
    for step in reversed(order):
        if not flows[id(step)]:
            continue
        if isinstance(step, _ChainResult):
            flows[id(step.call)].append(_Flow(step.number, _total(flows[id(step)], step)))
            continue
        results = step.roots if isinstance(step, ChainCall) else [step]
        cotangents = [_total(flows[id(step)], result, i) for i, result in enumerate(results)]
        taken: dict[int, Traced | None] = {}
        for i, (source, term) in enumerate(zip(_sources(step), _terms(name, step, cotangents), strict=True)):
            if id(source) in flows:
                assert isinstance(source, Traced)
                taken[i] = gradient = None if term is None else _fitted(term, source)
                if gradient is not None:
                    flows[id(source)].append(_Flow(0, gradient))
        if (uses := derivative_uses.get()) is not None and isinstance(step, Applied | ChainCall):
            uses.append(DerivativeUse(step, cotangents, taken))
    return [_total(flows[id(x)], x) for x in variables]


def _sources(step: _Step) -> Sequence[_Step]:
    if isinstance(step, ChainCall):
        return step.inputs
    if isinstance(step, _ChainResult):
        return [step.call]
    if isinstance(step, Moved):
        return [step.source]
    return step.operands if isinstance(step, Computed) else []


def _depending_on(name: str, variables: Sequence[Traced], roots: Sequence[Traced]) -> list[_Step]:
    """The steps between the two, each after its sources. Nothing passes through a bool or an integer."""
    depends, order = dict.fromkeys(map(id, variables), True), []

    def visit(step: _Step) -> bool:
        if id(step) not in depends:
            kind = "f" if isinstance(step, ChainCall) else step.kind
            reached = [visit(source) for source in _sources(step)] if kind in "fc" else []
            depends[id(step)] = any(reached)
            if any(reached) and kind == "c":
                raise TypeError(
                    f"{name}: complex numbers have no gradient in labkit, and a step here is complex."
                )
            if any(reached):
                order.append(step)
        return depends[id(step)]

    for root in roots:
        visit(root)
    return order


def _total(flows: Sequence[_Flow], like: Traced, result: int = 0) -> Traced:
    terms = [flow.cotangent for flow in flows if flow.result == result]
    if not terms:
        return builtin("full_like")(like, 0, like.dtype if like.kind == "f" else dtypes.FLOAT32)
    return sum(terms[1:], terms[0])


def _terms(name: str, step: _Step, cotangents: Sequence[Traced]) -> Sequence[Traced | None]:
    """What the step passes back to each of its sources."""
    cotangent = cotangents[0]
    if isinstance(step, ChainCall):
        args, keywords = step.signature.arrange(step.inputs, {**step.signature.param_defaults, **step.params})
        given = call_traced(
            step.derivative, [tuple(cotangents) if len(cotangents) > 1 else cotangent, *args], keywords
        )
        return _checked(step.signature.op_name, given, step.inputs)
    if isinstance(step, Expanded):
        return [cotangent.with_unit_axes(step.source.shape)]
    if isinstance(step, View):
        return [_scattered(name, cotangent, step)]
    if isinstance(step, Concatenated):
        ends = accumulate((x.shape[step.axis] for x in step.operands), initial=0)
        return [cotangent[(*[slice(None)] * step.axis, slice(*pair))] for pair in pairwise(ends)]
    assert isinstance(step, Applied)
    formula = step.formula
    if formula.derivative is None:
        raise no_derivative(f"{formula.name}, a step of {name},")
    # An integer takes part as the float that it was promoted to.
    operands = [
        x.astype(step.promoted) if spec.role in PROMOTED and x.kind != "f" and not x.is_weak else x
        for x, spec in zip(step.operands, formula.inputs, strict=True)
    ]
    return _checked(formula.name, call_traced(formula.derivative, [cotangent, *operands], {}), step.operands)


def _scattered(name: str, cotangent: Traced, view: View) -> Traced:
    """Each element goes back to where the view took it from, and the rest get 0."""
    pairs = enumerate(zip(view.shape, view.strides, strict=True))
    if repeated := tuple(axis for axis, (size, stride) in pairs if size > 1 and not stride):
        cotangent = builtin("sum")(cotangent, repeated, keepdims=True)
    try:
        return overwritten(zeros(cotangent.dtype, view.source.shape), cotangent, view.strides, view.offset)
    except ValueError as error:
        raise TypeError(f"{name} has no derivative: {error}.") from None


def no_derivative(name: str) -> TypeError:
    return TypeError(
        f"{name} has no derivative. An op of your own gives one with `derivative=`, "
        "in lk.elementwise or lk.fuse."
    )


def _checked(name: str, given: Any, inputs: Sequence[Traced]) -> list[Traced | None]:
    terms = list(given) if isinstance(given, tuple | list) else [given]
    if len(terms) != len(inputs):
        raise TypeError(
            f"The derivative of {name} must return a gradient or None for each of its {len(inputs)} inputs, "
            f"but returns {len(terms)}."
        )
    traced = [None if term is None else as_traced(term) for term in terms]
    for term, x in zip(traced, inputs, strict=True):
        try:
            broadcast(x.shape, () if term is None else term.shape)
        except ValueError:
            raise ValueError(
                f"The derivative of {name} returns {term} for an input of shape {x.shape}."
            ) from None
    return traced


def _fitted(term: Traced, like: Traced) -> Traced:
    """In the shape and dtype of `like`: summed along the axes that it was broadcast to."""
    dtype = dtypes.as_dtype(like.dtype)
    shape = broadcast(term.shape, like.shape)
    if term.is_weak or term.shape != shape:
        term = replace(COPY(term, dtype=dtype if term.is_weak else None), shape=shape)
    if shape != like.shape:
        added = len(shape) - like.ndim
        kept = [axis for axis, size in enumerate(like.shape) if size == shape[added + axis]]
        axes = tuple(axis for axis in range(len(shape)) if axis - added not in kept)
        term = builtin("sum")(term, axes, dtype=dtypes.promote(term.dtype, dtype)).expanded(kept, like.ndim)
    return term if term.dtype == dtype else term.astype(dtype)
