"""Progress by case, with the time left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:  # a worker shows no progress, and starts sooner without tqdm
    from tqdm import tqdm

Report = Callable[[str, list[str]], None]  # takes a finished case's key, and its failures


def progress_bar(total: int) -> "tqdm":
    """A widget in a notebook, a bar on a terminal, and nothing elsewhere. It goes away at the end."""
    from tqdm import auto

    return auto.tqdm(total=total, unit="case", leave=False, disable=None, delay=0.5)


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
