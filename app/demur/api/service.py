"""What the routes share: the loaded models, and threads to run them off the event loop."""

import asyncio
import hashlib
import json
import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeVar

from anyio import to_thread
from fastapi import Depends, Request

from demur.api.backlog import Backlog, Share
from demur.api.batching import Batcher, CallerLeftError, Question
from demur.api.decoding import read_all, read_if_thumbnail
from demur.api.metrics import Metrics
from demur.api.uploads import Upload
from demur.classifier import Classifier
from demur.engine.threads import usable_cores
from demur.errors import DemurError, NotFoundError
from demur.images import Pixels
from demur.results import Assessment
from demur.review.arrivals import Receipt, Submission
from demur.review.desk import Desk
from demur.settings import Settings
from demur.store import ModelStore

log = logging.getLogger("demur")
Result = TypeVar("Result")

# Such a file is in memory, and reading or hashing it costs less than a change of thread.
LIGHT_UPLOAD = 2**17
GAUGE_SECONDS = 1


@dataclass(frozen=True)
class Answer:
    pixels: Pixels
    assessment: Assessment


@dataclass(frozen=True)
class Filing:
    """How to enter a request's images at the review desk."""

    # One an upload, or none.
    references: Sequence[str | None] = ()
    group: str | None = None
    # The caller's name and their Idempotency-Key.
    retry_key: tuple[str, str] | None = None


class Service:
    def __init__(
        self, settings: Settings, models: ModelStore | None = None, desk: Desk | None = None
    ) -> None:
        self.settings = settings
        self._models = models
        self._desk = desk
        # More workers than cores would only hold more decoded images in memory.
        workers = min(usable_cores(), 8)
        self._workers = asyncio.Semaphore(workers)
        self._threads = ThreadPoolExecutor(workers, "demur-decode")
        self.backlog = Backlog(settings.max_backlog_images, settings.max_backlog_mb * 1e6)
        self.metrics = Metrics()
        self._batchers = defaultdict[str, Batcher](lambda: Batcher(self._run_batch))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._models is None:
            self._models = await to_thread.run_sync(ModelStore, self.settings)
        if self._desk is None:
            self._desk = await to_thread.run_sync(Desk, self.settings)
        async with self._desk.running():
            await to_thread.run_sync(self._offer_first_key)
            chores = [asyncio.create_task(self._keep_gauges())]
            if self.settings.reload_seconds:
                chores.append(asyncio.create_task(self._follow_store()))
            try:
                yield
            finally:
                for chore in chores:
                    chore.cancel()
                    with suppress(asyncio.CancelledError):
                        await chore

    def _offer_first_key(self) -> None:
        keyring, notice = self.desk.keyring, "Other machines can reach Demur, so it needs keys."
        if self.settings.log_format == "json":
            # Such output is collected and shipped elsewhere, standard error included.
            if keyring.lacks_admin:
                log.warning("%s Make one: demur keys create NAME --role admin", notice)
        elif secret := keyring.make_first_key():
            advice = "Keep it now; it is not shown again."
            print(f"{notice} Admin key: {secret}\n{advice}", file=sys.stderr, flush=True)

    async def _keep_gauges(self) -> None:
        """Another worker may be the one that is scraped."""
        while True:
            self.update_gauges()
            await asyncio.sleep(GAUGE_SECONDS)

    def update_gauges(self) -> None:
        self.metrics.backlog_images.set(self.backlog.images)
        self.metrics.backlog_bytes.set(self.backlog.size)

    async def _follow_store(self) -> None:
        while True:
            await asyncio.sleep(self.settings.reload_seconds)
            try:
                await asyncio.to_thread(self.models.refresh)
            except Exception:
                log.exception("The model store could not be read; the models in use stay.")

    @property
    def models(self) -> ModelStore:
        if self._models is None:
            raise DemurError("The models are still warming up.", code="not_ready")
        return self._models

    @property
    def desk(self) -> Desk:
        if self._desk is None:
            raise DemurError("The service is still starting.", code="not_ready")
        return self._desk

    async def run(self, work: Callable[[], Result]) -> Result:
        async with self._workers:
            return await self._in_worker(work)

    async def _in_worker(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def assess(
        self,
        question: Question,
        uploads: Sequence[Upload],
        share: Share,
        filing: Filing | None,
        *,
        all_or_none: bool = False,
    ) -> list[Answer | DemurError]:
        """One outcome an upload, in order; a bad image fails alone. No `filing`, no storing."""
        outcomes = await self._answer(question, uploads, share, all_or_none)
        if filing is not None and self.desk.stores:
            started = time.perf_counter()
            outcomes = await self._file(question, uploads, outcomes, filing)
            self.metrics.stage("store", started)
        for outcome in outcomes:
            if isinstance(outcome, Answer):
                self.metrics.assessed(outcome.assessment)
        return outcomes

    async def _file(
        self,
        question: Question,
        uploads: Sequence[Upload],
        outcomes: list[Answer | DemurError],
        filing: Filing,
    ) -> list[Answer | DemurError]:
        prepare = partial(self._submission, question, uploads, outcomes, filing)
        light = len(uploads) == 1 and uploads[0].size <= LIGHT_UPLOAD
        submission = prepare() if light else await to_thread.run_sync(prepare)
        if not submission.arrivals:
            return outcomes
        filed = iter(await self.desk.intake.submit(submission))
        return [
            outcome if isinstance(outcome, DemurError) else Answer(outcome.pixels, next(filed))
            for outcome in outcomes
        ]

    async def _answer(
        self, question: Question, uploads: Sequence[Upload], share: Share, all_or_none: bool
    ) -> list[Answer | DemurError]:
        classifier, started = question.classifier, time.perf_counter()
        size = len(uploads) * math.prod(classifier.bundle.manifest.preprocessing.shape)
        share.take(images=len(uploads), size=size)
        readings = read_if_thumbnail(classifier, uploads) or await self._read(
            classifier, uploads, share
        )
        started = self.metrics.stage("decode", started)
        for index, reading in enumerate(readings):
            if all_or_none and isinstance(reading, DemurError):
                raise type(reading)(f"Image {index}: {reading}", code=reading.code)
        good = [pixels for pixels in readings if not isinstance(pixels, DemurError)]
        assessments = iter(
            await self._batchers[classifier.name].assess(question, good, share.has_left)
        )
        self.metrics.stage("model", started)
        return [
            reading if isinstance(reading, DemurError) else Answer(reading, next(assessments))
            for reading in readings
        ]

    async def _read(
        self, classifier: Classifier, uploads: Sequence[Upload], share: Share
    ) -> list[Pixels | DemurError]:
        async with self._workers:
            if await share.has_left():
                raise CallerLeftError
            return await self._in_worker(lambda: read_all(classifier, uploads, share))

    def _run_batch(self, question: Question, pixels: Sequence[Pixels]) -> list[Assessment]:
        started = time.perf_counter()
        assessments = question.answer(pixels)
        self.metrics.ran_batch(question.classifier.name, len(pixels), started)
        return assessments

    def _submission(
        self,
        question: Question,
        uploads: Sequence[Upload],
        outcomes: Sequence[Answer | DemurError],
        filing: Filing,
    ) -> Submission:
        bundle, references = question.classifier.bundle, filing.references or [None] * len(uploads)
        arrivals = [
            self.desk.intake.arrive(
                bundle, outcome.assessment, upload.read, upload.name, reference, filing.group
            )
            for upload, outcome, reference in zip(uploads, outcomes, references, strict=True)
            if isinstance(outcome, Answer)
        ]
        if filing.retry_key is None:
            return Submission(arrivals)
        images = [
            hashlib.sha256(upload.read()).hexdigest() if isinstance(outcome, Answer) else None
            for upload, outcome in zip(uploads, outcomes, strict=True)
        ]
        options = [bundle.name, question.policy, question.samples, question.include_draws]
        request = [options, images, references, filing.group]
        return Submission(arrivals, Receipt(_digest(filing.retry_key), _digest(request)))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service)]


async def _desk(service: ServiceDependency) -> Desk:
    if not service.desk.stores:
        raise NotFoundError(
            "This service keeps no cases: DEMUR_STORAGE is off.", code="storage_off"
        )
    return service.desk


DeskDependency = Annotated[Desk, Depends(_desk)]
