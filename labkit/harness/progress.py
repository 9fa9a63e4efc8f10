"""Progress by case, with the time left."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:  # a worker starts sooner without tqdm
    from tqdm import tqdm

Report = Callable[[str, list[str]], None]  # takes a finished case's key, and its failures


_has_bar = ContextVar("has_bar", default=False)


@contextmanager
def progress_bar(total: int) -> Iterator["tqdm"]:
    """A bar in a notebook or on a terminal, unless one is showing. It goes away at the end."""
    from tqdm import tqdm

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    in_cell = hasattr(shell, "kernel")
    file, disable = (_CellOutput(), False) if in_cell else (sys.stderr, None)
    settings = {"unit": "case", "leave": False, "delay": 0.5, "miniters": 1}
    with tqdm(total=total, file=file, disable=_has_bar.get() or disable, **settings) as bar:
        token = _has_bar.set(True)
        try:
            yield bar
        finally:
            _has_bar.reset(token)


class _CellOutput:
    """One line that replaces itself. A widget would leave an error in the saved notebook."""

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        line = {"text/plain": text.strip()}
        if self._handle:
            self._handle.update(line, raw=True)
        elif text.strip():
            self._handle = display(line, raw=True, display_id=True)


@contextmanager
def reporting_progress(log: TextIO, title: str, total: int, done: int) -> Iterator[Report]:
    """For a batch: a bar if `log` is a terminal, else one plain line for each case."""
    from tqdm import tqdm

    start, already = time.monotonic(), done
    if already:
        print(f"{title}: {already} of {total} cases are saved already", file=log, flush=True)

    def report(case: str, failures: list[str]) -> None:
        nonlocal done
        done += 1
        bar.update()
        if failures or bar.disable:
            left = tqdm.format_interval((time.monotonic() - start) / (done - already) * (total - done))
            failed = f"  FAILED {', '.join(failures)}" if failures else ""
            bar.write(f"{title} [{done}/{total}, {left} left] {case}{failed}", file=log)
            log.flush()

    with tqdm(desc=title, total=total, initial=done, unit="case", file=log, disable=None) as bar:
        yield report
