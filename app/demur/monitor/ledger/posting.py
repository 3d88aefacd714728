"""The only way to change the ledger: an entry and the counts that follow from it go together."""

import time
import uuid
from collections import Counter, defaultdict
from dataclasses import replace

from sqlalchemy import Connection, delete, update

from demur.monitor.ledger import groups
from demur.monitor.ledger.counts import ALL_TIME, ALL_TRAFFIC, DAY, HOUR, Unit, group_part, start_of
from demur.monitor.ledger.entries import EntryState, LedgerEntry
from demur.monitor.ledger.groups import GroupKey, GroupUnit
from demur.monitor.ledger.measures import (
    Measure,
    Measures,
    cost_measures,
    group_measures,
    guard_measures,
    hourly_measures,
    sample_measures,
    verdict_measures,
)
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import counts, ledger
from demur.storage.database import add_amounts, insert_into


class Posting:
    """Changes to the ledger, gathered so that a few statements write them all."""

    def __init__(self) -> None:
        self._new: list[LedgerEntry] = []
        self._deleted: list[str] = []
        self._updates: dict[str, dict[str, object]] = {}
        self._amounts: Counter[tuple[str, int, str, str, str, str]] = Counter()
        # For policies that were calibrated by group: the new images, and by entry its measures.
        self._joining: dict[GroupKey, list[LedgerEntry]] = defaultdict(list)
        self._in_groups: dict[GroupKey, dict[str, Measures]] = defaultdict(dict)

    def add(self, stream: Stream, entry: LedgerEntry, *, keep: bool = True) -> None:
        """Without `keep`, the answer is only counted."""
        if keep:
            self._new.append(entry)
        self.flow(stream, Measure.ACCEPTED if entry.went_out_alone else Measure.REFERRED, entry.at)
        self._count(stream, entry, 1, entry.at)
        if stream.unit == "group" and entry.is_under_promise:
            if entry.group_name is not None:
                self._joining[stream.id, entry.group_name].append(entry)
            elif not entry.sampled:
                self._daily(stream.id, Unit.GROUP, entry.at, [(Measure.UNSAMPLED, "")])

    def change(self, stream: Stream, before: LedgerEntry, after: LedgerEntry) -> None:
        now = time.time()
        self._count(stream, before, -1, now)
        self._count(stream, after, 1, now)
        changed = {key: value for key, value in vars(after).items() if value != vars(before)[key]}
        self._updates[after.id] = changed

    def remove(self, stream: Stream, entry: LedgerEntry) -> None:
        """A verdict stays in the counts, and a case without one stays unknown for ever.

        A case's entry stays in its group, which so keeps its place in the fair sample. But it gets
        a new id, so that the reply no longer leads to it.
        """
        if entry.group_name is not None:
            place = (group_part(entry.group_name), start_of(entry.at, HOUR), stream.id)
            self._amounts[*place, Unit.IMAGE.value, groups.REMOVED, ""] += 1
        if entry.case_id is None:
            self._deleted.append(entry.id)
            return
        state: EntryState = "deleted" if entry.state == "open" else "closed"
        self.change(stream, entry, replace(entry, case_id=None, state=state))
        self._updates[entry.id] |= dict.fromkeys(("reference", "said", "image_hashes", "receipt"))
        self._updates[entry.id] |= {
            "id": uuid.uuid4().hex,
            "truth": entry.truth if entry.checked else None,
        }

    def watch(self, stream: Stream, entry: LedgerEntry) -> None:
        """Count the policy's decision towards its budget. A group is counted where it is stored."""
        if stream.unit == "image" or entry.group_name is None:
            measure = Measure.POLICY_REFERRED if entry.referred else Measure.POLICY_ACCEPTED
            self._daily(stream.id, Unit(stream.unit), entry.at, [(measure, "")])

    def flow(
        self, stream: Stream, measure: str, at: float, amount: int = 1, label: str = ""
    ) -> None:
        for period in (ALL_TIME, start_of(at, HOUR)):
            key = (ALL_TRAFFIC, period, stream.id, Unit.IMAGE.value, str(measure), label)
            self._amounts[key] += amount

    def time_verdict(self, stream: Stream, at: float, seconds: float) -> None:
        milliseconds = round(1_000 * seconds)
        doublings = str(milliseconds.bit_length())
        for measure, amount in ((Measure.TIMED, 1), (Measure.TIMED_MS, milliseconds)):
            self._daily(stream.id, Unit.IMAGE, at, [(measure, doublings)], amount)

    def write(self, connection: Connection) -> None:
        """The tables go in one order, so that replicas cannot deadlock."""
        if self._new:
            # A commit that seemed to fail, and so is tried again, may have gone through.
            insert = insert_into(connection.dialect.name, ledger).on_conflict_do_nothing()
            connection.execute(insert, [vars(entry) for entry in self._new])
        for entry_id, changed in sorted(self._updates.items()):
            if changed:
                connection.execute(update(ledger).where(ledger.c.id == entry_id), changed)
        if self._deleted:
            connection.execute(delete(ledger).where(ledger.c.id.in_(self._deleted)))
        if self._in_groups:
            self._count_groups(connection)
        add_amounts(connection, counts, self._amounts)

    def _count(self, stream: Stream, entry: LedgerEntry, sign: int, now: float) -> None:
        true_class = stream.class_of(entry.truth)
        of_sample = sample_measures(entry, true_class)
        measures = [*of_sample, *verdict_measures(entry, true_class), *guard_measures(entry)]
        measures += cost_measures(entry, true_class)
        self._daily(stream.id, Unit.IMAGE, entry.at, measures, sign)
        for measure, label in hourly_measures(entry):
            self.flow(stream, measure, entry.at, sign, label)
        if entry.is_waiting:
            self.flow(stream, Measure.BACKLOG_CHANGE, now, sign)
        if entry.group_name is not None:
            place = (group_part(entry.group_name), start_of(now, HOUR), stream.id, Unit.IMAGE.value)
            for measure, label in group_measures(entry, true_class):
                self._amounts[*place, str(measure), label] += sign
        if stream.unit == "group" and entry.group_name is None:
            self._daily(stream.id, Unit.GROUP, entry.at, of_sample, sign)
        elif stream.unit == "group" and entry.group_name is not None and sign > 0:
            self._in_groups[stream.id, entry.group_name][entry.id] = of_sample

    def _daily(
        self, stream_id: str, unit: Unit, at: float, measures: Measures, sign: int = 1
    ) -> None:
        for measure, label in measures:
            for period in (ALL_TIME, start_of(at, DAY)):
                self._amounts[ALL_TRAFFIC, period, stream_id, unit.value, str(measure), label] += (
                    sign
                )

    def _count_groups(self, connection: Connection) -> None:
        growing = groups.growing_groups(connection, {key[0] for key in self._joining})
        begun = [
            GroupUnit(*key, first_at=entries[0].at, first_image=entries[0].id)
            for key, entries in sorted(self._joining.items())
        ]
        locked = groups.lock_groups(connection, self._in_groups, begun)
        for key, group in locked.items():
            self._daily(group.stream_id, group.unit, group.first_at, group.counts_as(), -1)
            if key in growing or not group.images:
                for entry in self._joining[key]:
                    group.add(entry)
            group.measures = self._in_groups[key].get(group.entry_id or "", group.measures)
            self._daily(group.stream_id, group.unit, group.first_at, group.counts_as())
        groups.save_groups(connection, list(locked.values()))
