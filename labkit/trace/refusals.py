"""Errors for what cannot be traced, which point at the user's own line."""

import linecache
import sys
from contextvars import ContextVar
from types import FrameType

from labkit.errors import TraceError

_LIBRARIES = ("labkit", "numpy")

# While a function is traced: the refusals that stand even if it catches them.
refusals: ContextVar[list[Exception]] = ContextVar("refusals")


def untraceable(what: str) -> TraceError:
    """An error that names the line of the user's function."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_in_library(frame):
        frame = frame.f_back
    return TraceError(what + (name_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""))


def is_in_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def needs_value(what: str) -> TraceError:
    error = untraceable(what)
    refusals.get([]).append(error)
    return error


def name_line(file: str, line: int) -> str:
    return f"\n  at {file}, line {line}: {linecache.getline(file, line).strip()}"
