"""Collecting predictions in memory, and adding them to the counts and the drift state in bulk."""

import logging
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, select, update

from demur.core.errors import StorageError
from demur.monitor.drift import Detector, DriftState, Observation
from demur.monitor.ledger import streams, tables
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.groups import first_images
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import Stream
from demur.monitor.schemas import DriftEvent
from demur.monitor.webhooks.outbox import Outbox
from demur.storage.database import Database

# Requests remembered while the database is away; beyond this, the oldest go uncounted.
MOST_UNSTORED = 100_000
# Refused images remembered, so as to know them when they are sent again.
MOST_REFUSED = 100_000

log = logging.getLogger("demur")


@dataclass(slots=True)
class SeenImage:
    stream: Stream
    entry: LedgerEntry
    # False if an outage makes it no fair sample of the traffic.
    typical: bool = True


@dataclass(slots=True)
class RequestTraffic:
    images: list[SeenImage]
    # The request's own transaction enters it in the ledger.
    counted: bool
    # That transaction has not ended yet.
    pending: bool
    refused: bool = False

    def settle(self, *, stored: bool, retry: bool = False) -> None:
        """Say how the transaction ended. A retry's images were counted the first time."""
        if retry:
            self.images = []
        self.refused = not (stored or retry)
        self.pending = False


class Outages:
    """Marks the images that an outage of the database would make look like drift.

    While referrals are refused, only accepted images get through. Afterwards, the refused ones may
    come again all together. An image sent again has exactly the same score.
    """

    def __init__(self) -> None:
        self.refusing = False
        self._refused: set[tuple[str, float | None]] = set()

    def see(self, request: RequestTraffic) -> None:
        if request.counted and request.images:
            self.refusing = request.refused
        for image in request.images:
            key = image.stream.id, image.entry.score
            image.typical = not self.refusing and key not in self._refused
            if not request.refused:
                self._refused.discard(key)
            elif len(self._refused) < MOST_REFUSED:
                self._refused.add(key)


class TrafficRecorder:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox
        self._requests: deque[RequestTraffic] = deque(maxlen=MOST_UNSTORED)
        self._unstored: deque[RequestTraffic] = deque(maxlen=MOST_UNSTORED)
        self._outages = Outages()
        self._flushing = threading.Lock()

    def note(
        self, images: list[SeenImage], *, counted: bool, pending: bool = False
    ) -> RequestTraffic:
        request = RequestTraffic(images, counted, pending)
        self._requests.append(request)
        return request

    def flush(self) -> None:
        with self._flushing:
            failed_before = bool(self._unstored)
            while self._requests and not self._requests[0].pending:
                request = self._requests.popleft()
                self._outages.see(request)
                if request.images and not request.refused:
                    self._unstored.append(request)
            requests, self._unstored = self._unstored, deque(maxlen=MOST_UNSTORED)
            try:
                self._store(requests)
            except StorageError:
                self._unstored = requests
            else:
                if failed_before:
                    self._outages.refusing = False

    def _store(self, requests: deque[RequestTraffic]) -> None:
        if not requests:
            return
        posting, events = Posting(), []
        by_stream: dict[str, list[SeenImage]] = defaultdict(list)
        for request in requests:
            for image in request.images:
                by_stream[image.stream.id].append(image)
                if not request.counted:
                    posting.add(image.stream, image.entry, keep=False)
                if image.typical:
                    posting.watch(image.stream, image.entry)
        with self._database.writing() as connection:
            for _, images in sorted(by_stream.items()):
                streams.register(connection, images[0].stream)
                events += self._detect_drift(connection, images[0].stream, images)
            posting.write(connection)
        for event in events:
            change = "cleared" if event.alarm.cleared_at else "raised"
            names = (event.model.name, event.policy, event.alarm.signal)
            log.warning("Drift alarm %s for model %s, policy %s: %s.", change, *names)

    def _detect_drift(
        self, connection: Connection, stream: Stream, images: list[SeenImage]
    ) -> list[DriftEvent]:
        """The stream's row is locked, so replicas update one shared state in turn."""
        if stream.evidence is None:
            return []
        entries = [image.entry for image in images if image.typical]
        if stream.unit == "group":
            # Images of one group are alike, and calibration counted only one of them.
            groups = {entry.group_name for entry in entries if entry.group_name is not None}
            first = first_images(connection, stream.id, groups)
            entries = [entry for entry in entries if entry.group_name is None or entry.id in first]
        watched = [
            Observation(datetime.fromtimestamp(entry.at, UTC), entry.referred, entry.score)
            for entry in entries
        ]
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
            for alarm in Detector(stream.evidence).observe(state, watched)
        ]
        stored = state.model_dump(mode="json")
        connection.execute(update(tables.streams).where(this).values(drift=stored))
        for event in events:
            kind = "drift.cleared" if event.alarm.cleared_at else "drift.raised"
            self._outbox.add(connection, kind, event)
        return events
