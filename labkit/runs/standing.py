"""Whether a run passed. `Run.ok`, the exit status, the report's headline and the gate all ask here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from labkit.runs.rows import Row, grouped, is_failure, is_timed, sweep_id, under_test
from labkit.text.markdown import count

Record: TypeAlias = Mapping[str, Any]  # of a verdict


class Standing:
    def __init__(self, rows: Sequence[Row], meta: Mapping[str, Any], verdicts: Sequence[Record]) -> None:
        self._rows, self._verdicts, self._strict = rows, verdicts, bool(meta.get("strict"))
        self.failed_notebooks: Mapping[str, str] = meta.get("failed_notebooks") or {}
        self.interrupted = bool(meta.get("interrupted"))
        self.pending_notebooks: Sequence[str] = meta.get("pending_notebooks") or ()
        self.finished = not (meta.get("unfinished") or self.interrupted or self.pending_notebooks)
        self.unverified = Counter(row["unverified"] for row in rows if row.get("unverified"))  # by the cause
        self.missing_rows: int = meta.get("missing_rows") or 0  # which may have been failures
        self.failed_rows = list(filter(is_failure, rows))
        self.intended = [each for each in verdicts if not each["ok"] and each.get("expected")]
        self.rejections = [each for each in verdicts if not each["ok"] and not each.get("expected")]
        self.failed_checks = [each for each in self.rejections if self._strict or not each.get("tolerated")]
        self.idle = [] if self.interrupted else self._idle()

    @property
    def failed(self) -> bool:
        return bool(self.failed_rows or self.failed_checks or self.failed_notebooks or self.idle)

    @property
    def ok(self) -> bool:
        return self.finished and not (self.failed or self.missing_rows or self.unverified)

    @property
    def headline(self) -> str:
        if self.failed:
            return "Failed"
        if self.interrupted:
            return "Interrupted"
        if not self.finished:
            return "Unfinished"
        if self.missing_rows:
            return "Incomplete"
        if self.unverified:
            return "Unverified"
        if self.rejections:
            return f"{count(len(self.rejections), 'check')} did not pass"
        has_proof = any(each["ok"] for each in self._verdicts) or any(map(is_timed, self._rows))
        return "Passed" if has_proof else "Nothing measured"

    def _idle(self) -> list[str]:
        """Work that was asked for and never ran, where no failure says why."""
        found = []
        for (notebook, number), rows in grouped(self._rows, sweep_id).items():
            if not any(is_timed(row) or is_failure(row) for row in under_test(rows)):
                first = under_test(rows)[0]
                where = (
                    f"sweep {number} of {notebook}"
                    if notebook
                    else f"the sweep of {first['op'] or first['case']}"
                )
                cause = f" ({first['detail']})" if first["detail"] else ""
                found.append(f"Nothing was timed in {where}: {first['impl']} is {first['status']}{cause}.")
        tried = any(each["ok"] or each.get("passed") or each.get("failed") for each in self._verdicts)
        if not (self._rows or tried or self.failed_notebooks) and self.finished:
            if self._verdicts:
                found.append("Nothing ran: every case of every check was skipped.")
            elif self._strict:
                found.append("Nothing ran: no notebook called lk.check or lk.sweep.")
        return found


def subject(verdict: Record) -> str:
    """Such as "draft as relu"."""
    return f"{verdict.get('impl', 'an impl')} as {verdict.get('op', 'its op')}"


def with_marks(records: Iterable[Record]) -> list[Record]:
    """`expect_failure` sends a verdict's record a second time, marked. That one takes the first's place."""
    merged: list[Record] = []
    for record in records:
        unmarked = {**record, "expected": False}
        if record.get("expected") and unmarked in merged:
            merged[merged.index(unmarked)] = record
        else:
            merged.append(record)
    return merged
