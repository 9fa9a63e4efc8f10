"""`check`: an impl against its op's reference, on cases made to break it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from labkit import dtypes as table
from labkit import limits
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.cases.calls import REFUSALS, as_op, make_case, operands_of, param_grid, trace
from labkit.cases.case import Case, with_data
from labkit.cases.edge_cases import EdgeCases
from labkit.cases.spelling import parse_dtypes
from labkit.checks.checker import Checker, is_large
from labkit.checks.impl import Impl, fitted, name_of, spelling_of, takes_out
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome
from labkit.checks.sanitizer import first_finding
from labkit.checks.verdict import Verdict, announce
from labkit.dtypes import DType
from labkit.errors import BackendError
from labkit.graph.formula import Formula
from labkit.graph.op import Op
from labkit.graph.signature import Input


def check(
    op: Op | str,
    impl: Impl | None = None,
    *,
    dtypes: Any = None,
    params: Mapping[str, Any] | None = None,
    cases: Iterable[Case] | None = None,
    backend: str | None = None,
    seed: int = 0,
    huge: bool = False,
    sanitize: bool = False,
) -> Verdict:
    """Check `impl`, any callable with the op's arguments, or else labkit's own kernel.

    dtypes:   those to check; all that the op takes by default. Two or more are also mixed.
    params:   the op's other arguments. A list gives several values.
    cases:    run these instead of the generated ones.
    huge:     add cases past 2^31 and 2^32 elements. Needs a GPU.
    sanitize: run again under compute-sanitizer, with the memory pool off. Needs a GPU.
    """
    op = as_op(op)
    subject = subject_of(op, impl)
    where = get_backend(backend or ("cuda" if huge or sanitize else None))
    if where.name != "cuda" and (huge or sanitize):
        raise BackendError("huge=True and sanitize=True need the cuda back end.")
    if cases is None:
        grid = param_grid(op, params)
        chosen = [case for each in grid for case in _generate(op, dtypes, each, seed, huge)]
    elif dtypes or params or huge:
        raise TypeError(
            "Each of `cases` has its own dtypes, params and size. Leave out dtypes, params and huge."
        )
    else:
        chosen = _as_cases(cases)
        grid = [dict(case.params) for case in chosen]
    asked = {name for each in grid for name in each}
    chosen = [fitted(op, subject, case) for case in chosen]
    outcomes = Checker(op, subject, where, asked, strict=cases is not None).run_all(chosen)
    sanitized = [each.case for each in outcomes if sanitize and each.passed and not is_large(each.case)]
    if finding := first_finding(op, subject, sanitized):
        outcomes, sanitized = [finding if each.case is finding.case else each for each in outcomes], []
    return announce(Verdict(**verdict_fields(op, impl, where, outcomes), sanitized=len(sanitized)))


def subject_of(op: Op, impl: Impl | None) -> Impl:
    """What is to be called."""
    if impl is None and op.body is None:
        raise TypeError(f"{op.name} is declared by its reference alone. Give check an impl of it.")
    if impl is not None and not callable(impl):
        raise TypeError(f"An impl is a callable with the op's arguments, not {type(impl).__name__}.")
    return op if impl is None else impl


def verdict_fields(
    op: Op, impl: Impl | None, backend: Backend, outcomes: Sequence[Outcome]
) -> dict[str, Any]:
    return {
        "op": op.name,
        "impl": "labkit" if impl is None else name_of(impl),
        "backend": backend.name,
        "device": backend.describe()["device"],
        "outcomes": outcomes,
        "guarded": takes_out(subject_of(op, impl)),
        "atol": op.atol,
        "call": spelling_of(op, "op") + ("" if impl is None else f", {spelling_of(impl, 'impl')}"),
    }


def _as_cases(cases: Any) -> list[Case]:
    chosen = [cases] if isinstance(cases, Case) else list(cases)
    if not all(isinstance(case, Case) for case in chosen):
        raise TypeError("`cases` is a list of lk.Case, such as [lk.Case('float16[8x64]; float16[64]')].")
    return chosen


def _generate(op: Op, dtypes: Any, params: Mapping[str, Any], seed: int, huge: bool) -> list[Case]:
    inputs = operands_of(op, params)
    edge_cases = EdgeCases(op, inputs, params, seed)
    if dtypes is None or (isinstance(dtypes, str) and dtypes == "all"):
        entries = _every_dtype(op, inputs, params)
    else:
        entries = parse_dtypes(dtypes)
    for entry in entries:
        if refusal := _refusal(op, inputs, params, entry):
            raise refusal
    cases = [case for entry in entries for case in edge_cases.cases(entry)]
    cases += edge_cases.mixed([entry[0] for entry in entries if len(entry) == 1])
    if huge and op.body:
        cases += [case for entry in entries for case in edge_cases.huge(entry)]
    distinct: dict[str, Case] = {}
    for case in cases:
        distinct.setdefault(case.key, case)
    return list(distinct.values())


def _every_dtype(op: Op, inputs: Sequence[Input], params: Mapping[str, Any]) -> list[tuple[DType, ...]]:
    """Those that the op takes. If it takes none, float32, so that its own error says why."""
    candidates = table.INTEGERS if all(x.role == "index" for x in inputs) else table.ALL
    taken = [dtype for dtype in candidates if not _refusal(op, inputs, params, [dtype])]
    return [(dtype,) for dtype in taken or [table.FLOAT32]]


def _refusal(
    op: Op, inputs: Sequence[Input], params: Mapping[str, Any], chosen: Sequence[DType]
) -> Exception | None:
    """The op's error for these dtypes, if it does not take them."""
    if op.body is None:
        known = table.names(op.dtypes)
        return (
            None
            if chosen[0] in op.dtypes
            else TypeError(f"{op.name} does not take {chosen[0]}, only {known}.")
        )
    if isinstance(op.body, Formula) and params.get("axis") in range(limits.RANK):
        params = {**params, "axis": 0}  # the only one that fits operands of equal rank
    errors = []
    for rank in (1,) if isinstance(op.body, Formula) else (2, 1, 3, 4, 5, 6):  # a chain may count on a rank
        try:
            case = make_case(op, inputs, [(3,) * rank], chosen, "dense", params)
            trace(op, case)
            if isinstance(op.body, Formula) and params.keys() & op.signature.input_names:  # they must fit
                ones = [np.ones(x.shape, x.dtype) for x in case.arrays]
                Oracle(op, case).expected(with_data(case, ones), get_backend("host"))
            return None
        except REFUSALS as error:
            errors.append(error)
    return errors[0]
