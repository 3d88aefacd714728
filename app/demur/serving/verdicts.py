"""Judging a verdict or a label before its transaction begins, since a large mask takes long."""

import asyncio
import time
from dataclasses import replace

from demur.access.keys import Caller
from demur.core.errors import NotFoundError
from demur.review import late_labels
from demur.review.schemas import Label, RecordedLabel, Verdict
from demur.review.verdicts import Judged, ModelAnswer
from demur.review.writer import FLUSH_SECONDS
from demur.serving.capacity import Reservation
from demur.serving.stored_state import StoredState

# A browser's mask is decoded as four channels and copied, and then compared with the model's.
BYTES_A_PIXEL = 12
# Within this time, every replica has stored the answers that it gave before a request came.
STORED_WITHIN_SECONDS = 3 * FLUSH_SECONDS
RETRY_SECONDS = 0.1


async def judge_verdict(reservation: Reservation, answer: ModelAnswer, verdict: Verdict) -> Judged:
    if verdict.truth is None or not answer.pixels:
        return answer.judge(verdict)
    size = BYTES_A_PIXEL * answer.pixels
    reservation.take(size=size)
    try:
        return await asyncio.to_thread(answer.judge, verdict)
    finally:
        reservation.take(size=-size)


class LabelRecorder:
    """Records the labels of one request."""

    def __init__(self, reservation: Reservation, review: StoredState, caller: Caller) -> None:
        self._reservation, self._review, self._limit = reservation, review, caller.limit
        # Were a reader's label final, it would close a case without a second reader.
        self._is_a_reading = review.settings.readers > 1 and caller.role == "review"
        self._all_stored_at = time.monotonic() + STORED_WITHIN_SECONDS

    async def record(self, label: Label, source: late_labels.Source) -> RecordedLabel:
        review = self._review
        is_truth = source.is_truth and not self._is_a_reading
        source = replace(source, is_truth=is_truth, readers=review.settings.readers)
        named, answer = await self._read_answer(label)
        judged = await judge_verdict(self._reservation, answer, named)
        return await review.write(
            lambda connection: late_labels.record(connection, review.outbox, named, judged, source)
        )

    async def _read_answer(self, label: Label) -> tuple[Label, ModelAnswer]:
        while True:
            is_last_try = time.monotonic() > self._all_stored_at
            try:
                return await self._review.read(
                    lambda connection: late_labels.read_answer(connection, label, self._limit)
                )
            except NotFoundError:
                if is_last_try:
                    raise
            await asyncio.sleep(RETRY_SECONDS)
