"""Collecting predictions in memory, and adding them to the counts and the drift state in bulk."""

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
from demur.schemas.monitoring import DriftEvent
from demur.storage.database import Database
from demur.webhooks.outbox import Outbox

# Requests remembered while the database is away; beyond this, the oldest go uncounted.
MOST_UNSTORED = 100_000

log = logging.getLogger("demur")


@dataclass(slots=True)
class RequestTraffic:
    observations: list[tuple[Stream, Observation]]
    # The request's own transaction adds it to the hourly counts.
    counted: bool
    # That transaction has not ended yet.
    pending: bool

    def settle(self, *, stored: bool) -> None:
        """Forget a request that was refused (it will be sent again) or that was a retry."""
        if not stored:
            self.observations = []
        self.pending = False


class TrafficRecorder:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox
        self._requests: deque[RequestTraffic] = deque(maxlen=MOST_UNSTORED)
        self._flushing = threading.Lock()

    def note(
        self,
        observations: list[tuple[Stream, Observation]],
        *,
        counted: bool,
        pending: bool = False,
    ) -> RequestTraffic:
        request = RequestTraffic(observations, counted, pending)
        self._requests.append(request)
        return request

    def flush(self) -> None:
        with self._flushing:
            ready = []
            while self._requests and not self._requests[0].pending:
                ready.append(self._requests.popleft())
            try:
                self._store(ready)
            except StorageError:
                room = MOST_UNSTORED - len(self._requests)
                self._requests.extendleft(ready[::-1][:room])

    def _store(self, ready: list[RequestTraffic]) -> None:
        changes, used, events = TallyChanges(), {}, []
        by_stream: dict[str, list[Observation]] = defaultdict(list)
        for request in ready:
            for stream, observation in request.observations:
                used[stream.id] = stream
                by_stream[stream.id].append(observation)
                if not request.counted:
                    changes.hourly(stream.id, Hourly.ACCEPTED, observation.at.timestamp())
        if not used:
            return
        with self._database.writing() as connection:
            for stream_id, stream in sorted(used.items()):
                streams.register(connection, stream)
                events += self._detect_drift(connection, stream, by_stream[stream_id])
            changes.write(connection)
        for event in events:
            change = "cleared" if event.alarm.cleared_at else "raised"
            names = (event.model.name, event.policy, event.alarm.signal)
            log.warning("Drift alarm %s for model %s, policy %s: %s.", change, *names)

    def _detect_drift(
        self, connection: Connection, stream: Stream, seen: list[Observation]
    ) -> list[DriftEvent]:
        """The stream's row is locked, so replicas update one shared state in turn."""
        if stream.evidence is None:
            return []
        this = tables.streams.c.id == stream.id
        query = select(tables.streams.c.drift).where(this).with_for_update(key_share=True)
        state = DriftState.model_validate(connection.scalar(query) or {})
        events = [
            DriftEvent(
                model=stream.model,
                policy=stream.policy,
                policy_version=stream.policy_version,
                alarm=alarm,
            )
            for alarm in Detector(stream.evidence).observe(state, seen)
        ]
        stored = state.model_dump(mode="json")
        connection.execute(update(tables.streams).where(this).values(drift=stored))
        for event in events:
            kind = "drift.cleared" if event.alarm.cleared_at else "drift.raised"
            self._outbox.add(connection, kind, event)
        return events
