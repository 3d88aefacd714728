"""Gathering what each prediction says about the traffic, and storing it a few at a time."""

import logging
import threading
from collections import defaultdict, deque
from dataclasses import dataclass

from sqlalchemy import Connection, select, update

from demur.errors import StorageError
from demur.monitor import streams, tables
from demur.monitor.drift import Detector, DriftState, Observation
from demur.monitor.streams import Stream
from demur.monitor.tallies import Hourly, TallyChanges
from demur.schemas.monitoring import Alarm, DriftEvent
from demur.storage.database import Database
from demur.webhooks.outbox import Outbox

# Requests remembered while the database is away; beyond this, the oldest go uncounted.
MOST_UNSTORED = 100_000

log = logging.getLogger("demur")


@dataclass(slots=True)
class Notes:
    """Of one request."""

    observations: list[tuple[Stream, Observation]]
    counted: bool
    pending: bool

    def settle(self, *, stored: bool) -> None:
        """A refused request will come again, and a repeated one was seen before."""
        if not stored:
            self.observations = []
        self.pending = False


class TrafficRecorder:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox
        self._notes: deque[Notes] = deque(maxlen=MOST_UNSTORED)
        self._detectors: dict[str, Detector | None] = {}
        self._flushing = threading.Lock()

    def note(
        self,
        observations: list[tuple[Stream, Observation]],
        *,
        counted: bool,
        pending: bool = False,
    ) -> Notes:
        notes = Notes(observations, counted, pending)
        self._notes.append(notes)
        return notes

    def flush(self) -> None:
        with self._flushing:
            ready = []
            while self._notes and not self._notes[0].pending:
                ready.append(self._notes.popleft())
            try:
                self._store(ready)
            except StorageError:
                room = MOST_UNSTORED - len(self._notes)
                self._notes.extendleft(ready[::-1][:room])

    def _store(self, ready: list[Notes]) -> None:
        changes, used = TallyChanges(), {}
        by_stream: dict[str, list[Observation]] = defaultdict(list)
        for notes in ready:
            for stream, observation in notes.observations:
                used[stream.id] = stream
                by_stream[stream.id].append(observation)
                if not notes.counted:
                    changes.hourly(stream.id, Hourly.ACCEPTED, observation.at)
        if not used:
            return
        new = {
            stream_id: Detector(stream.evidence) if stream.evidence else None
            for stream_id, stream in used.items()
            if stream_id not in self._detectors
        }
        detectors, events = self._detectors | new, []
        with self._database.writing() as connection:
            for stream_id, stream in sorted(used.items()):
                if stream_id in new:
                    streams.register(connection, stream)
                if detector := detectors[stream_id]:
                    events += self._advance(connection, stream, detector, by_stream[stream_id])
            changes.write(connection)
        self._detectors = detectors
        for event in events:
            change = "cleared" if event.alarm.cleared_at else "raised"
            names = (event.model.name, event.policy, event.alarm.signal)
            log.warning("Drift alarm %s for model %s, policy %s: %s.", change, *names)

    def _advance(
        self, connection: Connection, stream: Stream, detector: Detector, seen: list[Observation]
    ) -> list[DriftEvent]:
        """Replicas take turns at one detector, so it sees all the traffic."""
        this = tables.streams.c.id == stream.id
        query = select(tables.streams.c.drift).where(this).with_for_update(key_share=True)
        state = DriftState.model_validate(connection.scalar(query) or {})
        events = [
            DriftEvent(
                model=stream.model,
                policy=stream.policy,
                policy_version=stream.policy_version,
                alarm=Alarm.model_validate(alarm.model_dump()),
            )
            for alarm in detector.observe(state, seen)
        ]
        stored = state.model_dump(mode="json")
        connection.execute(update(tables.streams).where(this).values(drift=stored))
        for event in events:
            kind = "drift.cleared" if event.alarm.cleared_at else "drift.raised"
            self._outbox.add(connection, kind, event)
        return events
