"""Keeping a restored backup from bringing back what was erased or revoked after it was made."""

from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, select, update

from demur.access.keys import NOT_REVOKED, keys
from demur.core.errors import OptionError
from demur.monitor.guard.state import guards, read_states, restore_states
from demur.monitor.ledger import groups
from demur.monitor.ledger.streams import stream_ids_of
from demur.review import erasure, record
from demur.review.schemas import AnswerSearch
from demur.storage.events import Event, events, store_events

EVENTS_AT_ONCE = 1_000


@dataclass
class Repeated:
    answers: int = 0
    groups: list[str] = field(default_factory=list)
    keys: int = 0


def catch_up(restored: Connection, previous: Connection) -> Repeated:
    """Take over the log of the replaced database, and all that it erased, revoked or held."""
    if not set(stream_ids_of(restored)) <= set(stream_ids_of(previous)):
        raise OptionError("The backup is not from the database that --previous names.")
    done, has_erased_group = Repeated(), False
    query = select(events).order_by(events.c.at).execution_options(yield_per=EVENTS_AT_ONCE)
    for rows in previous.execute(query).partitions():
        is_among = events.c.id.in_([row.id for row in rows])
        known = set(restored.scalars(select(events.c.id).where(is_among)))
        later = [Event.of(row) for row in rows if row.id not in known]
        store_events(restored, later)
        for event in later:
            has_erased_group |= event.action == erasure.GROUP_ERASED
            if event.action == erasure.ERASED:
                removed = erasure.remove(restored, event.details["answers"])
                done.answers += len(removed.answers)
                done.groups += removed.groups
    if has_erased_group:
        # The log names no group. But only erasure and retention make a database forget one.
        for name in sorted(groups.all_names(restored) - groups.all_names(previous)):
            done.answers += _remove_group(restored, name)
            done.groups.append(name)
    revoked = select(keys.c.digest, keys.c.revoked_at).where(keys.c.revoked_at.is_not(None))
    for digest, revoked_at in previous.execute(revoked):
        live = update(keys).where(keys.c.digest == digest, NOT_REVOKED)
        done.keys += restored.execute(live.values(revoked_at=revoked_at)).rowcount
    # Or a model would answer alone while the log says that it is held.
    restored.execute(delete(guards))
    restore_states(restored, read_states(previous))
    return done


def _remove_group(connection: Connection, name: str) -> int:
    wanted, removed = AnswerSearch(group=name, limit=erasure.ANSWERS_AT_ONCE), 0
    while True:
        ids = record.find_ids(connection, wanted)
        if not ids:
            groups.forget_name(connection, name)
            return removed
        removed += len(erasure.remove(connection, ids).answers)
