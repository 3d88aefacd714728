"""Giving a retried request its first reply, even if it could no longer be answered afresh.

A retry that can still be answered meets its receipt when it is stored, which costs no extra query.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from demur.api.service import Service
from demur.api.serving.backlog import Reservation
from demur.api.serving.batching import PredictionOptions
from demur.api.serving.decoding import decode_uploads
from demur.api.serving.queueing import QueueOptions, digest, make_receipt
from demur.api.serving.reply_size import MEMORY_PER_BYTE
from demur.api.serving.uploads import Upload
from demur.errors import BundleError, DemurError, LimitError, NotFoundError, OptionError
from demur.registry.model_store import ModelStore
from demur.review.tables import receipts
from demur.schemas.replies import AnyAssessment
from demur.storage.database import close_if_large
from demur.tasks import TASKS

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
) -> list[AnyAssessment | DemurError]:
    """One outcome an upload, as `Pipeline.assess` gives them, or else those of the first try."""
    try:
        outcomes = await service.pipeline.assess(
            requested.resolve(service.models), uploads, reservation, queue, all_or_none=all_or_none
        )
    except (NotFoundError, OptionError, LimitError, BundleError):
        first = queue and await _first_reply(service, requested, uploads, reservation, queue)
        if not first or (all_or_none and any(isinstance(each, DemurError) for each in first)):
            raise
        return first
    return [each if isinstance(each, DemurError) else each.assessment for each in outcomes]


async def _first_reply(
    service: Service,
    requested: RequestedOptions,
    uploads: Sequence[Upload],
    reservation: Reservation,
    queue: QueueOptions,
) -> list[AnyAssessment | DemurError] | None:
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
    for assessment in assessments:
        service.metrics.assessed(assessment)
    in_order = iter(assessments)
    return [errors.get(index) or next(in_order) for index in range(len(uploads))]
