"""The report's first screen: what ran, which peers were wrong, and where each impl wins and loses."""

import re
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from labkit.report import tables
from labkit.report.contests import Contest, against_peers, contest_in
from labkit.report.sections import Section
from labkit.runs.rows import Row, case_label, is_failure, is_timed
from labkit.runs.speedup import PAIRED_FLOOR, ratio_text
from labkit.text.markdown import count
from labkit.text.table import Cell, Table, figure, whole

_MOST_NAMED = 3
_REPEATED = re.compile(r"\b(\w+\[[\dx]*\])(?:; \1){2,}(?=;|$)")
_HEADER = ["Sweep", "Impl", "Cases", "Not timed", "Mean", "Worst", "Of", "Against", "Speed-up", "Won", "Lost"]
_NOTE = (
    f"Means are geometric. A case is lost if it is more than {PAIRED_FLOOR:.1%} slower, "
    "and won if it is as much faster, beyond the noise."
)


def summary(sections: Sequence[Section]) -> dict[str, Any]:
    # Of an impl's one case, its line in the table says enough, unless it is a loss.
    told = [each for each in against_peers(sections) if len(each.matches) > 1 or each.losses]
    return {
        "scores": [(contest.impl, _score(contest)) for contest in told],
        "wrong_peers": _wrong_peers(sections),
        "sweeps": Table(_HEADER, map(_line, sections)),
        "sweeps_note": _NOTE,
    }


def _score(contest: Contest) -> str:
    wins, losses, total = contest.wins, contest.losses, len(contest.matches)
    text = (
        f"against the fastest peer in {count(total, 'case')}: "
        f"{len(wins)} won, {total - len(wins) - len(losses)} too close to call, {len(losses)} lost."
    )
    if wins:
        best = max(wins, key=lambda match: match.speedup.ratio)
        text += f" Largest win: {_short_label(best.row)}, {ratio_text(best.speedup.ratio)}×."
    if losses:
        worst = (
            f"{_short_label(row)}, {1 / speedup.ratio - 1:.1%} slower than {rival['impl']}"
            for row, rival, speedup in losses[:_MOST_NAMED]
        )
        text += f" Largest {'losses' if len(losses) > 1 else 'loss'}: {'; '.join(worst)}."
    return text


def _short_label(row: Row) -> str:
    """Attention's three equal operands would fill a line."""
    return _REPEATED.sub(lambda found: f"{found[0].count(';') + 1} × {found[1]}", case_label(row))


def _wrong_peers(sections: Sequence[Section]) -> str:
    wrong = [row for each in sections for row in each.rows if row["status"] == "wrong" and row["peer"]]
    named = "; ".join(f"{row['impl']} on {_short_label(row)}" for row in wrong[:_MOST_NAMED])
    return named + (f"; and {len(wrong) - _MOST_NAMED} more" if len(wrong) > _MOST_NAMED else "")


def _line(section: Section) -> list[Cell | str]:
    contest = contest_in(section)
    rows = [row for row in section.rows if row["impl"] == contest.impl]
    untimed = [row for row in rows if not is_timed(row)]
    percents = section.percents(contest.impl, section.rating)
    line: list[Cell | str] = [
        section.title,
        contest.impl,
        whole(len(rows)),
        Cell(tables.tally(untimed), alarm=any(map(is_failure, untimed))),
        figure(geometric_mean(percents) if percents else None),
        figure(min(percents, default=None)),
        section.rating.heading if percents else "",
    ]
    if not contest.matches:
        return [*line, "", "", "", ""]
    gain = tables.mean_ratio([match.speedup.ratio for match in contest.matches], len(rows))
    lost = whole(len(contest.losses))._replace(alarm=bool(contest.losses))
    return [*line, contest.baseline, gain, whole(len(contest.wins)), lost]
