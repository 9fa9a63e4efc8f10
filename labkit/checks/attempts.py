"""The calls that `check` makes on one case: on fresh data, in other orders of warps, and without `out`."""

import numpy as np

from labkit.backends.host import order, races
from labkit.cases.case import Tag
from labkit.checks.judging import placed
from labkit.checks.outcome import Failure, Outcome, failed, merged
from labkit.checks.trial import LARGE_POISON, NAN_POISON, SMALL_POISON, Trial
from labkit.impls.impl import Impl

_CALLED_ONCE_ABOVE = 1 << 19
_ALL_ORDERS_UP_TO = 1 << 13


def attempt_all(trial: Trial, impl: Impl) -> Outcome:
    """After `load`. On the host, the calls run a user's kernel in different orders of warps and blocks."""
    size = max(trial.call.elements, *(x.length for x in trial.arrays), 0)
    ascending, reverse, shuffled = order.ORDERS
    with order.use(ascending) as usage:
        first = _attempt_in_order(trial, impl, ascending)
    if first.failure and "unwritten" in first.failure.traits:
        _tell_from_unzeroed(trial, impl, first.failure)
    is_enough = size > _CALLED_ONCE_ABOVE or trial.case.has(Tag.ONE_CALL)
    # An impl may keep a result or a weight, on a path that only the examples' shapes take.
    may_remember = trial.case.has(Tag.EXAMPLE) and not impl.is_op
    if not first.passed or (is_enough and not may_remember):
        return first
    trial.poison = NAN_POISON
    trial.load()
    later = [_attempt_in_order(trial, impl, reverse)]
    if later[0].failure and later[0].failure.index is not None:
        _tell_from_read_poison(trial, impl, later[0].failure)
    if later[-1].passed and usage.launches and size <= _ALL_ORDERS_UP_TO:
        later.append(_attempt_in_order(trial, impl, shuffled))
    if later[-1].passed and impl.takes_out and not impl.needs_out and trial.case.out == "dense":
        later.append(attempt_watched(trial, impl, False))
    for each in later:  # an element counts once
        each.unjudged = 0
    for each in later[1:]:
        each.overflowed = 0
    return merged([first, *later])


def attempt_watched(trial: Trial, impl: Impl, guarded: bool) -> Outcome:
    """On the host, unordered writes in a user's kernel fail the case, though the values may be right."""
    with races.watch() as found:
        outcome = trial.attempt(impl, guarded)
    if outcome.failure and "unwritten" in outcome.failure.traits:  # a wrong value may equal the poison
        written = trial.ignoring_poison(impl, guarded, outcome.failure.output)
        outcome = written if written and written.failure else outcome
    if found and outcome.passed:
        return failed(trial.case, found[0], "race")
    if found and outcome.failure:
        outcome.failure.what = f"{found[0]}; {outcome.failure.what}"
        outcome.failure.traits.add("race")
    return outcome


def _tell_from_unzeroed(trial: Trial, impl: Impl, failure: Failure) -> None:
    """What is added to the large poison is lost in it, and so looks unwritten."""
    trial.poison = SMALL_POISON
    again = trial.attempt(impl, True).failure
    if not (again and "unwritten" in again.traits) and "race" not in failure.traits:
        what = "the result depends on what `out` held, as if an accumulator were not zeroed"
        failure.what = placed(what, trial.expected, failure.output)
        failure.traits.remove("unwritten")


def _tell_from_read_poison(trial: Trial, impl: Impl, failure: Failure) -> None:
    """A NaN may come of the fresh data, or of the poison."""
    trial.poison = LARGE_POISON
    if failure.got != failure.got and "race" not in failure.traits and trial.attempt(impl, True).passed:
        what = "the result depends on memory that was not initialised, as in 0 * out"
        failure.what = placed(what, trial.expected, failure.output)
        failure.traits -= {"unwritten", "nan"}


def _attempt_in_order(trial: Trial, impl: Impl, chosen: str) -> Outcome:
    """Wrong values that change with the order show a race."""
    with order.use(chosen) as usage:
        outcome = attempt_watched(trial, impl, impl.takes_out)
    failure = outcome.failure
    if usage.launches and failure and failure.index is not None and not trial.case.has(Tag.ONE_CALL):
        with order.use(order.ORDERS[chosen == order.ORDERS[0]]):
            other = trial.attempt(impl, impl.takes_out)
        if other.passed or (other.failure and _differ(failure, other.failure)):
            failure.what += f", with {chosen}"
            failure.traits.add("race")
    return outcome


@np.errstate(invalid="ignore")
def _differ(first: Failure, second: Failure) -> bool:
    """By more than another order of atomic additions would explain."""
    if (first.output, first.index) != (second.output, second.index):
        return False
    return not np.isclose(np.complex128(first.got), np.complex128(second.got), 0.1, 1e-3, equal_nan=True)
