"""`sweep`: from what a user lists to the jobs that measure it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from labkit import dtypes as table, limits
from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.bench.case_tables import read_case_table
from labkit.bench.measure import Job
from labkit.cases.calls import as_op, infer, param_grid, with_example_params
from labkit.cases.case import Case
from labkit.cases.maker import CaseMaker
from labkit.cases.spelling import ShapesLike, parse_dtypes, parse_names, parse_shapes
from labkit.dtypes import DType, DTypesLike
from labkit.errors import unknown_name
from labkit.frameworks import ADAPTERS, is_installed
from labkit.harness import ambient
from labkit.impls.binding import for_op
from labkit.impls.fitting import fitted
from labkit.impls.impl import Impl, as_impl, own_impl
from labkit.impls.peers import is_known, peer_for
from labkit.interrupts import interruptible
from labkit.runs.results import Run
from labkit.spec.contract import REFUSALS

_METHODS = {"cuda": ("graph", "stream"), "host": ("wall",)}
_DEFAULT_SHAPES = {"cuda": "2^12, 2^16, 2^20, 2^23, 2^26", "host": "2^10, 2^14, 2^18"}
_DEFAULT_PEERS = {"cuda": ("cupy", "torch", "torch.compile", "jax"), "host": ("numpy",)}
_OWN_PEERS = ("torch", "torch.compile")  # of an op from PyTorch: its own function


@interruptible
def sweep(
    op: Op | str | Sequence[Op | str] | None = None,
    impls: Mapping[str, Callable[..., object]] | Callable[..., object] | None = None,
    *,
    shapes: ShapesLike | None = None,
    dtypes: DTypesLike | None = None,
    layouts: str | Iterable[str] | None = None,
    params: Mapping[str, object] | str | None = None,
    cases: Iterable[Case] | str | PathLike[str] | None = None,
    values: str = "plain",
    peers: str | Iterable[str] | None = None,
    backend: str | None = None,
    seed: int = 0,
    rounds: int = 24,
    method: str | None = None,
) -> Run:
    """Check and then time each impl, on every combination of shape, dtype, layout and parameters.

    A wrong impl gets no time. See docs/method/timer.md for how time is measured, and
    docs/reference/command-line.md for the ways to write shapes, dtypes and tables of cases.

    Args:
        op: An op, a built-in's name, or several. Omit it if each case names its own op.
        impls: A callable, or a dict of callables by name. The default is labkit's kernel and the installed
            peers.
        shapes: The shapes to time, as in `"2^12..2^26, 4096x4096"`. `"8x64; 64"` gives each operand its own
            shape. For an op from PyTorch, the default is its examples.
        dtypes: The dtypes to time, as in `"f16, f32"`. `"f16; f32"` gives each operand its own. The default
            is float32, or the examples' dtype for an op from PyTorch. For `lk.one_hot`, an integer dtype is
            that of the indices, and any other is that of the result.
        layouts: The layouts to time, from the list below. The default is `"dense"`.
        params: The op's other arguments, as in `{"depth": [10, 1000]}`. A list gives several values.
        cases: A list of `lk.Case`, such as `lk.suite` returns, or the path of a CSV table. It replaces the
            combinations of the four arguments above. Cases that differ only in seed, name or suite each get a
            row.
        values: `"plain"` (floats from 0.25 to 2.25, and masks that are half true), `"signed"`, or `"wide"`
            (any magnitude, with infinities and NaN).
        peers: The libraries to time beside the impls, from `"cupy"`, `"cupy.fuse"`, `"torch"`,
            `"torch.compile"`, `"jax"` and `"liger"`. On the host, `"cupy"` means NumPy. For an op from
            PyTorch, the default is its reference, eager and compiled, and `[]` times only your impls.
        backend: `"cuda"` or `"host"`. The default is cuda if there is a GPU.
        seed: The seed of the random values.
        rounds: How many times each impl is timed on each case. `lk.compare` needs 8 to give an interval.
        method: On a GPU, `"graph"` or `"stream"`. By default, a case uses CUDA graphs if all its impls can be
            captured.

    Returns:
        An `lk.Run`, with one row for each case and impl.

    Raises:
        KeyboardInterrupt: You interrupted it. The finished rows are saved in a temporary folder, and the
            message gives the `lk.load` call that opens them.

    Layouts:
        A layout applies to the last array, and the other arrays stay dense. If it needs two dimensions, a
        plain size is folded into a matrix.

        | Layout | The last array |
        |---|---|
        | `dense`, `contiguous` | Is C-contiguous and aligned |
        | `offset`, `misaligned`, `offset:3` | Starts one element, or three, past an aligned address |
        | `strided`, `strided:4` | Takes every second element, or every fourth |
        | `reversed` | Runs backwards |
        | `transposed` | Has its last two axes swapped in memory |
        | `permuted:0,2,3,1` | Has its axes in this order in memory, the outermost first |
        | `cropped` | Is cut from an array whose last dimension is larger by 3 |
        | `cropped:2,8` | Is cut from an array whose last two dimensions are larger by 2 and 8 |
        | `row`, `broadcast` | Is one row, which is broadcast |
        | `column`, `scalar` | Is one column, or one element, which is broadcast |
        | `outer` | Is a row, and the other arrays are columns |
    """
    where = backend_name(backend)
    if method is not None and method not in _METHODS[where]:
        raise unknown_name(f"timing method for the {where} back end", method, _METHODS[where])
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds must be a whole number, 1 or more, not {rounds!r}.")
    chosen = list_cases(op, shapes, dtypes, layouts, params, cases, where)
    for index, (each, case) in enumerate(chosen):
        own_values = case.values if values == "plain" else values
        chosen[index] = each, replace(case, seed=case.seed or seed, values=own_values)
    settings = {"method": method, "rounds": rounds}
    return ambient.current().sweep(list_jobs(chosen, impls, peers, where, settings))


def backend_name(backend: str | None) -> str:
    """Without opening it: the cases may run on another machine."""
    return backend if backend in _METHODS else get_backend(backend).name


def list_jobs(
    chosen: Iterable[tuple[Op, Case]], impls: Any, peers: Any, backend: str, settings: dict[str, Any]
) -> list[Job]:
    libraries = _libraries(peers, impls, backend)
    contenders: dict[Op, dict[str, Impl]] = {}
    by_key: dict[str, dict[str, tuple[Op, Case]]] = {}
    for op, case in chosen:
        if op not in contenders:
            if any(other.name == op.name for other in contenders):
                raise ValueError(
                    f"Two ops are called {op.name!r}, so their rows could not be told apart. "
                    "Give each its own name, or pass them as impls of one op."
                )
            contenders[op] = _contenders(op, impls)
        case = replace(case, op=op.name)
        # Each impl is fitted again when it is called. This only spells the key as the impls spell the call.
        for impl in contenders[op].values():
            case = case if impl.baseline else fitted(impl, op.contract(case.params), case)
        details = ", ".join(filter(None, [case.suite, case.name, f"seed {case.seed}"]))
        by_key.setdefault(case.key, {}).setdefault(details, (op, case))
    if not by_key:
        raise ValueError("The sweep has no cases.")

    def with_peers(op: Op, case: Case | None) -> dict[str, Impl]:
        own, origin = contenders[op], op.definition.origin
        chosen = _OWN_PEERS if origin and peers is None else libraries if peers or is_known(op) else []
        names = [name for name in chosen if name not in own]
        if not (names or own):
            raise ValueError("There is nothing to time: impls is empty.")
        both_passes = any(impl.autograd for impl in own.values())
        rivals: dict[str, Impl] = {name: peer_for(name, op, case, both_passes) for name in names}
        is_there = "labkit" in own or any(impl.function is op for impl in own.values())
        if origin and names and not (both_passes or is_there) and op.definition.has_kernel:
            rivals["labkit"] = replace(own_impl(op, ""), is_extra=True)
        return own | rivals

    # Only a user's chain has a form for each case.
    shared = {op: with_peers(op, None) for op in contenders if is_known(op) or not peers}
    jobs = []
    for key, alike in by_key.items():
        for details, (op, case) in alike.items():
            label = f"{key} ({details})" if len(alike) > 1 else key
            jobs.append(Job(op, shared.get(op) or with_peers(op, case), case, backend, settings, label))
    return jobs


def list_cases(
    op: Any, shapes: Any, dtypes: Any, layouts: Any, params: Any, cases: Any, backend: str
) -> list[tuple[Op, Case]]:
    """A sweep's cases. Raises now, and not halfway through, if an op does not take one."""
    for each in (ops := _ops(op)):
        each.forget_contracts()
    shapes, layouts = (
        (x[: limits.CASES + 1] if x.ndim else x).tolist() if isinstance(x, np.ndarray) else x
        for x in (shapes, layouts)
    )
    grid = _Grid(ops, shapes, _DEFAULT_SHAPES[backend], dtypes, layouts, params)
    if cases is None or isinstance(cases, str | PathLike):
        grids = [grid] if cases is None else [grid.changed(row) for row in read_case_table(Path(cases))]
        for count in accumulate(each.count() for each in grids):
            limits.require_within(count, limits.CASES, "cases in a sweep")
        chosen = [pair for each in grids for pair in each.cases()]
    else:
        chosen = [(each, case) for case in limits.listed(cases, "cases") for each in _ops_of(case, ops)]
        chosen = [(each, with_example_params(each, case)) for each, case in chosen]
        limits.require_within(len(chosen), limits.CASES, "cases in a sweep")
    for each, case in chosen:
        infer(each, case)
    return chosen


@dataclass
class _Grid:
    ops: Sequence[Op]
    shapes: Any
    usual_shapes: str  # for an op that has no examples
    dtypes: Any
    layouts: Any
    params: Any
    from_table: bool = False

    def changed(self, row: Mapping[str, Any]) -> "_Grid":
        """With the cells of one row of a table of cases in place of the sweep's own arguments."""
        own = dict(row)
        ops = _ops(own.pop("op")) if "op" in own else self.ops
        ops = [next((mine for mine in self.ops if mine.name == each.name), each) for each in ops]
        shapes = own.pop("shape", self.shapes)
        dtypes = own.pop("dtype", self.dtypes)
        layouts = own.pop("layout", self.layouts)
        if "out_dtype" in own:
            own["dtype"] = own.pop("out_dtype")
        return _Grid(
            ops, shapes, self.usual_shapes, dtypes, layouts, own or self.params, from_table=bool(own)
        )

    def count(self) -> int:
        layouts, by_op = self._lists
        return len(layouts) * sum(len(shapes) * len(chosen) * len(grid) for _, shapes, chosen, grid in by_op)

    def cases(self) -> list[tuple[Op, Case]]:
        layouts, by_op = self._lists
        cases = []
        for op, shapes, chosen, grid in by_op:
            for params in grid:
                first = None if self.from_table else (shapes[0], chosen[0], layouts[0])
                params = _with_counts(op, params, first)
                maker = CaseMaker(op.contract(params), params)
                for entry, layout, shape in product(chosen, layouts, shapes):
                    is_example = op.definition.origin and not (self.shapes or self.layouts)
                    case = maker.example(entry) if is_example else maker.make(shape, entry, layout)
                    cases.append((op, maker.with_sizes(case)))
        return cases

    @cached_property
    def _lists(self) -> tuple[list[str], list[tuple[Op, list[Any], list[Any], list[Any]]]]:
        """The layouts, and each op with its shapes, dtypes and params."""
        if not self.ops:
            raise ValueError("Name an op to sweep, or give cases that name theirs.")
        known = [name for op in self.ops for name in op.definition.signature.names]
        by_op = [
            (op, self._shapes(op), self._dtypes(op), param_grid(op, self.params, known)) for op in self.ops
        ]
        return parse_names(self.layouts or "dense"), by_op

    def _shapes(self, op: Op) -> list[Any]:
        if (origin := op.definition.origin) and not self.shapes:
            return [tuple(x.shape for x in origin.examples)]
        return parse_shapes(self.shapes or self.usual_shapes)

    def _dtypes(self, op: Op) -> list[tuple[DType, ...]]:
        taken = op.dtypes
        if self.dtypes is None:
            usual = [x for x in (*op.definition.usual_dtypes, table.FLOAT32, table.FLOAT16) if x in taken]
            return [(usual[0] if usual else taken[0],)]
        chosen = parse_dtypes(self.dtypes)
        return [(dtype,) for dtype in taken] if chosen == parse_dtypes("all") else chosen


def _with_counts(op: Op, params: Mapping[str, Any], trial: tuple[Any, Any, str] | None) -> dict[str, Any]:
    """pandas writes 10.0 in a column that has gaps. For anything but a count, 10.0 and 10 do differ.

    Outside a table, 2.0 may be meant even where the default is 1. So it stays if the op takes it in a
    `trial` case, of those shapes, dtypes and layout.
    """
    whole = (name for name, value in params.items() if isinstance(value, float) and value.is_integer())
    counts = {name: int(params[name]) for name in whole if op.contract(params).is_count(name)}
    for name in list(counts):
        as_float = {**params, **counts, name: params[name]}
        with suppress(*REFUSALS):
            if trial and (contract := op.contract(as_float)).has_run:
                infer(op, CaseMaker(contract, as_float).make(*trial))
                del counts[name]
    return {**params, **counts}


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
        raise ValueError(f"{case!r} names no op. Pass one to Case or to sweep.")
    return [op for op in ops if case.op in ("", op.name)] if ops else [as_op(case.op)]


def _libraries(peers: Any, impls: Any, backend: str) -> list[str]:
    if peers is None:
        return [] if impls is not None else [name for name in _DEFAULT_PEERS[backend] if is_installed(name)]
    names = [name.lower() for name in parse_names(peers or [])]
    for name in names:
        if name not in ADAPTERS:
            raise unknown_name("peer", name, ADAPTERS)
    own = _DEFAULT_PEERS[backend][0]
    return list(dict.fromkeys(own if name in ("numpy", "cupy") else name for name in names))


def _contenders(op: Op, impls: Any) -> dict[str, Impl]:
    if impls is None and op.definition.origin and not op.definition.has_kernel:
        return {}
    if impls is None:
        impls = own_impl(op, "Give sweep impls of it.")
    named = {as_impl(impls).name: impls} if callable(impls) else impls
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and name and callable(f) for name, f in named.items()
    ):
        raise TypeError("impls maps names to callables, as in {'before': f, 'after': g}.")
    return {name: for_op(function, op) for name, function in named.items()}
