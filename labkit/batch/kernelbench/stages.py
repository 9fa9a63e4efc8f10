"""What a worker does with one solution, a stage to a call. The judge says when each may use the GPU."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.batch.device_worker import exclusive, identify
from labkit.batch.kernelbench import kernelbench
from labkit.batch.kernelbench.pairs import Submission
from labkit.bench.sweep import sweep
from labkit.cases.calls import infer
from labkit.cases.case import Case, Tag
from labkit.checks.check import generate, subject_of, verdict_fields
from labkit.checks.checker import Checker
from labkit.checks.outcome import Outcome
from labkit.checks.verdict import Verdict
from labkit.errors import LaunchError
from labkit.frameworks.torch import Torch
from labkit.impls.impl import Peer
from labkit.impls.peers import peer_for
from labkit.runs.rows import Row

_COPIES = 4  # of a call's bytes, that a solution's temporaries and a library's workspace may bring it to


class Assignment(NamedTuple):
    pair: Submission
    backend: str
    peers: tuple[str, ...]
    log: str  # the file that gets all that the worker prints


class Checked(NamedTuple):
    outcomes: list[Outcome]
    share: float  # of the GPU's memory, that the problem's own shapes need
    is_broken: bool  # a fault has cost the CUDA context


@cache
def _loaded(task: Assignment) -> tuple[Any, Any]:
    with open(task.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    assert task.pair.problem
    return kernelbench(task.pair.problem, task.pair.solution)


def load(task: Assignment) -> None:
    """It builds the solution's extensions."""
    _loaded(task)


def _cases(task: Assignment, are_examples: bool) -> list[Case]:
    op, mine = _loaded(task)
    cases, _ = generate(op, subject_of(op, mine), None, None, 0)
    return [case for case in cases if case.has(Tag.EXAMPLE) == are_examples]


def _outcomes(task: Assignment, cases: Sequence[Case]) -> list[Outcome]:
    op, mine = _loaded(task)
    return Checker(op, subject_of(op, mine), get_backend(task.backend), ()).run_all(cases)


def check_generated(task: Assignment) -> Checked:
    backend = get_backend(task.backend)
    call = infer(_loaded(task)[0], _cases(task, are_examples=True)[0])
    needed = _COPIES * max(call.nbytes, call.largest_step * call.promoted.itemsize)
    share = needed / (backend.xp.cuda.Device().mem_info[1] if backend.name == "cuda" else inf)
    outcomes = _outcomes(task, _cases(task, are_examples=False))
    try:
        backend.synchronize()
    except LaunchError:
        return Checked(outcomes, share, True)
    _release(backend)
    return Checked(outcomes, share, False)


def check_own_shapes(task: Assignment, earlier: list[Outcome]) -> Verdict:
    """The verdict of both checks, which is that of `lk.check`."""
    (op, mine), backend = _loaded(task), get_backend(task.backend)
    cases = _cases(task, are_examples=True)
    fields = verdict_fields(op, mine, backend, [*_outcomes(task, cases), *earlier])
    verdict = Verdict(**fields, needs_coverage=True)
    if failures := verdict.failures:  # named as a user would, who has called lk.kernelbench
        return replace(
            verdict, call="op, mine", package="lk", case=f"lk.{replace(failures[0].case, name='')!r}"
        )
    if verdict.ok and backend.name == "cuda" and "torch.compile" in task.peers:
        _compile_ahead(task, cases[0])
    _release(backend)
    return verdict


def _release(backend: Backend) -> None:
    """Or the pools would keep their memory from the other workers."""
    backend.release()
    Torch.release()


@cache
def _peers(task: Assignment) -> dict[str, Peer]:
    return {name: peer_for(name, _loaded(task)[0]) for name in task.peers}


def _compile_ahead(task: Assignment, case: Case) -> None:
    """Beside the other workers, who would all have to wait for that in `time`."""
    op, backend = _loaded(task)[0], get_backend("cuda")
    with suppress(Exception):  # the sweep reports it
        arrays = [backend.xp.zeros(x.shape, x.dtype) for x in case.arrays]
        args, keywords = op.definition.signature.arrange(arrays, case.params)
        for peer in _peers(task).values():
            peer.isolated(backend, partial(peer, *args, **keywords))  # under the flags of its timed calls
        backend.synchronize()


def time(task: Assignment) -> list[Row]:
    op, mine = _loaded(task)
    with exclusive(identify(task.backend)[1]):
        return sweep(op, {mine.name: mine, **_peers(task)}, peers=[], backend=task.backend).rows
