"""Running a user's function on stand-ins, so that what it does with a number holds for the real one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from labkit.trace.bytecode import uses_of
from labkit.trace.nodes import Argument, Scalar
from labkit.trace.refusals import refusals, untraceable
from labkit.trace.watch import Watch


def call_traced(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    _require_no_test_of_aliasing(function, args, keywords)
    if _may_test_numbers(function, args, keywords):
        args = list(map(_real, args))
        keywords = {name: _real(value) for name, value in keywords.items()}
    caught: list[Exception] = []
    token = refusals.set(caught)
    try:
        result = function(*args, **keywords)
    finally:
        refusals.reset(token)
    if caught:  # the function went on, down a branch that the real value might not take
        raise caught[0]
    return result


def _require_no_test_of_aliasing(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """An array that is passed twice gets two stand-ins, so `x is y` would be False."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    compared = uses_of(function.__code__).compared
    names = [x.name if x and x.scope == "local" and not x.attributes else "" for x in compared]
    for left, right in zip(names[::2], names[1::2], strict=True):
        if left and right:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords).arguments
            x, y = bound.get(left), bound.get(right)
            if isinstance(x, Argument) and isinstance(y, Argument) and x is not y and x.layout == y.layout:
                raise untraceable(f"A trace cannot tell whether {left} is {right}. Test that outside the op.")


def _real(value: Any) -> Any:
    return value.pin() if isinstance(value, Scalar) else value


def _may_test_numbers(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """With `is` or `type`, which no stand-in can answer or even notice."""
    given = {**{str(i): value for i, value in enumerate(args)}, **keywords}
    if not any(isinstance(value, Scalar) for value in given.values()):
        return False
    tested = Watch(function, given, follows_ops=False).tested
    own = getattr(function, "__func__", function)
    if not tested or any(tester is not own for tester, _ in tested):
        return bool(tested)
    bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords).arguments
    return any(isinstance(bound.get(name), Scalar | tuple | list | dict) for _, name in tested)
