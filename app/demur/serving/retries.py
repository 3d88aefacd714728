"""Letting a retry join the work on its first try, or giving it that try's stored reply."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from demur.core.errors import DemurError, LimitError, NotFoundError
from demur.models.model_store import ModelStore
from demur.review.tables import receipts
from demur.serving.batching import PredictionOptions
from demur.serving.capacity import CallerLeftError, Reservation
from demur.serving.decoding import decode_uploads
from demur.serving.queueing import SMALL_UPLOAD, QueueOptions, digest, make_receipt
from demur.serving.reply_size import MEMORY_PER_BYTE
from demur.serving.request import Upload
from demur.serving.service import Service
from demur.storage.database import close_if_large
from demur.tasks import TASKS, AnyAssessment

Outcomes = list[AnyAssessment | DemurError]

# How often a retry that waits asks whether its own caller is still there.
LOOK_SECONDS = 1
_ASSESSMENTS = TypeAdapter(list[AnyAssessment])


@dataclass(frozen=True)
class RequestedOptions:
    """A prediction's options as the request gives them. They may name what has been removed."""

    model: str | None
    policy: str | None = None
    samples: int | None = None
    include: frozenset[str] = frozenset()
    version: str | None = None
    # Further extras, to include only if the model's task has them.
    if_offered: frozenset[str] = frozenset()
    # The caller's name and their Idempotency-Key, also of a request that stores nothing.
    retry_key: tuple[str, str] | None = None

    def extras(self, task: str) -> frozenset[str]:
        return self.include | self.if_offered.intersection(TASKS[task].extras)

    def resolve(self, models: ModelStore) -> PredictionOptions:
        predictor = models.get(self.model)
        if self.version not in (None, predictor.bundle.version):
            raise NotFoundError(
                f"Model '{predictor.name}' is at version {predictor.bundle.version}.",
                code="unknown_version",
            )
        include = self.extras(predictor.bundle.manifest.task)
        return PredictionOptions(predictor, self.policy, self.samples, include)


async def assess_or_repeat(
    service: Service,
    requested: RequestedOptions,
    uploads: Sequence[Upload],
    reservation: Reservation,
    queue: QueueOptions | None,
    *,
    all_or_none: bool = False,
) -> Outcomes:
    """One outcome an upload, as `Pipeline.assess` gives them, or else those of the first try."""

    async def answer() -> Outcomes:
        first = queue and await _first_reply(service, requested, uploads, reservation, queue)
        if first and not (all_or_none and any(isinstance(each, DemurError) for each in first)):
            return first
        outcomes = await service.pipeline.assess(
            requested.resolve(service.models), uploads, reservation, queue, all_or_none=all_or_none
        )
        return [each if isinstance(each, DemurError) else each.assessment for each in outcomes]

    if requested.retry_key is None:
        return await answer()
    if sum(upload.size for upload in uploads) <= SMALL_UPLOAD:
        contents = _content_hash(uploads)
    else:
        contents = await service.workers.run(lambda: _content_hash(uploads))
    identity = (requested, repr(queue), all_or_none, contents)
    return await _join_or_start(service, identity, answer, reservation)


async def _join_or_start(
    service: Service,
    identity: Hashable,
    answer: Callable[[], Awaitable[Outcomes]],
    reservation: Reservation,
) -> Outcomes:
    running = service.backlog.open_to_retries
    while identity in running:
        first_try = running[identity]
        await asyncio.wait([first_try], timeout=LOOK_SECONDS)
        if first_try.done() and not first_try.cancelled():
            outcomes: Outcomes = first_try.result()
            _count(service, outcomes)
            return outcomes
        if await reservation.has_left():
            raise CallerLeftError
    reservation.has_left = _expected_back
    running[identity] = work = asyncio.ensure_future(answer())
    try:
        return await work
    finally:
        del running[identity]


async def _expected_back() -> bool:
    """A caller with a key has not left for good, so their work goes on."""
    return False


def _content_hash(uploads: Sequence[Upload]) -> str:
    hashes = []
    for upload in uploads:
        content = b"too large"
        with suppress(LimitError):
            content = upload.read()
        scores = upload.scores.model_dump_json() if upload.scores else None
        hashes.append([hashlib.sha256(content).hexdigest(), scores])
    return digest(hashes)


def _count(service: Service, outcomes: Sequence[AnyAssessment | DemurError]) -> None:
    for outcome in outcomes:
        if not isinstance(outcome, DemurError):
            service.metrics.assessed(outcome)


async def _first_reply(
    service: Service,
    requested: RequestedOptions,
    uploads: Sequence[Upload],
    reservation: Reservation,
    queue: QueueOptions,
) -> Outcomes | None:
    """None unless the request's key has a receipt, for these same images and options."""
    if queue.retry_key is None or not service.review.stores:
        return None

    def read(connection: Connection) -> tuple[str, list[AnyAssessment]]:
        query = select(receipts).where(receipts.c.key == digest(queue.retry_key))
        if (row := connection.execute(query).first()) is None:
            return "", []
        close_if_large(connection, len(row.assessments))
        reservation.take(size=MEMORY_PER_BYTE * len(row.assessments))
        return row.fingerprint, _ASSESSMENTS.validate_json(row.assessments)

    fingerprint, assessments = await service.review.read(read)
    if not assessments or requested.version not in (None, assessments[0].model.version):
        return None
    errors: dict[int, DemurError] = {}
    if len(assessments) < len(uploads):
        # A receipt leaves out the files that could not be read. Any image model finds them.
        served = service.models.predictors.values()
        any_model = max(served, key=lambda model: model.bundle.manifest.takes_images)
        for index, upload in enumerate(uploads):
            (reading,) = await decode_uploads(any_model, [upload], reservation, service.workers)
            if isinstance(reading, DemurError):
                errors[index] = reading
    model = requested.model or assessments[0].model.name
    asked = (model, requested.policy, requested.samples, requested.extras(assessments[0].task))
    readable = set(range(len(uploads))) - errors.keys()
    receipt = await asyncio.to_thread(make_receipt, asked, queue, uploads, readable)
    if receipt is None or receipt.fingerprint != fingerprint:
        return None
    _count(service, assessments)
    in_order = iter(assessments)
    return [errors.get(index) or next(in_order) for index in range(len(uploads))]
