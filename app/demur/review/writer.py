"""One thread that writes for all predictions, so that concurrent requests share a commit."""

import asyncio
import logging
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby

from sqlalchemy import delete, false, insert

from demur.bundles.bundle import Bundle
from demur.core.errors import DemurError, OptionError, StorageError
from demur.core.given_scores import Scores
from demur.core.settings import Settings
from demur.monitor.guard.guards import Guards
from demur.monitor.ledger import streams
from demur.monitor.ledger.streams import Stream
from demur.monitor.traffic import TrafficRecorder
from demur.review import intake
from demur.review.intake import AnsweredImage, Submission
from demur.review.tables import cases, receipts
from demur.storage.database import Database, close_if_large, logged_reason
from demur.storage.deadlines import TOO_SLOW, wait_for_thread, within
from demur.storage.schema import new_id
from demur.tasks import AnyAssessment

COMMIT_BYTES = 32 * 2**20
COMMIT_REQUESTS = 256
FLUSH_SECONDS = 0.5
# A commit ends at its oldest request's deadline, so it takes none with less of its time left.
LEAST_TIME_LEFT = 0.25

log = logging.getLogger("demur")
PROBE_BYTES = 2**20


@dataclass(frozen=True)
class Waiting:
    submission: Submission
    size: int
    deadline: float
    replies: Future[list[AnyAssessment]] = field(default_factory=Future)


class CaseWriter:
    def __init__(
        self, database: Database, settings: Settings, traffic: TrafficRecorder, guards: Guards
    ) -> None:
        self.traffic = traffic
        self.lottery = random.Random()
        self._database = database
        self.settings, self._guards = settings, guards
        self._seconds = settings.database_seconds
        self._streams: dict[tuple[object, ...], Stream] = {}
        self._registered: set[str] = set()
        self._waiting: queue.SimpleQueue[Waiting | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="demur-writer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Finish what is waiting first."""
        self._waiting.put(None)
        self._thread.join(2 * self._seconds)

    def prepare(
        self,
        bundle: Bundle,
        assessment: AnyAssessment,
        read_image: Callable[[], bytes],
        file_name: str | None,
        reference: str | None,
        group: str | None,
        scores: Scores | None = None,
        part: str = "",
    ) -> AnsweredImage:
        """Decide whether the image becomes a case. It may read the file: call from a worker.

        The assessment must have its task's `for_review`.
        """
        referral = assessment.referral
        since = self._guards.resumed_at(bundle, part)
        policy = (referral.policy, referral.policy_version, referral.calibrated)
        key = (bundle.name, policy, since, part)
        if key not in self._streams:
            self._streams[key] = Stream.of(bundle, referral, since, part)
        return intake.prepare(
            self._streams[key],
            assessment,
            read_image,
            self.settings,
            lottery=self.lottery.random(),
            file_name=file_name,
            reference=reference,
            group=group,
            scores=scores,
        )

    async def submit(self, submission: Submission, reply_bytes: int = 0) -> list[AnyAssessment]:
        """Return the replies once they are committed, so that no kill leaves a hole."""
        must_commit = any(each.keep or each.entry.group_name for each in submission.images)
        if submission.receipt is None and not must_commit:
            # The operator wants no record of such answers. They are counted within a second.
            self.traffic.note(submission.observations, counted=False)
            return submission.assessments
        size = sum(image.size for image in submission.images)
        size += reply_bytes if submission.receipt else 0
        seconds = self._seconds * (2 if size >= COMMIT_BYTES else 1)
        waiting = Waiting(submission, size, time.monotonic() + seconds)
        # The detector needs images in the order they came, not the referred ones bunched up late.
        notes = self.traffic.note(submission.observations, counted=True, pending=True)
        self._waiting.put(waiting)
        stored = retry = False
        try:
            replies = await wait_for_thread(asyncio.wrap_future(waiting.replies), seconds)
            # A retry gets the first reply back, and its images were noted then.
            stored = all(a is b for a, b in zip(replies, submission.assessments, strict=False))
            retry = not stored
            return replies
        except OptionError:  # The key came with another request before.
            retry = True
            raise
        finally:
            notes.settle(stored=stored, retry=retry)

    def _run(self) -> None:
        running, flush_at = True, time.monotonic() + FLUSH_SECONDS
        while running:
            batch, running = self._gather(max(0, flush_at - time.monotonic()))
            # A large request has more time than the others, and so a commit of its own.
            for _, alike in groupby(batch, lambda waiting: waiting.size >= COMMIT_BYTES):
                together = list(alike)
                with within(together[0].deadline - time.monotonic()):
                    self._commit(together)
            if not running or time.monotonic() >= flush_at:
                try:
                    with within(self._seconds):
                        self.traffic.flush()
                except Exception:  # This thread must outlive any one failure.
                    log.exception("The latest counts could not be stored.")
                flush_at = time.monotonic() + FLUSH_SECONDS

    def _gather(self, timeout: float) -> tuple[list[Waiting], bool]:
        """The requests that queued up during the last commit, and whether to keep running."""
        batch: list[Waiting] = []
        size = 0
        while size < COMMIT_BYTES and len(batch) < COMMIT_REQUESTS:
            try:
                waiting = self._waiting.get(block=not batch, timeout=timeout)
            except queue.Empty:
                break
            if waiting is None:
                return batch, False
            if not waiting.replies.set_running_or_notify_cancel():
                continue
            if waiting.deadline - time.monotonic() < LEAST_TIME_LEFT * self._seconds:
                waiting.replies.set_exception(StorageError(TOO_SLOW))
                continue
            batch.append(waiting)
            size += waiting.size
        return batch, True

    def _commit(self, batch: list[Waiting]) -> None:
        submissions = [waiting.submission for waiting in batch]
        try:
            self._register(a.stream for submission in submissions for a in submission.images)
            with self._database.writing() as connection:
                close_if_large(connection, sum(waiting.size for waiting in batch))
                earlier = intake.store(connection, submissions)
        except Exception as error:  # Each caller must hear of it, whatever it is.
            if isinstance(error, StorageError):
                log.error("%d requests were refused: %s.", len(batch), logged_reason(error))
            # The database may come back from a backup that lacks them.
            self._registered.clear()
            for waiting in batch:
                waiting.replies.set_exception(error)
            return
        for waiting, reply in zip(batch, earlier, strict=True):
            if isinstance(reply, DemurError):
                waiting.replies.set_exception(reply)
            else:
                waiting.replies.set_result(
                    waiting.submission.assessments if reply is None else reply
                )

    def _register(self, used: Iterable[Stream]) -> None:
        for stream in used:
            if stream.id not in self._registered:
                with self._database.writing() as connection:
                    streams.register(connection, stream)
                self._registered.add(stream.id)


def check_writable(database: Database) -> None:
    """Raise a `StorageError` if a case could not be stored now. This leaves nothing behind.

    Taking the lock costs no disk. Only after a write has failed is there a probe for room.
    """
    needs_probe = database.write_failed
    with database.writing() as connection:
        connection.execute(delete(cases).where(false()))
        if needs_probe:
            # Random, since PostgreSQL compresses what it stores.
            filler, key = secrets.token_hex(PROBE_BYTES // 2), new_id()
            row = {"key": key, "fingerprint": "", "created_at": 0, "assessments": filler}
            connection.execute(insert(receipts), row)
            connection.execute(delete(receipts).where(receipts.c.key == key))
    if needs_probe:
        database.write_failed = False
