"""`grad`: an op's backward pass, as another op."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from labkit import dtypes
from labkit.api.chain_definition import ROWS, ChainDefinition
from labkit.api.definition import OpDefinition
from labkit.api.op import Op
from labkit.api.traced_definition import FormulaDefinition
from labkit.backends.base import Array
from labkit.errors import unknown_name
from labkit.spec.call import Call, Params
from labkit.spec.contract import AUTO, Contract, Output
from labkit.spec.signature import ABSENT, Operand, Signature, TupleSignature
from labkit.trace.backward import differentiating, gradients, no_derivative, variable
from labkit.trace.formula import keep_wide
from labkit.trace.nodes import Scalar, Traced

PREFIX = "grad."  # of a gradient's name


def grad(op: Op, wrt: str | Sequence[str] | None = None) -> Op:
    """Make an op's backward pass, as another op that you can call, fuse, check and time.

    The new op takes the cotangent (PyTorch's `grad_output`) and then the op's own arguments, as in
    `lk.grad(lk.softmax)(dy, x)`. The cotangent has the result's shape, or is a number. If the op has several
    results, pass a tuple of cotangents, with `None` for a result that is not used.

    It returns one gradient as an array, and several as a tuple. Each has its input's shape and dtype, so the
    gradient of a broadcast input is a sum. Nothing is saved from the forward pass: the backward pass
    recomputes what it needs, with the current values of any outside variables.

    `lk.grad(lk.grad(op))` is the second derivative. In a suite or a table of cases, a built-in's gradient has
    a name such as `grad.softmax`.

    Args:
        op: A built-in, or an op from `lk.from_torch`, `lk.fuse`, `lk.elementwise` or `lk.grad`.
        wrt: The names of the inputs whose gradients you want, as in `"x weight"`. The default is the float
            arrays of each call, but not a module's buffers.

    Raises:
        TypeError: The op or one of its steps has no derivative, as with an op from `lk.declare`. Complex
            numbers are refused too.

    Numerics:
        - The op's own steps round as they do in the forward pass. The backward steps keep 16-bit values in
          float32, and round once. Sums give the same bits on every run.
        - Where a derivative is undefined, labkit follows PyTorch. `abs` has slope 0 at 0, and `round` has
          slope 0. Ties in `maximum` and `max` share the cotangent evenly, as in `torch.amax`. At a limit,
          `clip` passes the cotangent to `x`.
        - A cast passes the cotangent straight through, even where it saturates. The cotangent of an fp8 value
          is rounded to that format, as in PyTorch.
        - No gradient flows through bools or integers.

    Your own derivative:
        An op from `lk.elementwise` needs `derivative=`. A fused op is differentiated through its steps,
        unless you give `lk.fuse` a `derivative=` too. Write it in labkit's ops, as a function of the
        cotangent and the op's arguments. It returns a gradient or `None` for each input: for a product, it is
        `lambda dy, x, y: (dy * y, dy * x)`. labkit sums each gradient over broadcast axes, and casts it.

        A call trusts your derivative. `lk.check` and `lk.sweep` compare it with finite differences of the
        op's reference, and fail every impl if the two disagree.
    """
    if not isinstance(op, Op):
        raise TypeError(f"grad takes an op, not {type(op).__name__}. Make one of a function with lk.fuse.")
    if not (op.definition.origin or op.definition.has_kernel):
        raise TypeError(f"{op.name} has no derivative: it is declared by its reference alone. Use lk.fuse.")
    own = op.definition
    return gradient_of(op, own.usual_wrt if wrt is None else _input_names(own.signature, wrt))


def _input_names(signature: Signature, wrt: Any) -> tuple[str, ...]:
    names = wrt.replace(",", " ").split() if isinstance(wrt, str) else wrt
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"wrt takes names of inputs, as in wrt={signature.input_names[0]!r}, not {wrt!r}.")
    for name in names:
        if name not in signature.input_names:
            raise unknown_name(f"input of {signature.op_name}", name, signature.input_names)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"wrt must name at least one input, and each once: got {wrt!r}.")
    return tuple(names)


class Gradient(Op):
    def __init__(self, primal: Op, wrt: tuple[str, ...] | None, results: int | None = None) -> None:
        """`results`: how many the op has, if a call has shown that."""
        name = ".".join([f"{PREFIX}{primal.name}", *(wrt or ())])
        own = primal.definition
        super().__init__(own.gradient(name, wrt) or by_tracing(primal, name, wrt, results))
        self.primal, self.wrt = primal, wrt
        self._cotangent_count = len(self._signature.inputs) - len(own.signature.inputs)
        inputs = ", ".join(wrt) if wrt else "its float arrays"
        self.__doc__ = f"The gradients of {primal.name} with respect to {inputs}, given the cotangent."

    def __call__(self, *args: Any, out: Array = None, **keywords: object) -> Array:
        return Op.__call__(self._taking(args), *args, out=out, **keywords)

    def _bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return Op._bind(self._taking(args), args, keywords)

    def _ready(self, args: Sequence[Any], out: Array, keywords: Mapping[str, Any]) -> Any:
        return Op._ready(self._taking(args), args, out, keywords)

    def _taking(self, args: Sequence[Any]) -> "Gradient":
        """The results were counted on a small call, which the op may refuse or answer differently."""
        count = len(args[0]) if args and isinstance(args[0], tuple | list) else 1
        is_mine = not args or count == self._cotangent_count
        return self if is_mine else gradient_of(self.primal, self.wrt, count)

    def __reduce__(self) -> tuple[Any, ...]:
        return grad, (self.primal, self.wrt)


# So that a `grad` in a loop does not plan again.
gradient_of = lru_cache(maxsize=1024)(Gradient)


@dataclass(frozen=True, eq=False)
class _Backward:
    """The function that a gradient traces."""

    forward: OpDefinition
    wrt: tuple[str, ...] | None

    def __call__(self, cotangent: Traced | tuple[Traced, ...], /, *args: Any, **keywords: Any) -> Any:
        inputs, params = self.forward.signature.bind(args, keywords)
        named = dict(zip(self.forward.signature.input_names, inputs, strict=True))
        variables = {name: variable(named[name]) for name in self.names(named)}
        cotangents = cotangent if isinstance(cotangent, tuple) else (cotangent,)
        token = differentiating.set(True)
        try:
            roots = self.forward.trace(list((named | variables).values()), params)
        finally:
            differentiating.reset(token)
        self._require_cotangents(cotangents, roots)
        seeds = [(root, x) for root, x in zip(roots, cotangents, strict=True) if not _is_absent(x)]
        token = keep_wide.set(True)  # the op's own steps have been traced, and round as they do in it
        try:
            return tuple(gradients(self.forward.name, seeds, list(variables.values())))
        finally:
            keep_wide.reset(token)

    def _traced_with(self) -> tuple[Any, ...]:
        return (self.forward,)

    def names(self, inputs: Mapping[str, Traced]) -> Sequence[str]:
        floats = [name for name, x in inputs.items() if x.kind == "f" and not isinstance(x, Scalar)]
        for name in self.wrt or ():
            if name not in floats:
                given = "a number" if isinstance(inputs[name], Scalar) else inputs[name].dtype
                raise TypeError(
                    f"{self.forward.name}: only a float array has a gradient, and {name} is {given}."
                )
        if not floats:
            raise TypeError(
                f"{self.forward.name}: only an array of real floats has a gradient, and none is given."
            )
        return self.wrt or floats

    def _require_cotangents(self, cotangents: Sequence[Traced], roots: Sequence[Traced]) -> None:
        name = self.forward.name
        if len(roots) != len(cotangents):
            wanted = f"a tuple of {len(roots)} cotangents" if len(roots) > 1 else "one cotangent"
            raise TypeError(f"The gradient of {name} takes {wanted}, one a result, not {len(cotangents)}.")
        if all(root.kind in "biu" for root in roots):
            raise TypeError(f"{name} has no derivative: it gives {roots[0].dtype}, which is no float.")
        for cotangent, root in zip(cotangents, roots, strict=True):
            if root.kind != "f" or _is_absent(cotangent):
                continue
            if cotangent.kind != "f" and cotangent.dtype is not int:
                raise TypeError(f"{name}: a cotangent must be of real floats, not {cotangent!r}.")
            if cotangent.shape != root.shape and not isinstance(cotangent, Scalar):
                raise ValueError(
                    f"{name}: a cotangent must have its result's shape, {root.shape}, not {cotangent.shape}."
                )


def _is_absent(cotangent: Traced) -> bool:
    """Nothing then flows back from its result, where a 0 would give NaN with an infinite derivative."""
    return isinstance(cotangent, Scalar) and cotangent.dtype is bool and operator.index(cotangent) == ABSENT


@dataclass(frozen=True, eq=False)
class _GradientDefinition(ChainDefinition):
    function: _Backward

    def resolve(self, params: Params) -> Contract:
        primal = self.function.forward.resolve(params)
        cotangents = [x._replace(dims=ROWS) for x in self.signature.inputs[: self.cotangent_count]]
        operands = [*cotangents, *primal.operands]
        infer = partial(self._infer, operands)
        return self._contract(operands, infer, parameters=primal.parameters, by_rows=True, primal=primal)

    @property
    def cotangent_count(self) -> int:
        return len(self.signature.inputs) - len(self.function.forward.signature.inputs)

    def result_count(self) -> int:
        operands = self.function.forward.resolve({}).operands
        return len(self.function.wrt or [x for x in operands if x.role not in ("mask", "index", "fill")])

    def _declared(self, call: Call, resolved: Sequence[Operand], params: Params) -> dict[str, Operand]:
        """A cotangent has the dimensions of an input of its shape, or of that input's rows or columns."""
        declared, count = super()._declared(call, resolved, params), self.cotangent_count
        inputs = [(declared[x.name].dims or (), x.layout.shape) for x in call.operands[count:] if x.layout]
        known = [*inputs, *((dims[:-1], shape[:-1]) for dims, shape in inputs if len(dims) > 1)]
        known += [(dims[-1:], shape[-1:]) for dims, shape in inputs]
        for name, _, layout, *_ in call.operands[:count]:
            matching = (dims for dims, shape in known if layout and shape == layout.shape)
            declared[name] = declared[name]._replace(dims=next(matching, ROWS))
        return declared

    def _refined(
        self,
        call: Call,
        resolved: Sequence[Operand],
        traced: Sequence[Traced],
        roots: Sequence[Traced],
        params: Params,
    ) -> Call:
        call = super()._refined(call, resolved, traced, roots, params)
        inputs = dict(zip(self.signature.input_names, traced, strict=True))
        names = self.function.names(dict(list(inputs.items())[self.cotangent_count :]))
        return call._replace(
            outputs=tuple(x._replace(name=f"d{name}") for x, name in zip(call.outputs, names, strict=True)),
        )


def by_tracing(
    primal: Op, name: str, wrt: tuple[str, ...] | None, results: int | None
) -> _GradientDefinition:
    own = primal.definition
    if isinstance(own, FormulaDefinition) and not own.formula.derivative:
        raise no_derivative(own.name)
    if isinstance(own, ChainDefinition):
        forward = replace(own, by_rows=True, pointwise=False)
    else:
        forward = ChainDefinition(
            own.name,
            own.signature,
            own.outputs,
            own.dtypes,
            None,
            own.parameters,
            primal,
            False,
            by_rows=True,
        )
    signature = with_cotangents(name, own.signature, results or max(1, forward.result_count()))
    function = _Backward(forward, wrt)
    return _GradientDefinition(
        name,
        signature,
        (Output(ulp=AUTO),),
        dtypes.FLOATS_BUT_FP8,
        None,
        own.parameters,
        function,
        wide=False,
        by_rows=True,
    )


def with_cotangents(op_name: str, own: Signature, count: int) -> Signature:
    name = "cotangent"
    while name in own.names:  # as in a gradient's gradient
        name = f"outer_{name}"
    is_positional = any(p.kind == p.POSITIONAL_ONLY for p in own.parameters)
    kind = inspect.Parameter.POSITIONAL_ONLY if is_positional else inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind), *own.parameters]
    inputs = (Operand(name, is_cotangent=True), *own.arguments)
    lengths = {**own.lengths, **({name: count} if count > 1 else {})}
    return (
        TupleSignature(op_name, parameters, inputs, lengths)
        if lengths
        else Signature(op_name, parameters, inputs)
    )
