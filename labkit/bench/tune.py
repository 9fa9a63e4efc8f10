"""`tune`: the fastest right candidate of a small grid."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from inspect import signature
from itertools import product
from math import prod
from statistics import geometric_mean
from typing import Any

from labkit.bench import batching
from labkit.bench.sweep import sweep
from labkit.bench.tuned import Candidate, Tuned
from labkit.cases.calls import as_op
from labkit.checks.check import check
from labkit.checks.impl import Impl
from labkit.checks.verdict import observers
from labkit.engine.elementwise.tuning import Tuning
from labkit.errors import unknown_name
from labkit.graph.op import Op
from labkit.runs.results import Run
from labkit.runs.rows import Row, grouped, is_timed

MOST_CANDIDATES = 256


def tune(
    op: Op | str,
    build: Callable[..., Impl] | None = None,
    *,
    grid: Mapping[str, Any],
    shapes: Any,
    dtypes: Any = "float32",
    layouts: Any = None,
    params: Any = None,
    backend: str | None = None,
    seed: int = 0,
) -> Tuned:
    """Check and time every combination in `grid`, then time the winner afresh.

    build: takes one combination as keywords, and returns an impl. Without it, the grid is over the fields
           of `Tuning`, for labkit's own kernel.
    grid:  the values to try for each name, as in {"block": [128, 256], "items": [1, 2, 4]}.

    The other arguments give the cases, as in `sweep`. The least geometric mean of their times wins.
    """
    op = as_op(op)
    choices = _combinations(grid)
    _require_names(op, build, choices[0])
    candidates = [_candidate(build or partial(_with_tuning, op), choice) for choice in choices]
    shared: dict[str, Any] = {"dtypes": dtypes, "params": params, "backend": backend, "seed": seed}

    def race(impls: dict[str, Any], **settings: Any) -> Run:
        return sweep(op, impls, shapes=shapes, layouts=layouts, **shared, **settings)

    with _off_the_record():
        built = {each.label: each.impl for each in candidates if each.impl}
        search = race(built, rounds=8) if built else None
        if search is not None and not search.finished:
            raise KeyboardInterrupt
        rows = grouped(search.rows if search else [], lambda row: row["impl"])
        for each in candidates:
            if each.impl:
                _score(each, rows[each.label])
            # A Tuning suits only some layouts, so the cases of the race are all that it can be held to.
            if build and each.time_us and not (verdict := check(op, each.impl, **shared)).ok:
                failures = verdict.failures
                reason = f"{failures[0].case.key}: {failures[0]}" if failures else "nothing could be checked"
                each.reject("wrong" if failures else "unsupported", reason)

    if not (right := [each for each in candidates if each.time_us]):
        reasons = "".join(f"\n  {each.label}: {each.status}: {each.detail}" for each in candidates[:8])
        raise ValueError(f"No candidate is right on every case, so none can win.{reasons}")
    # The least of many noisy times is biased low. A new race is not.
    winner = min(right, key=lambda each: each.time_us or 0)
    baseline: dict[str, Any] = {right[0].label: right[0].impl} if build else {"labkit": op}
    return Tuned(candidates, winner, race(baseline | {winner.label: winner.impl}))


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
    elif op.body is None:
        raise TypeError(
            f"{op.name} is declared by its reference alone. Give tune a function that builds impls."
        )
    else:
        known = [field.name for field in fields(Tuning)]
        if unknown := [name for name in choice if name not in known]:
            raise unknown_name("field of Tuning", unknown[0], known)


def _with_tuning(op: Op, /, **choice: Any) -> Impl:
    return partial(op, tuning=Tuning(**choice))


def _candidate(build: Callable[..., Impl], choice: dict[str, Any]) -> Candidate:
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


@contextmanager
def _off_the_record() -> Iterator[None]:
    """A batch run fails on a wrong row, but a search expects some. So it is kept out of the batch."""
    runner, watching = batching.batch_runner, observers.copy()
    batching.batch_runner, observers[:] = None, []
    try:
        yield
    finally:
        batching.batch_runner, observers[:] = runner, watching
