"""Counting labels that came later for accepted images, and telling whether they are a fair sample.

Truth often comes only for some images, such as those that drew a complaint. Such labels say nothing
of the error rate. They are trusted only for a run of days in which nearly every image got one, and
the images without one then count as unknown, like open audits.
"""

from collections.abc import Mapping

from sqlalchemy import Connection

from demur.monitor.ledger.counts import DAY, Counts, read_periods
from demur.monitor.ledger.measures import Measure
from demur.monitor.schemas import LateLabels
from demur.monitor.shares import share

LEAST_COVERAGE = 0.9
FEWEST_IMAGES = 100
LABELLED = (Measure.LATE_RIGHT, Measure.LATE_WRONG, Measure.LATE_UNUSABLE)
AUDITED = (
    *(Measure.AUDIT_RIGHT, Measure.AUDIT_WRONG, Measure.AUDIT_UNUSABLE),
    *(Measure.AUDIT_OPEN, Measure.AUDIT_DELETED),
)
AS_AUDITS = {
    Measure.LATE_RIGHT: Measure.AUDIT_RIGHT,
    Measure.LATE_WRONG: Measure.AUDIT_WRONG,
    Measure.LATE_UNUSABLE: Measure.AUDIT_UNUSABLE,
    Measure.LATE_MISSED: Measure.MISSED,
    Measure.LATE_PARTLY_RIGHT: Measure.AUDIT_PARTLY_RIGHT,
}


class LateCounts:
    """One stream's counts, by day."""

    def __init__(self, days: Mapping[int, Counts]) -> None:
        self._days = days
        self.fair_days = self._find_fair_days()

    def summary(self) -> LateLabels:
        days = list(self._days)
        wrong, right = self._sum(days, Measure.LATE_WRONG), self._sum(days, Measure.LATE_RIGHT)
        return LateLabels(
            error=share(wrong, wrong + right),
            unlabelled=self._unlabelled(days),
            fair=self._sum(self.fair_days, Measure.LATE_WRONG, Measure.LATE_RIGHT),
        )

    def as_audits(self, since: int) -> Counts:
        """The fair days from then on."""
        days, audits = [day for day in self.fair_days if day >= since], Counts()
        for day in days:
            for measure, audit in AS_AUDITS.items():
                audits[audit].update(self._days[day][measure])
        audits[Measure.AUDIT_DELETED][""] += self._unlabelled(days)
        return audits

    def _find_fair_days(self) -> list[int]:
        """From the first day that is nearly all labelled to the last, with no day left out."""
        covered = [day for day in self._days if self._is_covered([day])]
        days = [day for day in self._days if covered and min(covered) <= day <= max(covered)]
        return days if self._is_covered(days, FEWEST_IMAGES) else []

    def _is_covered(self, days: list[int], fewest: int = 1) -> bool:
        labelled = self._sum(days, *LABELLED)
        return labelled >= max(fewest, LEAST_COVERAGE * (labelled + self._unlabelled(days)))

    def _unlabelled(self, days: list[int]) -> int:
        return max(0, self._sum(days, Measure.ACCEPTED) - self._sum(days, *AUDITED, *LABELLED))

    def _sum(self, days: list[int], *measures: str) -> int:
        return sum(self._days[day].total(*measures) for day in days)


def read_late_counts(connection: Connection, stream_id: str, all_time: Counts) -> LateCounts | None:
    """None if the stream has no such labels."""
    if not all_time.total(*LABELLED):
        return None
    measures = (Measure.ACCEPTED, *AS_AUDITS, *AUDITED)
    return LateCounts(read_periods(connection, [stream_id], measures, DAY))
