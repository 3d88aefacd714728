"""Handing a request's assessments to the review queue."""

import asyncio
import hashlib
import json
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from demur.images import Pixels
from demur.review.arrivals import Receipt, Submission
from demur.review.writer import CaseWriter
from demur.serving.batching import PredictionOptions
from demur.serving.reply_size import assessment_bytes, picture_bytes
from demur.serving.request import Upload
from demur.tasks import AnyAssessment

# A file up to this size is in memory, and reading or hashing it costs less than a change of thread.
SMALL_UPLOAD = 2**17


@dataclass(frozen=True)
class QueueOptions:
    # One an upload, or none.
    references: Sequence[str | None] = ()
    group: str | None = None
    # The caller's name and their Idempotency-Key.
    retry_key: tuple[str, str] | None = None


async def store_assessments(
    writer: CaseWriter,
    options: PredictionOptions,
    queue: QueueOptions,
    uploads: Sequence[Upload],
    assessments: Mapping[int, AnyAssessment],
    pixels: Sequence[Pixels],
) -> list[AnyAssessment]:
    """Store the assessments, given by their upload's index, and return them with their cases."""
    if not assessments:
        return []
    bundle, references = options.predictor.bundle, queue.references or [None] * len(uploads)

    def prepare() -> Submission:
        arrivals = [
            writer.arrive(
                bundle,
                reply,
                uploads[index].read,
                uploads[index].name,
                references[index],
                queue.group,
                uploads[index].scores,
            )
            for index, reply in assessments.items()
        ]
        asked = (bundle.name, options.policy, options.samples, options.include)
        receipt = make_receipt(asked, queue, uploads, assessments)
        return Submission(arrivals, receipt, options.include)

    small = len(uploads) == 1 and uploads[0].size <= SMALL_UPLOAD and not uploads[0].scores
    submission = prepare() if small else await asyncio.to_thread(prepare)
    size = assessment_bytes(options) * len(assessments)
    return await writer.submit(submission, size + picture_bytes(options.include, pixels))


def make_receipt(
    asked: tuple[str, str | None, int | None, Collection[str]],
    queue: QueueOptions,
    uploads: Sequence[Upload],
    readable: Container[int],
) -> Receipt | None:
    """`asked` is the model's name, the policy, the samples and the extras to include."""
    if queue.retry_key is None:
        return None
    images = [
        hashlib.sha256(upload.read()).hexdigest() if index in readable else None
        for index, upload in enumerate(uploads)
    ]
    # Stored receipts hold a digest of this list, so its form must not change.
    model, policy, samples, include = asked
    options = [model, policy, samples, "draws" in include, *sorted({*include} - {"draws"})]
    request = [options, images, queue.references or [None] * len(uploads), queue.group]
    if scores := [upload.scores.model_dump() for upload in uploads if upload.scores]:
        return Receipt(digest(queue.retry_key), digest([request, scores]))
    return Receipt(digest(queue.retry_key), digest(request))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
