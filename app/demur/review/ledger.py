"""Running counts, changed in the same transaction as the cases that they count."""

import functools
import time
from collections import Counter
from enum import StrEnum
from typing import Any

from sqlalchemy import Connection, Executable, Table

from demur.review import schema
from demur.review.database import insert_into
from demur.review.stored import StoredCase

HOUR = 3_600
DAY = 24 * HOUR


class Hourly(StrEnum):
    """Counted in the hour when it happens."""

    ACCEPTED = "accepted"
    REFERRED = "referred"
    BACKLOG_CHANGE = "backlog_change"
    ANSWERED = "answered"
    WAITED_MS = "waited_ms"


class Daily(StrEnum):
    """Counted on the day when the image came, by the predicted class unless noted."""

    AUDIT_OPEN = "audit_open"
    AUDIT_RIGHT = "audit_right"
    AUDIT_WRONG = "audit_wrong"
    AUDIT_UNUSABLE = "audit_unusable"
    AUDIT_DISPUTED = "audit_disputed"
    AUDIT_OVERTURNED = "audit_overturned"
    REFERRAL_RIGHT = "referral_right"
    REFERRAL_WRONG = "referral_wrong"
    SAMPLE_OPEN = "sample_open"
    SAMPLE_DELETED = "sample_deleted"
    # These two go by the reviewer's class.
    SAMPLE_TRUE = "sample_true"
    SAMPLE_MISSED = "sample_missed"


class Ledger:
    """Changes to the counts, gathered so that each table takes one statement."""

    def __init__(self) -> None:
        self._tallies: Counter[tuple[Any, ...]] = Counter()
        self._backlog: Counter[tuple[Any, ...]] = Counter()
        self._groups: Counter[tuple[Any, ...]] = Counter()

    def happened(self, stream_id: str, measure: Hourly, at: float, amount: int = 1) -> None:
        self._tallies[int(at // HOUR) * HOUR, stream_id, measure.value, ""] += amount

    def accepted_in_group(self, group: str, model: str, label: str) -> None:
        self._groups[group, model, "accepted", label] += 1

    def opened(self, case: StoredCase) -> None:
        measure = Hourly.ACCEPTED if case.audit else Hourly.REFERRED
        self.happened(case.stream_id, measure, case.created_at)
        self._count(case, 1, case.created_at)

    def changed(self, before: StoredCase, now: StoredCase, at: float) -> None:
        self._count(before, -1, at)
        self._count(now, 1, at)
        if before.revision == 0:
            waited = max(0, round(1_000 * (at - now.created_at)))
            self.happened(now.stream_id, Hourly.ANSWERED, at)
            self.happened(now.stream_id, Hourly.WAITED_MS, at, waited)

    def removed(self, case: StoredCase) -> None:
        """A verdict stays in the counts, or deleting a case could hide an error."""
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
        """Call last. Tables and rows go in one order, so that replicas cannot deadlock."""
        for table, changes, more in (
            (schema.group_tallies, self._groups, {"changed_at": time.time()}),
            (schema.tallies, self._tallies, {}),
            (schema.backlog, self._backlog, {}),
        ):
            names = [column.name for column in table.primary_key]
            rows = [
                dict(zip(names, key, strict=True), amount=amount, **more)
                for key, amount in sorted(changes.items())
                if amount
            ]
            if rows:
                connection.execute(_addition(connection.dialect.name, table), rows)

    def _count(self, case: StoredCase, sign: int, at: float) -> None:
        if case.state == "open":
            self.happened(case.stream_id, Hourly.BACKLOG_CHANGE, at, sign)
        if case.state != "closed":
            self._backlog[case.model, case.predicted, case.first_reviewer] += sign
        for measure, label in _daily_measures(case):
            self._daily(case, measure, label, sign)
        if case.group_name is not None:
            for name, label in _group_measures(case):
                self._groups[case.group_name, case.model, name, label] += sign

    def _daily(self, case: StoredCase, measure: Daily, label: str, amount: int) -> None:
        day = int(case.created_at // DAY) * DAY
        self._tallies[day, case.stream_id, measure.value, label] += amount


def _daily_measures(case: StoredCase) -> list[tuple[Daily, str]]:
    waiting, right = case.outcome is None, case.label == case.predicted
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


@functools.cache
def _addition(dialect: str, table: Table) -> Executable:
    insert = insert_into(dialect, table)
    replaced = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={**replaced, "amount": table.c.amount + insert.excluded.amount},
    )
