"""Counting labels that came later for accepted images, and telling whether they are a fair sample.

Truth often comes only for some images, such as those that drew a complaint. Such labels say nothing
of the error rate. They are trusted only for a run of days in which nearly every image got one, and
the images without one then count as unknown, like open audits.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from sqlalchemy import Connection, select

from demur.monitor.promises import Counts, Sample, share
from demur.monitor.tables import tallies
from demur.monitor.tallies import DAY, Daily, Hourly
from demur.monitor.trials import Trial
from demur.schemas.monitoring import LateLabels

LEAST_COVERAGE = 0.9
FEWEST_IMAGES = 100
LABELLED = (Daily.LATE_RIGHT, Daily.LATE_WRONG, Daily.LATE_UNUSABLE)
AUDITED = (
    *(Daily.AUDIT_RIGHT, Daily.AUDIT_WRONG, Daily.AUDIT_UNUSABLE),
    *(Daily.AUDIT_OPEN, Daily.AUDIT_DISPUTED, Daily.AUDIT_DELETED),
)
AS_TRIALS = {
    Daily.LATE_RIGHT: Trial.AUDIT_RIGHT,
    Daily.LATE_WRONG: Trial.AUDIT_WRONG,
    Daily.LATE_MISSED: Trial.MISSED,
}


class LateCounts:
    """One stream's counts, by day."""

    def __init__(self, connection: Connection, stream_id: str) -> None:
        self._days: dict[int, Counts] = defaultdict(lambda: defaultdict(Counter))
        measures = [str(name) for name in (Hourly.ACCEPTED, Daily.LATE_MISSED, *LABELLED, *AUDITED)]
        query = select(tallies).where(
            tallies.c.stream_id == stream_id, tallies.c.measure.in_(measures)
        )
        for row in connection.execute(query):
            self._days[row.period // DAY * DAY][row.measure][row.label] += row.amount
        self._fair_days = self._find_fair_days()

    def summary(self) -> LateLabels:
        days = list(self._days)
        wrong, right = self._sum(days, Daily.LATE_WRONG), self._sum(days, Daily.LATE_RIGHT)
        return LateLabels(
            error=share(wrong, wrong + right),
            unlabelled=self._unlabelled(days),
            fair=self._sum(self._fair_days, Daily.LATE_WRONG, Daily.LATE_RIGHT),
        )

    def joined_with(self, audits: Sample, recent_since: int) -> Sample | None:
        """The audits together with the fair labels, or None if there are none."""
        if not self._fair_days:
            return None
        recent = [day for day in self._fair_days if day >= recent_since]
        return replace(
            audits,
            all_time=self._join(audits.all_time, self._fair_days),
            recent=self._join(audits.recent, recent),
        )

    def _find_fair_days(self) -> list[int]:
        """From the first day that is nearly all labelled to the last, with no day left out."""
        covered = [day for day in self._days if self._is_covered([day])]
        days = [day for day in self._days if covered and min(covered) <= day <= max(covered)]
        return days if self._is_covered(days, FEWEST_IMAGES) else []

    def _is_covered(self, days: list[int], fewest: int = 1) -> bool:
        labelled = self._sum(days, *LABELLED)
        return labelled >= max(fewest, LEAST_COVERAGE * (labelled + self._unlabelled(days)))

    def _unlabelled(self, days: list[int]) -> int:
        return max(0, self._sum(days, Hourly.ACCEPTED) - self._sum(days, *AUDITED, *LABELLED))

    def _sum(self, days: list[int], *measures: str) -> int:
        return sum(self._days[day][measure].total() for day in days for measure in measures)

    def _join(self, audits: Counts, days: list[int]) -> Counts:
        joined = defaultdict(Counter, {measure: each.copy() for measure, each in audits.items()})
        for day in days:
            for measure, trial in AS_TRIALS.items():
                joined[trial].update(self._days[day][measure])
        # An unknown with no class may have had any.
        joined[Trial.AUDIT_DELETED][""] += self._unlabelled(days)
        return joined


def read_late_counts(connection: Connection) -> dict[str, LateCounts]:
    """For each stream that has such labels."""
    query = select(tallies.c.stream_id).where(tallies.c.measure.in_(list(map(str, LABELLED))))
    return {
        each: LateCounts(connection, each) for each in connection.scalars(query.distinct()).all()
    }
