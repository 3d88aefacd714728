"""What a replica adds to the log outside the transaction of a change: requests, and models."""

import threading
import time
from collections import deque
from collections.abc import Hashable

from demur.core.settings import Settings
from demur.models import known_versions
from demur.models.model_store import ModelStore
from demur.models.version_record import Record
from demur.storage.database import Database
from demur.storage.events import Event, store_events

# A program that polls for a verdict would otherwise fill a log that never shrinks.
REPEAT_SECONDS = 3_600
# Of the events that wait for the database, and of the requests that are known as repeats.
MOST_REMEMBERED = 100_000


class EventLog:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._lock = threading.Lock()
        self._unstored: deque[Event] = deque(maxlen=MOST_REMEMBERED)
        self._seen: set[Hashable] = set()
        self._seen_since = time.time()
        self._logged_records: dict[str, Record] = {}
        self._logged_bundles: dict[str, str] = {}

    def add(self, event: Event, same_as: Hashable | None) -> bool:
        """Queue the event, unless one with this `same_as` came lately. Return whether it did."""
        if event.at > self._seen_since + REPEAT_SECONDS or len(self._seen) >= MOST_REMEMBERED:
            self._seen, self._seen_since = set(), event.at
        if same_as in self._seen:
            return False
        if same_as is not None:
            self._seen.add(same_as)
        with self._lock:
            self._unstored.append(event)
        return True

    def flush(self) -> None:
        with self._lock:
            waiting = list(self._unstored)
        if not waiting:
            return
        with self._database.writing() as connection:
            store_events(connection, waiting)
        stored = {event.id for event in waiting}
        with self._lock:
            while self._unstored and self._unstored[0].id in stored:
                self._unstored.popleft()

    def catch_up(self, models: ModelStore) -> None:
        self.flush()
        for name, record in models.records.items():
            if record != self._logged_records.get(name):
                with self._database.writing() as connection:
                    known_versions.remember(connection, name, record)
                self._logged_records[name] = record
        for name, predictor in models.predictors.items():
            bundle = predictor.bundle
            if bundle.identity != self._logged_bundles.get(name):
                with self._database.writing() as connection:
                    known_versions.log_served(connection, bundle, self._settings.audit_rate)
                self._logged_bundles[name] = bundle.identity
