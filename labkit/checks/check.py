"""`check`: an impl against its op's reference, on cases made to break it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from labkit import dtypes as table, limits
from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.cases.builder import Needs
from labkit.cases.calls import as_op, param_grid, with_example_params
from labkit.cases.case import Case, Tag
from labkit.cases.drawing import untried
from labkit.cases.generator import generate_cases
from labkit.cases.maker import CaseMaker
from labkit.cases.spelling import parse_dtypes
from labkit.checks.checker import Checker, is_large
from labkit.checks.grade import Tried, find_grade
from labkit.checks.naming import Names
from labkit.checks.outcome import Outcome, by_size
from labkit.checks.sanitizer import first_finding
from labkit.checks.slopes import judge_derivatives
from labkit.checks.verdict import Verdict
from labkit.dtypes import DType, DTypesLike
from labkit.errors import BackendError
from labkit.harness import ambient
from labkit.impls.binding import for_op
from labkit.impls.impl import Impl, own_impl
from labkit.impls.peers import peer_for
from labkit.interrupts import doing, interruptible
from labkit.reference.masking import without_unfair_masks
from labkit.reference.oracle import Oracle
from labkit.spec.contract import RANKS, REFUSALS

_FORWARD = "the result of its forward pass; check the op itself to judge that"


@interruptible
def check(
    op: Op | str,
    impl: Callable[..., object] | str | None = None,
    *,
    dtypes: DTypesLike | None = None,
    params: Mapping[str, object] | str | None = None,
    cases: Case | Iterable[Case] | None = None,
    backend: str | None = None,
    seed: int = 0,
    huge: bool = False,
    sanitize: bool = False,
) -> Verdict:
    """Compare an impl with the op's reference, on cases that are chosen to break it.

    One wrong element fails the check. See docs/method/checking.md for the cases and the guards, and
    docs/method/tolerance.md for the error allowed.

    Args:
        op: An op, or a built-in's name.
        impl: A callable that takes the op's arguments (see `lk.impl`). A peer's name, such as `"torch"`,
            checks that library's form of a built-in. The default is labkit's own kernel.
        dtypes: The dtypes to check. The default is all that the op takes, with fp8 only if the op declares
            it. For an op from PyTorch, it is the examples' dtype. With two or more dtypes, a built-in or a
            fused op also gets cases that mix them.
        params: The op's other arguments, as in `{"depth": [10, 1000]}`. A list, range or array gives several
            values. So does a tuple, except for a reduction's `axis` and a parameter of your own fused or
            declared op, where it is one value.
        cases: An `lk.Case` or a list of them, to run in place of the generated cases. It cannot be combined
            with `dtypes`, `params` or `huge`.
        backend: `"cuda"` or `"host"`. The default is cuda if there is a GPU.
        seed: The seed of the random values.
        huge: Add cases with more than 2^31 and 2^32 elements. This needs a GPU.
        sanitize: Run the cases that passed again under compute-sanitizer's memcheck and racecheck, with the
            memory pool off. Large cases are not run again. This needs a GPU.

    Returns:
        An `lk.Verdict`. A failed check does not raise, so in a test call the verdict's `require()`.
    """
    op = as_op(op)
    subject = subject_of(op, impl)
    op.forget_contracts()
    where = get_backend(backend or ("cuda" if huge or sanitize else None))
    if where.name != "cuda" and (huge or sanitize):
        raise BackendError("huge=True and sanitize=True need the cuda back end.")
    if cases is None:
        with doing(f"making the cases of {op.name} for {subject.name}"):
            chosen, asked = generate(op, subject, dtypes, params, seed, huge)
    elif dtypes or params or huge:
        raise TypeError(
            "Each of `cases` has its own dtypes, params and size. Leave out dtypes, params and huge."
        )
    else:
        chosen = _as_cases(cases)
        asked = {name for case in chosen for name in case.params}
        chosen = [with_example_params(op, case) for case in chosen]
    checker = Checker(op, subject, where, asked, strict=cases is not None, has_dtypes=not _is_all(dtypes))
    outcomes = checker.run_all(chosen)
    slopes = judge_derivatives(op, chosen)
    tried = [Tried(each, partial(checker.again, each)) for each in outcomes]
    grade = None if slopes else find_grade(tried, subject.precision, are_generated=cases is None)
    outcomes += slopes
    sanitized = [
        each for each in outcomes if sanitize and each.passed and not is_large(Oracle(op, each.case))
    ]
    if finding := first_finding(op, subject, [each.case for each in sanitized]):
        next(each for each in sanitized if each.case is finding.case).failure = finding
        sanitized, grade = [], None
    fields = verdict_fields(op, impl, where, outcomes)
    verdict = Verdict(**fields, sanitized=len(sanitized), needs_coverage=cases is None, grade=grade)
    ambient.current().recorder.verdict(verdict.record())
    return verdict


def subject_of(op: Op, impl: Callable[..., object] | str | None) -> Impl:
    if isinstance(impl, str):
        return peer_for(impl, op)
    return own_impl(op, "Give check an impl of it.") if impl is None else for_op(impl, op)


def verdict_fields(
    op: Op, impl: Callable[..., object] | str | None, backend: Backend, outcomes: Sequence[Outcome]
) -> dict[str, Any]:
    subject = subject_of(op, impl)
    fields: dict[str, Any] = {
        "op": op.name,
        "impl": subject.name,
        "backend": backend.name,
        "device": backend.describe()["device"],
        "outcomes": outcomes,
        "guarded": subject.takes_out or _all_guarded(outcomes),
        "atol": max(_largest(output.atol) for output in op.definition.outputs),
        "untried": _untried(op, outcomes) + [_FORWARD] * subject.autograd,
        "overwrites": subject.overwrites,
        "precision": subject.precision,
        "call": "",
    }
    if failures := by_size(outcomes):
        names, case = Names(), failures[0].case
        fields["call"] = ", ".join(names.of(each) for each in (op, impl) if each is not None)
        fields["package"] = names.package
        fields["case"] = names.of(case) if case.data else f"{names.package}.{replace(case, name='')!r}"
    return fields


def _all_guarded(outcomes: Sequence[Outcome]) -> bool:
    """Of the results that were judged. From 0-d inputs NumPy gives a scalar, which lies in no array."""
    return all(each.guarded for each in outcomes if each.proofs and any(x.shape for x in each.case.arrays))


def _untried(op: Op, outcomes: Sequence[Outcome]) -> list[str]:
    """An impl that has a parameter's default written into it passes, unless a case gives another value."""
    signature = op.definition.signature
    cases = [each.case for each in outcomes if not each.left_out]
    ran = [{**dict(zip(signature.input_names, x.operands, strict=False)), **x.params} for x in cases]
    notes = [untried(x) for x in signature.inputs if x.values]
    notes += op.definition.origin.untried if op.definition.origin else ()
    others = [dtype for dtype in op.dtypes if all(each.group != dtype.name for each in outcomes)]
    if op.definition.usual_dtypes and others:
        notes.append(f"{table.names(others)}; `dtypes` checks them too")
    notes += [
        f"`{x.name}` had no index out of range, except the ignored one"
        for x in signature.inputs
        if x.ignore is not None
    ]
    for name, default in signature.defaults.items():
        is_varied = any(repr(params.get(name, default)) != repr(default) for params in ran)
        if not is_varied and not op.definition.parameters.are_tried(name):
            notes.append(f"`{name}` was only {default!r}; `params` gives it other values")
    return notes


def _largest(atol: float | Mapping[DType, float]) -> float:
    return max(atol.values(), default=0) if isinstance(atol, Mapping) else atol


def _as_cases(cases: Any) -> list[Case]:
    chosen = [cases] if isinstance(cases, Case) else list(cases)
    if not all(isinstance(case, Case) for case in chosen):
        raise TypeError("`cases` is a list of lk.Case, such as [lk.Case('float16[8x64]; float16[64]')].")
    return chosen


def generate(
    op: Op, impl: Impl, dtypes: Any, params: Any, seed: int, huge: bool = False
) -> tuple[list[Case], set[str]]:
    """The cases that `check` runs, and the names of the arguments that the user has asked for."""
    grid = param_grid(op, params)
    without = (Tag.NONE if impl.in_place else Tag.IN_PLACE) | (Tag.NONE if huge else Tag.HUGE)
    cases: list[Case] = []
    for each in grid:
        entries = _dtype_entries(op, CaseMaker(op.contract(each), each), dtypes)
        cases += generate_cases(
            op, each, entries, seed, Needs(impl.multiples, impl.sizes, impl.aligned), without
        )
    return without_unfair_masks(op, cases), {name for each in grid for name in each}


def _is_all(dtypes: Any) -> bool:
    return dtypes is None or (isinstance(dtypes, str) and dtypes == "all")


def _dtype_entries(op: Op, maker: CaseMaker, dtypes: Any) -> list[tuple[DType, ...]]:
    """By default those that the op takes. If it takes none, float32, so that its own error says why."""
    if dtypes is None and op.definition.usual_dtypes:
        return [(dtype,) for dtype in op.definition.usual_dtypes]
    if _is_all(dtypes):
        numbers = [dtype for dtype in table.ALL if dtype in (*table.ALL_BUT_FP8, *op.dtypes)]
        candidates = table.INTEGERS if all(x.role == "index" for x in maker.operands) else numbers
        if taken := [(dtype,) for dtype in candidates if not _refusal(op, maker, [dtype])]:
            return list(taken)
        dtypes = table.FLOAT32
    entries = parse_dtypes(dtypes)
    for entry in entries:
        if refusal := _refusal(op, maker, entry):
            raise refusal
    return entries


def _refusal(op: Op, maker: CaseMaker, chosen: Sequence[DType]) -> Exception | None:
    """The op's error for these dtypes, if it does not take them."""
    contract = maker.contract
    if not contract.broadcasts:
        free = [dtype for dtype, x in zip(chosen, maker.arrays, strict=False) if x.dtype is None]
        dtype = chosen[0] if len(chosen) == 1 or not free else free[0]
        if dtype in contract.dtypes:
            return None
        return TypeError(f"{op.name} does not take {dtype}, only {table.names(contract.dtypes)}.")
    errors = []
    for rank in RANKS:
        try:
            case = maker.small(rank, chosen)
            if case.params.get(contract.parameters.start) in range(limits.RANK):
                case = replace(case, params={**case.params, contract.parameters.start: 0})  # fits equal ranks
            oracle = Oracle(op, case)
            if oracle.is_elementwise and case.params.keys() & contract.signature.input_names:  # they must fit
                oracle.arguments([np.ones(x.shape, x.dtype) for x in case.arrays])
            return None
        except REFUSALS as error:
            errors.append(error)
    return errors[0]
