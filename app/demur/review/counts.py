"""Running counts, changed in the same transaction as the cases that they count."""

import time
from collections import Counter

from sqlalchemy import Connection

from demur.monitor.tallies import Daily, Hourly, TallyChanges
from demur.review import tables
from demur.review.case_state import StoredCase
from demur.storage.counters import add_amounts
from demur.tasks.task import Task


class CountChanges:
    """Changes to the counts, gathered so that each table takes one statement."""

    def __init__(self) -> None:
        self.tallies = TallyChanges()
        self._backlog: Counter[tuple[str, ...]] = Counter()
        self._groups: Counter[tuple[str, ...]] = Counter()

    def accepted_in_group(self, group: str, model: str, label: str) -> None:
        self._groups[group, model, "accepted", label] += 1

    def opened(self, case: StoredCase) -> None:
        measure = Hourly.ACCEPTED if case.audit else Hourly.REFERRED
        self.tallies.hourly(case.stream_id, measure, case.created_at)
        self._count(case, 1, case.created_at)

    def changed(self, before: StoredCase, now: StoredCase, at: float, task: Task) -> None:
        self._count(before, -1, at, right=before.agrees_with(before.label, task))
        self._count(now, 1, at, right=now.agrees_with(now.label, task))
        if before.revision == 0:
            waited = max(0, round(1_000 * (at - now.created_at)))
            self.tallies.hourly(now.stream_id, Hourly.ANSWERED, at)
            self.tallies.hourly(now.stream_id, Hourly.WAITED_MS, at, waited)

    def removed(self, case: StoredCase) -> None:
        """A case's verdict stays in the counts, so that deleting it cannot hide an error."""
        if case.state == "open":
            self._count(case, -1, time.time())
            if case.group_name is not None and case.audit:
                self.accepted_in_group(case.group_name, case.model, case.predicted)
            elif case.group_name is not None:
                self._groups[case.group_name, case.model, "deleted", ""] += 1
        elif case.state == "disputed":
            self._backlog[case.model, case.predicted, case.first_reviewer] -= 1
            self._daily(case, Daily.AUDIT_DISPUTED, case.predicted, -1)

    def left_the_sample(self, case: StoredCase) -> None:
        self._daily(case, Daily.SAMPLE_DELETED, "", 1)

    def write(self, connection: Connection) -> None:
        """Call this last. The tables go in one order, so that replicas cannot deadlock."""
        add_amounts(connection, tables.group_tallies, self._groups, changed_at=time.time())
        self.tallies.write(connection)
        add_amounts(connection, tables.backlog, self._backlog)

    def _count(self, case: StoredCase, sign: int, at: float, right: bool = False) -> None:
        if case.state == "open":
            self.tallies.hourly(case.stream_id, Hourly.BACKLOG_CHANGE, at, sign)
        if case.state != "closed":
            self._backlog[case.model, case.predicted, case.first_reviewer] += sign
        for measure, label in _daily_measures(case, right):
            self._daily(case, measure, label, sign)
        if case.group_name is not None:
            for name, label in _group_measures(case):
                self._groups[case.group_name, case.model, name, label] += sign

    def _daily(self, case: StoredCase, measure: Daily, label: str, amount: int) -> None:
        self.tallies.daily(case.stream_id, measure, label, case.created_at, amount)


def _daily_measures(case: StoredCase, right: bool) -> list[tuple[Daily, str]]:
    waiting = case.outcome is None
    judged = case.outcome in ("label", "none_of_these")
    by_prediction = {
        Daily.AUDIT_OPEN: case.audit and waiting,
        Daily.AUDIT_RIGHT: case.audit and right,
        Daily.AUDIT_WRONG: case.audit and judged and not right,
        Daily.AUDIT_UNUSABLE: case.audit and case.outcome == "unusable",
        Daily.AUDIT_DISPUTED: case.state == "disputed",
        Daily.AUDIT_OVERTURNED: case.overturned,
        Daily.REFERRAL_RIGHT: not case.audit and right,
        Daily.REFERRAL_WRONG: not case.audit and judged and not right,
        Daily.SAMPLE_OPEN: case.sampled and waiting,
    }
    measures = [(measure, case.predicted) for measure, holds in by_prediction.items() if holds]
    if case.sampled and case.label is not None:
        measures.append((Daily.SAMPLE_TRUE, case.label))
        if case.audit and not right:
            measures.append((Daily.SAMPLE_MISSED, case.label))
    return measures


def _group_measures(case: StoredCase) -> list[tuple[str, str]]:
    if case.outcome is None:
        return [("accepted", case.predicted), ("open_audits", "")] if case.audit else [("open", "")]
    return [(case.outcome, "")] if case.label is None else [("reviewed", case.label)]
