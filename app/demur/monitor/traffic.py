"""Collecting predictions in memory, and adding them to the counts and the drift state in bulk."""

import logging
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, select, update

from demur.errors import StorageError
from demur.monitor import streams, tables
from demur.monitor.drift import Detector, DriftState, Observation
from demur.monitor.streams import Stream
from demur.monitor.tallies import Hourly, TallyChanges
from demur.monitor.trials import Trial, TrialChanges, first_images
from demur.schemas.monitoring import DriftEvent
from demur.storage.database import Database, insert_into
from demur.webhooks.outbox import Outbox

# Requests remembered while the database is away; beyond this, the oldest go uncounted.
MOST_UNSTORED = 100_000
# Refused images remembered, so as to know them when they are sent again.
MOST_REFUSED = 100_000
# The answers among the unstored requests, which may be masks. Beyond this, the oldest are not kept.
MOST_ANSWER_BYTES = 32 * 2**20

log = logging.getLogger("demur")


class Answer(NamedTuple):
    """What is kept of an image for a label that may come later."""

    case_id: str | None
    predicted: str | None = None
    reference: str | None = None
    group_name: str | None = None
    # As `Task.is_wrong` takes it, in JSON.
    answer: str | None = None


@dataclass(slots=True)
class SeenImage:
    id: str
    stream: Stream
    observation: Observation
    # Set only if the policy was calibrated by group.
    group: str | None
    sampled: bool
    answer: Answer | None = None
    # False if an outage makes it no fair sample of the traffic.
    typical: bool = True


@dataclass(slots=True)
class RequestTraffic:
    images: list[SeenImage]
    # The request's own transaction adds it to the hourly counts.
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
            key = image.stream.id, image.observation.score
            image.typical = not self.refusing and key not in self._refused
            if not request.refused:
                self._refused.discard(key)
            elif len(self._refused) < MOST_REFUSED:
                self._refused.add(key)


class TrafficRecorder:
    def __init__(self, database: Database, outbox: Outbox, keeps_answers: bool = True) -> None:
        self._keeps_answers = keeps_answers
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
                _forget_oldest_answers(requests)
            else:
                if failed_before:
                    self._outages.refusing = False

    def _store(self, requests: deque[RequestTraffic]) -> None:
        if not requests:
            return
        tallies, trials, events = TallyChanges(), TrialChanges(), []
        by_stream: dict[str, list[SeenImage]] = defaultdict(list)
        for request in requests:
            for image in request.images:
                by_stream[image.stream.id].append(image)
                at = image.observation.at.timestamp()
                if not request.counted:
                    tallies.hourly(image.stream.id, Hourly.ACCEPTED, at)
                trials.add(image.stream.id, at, _trial_measures(image))
        with self._database.writing() as connection:
            for _, images in sorted(by_stream.items()):
                streams.register(connection, images[0].stream)
                events += self._detect_drift(connection, images[0].stream, images)
                if self._keeps_answers:
                    _store_answers(connection, images)
            trials.write(connection)
            tallies.write(connection)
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
        # Images of one group are alike, and calibration counted only one of them.
        groups = {image.group for image in images if image.group is not None}
        first = first_images(connection, stream.id, groups) if groups else set()
        watched = [
            image.observation
            for image in images
            if image.typical and (image.group is None or image.id in first)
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


def _forget_oldest_answers(requests: deque[RequestTraffic]) -> None:
    size = 0
    for image in (image for request in reversed(requests) for image in request.images):
        if image.answer and image.answer.answer:
            size += len(image.answer.answer)
            if size > MOST_ANSWER_BYTES:
                image.answer = None


def _store_answers(connection: Connection, images: list[SeenImage]) -> None:
    rows = [
        {"id": image.id, "stream_id": image.stream.id, "at": image.observation.at.timestamp()}
        | image.answer._asdict()
        for image in images
        if image.answer
    ]
    if rows:
        # A commit that seemed to fail, and so is tried again, may have gone through.
        statement = insert_into(connection.dialect.name, tables.answers).on_conflict_do_nothing()
        connection.execute(statement, rows)


def _trial_measures(image: SeenImage) -> list[tuple[str, str]]:
    """What an image counts as before any review. A group is counted where it is stored."""
    measures: list[tuple[str, str]] = []
    if image.group is None and image.typical:
        measures.append((Trial.REFERRED if image.observation.referred else Trial.ACCEPTED, ""))
    if image.group is None and image.stream.unit == "group" and not image.sampled:
        measures.append((Trial.UNSAMPLED, ""))
    return measures
