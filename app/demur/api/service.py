"""What the routes share: the loaded models, and threads to run them off the event loop."""

import hashlib
import json
import os
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

from demur.api.uploads import Upload
from demur.classifier import Classifier
from demur.errors import DemurError, NotFoundError
from demur.images import Pixels
from demur.results import Assessment
from demur.review.arrivals import Receipt, Submission
from demur.review.desk import Desk
from demur.settings import Settings
from demur.store import ModelStore

Result = TypeVar("Result")


@dataclass(frozen=True)
class Question:
    """Which model to ask, and how."""

    classifier: Classifier
    policy: str | None = None
    samples: int | None = None
    include_draws: bool = False

    def __post_init__(self) -> None:
        self.classifier.check_options(self.policy, self.samples)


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
        self._workers = CapacityLimiter(min(os.cpu_count() or 1, 8))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._models is None:
            self._models = await to_thread.run_sync(ModelStore, self.settings)
        if self._desk is None:
            self._desk = await to_thread.run_sync(Desk, self.settings)
        async with self._desk.running():
            if secret := await to_thread.run_sync(self._desk.keyring.make_first_key):
                # Printed and not logged, since logs may be shipped elsewhere.
                notice = f"Other machines can reach Demur, so it needs keys. Admin key: {secret}"
                print(f"{notice}\nKeep it now; it is not shown again.", file=sys.stderr, flush=True)
            yield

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
        return await to_thread.run_sync(work, limiter=self._workers)

    async def assess(
        self, question: Question, uploads: Sequence[Upload], filing: Filing | None = None
    ) -> list[Answer | DemurError]:
        """One outcome an upload, in order; a bad image fails alone. No `filing`, no storing."""
        if filing is None or not self.desk.stores:
            return await self.run(lambda: _assess(question, uploads))

        def work() -> tuple[list[Answer | DemurError], Submission]:
            outcomes = _assess(question, uploads)
            return outcomes, self._submission(question, uploads, outcomes, filing)

        outcomes, submission = await self.run(work)
        if not submission.arrivals:
            return outcomes
        filed = iter(await self.desk.intake.submit(submission))
        return [
            outcome if isinstance(outcome, DemurError) else Answer(outcome.pixels, next(filed))
            for outcome in outcomes
        ]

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


def _assess(question: Question, uploads: Sequence[Upload]) -> list[Answer | DemurError]:
    classifier = question.classifier
    readings: list[Pixels | DemurError] = []
    for upload in uploads:
        try:
            readings.append(classifier.read(upload.read()))
        except DemurError as error:
            # Its traceback would keep the file's bytes alive for the rest of the batch.
            readings.append(type(error)(str(error), code=error.code))
    good = np.array([pixels for pixels in readings if not isinstance(pixels, DemurError)])
    assessments = iter(
        classifier.assess(good, question.policy, question.samples, question.include_draws)
    )
    return [
        reading if isinstance(reading, DemurError) else Answer(reading, next(assessments))
        for reading in readings
    ]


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
