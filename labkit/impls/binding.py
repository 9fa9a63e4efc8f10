"""A callable as an impl of one op: what that op gives it, and what may be said of it there."""

from dataclasses import replace
from functools import partial
from typing import Any

from labkit.api.gradient import Gradient
from labkit.api.op import Op
from labkit.errors import unknown_name
from labkit.frameworks.torch_autograd import BothPasses
from labkit.impls.impl import Impl, as_impl
from labkit.spec.dimensions import LEADING, names_of


def for_op(function: Any, op: Op) -> Impl:
    """As an impl of this op. Raises if what is said of it has no meaning there."""
    impl = as_impl(function)
    _require_known_names(impl, op)
    made = _as_of_origin(impl, op) if op.definition.origin and not impl.is_op else impl
    return _with_wrt(made, op) if made.autograd else made


def _with_wrt(impl: Impl, op: Op) -> Impl:
    if not isinstance(op, Gradient):
        raise TypeError(
            f"With autograd=True, {impl.name} gives gradients, and {op.name} is not a gradient. "
            "Pass lk.grad(op), or use arrays='torch' for the forward pass."
        )
    if not op.wrt or impl.baseline:  # a peer was made for its op
        return impl
    return Impl(partial(impl.function, _wrt=wrt_of(op)), impl.name, *impl.settings)


def _require_known_names(impl: Impl, op: Op) -> None:
    known = [name for name in names_of(x.dims for x in op.definition.signature.inputs) if name != LEADING]
    for name in impl.multiples:
        if name not in known:
            raise unknown_name(f"dimension of {op.name}, in {impl.name}'s multiples:", name, known)
    known += op.definition.signature.params
    for name in impl.sizes:
        if name not in known:
            raise unknown_name(f"dimension or parameter of {op.name}, in {impl.name}'s sizes:", name, known)
    signature = op.definition.signature
    inputs = dict.fromkeys(x.name for x in (*signature.arguments, *signature.inputs))
    for name in impl.overwrites:
        if name not in inputs:
            raise unknown_name(f"input of {op.name}, in {impl.name}'s overwrites:", name, inputs)
        if any(x.mutated and x.name == name for x in op.definition.outputs):
            raise ValueError(f"{op.name} mutates `{name}`, so it is a result, not scratch space.")


def _as_of_origin(impl: Impl, op: Op) -> Impl:
    """For an op that is made of a library's function. It gets those arrays, and a module the weights."""
    origin = op.definition.origin
    assert origin

    def adapted(function: Any) -> Any:
        if isinstance(function, BothPasses):
            return BothPasses(adapted(function.function))
        return adapted(function.function) if isinstance(function, Impl) else origin.as_function(function)

    if impl.baseline:
        return impl
    made = Impl(adapted(impl.function), impl.name, impl.library or origin.library, *impl.settings[1:])
    if made.autograd and isinstance(op, Gradient):  # its forward pass writes what the op's does
        return replace(made, overwrites=(*made.overwrites, *mutated_by(op.primal)))
    return made


def mutated_by(op: Op) -> tuple[str, ...]:
    return tuple(x.name for x in op.definition.outputs if x.mutated)


def wrt_of(op: Gradient) -> tuple[int, ...] | None:
    """As positions among the arguments of the op that is differentiated."""
    return tuple(map(op.primal.definition.signature.names.index, op.wrt)) if op.wrt else None
