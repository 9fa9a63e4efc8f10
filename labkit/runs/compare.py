"""Before against after: which rows face each other."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from labkit.errors import unknown_name
from labkit.runs.comparison import Comparison, Pair
from labkit.runs.results import Run, standing
from labkit.runs.rows import Row, device_label, is_timed, rows_by_case, same_passes, sweep_id, under_test
from labkit.runs.speedup import Speedup, speedup, unpaired_speedup
from labkit.runs.standing import subject
from labkit.text.markdown import count


def compare(run: Run, before: str | Run, after: str | None = None, *, force: bool = False) -> Comparison:
    """Compare the times of two impls in one run, or of two saved runs.

    `lk.compare(run, "before", "after")` compares two impls that were timed in turn, and gives a confidence
    interval for each case. `lk.compare(old, new)` matches the rows of two runs by case and impl, and skips
    the peers. It has no intervals, so it reports a change under 5% as `unclear`.

    A case is `incomparable`, even with `force`, if only one side's time includes the forward pass.

    Args:
        run: The run that has both impls, or the old run.
        before: The name of the old impl, or the new run.
        after: The name of the new impl. Omit it for two runs.
        force: Compare two runs even if they come from different kinds of device, used different timing
            methods, or have results of different sizes or dtypes for a case. The table then carries a
            caution.

    Returns:
        An `lk.Comparison`.

    Raises:
        ValueError: The two sides share no case, or differ in a way that needs `force`. Host times are never
            compared with a GPU's, even with `force`.
    """
    if isinstance(run, Run) and isinstance(before, str) and isinstance(after, str):
        return _compare_impls(run, before, after)
    if isinstance(run, Run) and isinstance(before, Run) and after is None:
        return _compare_runs(run, before, force)
    raise TypeError(
        'compare takes a run and two impl names, compare(run, "before", "after"), or two runs, '
        "compare(old, new). Open a saved run with load(folder)."
    )


def _compare_impls(run: Run, before: str, after: str) -> Comparison:
    impls = dict.fromkeys(row["impl"] for row in run.rows)
    for name in (before, after):
        if name not in impls:
            raise unknown_name("impl", name, impls)
    pairs = [
        _pair(contenders.get(before), contenders.get(after), speedup)
        for contenders in rows_by_case(run.rows)
        if before in contenders or after in contenders
    ]
    if not any(pair.before and pair.after for pair in pairs):
        raise ValueError(f"{before!r} and {after!r} never met on a case. Time them in one sweep.")
    _refuse_host_with_gpu([row for pair in pairs for row in pair.rows])
    faults = list(_faults(run, "the run", pairs, only=(before, after)))
    return Comparison(pairs, (before, after), [run.meta], faults=faults)


def _pair(before: Row | None, after: Row | None, measure: Callable[[Row, Row], Speedup]) -> Pair:
    if not (before and after and is_timed(before) and is_timed(after) and same_passes(before, after)):
        return Pair(before, after, None)
    return Pair(before, after, measure(before, after))


def _compare_runs(old: Run, new: Run, force: bool) -> Comparison:
    _refuse_host_with_gpu(old.rows + new.rows)
    by_notebook = all(row.get("notebook") for row in old.rows + new.rows)
    before, after = _keyed(old, by_notebook), _keyed(new, by_notebook)
    if before.keys().isdisjoint(after):
        raise ValueError("The two runs share no case with the same impl, so there is nothing to compare.")
    pairs = [_pair(before.get(key), after.get(key), unpaired_speedup) for key in before | after]
    timed = [pair.rows for pair in pairs if pair.speedup]
    mismatches = list(dict.fromkeys(mismatch for rows in timed for mismatch in _mismatches(*rows)))
    if mismatches and not force:
        raise ValueError(
            f"The two runs are not comparable: {'; '.join(mismatches)}. "
            "Run the same ops on one machine, or force the comparison (force=True, --force)."
        )
    cautions = [f"forced comparison of {mismatch}." for mismatch in mismatches]
    if not all(row["copy_gbps"] for rows in timed for row in rows):
        cautions.append("some rows record no copy speed, and are compared unscaled.")
    faults = [*_faults(old, "the old run", pairs), *_faults(new, "the new run", pairs)]
    return Comparison(pairs, ("old", "new"), [old.meta, new.meta], cautions, faults)


def _keyed(run: Run, by_notebook: bool) -> dict[tuple[Any, ...], Row]:
    """The rows under test, by what they measure. Peers are skipped: the change did not touch them."""
    seen: Counter[tuple[str, ...]] = Counter()
    keyed = {}
    for row in sorted(under_test(run.rows), key=sweep_id):  # repeats of a case pair up in order
        key = (row["notebook"] if by_notebook else "", row["case"], row["impl"])
        seen[key] += 1
        keyed[(*key, seen[key])] = row
    return keyed


def _mismatches(before: Row, after: Row) -> Iterator[str]:
    if device_label(before) != device_label(after):
        yield f"different devices ({device_label(before)}, then {device_label(after)})"
    if before["method"] != after["method"]:
        yield f"different timing methods ({before['method']}, then {after['method']})"
    for column in ("elements", "out_dtype"):  # an op may have been defined anew under its old name
        if before[column] and after[column] and before[column] != after[column]:
            yield f"different results of {after['op']} ({column} {before[column]}, then {after[column]})"


def _refuse_host_with_gpu(rows: list[Row]) -> None:
    if {"host", "cuda"} <= {row["backend"] for row in rows}:
        devices = ", ".join(dict.fromkeys(map(device_label, rows)))
        raise ValueError(
            f"These rows come from different kinds of device: {devices}. "
            "Host times are never compared with a GPU's, forced or not."
        )


def _faults(run: Run, called: str, pairs: Sequence[Pair], only: Collection[str] = ()) -> Iterator[str]:
    """What is amiss in the run that the pairs do not show. Of rows, those of `only` count, or else all."""
    found = standing(run)
    if not found.finished:
        yield f"{called} was cut short"
    if found.missing_rows:
        yield f"the table of {called} lacks {count(found.missing_rows, 'row')}"
    for cause, number in found.unverified.items():
        yield f"the table of {called} has {count(number, 'unverified row')} ({cause})"
    for name in found.failed_notebooks:
        yield f"notebook {name} of {called} stopped early"
    for verdict in found.rejections:
        yield f"the check of {subject(verdict)} did not pass in {called}"
    shown = {id(row) for pair in pairs for row in pair.rows}
    for row in found.failed_rows:
        if id(row) not in shown and (not only or row["impl"] in only):
            yield f"{row['impl']} has the status {row['status']} in {called}"
    if found.idle and not only:
        yield f"a sweep of {called} timed nothing"
