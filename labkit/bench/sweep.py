"""`sweep`: from what a user lists to the jobs that measure it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from labkit import dtypes as table
from labkit import limits
from labkit.backends import get_backend
from labkit.bench.batching import run_jobs
from labkit.bench.measure import Job, copy_gbps
from labkit.bench.peer_forms import peer_for
from labkit.bench.peers import LIBRARIES, Peer, is_installed
from labkit.cases.calls import argument_names, as_op, make_case, operands_of, param_grid
from labkit.cases.case import Case
from labkit.cases.files import read_case_table
from labkit.cases.spelling import parse_dtypes, parse_names, parse_shapes
from labkit.checks.impl import Impl, fitted, name_of
from labkit.checks.oracle import Oracle
from labkit.errors import unknown_name
from labkit.graph.op import Op, is_builtin
from labkit.runs.results import Run

_METHODS = {"cuda": ("graph", "stream"), "host": ("wall",)}
_DEFAULT_SHAPES = {"cuda": "2^12, 2^16, 2^20, 2^23, 2^26", "host": "2^10, 2^14, 2^18"}
_DEFAULT_PEERS = {"cuda": ("cupy", "torch", "torch.compile", "jax"), "host": ("numpy",)}


def sweep(
    op: Any = None,
    impls: Mapping[str, Impl] | Impl | None = None,
    *,
    shapes: Any = None,
    dtypes: Any = None,
    layouts: Any = None,
    params: Any = None,
    cases: Iterable[Case] | str | PathLike[str] | None = None,
    values: str = "plain",
    peers: Any = None,
    backend: str | None = None,
    seed: int = 0,
    rounds: int = 24,
    method: str | None = None,
) -> Run:
    """Check, then time, every impl on every combination of shape, dtype, layout and params.

    op:      an op, a built-in's name, or several. It may be left out if each case names its own.
    impls:   callables by name. By default, labkit's kernel and the installed peers.
    cases:   a list of Case, or a CSV table of them, in place of the combinations.
    values:  "plain" (positive, near 1), "signed" or "wide".
    peers:   the libraries to time beside the impls. On the host, "cupy" stands for "numpy".
    method:  "graph" or "stream". By default, a graph wherever all of a case's contenders can be captured.
    """
    where = backend if backend in _METHODS else get_backend(backend).name
    if method is not None and method not in _METHODS[where]:
        raise unknown_name(f"timing method for the {where} back end", method, _METHODS[where])
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds must be a whole number, 1 or more, not {rounds!r}.")
    chosen = list_cases(op, shapes, dtypes, layouts, params, cases, where)

    libraries = _libraries(peers, impls, where)
    contenders: dict[Op, dict[str, Impl]] = {}
    jobs: dict[str, Job] = {}
    for each, case in chosen:
        if each not in contenders:
            if any(other.name == each.name for other in contenders):
                raise ValueError(
                    f"Two ops are called {each.name!r}, so their rows could not be told apart. "
                    "Give each its own name, or pass them as impls of one op."
                )
            contenders[each] = _contenders(each, impls, libraries if peers or is_builtin(each) else ())
        case = replace(
            case, op=each.name, seed=case.seed or seed, values=case.values if values == "plain" else values
        )
        for impl in contenders[each].values():
            case = case if isinstance(impl, Peer) else fitted(each, impl, case)
        jobs.setdefault(
            case.key, Job(each, contenders[each], case, where, {"method": method, "rounds": rounds})
        )
    copy_gbps.cache_clear()
    return run_jobs(list(jobs.values()))


def list_cases(
    op: Any, shapes: Any, dtypes: Any, layouts: Any, params: Any, cases: Any, backend: str
) -> list[tuple[Op, Case]]:
    """A sweep's cases. Raises now, and not halfway through, if an op does not take one."""
    ops = _ops(op)
    shapes, layouts = (x.tolist() if isinstance(x, np.ndarray) else x for x in (shapes, layouts))
    grid = _Grid(ops, shapes or _DEFAULT_SHAPES[backend], dtypes, layouts, params)
    if cases is None:
        chosen = grid.cases()
    elif isinstance(cases, str | PathLike):
        chosen = [pair for row in read_case_table(Path(cases)) for pair in grid.changed(row).cases()]
    else:
        chosen = [(each, case) for case in cases for each in _ops_of(case, ops)]
    limits.require_within(len(chosen), limits.CASES, "cases in a sweep")
    for each, case in chosen:
        Oracle(each, case)
    return chosen


class _Grid:
    def __init__(self, ops: Sequence[Op], shapes: Any, dtypes: Any, layouts: Any, params: Any) -> None:
        self.ops, self.shapes, self.dtypes, self.layouts, self.params = ops, shapes, dtypes, layouts, params

    def changed(self, row: Mapping[str, Any]) -> "_Grid":
        """With the cells of one row of a table of cases in place of the sweep's own arguments."""
        own = dict(row)
        ops = _ops(own.pop("op")) if "op" in own else self.ops
        ops = [next((mine for mine in self.ops if mine.name == each.name), each) for each in ops]
        lists = [
            own.pop(name, default)
            for name, default in (("shape", self.shapes), ("dtype", self.dtypes), ("layout", self.layouts))
        ]
        if "out_dtype" in own:
            own["dtype"] = own.pop("out_dtype")
        return _Grid(ops, lists[0], lists[1], lists[2], own or self.params)

    def cases(self) -> list[tuple[Op, Case]]:
        if not self.ops:
            raise ValueError("Name an op to sweep, or give cases that name theirs.")
        shapes, layouts = parse_shapes(self.shapes), parse_names(self.layouts or "dense")
        known = [name for op in self.ops for name in argument_names(op)]
        lists = [(op, self._dtypes(op), param_grid(op, self.params, known)) for op in self.ops]
        count = len(shapes) * len(layouts) * sum(len(chosen) * len(grid) for _, chosen, grid in lists)
        limits.require_within(count, limits.CASES, "cases in a sweep")
        return [
            (op, case)
            for op, chosen, grid in lists
            for case in self._cases(op, chosen, grid, layouts, shapes)
        ]

    def _dtypes(self, op: Op) -> list[Any]:
        if self.dtypes is None:
            return [
                (
                    next(
                        (dtype for dtype in (table.FLOAT32, table.FLOAT16) if dtype in op.dtypes),
                        op.dtypes[0],
                    ),
                )
            ]
        chosen = parse_dtypes(self.dtypes)
        return (
            [entry for entry in chosen if entry[0] in op.dtypes] if len(chosen) == len(table.ALL) else chosen
        )

    def _cases(self, op: Op, chosen: Any, grid: Any, layouts: Any, shapes: Any) -> Iterator[Case]:
        for params in grid:
            inputs = operands_of(op, params)
            for entry, layout, shape in product(chosen, layouts, shapes):
                yield make_case(op, inputs, shape, entry, layout, params)


def _ops(given: Any) -> list[Op]:
    if given is None:
        return []
    items = given if isinstance(given, list | tuple) else [given]
    return [
        as_op(each) for item in items for each in (parse_names(item) if isinstance(item, str) else [item])
    ]


def _ops_of(case: Case, ops: Sequence[Op]) -> Sequence[Op]:
    """A case that names an op is for that op alone; with `op` given, cases for others are passed over."""
    if not isinstance(case, Case):
        raise TypeError(
            f"cases must be lk.Case objects, or the path of a CSV table, not {type(case).__name__}."
        )
    if not (case.op or ops):
        raise ValueError(f"{case!r} names no op. Give it one, or give sweep one.")
    return [op for op in ops if case.op in ("", op.name)] if ops else [as_op(case.op)]


def _libraries(peers: Any, impls: Any, backend: str) -> list[str]:
    if peers is None:
        return [] if impls is not None else [name for name in _DEFAULT_PEERS[backend] if is_installed(name)]
    names = [name.lower() for name in parse_names(peers or [])]
    for name in names:
        if name not in LIBRARIES:
            raise unknown_name("peer", name, LIBRARIES)
    own = _DEFAULT_PEERS[backend][0]
    return list(dict.fromkeys(own if name in ("numpy", "cupy") else name for name in names))


def _contenders(op: Op, impls: Any, libraries: Sequence[str]) -> dict[str, Impl]:
    if impls is None and op.body is None:
        raise TypeError(f"{op.name} is declared by its reference alone. Give sweep impls of it.")
    named = {"labkit": op} if impls is None else {name_of(impls): impls} if callable(impls) else impls
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and name and callable(f) for name, f in named.items()
    ):
        raise TypeError("impls maps names to callables, as in {'before': f, 'after': g}.")
    contenders = dict(named) | {name: peer_for(name, op) for name in libraries if name not in named}
    if not contenders:
        raise ValueError("There is nothing to time: impls is empty.")
    return contenders
