"""Running counts, changed in the same transaction as the cases that they count.

A disputed audit waits in every count, as an open one does.
"""

import time
from collections import Counter

from sqlalchemy import Connection, select

from demur.monitor import screening
from demur.monitor.tallies import Daily, Hourly, TallyChanges
from demur.monitor.trials import Measures, Trial, TrialChanges
from demur.review import tables
from demur.review.case_state import StoredCase
from demur.schemas.assessment import Assessment
from demur.storage.counters import add_amounts


class CountChanges:
    """Changes to the counts, gathered so that each table takes one statement."""

    def __init__(self) -> None:
        self.tallies = TallyChanges()
        self.trials = TrialChanges()
        self._backlog: Counter[tuple[str, ...]] = Counter()
        self._groups: Counter[tuple[str, ...]] = Counter()
        self._screened: list[tuple[StoredCase, tuple[str, ...]]] = []

    def accepted_in_group(self, group: str, model: str, label: str) -> None:
        self._groups[group, model, "accepted", label] += 1

    def opened(self, case: StoredCase) -> None:
        measure = Hourly.ACCEPTED if case.audit else Hourly.REFERRED
        self.tallies.hourly(case.stream_id, measure, case.created_at)
        self._count(case, 1, case.created_at)
        self._trial(case, [], _trial_measures(case))

    def changed(
        self, before: StoredCase, now: StoredCase, at: float, labels: tuple[str, ...]
    ) -> None:
        self._count(before, -1, at)
        self._count(now, 1, at)
        self._trial(now, _trial_measures(before), _trial_measures(now))
        if now.sampled and len(labels) == 2:
            self._screened.append((now, labels))
        if before.revision == 0:
            waited = max(0, round(1_000 * (at - now.created_at)))
            self.tallies.hourly(now.stream_id, Hourly.ANSWERED, at)
            self.tallies.hourly(now.stream_id, Hourly.WAITED_MS, at, waited)

    def removed(self, case: StoredCase) -> None:
        """A closed case stays in the counts, and a waiting one stays unknown for ever.

        So deleting a case can neither hide an error nor help a promise.
        """
        if case.state == "closed":
            return
        self._count(case, -1, time.time())
        deleted = Trial.AUDIT_DELETED if case.audit else Trial.REFERRAL_DELETED
        self._trial(case, _trial_measures(case), [(deleted, case.predicted)])
        if case.audit:
            self._daily(case, Daily.AUDIT_DELETED, case.predicted, 1)
        if case.group_name is not None and case.audit:
            self.accepted_in_group(case.group_name, case.model, case.predicted)
        elif case.group_name is not None:
            self._groups[case.group_name, case.model, "deleted", ""] += 1

    def left_the_sample(self, case: StoredCase) -> None:
        self._daily(case, Daily.SAMPLE_DELETED, "", 1)

    def write(self, connection: Connection) -> None:
        """Call this last. The tables go in one order, so that replicas cannot deadlock."""
        for case, classes in self._screened:
            _record_screened(connection, case, classes)
        self.trials.write(connection)
        add_amounts(connection, tables.group_tallies, self._groups, changed_at=time.time())
        self.tallies.write(connection)
        add_amounts(connection, tables.backlog, self._backlog)

    def _count(self, case: StoredCase, sign: int, at: float) -> None:
        if case.state != "closed":
            self.tallies.hourly(case.stream_id, Hourly.BACKLOG_CHANGE, at, sign)
            self._backlog[case.model, case.predicted, case.first_reviewer] += sign
        for measure in _daily_measures(case):
            self._daily(case, measure, case.predicted, sign)
        if case.group_name is not None:
            for name, label in _group_measures(case):
                self._groups[case.group_name, case.model, name, label] += sign

    def _daily(self, case: StoredCase, measure: Daily, label: str, amount: int) -> None:
        self.tallies.daily(case.stream_id, measure, label, case.created_at, amount)

    def _trial(self, case: StoredCase, before: Measures, now: Measures) -> None:
        if case.sampled:
            self.trials.case_changed(
                case.stream_id, case.group_name, case.id, case.created_at, before, now
            )


def _record_screened(connection: Connection, case: StoredCase, classes: tuple[str, ...]) -> None:
    query = select(tables.originals.c.assessment).where(tables.originals.c.case_id == case.id)
    assessment = Assessment.model_validate_json(connection.execute(query).scalar_one())
    label = case.label if case.state == "closed" and case.label in classes else None
    screening.record(
        connection, classes, case.stream_id, case.created_at, case.lottery, assessment, label
    )


def _daily_measures(case: StoredCase) -> list[Daily]:
    closed, right = case.state == "closed", case.agrees
    wrong = closed and case.outcome != "unusable" and not right
    measures = {
        Daily.AUDIT_OPEN: case.audit and case.state == "open",
        Daily.AUDIT_DISPUTED: case.state == "disputed",
        Daily.AUDIT_RIGHT: case.audit and right,
        Daily.AUDIT_WRONG: case.audit and wrong,
        Daily.AUDIT_UNUSABLE: case.audit and closed and case.outcome == "unusable",
        Daily.AUDIT_OVERTURNED: case.overturned,
        Daily.REFERRAL_RIGHT: not case.audit and right,
        Daily.REFERRAL_WRONG: not case.audit and wrong,
    }
    return [measure for measure, holds in measures.items() if holds]


def _trial_measures(case: StoredCase) -> Measures:
    if case.state != "closed":
        return [(Trial.AUDIT_OPEN if case.audit else Trial.REFERRAL_OPEN, case.predicted)]
    measures = []
    if case.audit and case.outcome != "unusable":
        measures.append((Trial.AUDIT_RIGHT if case.agrees else Trial.AUDIT_WRONG, case.predicted))
    if case.label is not None:
        measures.append((Trial.TRUE, case.label))
        if case.audit and not case.agrees:
            measures.append((Trial.MISSED, case.label))
    return measures


def _group_measures(case: StoredCase) -> list[tuple[str, str]]:
    if case.state != "closed":
        return [("accepted", case.predicted), ("open_audits", "")] if case.audit else [("open", "")]
    return [("reviewed", case.label or "") if case.outcome == "label" else (str(case.outcome), "")]
