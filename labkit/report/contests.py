"""Who wins and who loses. Every count of losses, in the report and in the explorer, is made here."""

from collections.abc import Sequence
from typing import NamedTuple

from labkit.report.sections import FASTEST_PEER, Section, distinct
from labkit.runs.rows import Row
from labkit.runs.speedup import PAIRED_FLOOR, Speedup, speedup


def is_loss(gain: float) -> bool:
    return 1 / gain - 1 > PAIRED_FLOOR


class Match(NamedTuple):
    """One case, in which both were timed."""

    row: Row
    rival: Row
    speedup: Speedup


class Contest(NamedTuple):
    impl: str
    baseline: str
    matches: Sequence[Match]

    @property
    def losses(self) -> list[Match]:
        """The worst comes first."""
        lost = (match for match in self.matches if is_loss(match.speedup.ratio))
        return sorted(lost, key=lambda match: match.speedup.ratio)

    @property
    def wins(self) -> list[Match]:
        """Unlike a loss, a win must stand out from the noise of the rounds."""
        paired = (match for match in self.matches if match.speedup.low is not None)
        return [match for match in paired if match.speedup.verdict == "faster"]


def contest_in(section: Section) -> Contest:
    """The chosen impl, else labkit or the last under test that has a time, against its baseline."""
    timed = {row["impl"] for row in section.timed}
    baseline = FASTEST_PEER if len(section.baselines) > 1 else section.baselines[0]
    impls = [impl for impl in section.challengers if impl in timed] or section.judged or section.impls
    impls = [impl for impl in impls if section.timed_pairs(impl, baseline)] or impls
    impl = "labkit" if "labkit" in impls else impls[-1]
    return Contest(impl, baseline, [] if impl in section.baselines else _matches(section, impl, baseline))


def against_peers(sections: Sequence[Section]) -> list[Contest]:
    """For each impl that some section's contest holds against a peer, its cases in all the sections."""
    shown = (match for section in sections for match in contest_in(section).matches)
    contests = []
    for impl in distinct(match.row["impl"] for match in shown if _counts(match)):
        matches = (match for section in sections for match in _matches(section, impl, FASTEST_PEER))
        contests.append(Contest(impl, FASTEST_PEER, list(filter(_counts, matches))))
    return contests


def _matches(section: Section, impl: str, baseline: str) -> list[Match]:
    return [Match(row, rival, speedup(rival, row)) for row, rival in section.timed_pairs(impl, baseline)]


def _counts(match: Match) -> bool:
    """Against the peers. The host's times say nothing of a kernel."""
    return bool(match.rival["peer"]) and not match.row["peer"] and match.row["backend"] != "host"
