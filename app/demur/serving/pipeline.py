"""The steps that every upload takes: decode it, assess it in a batch, and store its case."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from demur.core.errors import DemurError
from demur.images import Pixels
from demur.monitor.guard import Guards
from demur.review.writer import CaseWriter
from demur.serving.batching import Batcher, PredictionOptions
from demur.serving.capacity import Reservation, Workers
from demur.serving.decoding import decode_uploads
from demur.serving.metrics import Metrics
from demur.serving.queueing import QueueOptions, store_assessments
from demur.serving.reply_size import picture_memory, reply_memory
from demur.serving.request import Upload
from demur.tasks import AnyAssessment


@dataclass(frozen=True)
class AssessedImage:
    pixels: Pixels
    assessment: AnyAssessment


class Pipeline:
    def __init__(
        self, workers: Workers, metrics: Metrics, guards: Guards, writer: CaseWriter | None
    ) -> None:
        self._guards = guards
        self._workers, self._metrics, self._writer = workers, metrics, writer
        self._batchers = defaultdict[str, Batcher](lambda: Batcher(metrics))

    async def assess(
        self,
        options: PredictionOptions,
        uploads: Sequence[Upload],
        reservation: Reservation,
        queue_options: QueueOptions | None,
        *,
        all_or_none: bool = False,
    ) -> list[AssessedImage | DemurError]:
        """One outcome an upload, in order. Without `queue_options`, nothing is stored.

        An image that cannot be read fails alone, unless `all_or_none` is set.
        """
        predictor, started = options.predictor, time.perf_counter()
        reservation.take(images=len(uploads), size=reply_memory(options, len(uploads)))
        readings = await decode_uploads(predictor, uploads, reservation, self._workers)
        started = self._metrics.stage("decode", started)
        readable = {}
        for index, reading in enumerate(readings):
            if not isinstance(reading, DemurError):
                readable[index] = reading
            elif all_or_none:
                raise type(reading)(f"Image {index}: {reading}", code=reading.code)

        images, needed = list(readable.values()), options
        if queue_options and self._writer:
            # Any image may become a case, and its reviewer needs more than the caller asked for.
            needed = replace(options, include=options.include.union(predictor.task.for_review))
        reservation.take(size=picture_memory(options, needed.include, images))
        replies = await self._batchers[predictor.name].assess(needed, images, reservation.has_left)
        started = self._metrics.stage("model", started)
        # Asked last, so that a hold also reaches the images that were waiting for the model.
        audit_rate = self._writer.settings.audit_rate if queue_options and self._writer else 0
        replies = self._guards.apply(predictor.bundle, replies, audit_rate)

        if queue_options and self._writer:
            by_index = dict(zip(readable, replies, strict=True))
            replies = await store_assessments(
                self._writer, options, queue_options, uploads, by_index, images
            )
            replies = [reply.only(options.include) for reply in replies]
            self._metrics.stage("store", started)
        for reply in replies:
            self._metrics.assessed(reply)
        in_order = iter(replies)
        return [
            reading if isinstance(reading, DemurError) else AssessedImage(reading, next(in_order))
            for reading in readings
        ]
