"""Running counts for each stream, by hour or by day, from which the monitor reads."""

from collections import Counter
from enum import StrEnum

from sqlalchemy import Connection

from demur.monitor.tables import tallies
from demur.storage.counters import add_amounts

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
    """Counted on the day when the image came, by the predicted class."""

    AUDIT_OPEN = "audit_open"
    AUDIT_RIGHT = "audit_right"
    AUDIT_WRONG = "audit_wrong"
    AUDIT_UNUSABLE = "audit_unusable"
    AUDIT_DISPUTED = "audit_disputed"
    AUDIT_DELETED = "audit_deleted"
    AUDIT_OVERTURNED = "audit_overturned"
    REFERRAL_RIGHT = "referral_right"
    REFERRAL_WRONG = "referral_wrong"
    SAMPLE_DELETED = "sample_deleted"
    # Labels that came later for images with no case. The last goes by the true class.
    LATE_RIGHT = "late_right"
    LATE_WRONG = "late_wrong"
    LATE_UNUSABLE = "late_unusable"
    LATE_MISSED = "late_missed"


class TallyChanges:
    """Amounts to add, gathered so that one statement writes them all."""

    def __init__(self) -> None:
        self._amounts: Counter[tuple[int, str, str, str]] = Counter()

    def hourly(self, stream_id: str, measure: Hourly, at: float, amount: int = 1) -> None:
        self._amounts[int(at // HOUR) * HOUR, stream_id, measure.value, ""] += amount

    def daily(self, stream_id: str, measure: Daily, label: str, at: float, amount: int) -> None:
        self._amounts[int(at // DAY) * DAY, stream_id, measure.value, label] += amount

    def write(self, connection: Connection) -> None:
        add_amounts(connection, tallies, self._amounts)
