"""`check`: an impl against its op's reference, on cases made to break it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod
from typing import Any

from labkit import dtypes as table
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.cases.battery import Battery
from labkit.cases.calls import REFUSALS, as_op, make_case, operands_of, param_grid
from labkit.cases.case import Case
from labkit.cases.layouts import place
from labkit.cases.spelling import parse_dtypes
from labkit.checks.arena import GUARD_BYTES
from labkit.checks.impl import Impl, name_of, reason_to_leave_out, takes_out
from labkit.checks.large import LargeTrial
from labkit.checks.oracle import Oracle
from labkit.checks.sanitizer import sanitized
from labkit.checks.trial import Failure, Outcome, Trial
from labkit.checks.verdict import Verdict, announce, group_of
from labkit.errors import BackendError, LaunchError
from labkit.ops.formula import Formula
from labkit.ops.op import Op, is_builtin

_MOST_ON_HOST = 1 << 23  # elements in a buffer, or in the result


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
    if impl is None and op.body is None:
        raise TypeError(f"{op.name} is declared by its reference alone. Give check an impl of it.")
    if impl is not None and not callable(impl):
        raise TypeError(f"An impl is a callable with the op's arguments, not {type(impl).__name__}.")
    where = get_backend(backend or ("cuda" if huge or sanitize else None))
    if where.name != "cuda" and (huge or sanitize):
        raise BackendError("huge=True and sanitize=True need the cuda back end.")
    grid = param_grid(op, params)
    if cases is None:
        chosen = [case for each in grid for case in _generate(op, dtypes, each, seed, huge)]
    else:
        chosen = list(cases)
    subject = op if impl is None else impl
    asked = {name for each in (grid if cases is None else [case.params for case in chosen]) for name in each}
    outcomes = run_cases(op, subject, chosen, where, asked, strict=cases is not None)
    if sanitize:
        passed = [each.case for each in outcomes if not (each.failure or each.left_out or _is_large(each.case))]
        outcomes += sanitized(op, subject, passed)
    return announce(Verdict(**verdict_fields(op, impl, where, outcomes)))


def verdict_fields(op: Op, impl: Impl | None, backend: Backend, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    names = [f"lk.{op.name}" if is_builtin(op) else op.name, *([] if impl is None else [name_of(impl)])]
    budgets: dict[str, int] = {}
    for outcome in outcomes:
        group = group_of(outcome.case)
        budgets[group] = max(budgets.get(group, 0), outcome.budget)
    return {
        "op": op.name,
        "impl": "labkit" if impl is None else name_of(impl),
        "backend": backend.name,
        "device": backend.describe()["device"],
        "outcomes": outcomes,
        "guarded": takes_out(op if impl is None else impl),
        "budgets": budgets,
        "atol": op.atol,
        "call": ", ".join(name if name.replace(".", "_").isidentifier() and name != "labkit" else "impl" for name in names),
    }


def _generate(op: Op, dtypes: Any, params: Mapping[str, Any], seed: int, huge: bool) -> list[Case]:
    inputs = operands_of(op, params)
    battery = Battery(op, inputs, params, seed)
    everything = dtypes is None or (isinstance(dtypes, str) and dtypes == "all")
    entries = [(dtype,) for dtype in (table.ALL if op.body else op.dtypes)] if everything else parse_dtypes(dtypes)
    if everything and all(x.role == "index" for x in inputs):
        entries = [(dtype,) for dtype in table.INTEGERS]
    taken = []
    for entry in entries:
        try:
            if op.body:
                Oracle(op, make_case(op, inputs, [(3,) if isinstance(op.body, Formula) else (3, 3)], entry, "dense", params))
            elif entry[0] not in op.dtypes:
                raise TypeError(f"{op.name} does not take {entry[0]}, only {table.names(op.dtypes)}.")
            taken.append(entry)
        except REFUSALS:
            if not everything or (entry is entries[-1] and not taken):
                raise
    cases = [case for entry in taken for case in battery.cases(entry)]
    cases += battery.mixed([entry[0] for entry in taken if len(entry) == 1])
    cases += [case for entry in taken for case in battery.huge(entry)] if huge and op.body else []
    return list({case.key: case for case in reversed(cases)}.values())[::-1]


def run_cases(
    op: Op, impl: Impl, cases: Sequence[Case], backend: Backend, asked: Any, strict: bool = False, guard: int = GUARD_BYTES
) -> list[Outcome]:
    """A generated case that the op itself refuses is dropped; with `strict`, its error is raised."""
    lost = ""

    def run(case: Case) -> Outcome | None:
        nonlocal lost
        if reason := lost or reason_to_leave_out(op, impl, case, asked):
            return Outcome(case, left_out=reason) if _oracle(op, case, strict) else None
        try:
            return _run_case(op, impl, case, backend, strict, guard)
        except MemoryError:
            return Outcome(case, left_out="they do not fit in memory")
        except LaunchError as error:
            lost = "a fault had cost the CUDA context"
            return Outcome(case, Failure(case, str(error)))

    # Compiling is most of a first check, and labkit's own ops are safe to call from several threads.
    workers = min(8, os.cpu_count() or 1) if isinstance(impl, Op) and guard else 1
    small = [case for case in cases if case.name != "huge"]
    with ThreadPoolExecutor(workers, initializer=backend.thread_initializer()) as pool:
        outcomes = list((pool.map if workers > 1 else map)(run, small))
    outcomes += [run(case) for case in cases if case.name == "huge"]
    return [outcome for outcome in outcomes if outcome]


def _oracle(op: Op, case: Case, strict: bool) -> Oracle | None:
    try:
        return Oracle(op, case)
    except REFUSALS:
        if strict:
            raise
        return None


def _is_large(case: Case) -> bool:
    depth = int(case.params.get("depth", 1))
    return any(max(place(x.shape, x.layout).length, prod(x.shape) * depth) > _MOST_ON_HOST for x in case.arrays)


def _run_case(op: Op, impl: Impl, case: Case, backend: Backend, strict: bool, guard: int) -> Outcome | None:
    if not (oracle := _oracle(op, case, strict)):
        return None
    if _is_large(case):
        backend.release()
    trial = (LargeTrial if _is_large(case) else Trial)(oracle, backend, guard)
    try:
        trial.load()
    except (ValueError, OverflowError):
        # A scalar that does not fit, or a reduction over nothing. Any other error is the reference's own bug.
        has_scalar = len(case.arrays) < len(case.operands) or op.reference is None
        if strict or not (has_scalar or any(0 in x.shape for x in case.arrays)):
            raise
        return None
    return replace(trial.run(impl), budget=oracle.budget)
