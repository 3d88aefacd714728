"""Letting concurrent requests share the engine's batches.

No request waits for a batch to fill: a batch is whatever arrived while the one before it ran.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from demur.api.metrics import Metrics
from demur.api.serving.backlog import CallerLeftError, HasLeft
from demur.images import Pixels
from demur.predictor import Predictor
from demur.schemas.replies import AnyAssessment

# A large network runs only one or two images at once, and leaves the processor's caches cold.
# Requests cost less when several are answered and read between its runs.
LEAST_ROOM = 8


@dataclass(frozen=True)
class PredictionOptions:
    """The model, policy, draws and extras that a request asks for."""

    predictor: Predictor
    policy: str | None = None
    samples: int | None = None
    include: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.predictor.check_options(self.policy, self.samples, self.include)


@dataclass(frozen=True, eq=False)
class _Job:
    options: PredictionOptions
    pixels: Sequence[Pixels]
    tiles: int
    has_left: HasLeft
    answered: asyncio.Future[list[AnyAssessment]] = field(default_factory=asyncio.Future)

    def fail(self, error: Exception) -> None:
        if not self.answered.done():
            self.answered.set_exception(error)


def _room(predictor: Predictor) -> int:
    return max(predictor.source.batch_size, LEAST_ROOM)


def _in_batches(
    predictor: Predictor, pixels: Sequence[Pixels]
) -> Iterator[tuple[Sequence[Pixels], int]]:
    """Runs of images that fit in a batch, each with the room that it takes.

    An image that keeps its own size counts once for each tile's worth of pixels.
    """
    form, start, tiles = predictor.bundle.manifest.image_input, 0, 0
    for index, image in enumerate(pixels):
        own = math.ceil(image.size / math.prod(form.shape)) if form else 1
        if tiles and tiles + own > _room(predictor):
            yield pixels[start:index], tiles
            start, tiles = index, 0
        tiles += own
    if tiles:
        yield pixels[start:], tiles


class Batcher:
    """One model's queue. Its batches run one at a time, since each uses every core."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._waiting: deque[_Job] = deque()
        # A thread of its own, so that threads stuck on a database cannot stop predictions.
        self._thread = ThreadPoolExecutor(1, "demur-engine")
        self._draining: asyncio.Task[None] | None = None

    async def assess(
        self, options: PredictionOptions, pixels: Sequence[Pixels], has_left: HasLeft
    ) -> list[AnyAssessment]:
        assessments = []
        # A large request joins the queue a batch at a time, so that small ones get their turns.
        for some, tiles in _in_batches(options.predictor, pixels):
            job = _Job(options, some, tiles, has_left)
            self._waiting.append(job)
            if self._draining is None or self._draining.done():
                self._draining = asyncio.create_task(self._drain())
            assessments += await job.answered
        return assessments

    async def _drain(self) -> None:
        while self._waiting:
            jobs = self._next_batch()
            try:
                await self._run(jobs)
            except Exception as error:
                for job in jobs:
                    job.fail(error)

    def _next_batch(self) -> list[_Job]:
        """The oldest job, and those after it that have the same options and fit."""
        options = self._waiting[0].options
        room, jobs = _room(options.predictor), list[_Job]()
        for job in self._waiting:
            if job.options == options and (job.tiles <= room or not jobs):
                jobs.append(job)
                if (room := room - job.tiles) <= 0:
                    break
        for job in jobs:
            self._waiting.remove(job)
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        for job in jobs:
            if await job.has_left():
                job.fail(CallerLeftError())
        if not (wanted := [job for job in jobs if not job.answered.done()]):
            return
        pixels = [image for job in wanted for image in job.pixels]
        answers = iter(
            await asyncio.wrap_future(self._thread.submit(self._answer, wanted[0].options, pixels))
        )
        for job in wanted:
            own = [next(answers) for _ in job.pixels]
            if not job.answered.done():
                job.answered.set_result(own)

    def _answer(self, options: PredictionOptions, pixels: Sequence[Pixels]) -> list[AnyAssessment]:
        predictor, started = options.predictor, time.perf_counter()
        replies = predictor.assess(pixels, options.policy, options.samples, include=options.include)
        self._metrics.ran_batch(predictor.name, len(pixels), started)
        return replies
