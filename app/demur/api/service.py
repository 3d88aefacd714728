"""What the routes share: the loaded models, and threads to run them off the event loop."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

from demur.api.uploads import Upload
from demur.classifier import Classifier
from demur.errors import DemurError
from demur.images import Pixels
from demur.results import Assessment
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


class Service:
    def __init__(self, settings: Settings, models: ModelStore | None = None) -> None:
        self.settings = settings
        self._models = models
        # More workers than cores would only hold more decoded images in memory.
        self._workers = CapacityLimiter(min(os.cpu_count() or 1, 8))

    async def start(self) -> None:
        if self._models is None:
            self._models = await to_thread.run_sync(ModelStore, self.settings)

    @property
    def models(self) -> ModelStore:
        if self._models is None:
            raise DemurError("The models are still warming up.", code="not_ready")
        return self._models

    async def run(self, work: Callable[[], Result]) -> Result:
        return await to_thread.run_sync(work, limiter=self._workers)

    async def assess(
        self, question: Question, uploads: Sequence[Upload]
    ) -> list[Answer | DemurError]:
        """One outcome an upload, in order; a bad image fails alone."""
        return await self.run(lambda: _assess(question, uploads))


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
