"""Removing answers with all that belongs to them. Deleting, erasing and retention all do it here.

The counts are left as they are, and a case leaves an entry with no name, for the guard and the fair
sample. So removing an answer can neither hide an error nor help a promise.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, select, update

from demur.monitor.ledger import groups
from demur.monitor.ledger.entries import entry_of_case, read_entries
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import read_streams
from demur.monitor.ledger.tables import ON_RECORD, ledger
from demur.monitor.webhooks.outbox import Outbox
from demur.review import record
from demur.review.intake import ERASED_RECEIPT
from demur.review.schemas import AnswerSearch, DeletedCase
from demur.review.stored_cases import StoredCase, read_case, recount_backlog
from demur.review.tables import cases, kept_images, receipts
from demur.storage.events import Event, events, record_event, store_events

ERASED, GROUP_ERASED = "answers.erased", "group.erased"
# Short transactions, so that predictions can commit in between.
ANSWERS_AT_ONCE = 100


@dataclass(frozen=True)
class Removed:
    answers: list[str] = field(default_factory=list)
    cases: list[StoredCase] = field(default_factory=list)
    # The groups that had no other image, and so have lost their names.
    groups: list[str] = field(default_factory=list)

    @property
    def ids(self) -> dict[str, list[str]]:
        """What the log keeps."""
        return {"answers": self.answers, "cases": [case.id for case in self.cases]}


def remove(connection: Connection, ids: Sequence[str]) -> Removed:
    """Whatever else belongs to a case goes with it, by its foreign key."""
    # This comes first, so that a hold cannot make a case of one of them from here on.
    connection.execute(delete(kept_images).where(kept_images.c.entry_id.in_(ids)))
    these = ledger.c.id.in_(ids)
    theirs = select(cases).where(cases.c.id.in_(select(ledger.c.case_id).where(these)))
    rows = connection.execute(theirs.order_by(cases.c.id).with_for_update())
    stored = [StoredCase(*row) for row in rows]
    entries = read_entries(connection, these, ON_RECORD, lock=True)
    connection.execute(delete(cases).where(cases.c.id.in_([case.id for case in stored])))
    keys = {entry.receipt for entry in entries if entry.receipt}
    connection.execute(update(receipts).where(receipts.c.key.in_(keys)).values(ERASED_RECEIPT))
    streams, posting = read_streams(connection, {entry.stream_id for entry in entries}), Posting()
    for entry in entries:
        posting.remove(streams[entry.stream_id], entry)
    posting.write(connection)
    names = sorted({entry.group_name for entry in entries if entry.group_name is not None})
    emptied = [name for name in names if groups.is_emptied(connection, name)]
    for name in emptied:
        groups.forget_name(connection, name)
    recount_backlog(connection, stored, [])
    return Removed([entry.id for entry in entries], stored, emptied)


def erase(connection: Connection, outbox: Outbox, ids: Sequence[str], by: str) -> Removed:
    """Remove them on someone's request, which the log and the webhook are told of."""
    removed = remove(connection, ids) if ids else Removed()
    for case in removed.cases:
        outbox.add(connection, "case.deleted", DeletedCase(id=case.id, revision=case.revision + 1))
    if removed.answers:
        only_case = removed.cases[0].id if len(removed.cases) == 1 else None
        store_events(connection, [Event(by, ERASED, None, removed.ids, only_case)])
    return removed


def erase_case(connection: Connection, outbox: Outbox, case_id: str, by: str) -> Removed:
    read_case(connection, case_id, lock=True)
    return erase(connection, outbox, [entry_of_case(connection, case_id).id], by)


def erase_some(connection: Connection, outbox: Outbox, wanted: AnswerSearch, by: str) -> Removed:
    """One batch of the answers that a search finds. Call it until it removes none."""
    found = record.find_ids(connection, wanted.model_copy(update={"limit": ANSWERS_AT_ONCE}))
    return erase(connection, outbox, found, by)


def erase_group_name(
    connection: Connection, name: str, part: str, by: str, *, had_answers: bool
) -> bool:
    """Call this once its answers are gone. Return whether there was such a group."""
    existed = groups.forget_name(connection, name, part) or had_answers
    if existed:
        record_event(connection, by, GROUP_ERASED)
    return existed


def were_erased(connection: Connection, case_ids: Collection[str], since: float) -> bool:
    query = select(events.c.details).where(events.c.action == ERASED, events.c.at >= since)
    erased = {case for details in connection.scalars(query) for case in details["cases"]}
    return not erased.isdisjoint(case_ids)
