"""The ways to declare an op: by a C++ expression, by a chain of other ops, or by a reference alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from labkit import dtypes as table
from labkit.backends.base import Launch
from labkit.dtypes import DType
from labkit.errors import TraceError
from labkit.graph.formula import Applied, Formula, check_role, keep_wide
from labkit.graph.nodes import Expanded, Traced, name_line
from labkit.graph.op import Op
from labkit.graph.signature import ARITHMETIC, Input, Signature, parse_inputs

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
    out_dtype: Any = None,
    dtypes: Any = "real",
    ulp: Budget = 0,
    atol: float = 0,
    promote: Callable[[DType], Any] | None = None,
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
    if isinstance(out_dtype, str) and out_dtype == "given":
        default = None if any(each.role == "like" for each in operands) else _Parameter.empty
        parameters.append(_Parameter("dtype", _Parameter.POSITIONAL_OR_KEYWORD, default=default))
        out_dtype = None
    elif out_dtype is not None and (isinstance(out_dtype, type) or not callable(out_dtype)):
        out_dtype = table.as_dtype(out_dtype)
    if len(operands) == 2 and all(each.role in ARITHMETIC for each in operands):
        parameters.append(_Parameter("axis", _Parameter.KEYWORD_ONLY, default=None))
    formula = Formula(name, expression, operands, _dtypes(dtypes), promote, out_dtype, header)
    op = Op(
        name,
        Signature(name, parameters, operands),
        formula,
        reference,
        formula.dtypes,
        *_allowance(ulp, atol),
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
    body = _Chain(function, name, operands, tuple(p.name for p in parameters), wide)
    op = Op(name, signature, body, reference, table.ALL, *_allowance(ulp, atol), kernel)
    op.__doc__ = function.__doc__
    return op


def declare(
    name: str,
    *,
    inputs: str | Sequence[str],
    reference: Callable[..., Any],
    out_dtype: Any = None,
    dtypes: Any = "floats",
    ulp: Budget = 0,
    atol: float = 0,
) -> Op:
    """Declare an op that is not elementwise, to check and sweep hand-written impls of it.

    `inputs` may name dimensions: "x[rows, columns] weight[columns]". The reference's other arguments are the
    op's parameters, and its result gives the shape.
    """
    _require_reference(name, reference)
    operands = parse_inputs(inputs)
    parameters = [_Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD) for each in operands]
    if inspect.isfunction(reference):
        parameters += list(inspect.signature(reference).parameters.values())[len(operands) :]
    result = None if out_dtype is None else table.as_dtype(out_dtype)
    signature = Signature(name, parameters, operands)
    return Op(name, signature, None, reference, _dtypes(dtypes), *_allowance(ulp, atol), out_dtype=result)


@dataclass(frozen=True)
class _Chain:
    """The body of a fused op."""

    function: Callable[..., Any]
    name: str
    inputs: tuple[Input, ...]
    argument_names: tuple[str, ...]
    wide: bool

    def __call__(self, *args: Any, **keywords: Any) -> Traced:
        given = dict(zip(self.argument_names, args, strict=False), **keywords)
        for spec in self.inputs:
            check_role(self.name, spec, given[spec.name])
        already_wide = keep_wide.get()
        token = keep_wide.set(self.wide or already_wide)
        try:
            result = self.function(*args, **keywords)
        except (TypeError, AttributeError) as error:
            raise self._blame(error) from error.__cause__
        finally:
            keep_wide.reset(token)
        if not isinstance(result, Traced):
            raise TraceError(f"{self.name} must return one traced value, not {type(result).__name__}.")
        return result if already_wide else _rounded(result)

    def _blame(self, error: Exception) -> Exception:
        """Other libraries refuse a traced value in their own words, which name its class and not the line."""
        stand_ins = ("Argument", "Applied", "Scalar", "Expanded", "Positions")
        if isinstance(error, TraceError) or not any(f"{name}'" in str(error) for name in stand_ins):
            return error
        trace = error.__traceback__
        assert trace is not None
        last = trace = trace.tb_next or trace
        while trace := trace.tb_next:
            last = trace if trace.tb_frame.f_code.co_filename == last.tb_frame.f_code.co_filename else last
        line = name_line(last.tb_frame.f_code.co_filename, last.tb_lineno)
        return TraceError(
            f"Only labkit's ops and operators can be traced, and this is neither ({error}).{line}"
        )


def _rounded(result: Traced) -> Traced:
    if isinstance(result, Expanded):
        return replace(result, source=_rounded(result.source))
    return replace(result, rounds=True) if isinstance(result, Applied) else result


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


def _allowance(ulp: Budget, atol: float) -> tuple[int | dict[DType, int], float]:
    budgets = list(ulp.values()) if isinstance(ulp, Mapping) else [ulp]
    if any(not isinstance(n, Integral) or n < 0 for n in budgets) or not 0 <= atol < float("inf"):
        raise ValueError(
            f"ulp takes whole numbers and atol a finite one, none negative: got {ulp} and {atol}."
        )
    if isinstance(ulp, Mapping):
        return {dtype: int(n) for key, n in ulp.items() for dtype in _dtypes(key)}, float(atol)
    return int(ulp), float(atol)
