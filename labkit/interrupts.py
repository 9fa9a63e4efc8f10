"""An interrupt that says what it stopped, in place of a traceback through labkit's frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from labkit.errors import is_shown_as_message, show_as_message

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def doing(activity: str) -> Iterator[None]:
    """Name the work, as in "timing mine on add float32[8]". The innermost name is the one shown."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if not is_shown_as_message(interrupt):
            interrupt.args = (f"Stopped while {activity}.",)
            show_as_message(interrupt)
        raise


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function, so that an interrupt between its named steps gets one line too."""

    @wraps(function)
    def named(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with doing(f"running lk.{function.__name__}"):
            return function(*arguments, **keywords)

    return named
