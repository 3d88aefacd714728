"""Letting concurrent requests share the engine's batches.

No request waits for a batch to fill: a batch is whatever arrived while the one before it ran.
An image of several tiles, or with a heatmap, goes to the back of the queue after each run.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from demur.core.assessment import HEATMAP
from demur.models.predictor import Predictor
from demur.models.studies import assess_study
from demur.runtime.inputs import InputArray
from demur.serving.capacity import CallerLeftError, HasLeft
from demur.serving.metrics import Metrics
from demur.serving.request import PredictionRequest
from demur.tasks import AnyAssessment

# A large network runs only one or two images at once, and leaves the processor's caches cold.
# Requests cost less when several are answered and read between its runs.
LEAST_ROOM = 8


@dataclass(eq=False)
class _Job:
    predictor: Predictor
    request: PredictionRequest
    extras: frozenset[str]
    inputs: Sequence[InputArray]
    has_left: HasLeft
    answered: asyncio.Future[list[AnyAssessment]] = field(default_factory=asyncio.Future)
    # The work that has begun on the batch that this job leads.
    turns: Iterator[list[AnyAssessment] | None] | None = None

    @property
    def options(self) -> tuple[object, ...]:
        """What the jobs of one batch must share."""
        request = self.request
        if request.is_study:
            return (self,)
        return self.predictor, request.policy, request.samples, self.extras, request.part

    def fail(self, error: Exception) -> None:
        if not self.answered.done():
            self.answered.set_exception(error)


def _room(predictor: Predictor, extras: frozenset[str]) -> int:
    # Work that pauses must be alone in its batch, since batches are formed anew for each turn.
    if HEATMAP in extras:
        return 1
    return predictor.input.batch_size(max(predictor.source.batch_size, LEAST_ROOM))


class Batcher:
    """One model's queue. Its batches run one at a time, since each uses every core."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._waiting: deque[_Job] = deque()
        # A thread of its own, so that threads stuck on a database cannot stop predictions.
        self._thread = ThreadPoolExecutor(1, "demur-engine")
        self._draining: asyncio.Task[None] | None = None

    async def assess(
        self,
        predictor: Predictor,
        request: PredictionRequest,
        extras: frozenset[str],
        inputs: Sequence[InputArray],
        has_left: HasLeft,
    ) -> list[AnyAssessment]:
        """Return a reply for each input, or the one of a study, which pauses between its runs."""
        assessments, room = [], len(inputs) if request.is_study else _room(predictor, extras)
        # A large request joins the queue a batch at a time, so that small ones get their turns.
        for start in range(0, len(inputs), room):
            job = _Job(predictor, request, extras, inputs[start : start + room], has_left)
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
        oldest = self._waiting[0]
        room, jobs = _room(oldest.predictor, oldest.extras), list[_Job]()
        for job in self._waiting:
            if job.options == oldest.options and (len(job.inputs) <= room or not jobs):
                jobs.append(job)
                room -= len(job.inputs)
                if room <= 0:
                    break
        for job in jobs:
            self._waiting.remove(job)
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        for job in jobs:
            if await job.has_left():
                job.fail(CallerLeftError())
        wanted = [job for job in jobs if not job.answered.done()]
        if not wanted:
            return
        first, inputs = wanted[0], [image for job in wanted for image in job.inputs]
        turns = first.turns = first.turns or self._turns(first, inputs)
        replies = await asyncio.wrap_future(self._thread.submit(lambda: next(turns)))
        if replies is None:
            self._waiting.extend(wanted)
            return
        answers = iter(replies)
        for job in wanted:
            own = list(islice(answers, len(job.inputs)))
            if not job.answered.done():
                job.answered.set_result(own)

    def _turns(
        self, job: _Job, inputs: Sequence[InputArray]
    ) -> Iterator[list[AnyAssessment] | None]:
        """Yield None at the end of each turn but the last, which gives all the replies."""
        predictor, replies, started = job.predictor, [], time.perf_counter()
        asked = (job.request.policy, job.request.samples, job.extras, job.request.part)
        assess = (
            partial(assess_study, predictor)
            if job.request.is_study
            else predictor.assess_with_pauses
        )
        for reply in assess(inputs, *asked):
            if reply is not None:
                replies.append(reply)
                continue
            paused = time.perf_counter()
            yield None
            started += time.perf_counter() - paused
        self._metrics.ran_batch(predictor.name, len(inputs), started)
        yield replies
