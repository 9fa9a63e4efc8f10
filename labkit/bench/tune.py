"""`tune`: the fastest right candidate of a small grid."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from inspect import signature
from itertools import product
from math import prod
from statistics import geometric_mean
from typing import Any

from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.bench.sweep import backend_name, list_cases, list_jobs
from labkit.bench.tuned import Candidate, Tuned
from labkit.cases.calls import as_op
from labkit.cases.case import Case
from labkit.cases.spelling import ShapesLike
from labkit.checks.check import generate
from labkit.checks.checker import Checker
from labkit.checks.coverage import doubts
from labkit.checks.outcome import Outcome
from labkit.dtypes import DTypesLike
from labkit.engine.tuning import Tuning
from labkit.errors import unknown_name
from labkit.harness import ambient
from labkit.harness.worker import Fault
from labkit.impls.binding import for_op
from labkit.impls.impl import as_impl
from labkit.interrupts import interruptible
from labkit.runs.results import Run
from labkit.runs.rows import Row, grouped, is_timed, precisions_of

MOST_CANDIDATES = 256


@interruptible
def tune(
    op: Op | str,
    build: Callable[..., Callable[..., object]] | None = None,
    *,
    grid: Mapping[str, object],
    shapes: ShapesLike,
    dtypes: DTypesLike = "float32",
    layouts: str | Iterable[str] | None = None,
    params: Mapping[str, object] | str | None = None,
    backend: str | None = None,
    seed: int = 0,
) -> Tuned:
    """Find the fastest correct candidate in a small grid.

    labkit checks and times each candidate on the given cases, as `lk.sweep` does. Each must then pass
    `lk.check` on the same dtypes, so a kernel that drops a tail cannot win on a round size. The lowest
    geometric mean of the times wins. The lowest of many noisy times is biased low, so labkit times the winner
    again, beside the first correct candidate.

    A candidate that is wrong or inconclusive, or that fails to build or launch, gets no time, and the table
    gives the cause. Each candidate is judged under its own `lk.Precision`.

    Under `labkit run`, only the final times are saved, so a rejected candidate does not fail the run. The
    search and its checks run in the worker, with `--timeout` for each case, so a hang or a crash loses only
    that candidate.

    Args:
        op: An op, or a built-in's name.
        build: Takes one combination as keywords, and returns an impl. So the grid can hold launch sizes,
            template parameters, compiler options or anything else. Without `build`, the grid holds fields of
            `lk.Tuning` for labkit's own kernel, and the winner is timed beside the planner's choice.
            `lk.check` is then not run, because a `Tuning` suits only some layouts.
        grid: The values to try for each name, as in `{"block": [128, 256], "items": [1, 2, 4]}`. It may have
            up to 256 combinations.
        shapes: The shapes to time, as for `lk.sweep`.
        dtypes: The dtypes to check and time.
        layouts: The layouts to time.
        params: The op's other arguments.
        backend: `"cuda"` or `"host"`. The default is cuda if there is a GPU.
        seed: The seed of the random values.

    Returns:
        An `lk.Tuned`.

    Raises:
        ValueError: No candidate is correct, or the winner failed when it was timed again.
    """
    op = as_op(op)
    choices = _combinations(grid)
    _require_names(op, build, choices[0])
    candidates = [_candidate(build or partial(_with_tuning, op), choice) for choice in choices]
    where, harness = backend_name(backend), ambient.current()
    cases = [
        (op, replace(case, seed=seed))
        for _, case in list_cases(op, shapes, dtypes, layouts, params, None, where)
    ]

    def race(impls: dict[str, Any], rounds: int, recorder: ambient.Recorder) -> Run:
        jobs = list_jobs(cases, impls, None, where, {"method": None, "rounds": rounds})
        return recorder.sweep(jobs, harness.executor)

    if built := {each.label: each.impl for each in candidates if each.impl}:
        # A batch run fails on a wrong row, but a search expects some. So it is not recorded.
        search = race(built, 8, ambient.Recorder())
        rows = grouped(search.rows, lambda row: row["impl"])
        for each in candidates:
            if each.impl:
                _score(each, rows[each.label])
    if build:  # a Tuning suits only some layouts, so the cases of the race are all that it can be held to
        for each in candidates:
            if each.time_us:
                edge_cases, asked = generate(op, for_op(each.impl, op), dtypes, params, seed)
                _check(each, partial(_try_case, op, each.impl, where, asked), edge_cases, where)

    if not (right := [each for each in candidates if each.time_us]):
        reasons = "".join(f"\n  {each.label}: {each.status}: {each.detail}" for each in candidates[:8])
        raise ValueError(f"No candidate is right on every case, so none can win.{reasons}")
    # The least of many noisy times is biased low. A new race is not.
    winner = min(right, key=lambda each: each.time_us or 0)
    baseline: dict[str, Any] = {right[0].label: right[0].impl} if build else {"labkit": op}
    run = race(baseline | {winner.label: winner.impl}, 24, harness.recorder)
    _score(again := replace(winner), [row for row in run.rows if row["impl"] == winner.label])
    if not again.time_us:
        raise ValueError(
            f"{winner.label} won the search, but was {again.status} when timed afresh. {again.detail}"
        )
    return Tuned(candidates, winner, run)


def _combinations(grid: Any) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise TypeError(f"grid maps names to values, as in {{'block': [128, 256]}}, not {grid!r}.")
    lists = {
        name: values if isinstance(values, list | tuple | range) else [values]
        for name, values in grid.items()
    }
    if empty := [name for name, values in lists.items() if not values]:
        raise ValueError(f"The grid has no values for {empty[0]!r}.")
    if (count := prod(map(len, lists.values()))) > MOST_CANDIDATES:
        raise ValueError(f"The grid has {count:,} combinations, and the limit is {MOST_CANDIDATES}.")
    choices = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    return list({Candidate(choice).label: choice for choice in choices}.values())


def _require_names(op: Op, build: Any, choice: Mapping[str, Any]) -> None:
    """A misspelt name would otherwise show up as a grid of failures."""
    if build is not None:
        try:
            signature(build).bind(**choice)
        except TypeError as error:
            raise TypeError(f"build must take the grid's names, {', '.join(choice)}: {error}.") from None
    elif not op.definition.has_kernel:
        reason = op.definition.why_no_kernel
        raise TypeError(f"{op.name} has no kernel. {reason} Give tune a function that builds impls.")
    else:
        known = [field.name for field in fields(Tuning)]
        if unknown := [name for name in choice if name not in known]:
            raise unknown_name("field of Tuning", unknown[0], known)


def _with_tuning(op: Op, /, **choice: Any) -> Callable[..., object]:
    return partial(op, tuning=Tuning(**choice))


def _candidate(build: Callable[..., Callable[..., object]], choice: dict[str, Any]) -> Candidate:
    try:
        impl = build(**choice)
    except Exception as error:
        return Candidate(choice, status="error", detail=f"raised {type(error).__name__}: {error}")
    if not callable(impl):
        raise TypeError(
            f"build must return an impl, a function of the op's arguments, not {type(impl).__name__}."
        )
    return Candidate(choice, impl)


def _score(candidate: Candidate, rows: list[Row]) -> None:
    if untimed := next((row for row in rows if not is_timed(row) or row["status"] != "ok"), None):
        candidate.reject(untimed["status"], untimed["detail"])
    else:
        candidate.time_us = geometric_mean(row["time_us"] for row in rows)
        candidate.precision = precisions_of(rows)


def _check(
    candidate: Candidate, try_case: Callable[[Case], list[Outcome]], cases: Sequence[Case], backend: str
) -> None:
    """As `check` does, but a case at a time, so that each has the executor's time limit."""
    judged: list[Outcome] = []
    for case in cases:
        try:
            outcomes = ambient.current().executor.call(backend, partial(try_case, case))
        except Fault as fault:
            return candidate.reject(fault.status, f"{case.key}: {fault.detail}")
        for outcome in outcomes:
            if outcome.failure:
                return candidate.reject("wrong", f"{case.key}: {outcome.failure}")
        judged += outcomes
    if not any(each.passed for each in judged):
        candidate.reject("unsupported", "nothing could be checked")
    elif found := doubts(judged, True, as_impl(candidate.impl).precision):
        candidate.reject("inconclusive", found[0])


def _try_case(op: Op, function: Any, backend: str, asked: set[str], case: Case) -> list[Outcome]:
    outcomes = Checker(op, for_op(function, op), get_backend(backend), asked).run_all([case])
    get_backend(backend).synchronize()  # raises if a fault has cost the context, so that a worker is replaced
    return outcomes
