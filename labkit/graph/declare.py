"""The ways to declare an op: by a C++ expression, by a chain of other ops, or by a reference alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from labkit import dtypes as table
from labkit.backends.launch import Launch
from labkit.dtypes import DType, DTypeLike, DTypesLike
from labkit.errors import unknown_name
from labkit.graph.contract import Contract, Output, Samples
from labkit.graph.formula import Formula
from labkit.graph.op import Op
from labkit.graph.reference_contract import ReferenceContract
from labkit.graph.signature import ARITHMETIC, Signature, parse_inputs
from labkit.graph.traced_contracts import ChainContract, FormulaContract

_Parameter = inspect.Parameter
_GROUPS = {
    "all": table.ALL,
    "real": table.REAL,
    "floats": table.FLOATS,
    "integers": table.INTEGERS,
    "complex": table.COMPLEX,
}

Budget = int | Mapping[Any, int]


def elementwise(
    name: str,
    expression: str,
    *,
    inputs: str | Sequence[str],
    reference: Callable[..., Any],
    out_dtype: DTypeLike | Callable[[DType], DTypeLike] | None = None,
    dtypes: DTypesLike = "real",
    ulp: Budget = 0,
    atol: float = 0,
    promote: Callable[[DType], DTypeLike] | None = None,
    header: str = "",
) -> Op:
    """Declare an op by a C++ expression over its inputs, which arrive in the compute type `T`.

    inputs:    names, each with an optional role: "x mask:mask value:fill".
    reference: the same in NumPy. It receives floats widened, and integers as they are.
    out_dtype: a dtype, a function of the promoted dtype, or "given" for an argument called `dtype`.
    dtypes:    those that it computes in: a list, or "all", "real", "floats", "integers", "complex".
    ulp, atol: the error that `check` allows. `ulp` may be a dict by dtype.
    promote:   a function from the inputs' promoted dtype to the one to compute in.
    header:    C++ that the expression needs.
    """
    _require_reference(name, reference)
    operands = parse_inputs(inputs)
    parameters = [_Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD) for each in operands]
    samples, rule = Samples(fill=-1e4), None
    if isinstance(out_dtype, str) and out_dtype == "given":
        default = None if any(each.role == "like" for each in operands) else _Parameter.empty
        parameters.append(_Parameter("dtype", _Parameter.POSITIONAL_OR_KEYWORD, default=default))
        samples = replace(samples, dtype="dtype")
    elif out_dtype is not None:
        rule = (
            out_dtype
            if callable(out_dtype) and not isinstance(out_dtype, type)
            else table.as_dtype(out_dtype)
        )
    if len(operands) == 2 and all(each.role in ARITHMETIC for each in operands):
        parameters.append(_Parameter("axis", _Parameter.KEYWORD_ONLY, default=None))
        samples = replace(samples, axis="axis")
    formula = Formula(name, expression, operands, _dtypes(dtypes), promote, rule, header)
    signature, outputs = Signature(name, parameters, operands), (_output(None, ulp, atol),)
    op = _op(
        FormulaContract(name, signature, outputs, formula.dtypes, reference, samples, formula, pointwise=True)
    )
    op.__doc__ = f"{name}: `{expression}` for each element."
    return op


def fuse(
    function: Callable[..., Any],
    *,
    wide: bool = False,
    name: str | None = None,
    inputs: str | Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    ulp: Budget = 0,
    atol: float = 0,
    kernel: Callable[..., Launch | None] | None = None,
) -> Op:
    """Make one op, and one pass over memory, of a function made of ops and operators.

    wide:      keep 16-bit float intermediates in float32. Otherwise each step rounds, as it would alone.
    inputs:    which arguments are operands, with their roles. By default, all but the keyword-only ones.
    reference: a NumPy function for `check`, with `ulp` and `atol`. By default, the unfused chain.
    kernel:    given the layouts of `out` and of the inputs (None for a scalar), then the other arguments,
               returns a Launch of a hand-written kernel, or None to leave the call to the engine.
    """
    name = name or getattr(function, "__name__", "<lambda>").replace("<lambda>", "fused")
    parameters = list(inspect.signature(function).parameters.values())
    operands = parse_inputs(inputs or [p.name for p in parameters if p.kind != p.KEYWORD_ONLY])
    signature = Signature(name, parameters, operands)
    outputs, samples = (_output(None, ulp, atol),), _samples(signature)
    op = _op(ChainContract(name, signature, outputs, table.ALL, reference, samples, function, wide), kernel)
    op.__doc__ = function.__doc__
    return op


def declare(
    name: str,
    *,
    inputs: str | Sequence[str],
    reference: Callable[..., Any],
    out_dtype: DTypeLike | None = None,
    dtypes: DTypesLike = "floats",
    ulp: Budget = 0,
    atol: float = 0,
) -> Op:
    """Declare an op that is not elementwise, to check and sweep hand-written impls of it.

    `inputs` may name dimensions: "x[rows, columns] ids[n]:index(rows)". The reference's other arguments
    are the op's parameters, and its result gives the shape.
    """
    _require_reference(name, reference)
    operands = parse_inputs(inputs)
    parameters = [_Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD) for each in operands]
    if inspect.isfunction(reference):
        parameters += list(inspect.signature(reference).parameters.values())[len(operands) :]
    signature, outputs = Signature(name, parameters, operands), (_output(out_dtype, ulp, atol),)
    return _op(ReferenceContract(name, signature, outputs, _dtypes(dtypes), reference, _samples(signature)))


def _op(contract: Contract, kernel: Callable[..., Launch | None] | None = None) -> Op:
    inputs = contract.signature.inputs
    bounds = [*(dim for each in inputs for dim in each.dims or ()), *contract.signature.params]
    for each in inputs:
        if each.domain and contract.has_kernel:
            raise ValueError(f"{contract.name}: only lk.declare takes a domain. Write '{each.name}:index'.")
        if each.domain and each.domain not in bounds:
            raise unknown_name(
                f"dimension or parameter of {contract.name}", each.domain, dict.fromkeys(bounds)
            )
    return Op(contract, kernel)


def _samples(signature: Signature) -> Samples:
    """A user's op may hand `depth` or `dtype` on to a built-in. A default of its own is never replaced."""
    needs_depth = "depth" in signature.params and "depth" not in signature.defaults
    default = signature.defaults.get("dtype")
    takes_dtype = "dtype" in signature.params and (default is None or table.names_a_dtype(default))
    return Samples({"depth": 10} if needs_depth else {}, dtype="dtype" if takes_dtype else "")


def _dtypes(chosen: Any) -> tuple[DType, ...]:
    """A dtype, a group's name, or several of either in a list or a string."""
    if isinstance(chosen, str):
        chosen = chosen.replace(",", " ").split()
    found: set[DType] = set()
    for item in chosen if isinstance(chosen, list | tuple | set) else [chosen]:
        found.update(_GROUPS.get(item) or [table.as_dtype(item)])
    if not found:
        raise ValueError("An op needs at least one dtype.")
    return tuple(dtype for dtype in table.ALL if dtype in found)


def _require_reference(name: str, reference: Any) -> None:
    if not callable(reference):
        raise TypeError(
            f"{name}: reference must be a function of NumPy arrays, not {type(reference).__name__}."
        )


def _output(dtype: DTypeLike | None, ulp: Budget, atol: float) -> Output:
    budgets = list(ulp.values()) if isinstance(ulp, Mapping) else [ulp]
    if any(not isinstance(n, Integral) or n < 0 for n in budgets) or not 0 <= atol < float("inf"):
        raise ValueError(
            f"ulp takes whole numbers and atol a finite one, none negative: got {ulp} and {atol}."
        )
    result = None if dtype is None else table.as_dtype(dtype)
    if isinstance(ulp, Mapping):
        return Output(result, {each: int(n) for key, n in ulp.items() for each in _dtypes(key)}, float(atol))
    return Output(result, int(ulp), float(atol))
