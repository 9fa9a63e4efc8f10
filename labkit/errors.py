"""The errors that labkit raises besides Python's own."""

from collections.abc import Iterable
from difflib import get_close_matches


class BackendError(RuntimeError):
    """A back end or a tool cannot run on this machine, as when the driver, CuPy or a compiler is missing."""


class CompileError(RuntimeError):
    """A kernel did not compile. The message has the compiler's errors in your source."""


class LaunchError(RuntimeError):
    """A launch was refused, or its kernel faulted."""


class TimeLimitError(LaunchError):
    """A block on the host ran past its kernel's `host_timeout`."""


class TraceError(TypeError):
    """labkit cannot trace a function given to `lk.fuse` or `lk.from_torch`. The message says why."""


class Unsupported(Exception):
    """Raise this in an impl to decline a case, as in `raise lk.Unsupported("d must be even")`.

    The case is skipped. The verdict counts it and shows the reason, and it is neither a pass nor a failure.
    Any other exception fails the case, in an `lk.Peer` too.
    """


class NoKernelError(TraceError, Unsupported):
    """labkit cannot generate a kernel for a step of a PyTorch function, in this call."""


def show_as_message(error: BaseException) -> None:
    """Have IPython print its message alone. The traceback stays, for %debug."""
    error._render_traceback_ = lambda: [f"{type(error).__name__}: {error}"]  # type: ignore[attr-defined]


def is_shown_as_message(error: BaseException) -> bool:
    return hasattr(error, "_render_traceback_")


def unknown_name(what: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among the known ones, with the nearest."""
    known = list(known)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown {what} {name!r}.{suggestion} Choose from: {', '.join(known) or 'none'}.")
