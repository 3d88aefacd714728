"""Letting a retry join the work on its first try, or giving it that try's stored reply."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Hashable
from dataclasses import replace

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from demur.core.errors import DemurError, ImageError, LimitError
from demur.images import ImageLimits
from demur.review.intake import Receipt
from demur.review.tables import receipts
from demur.serving.capacity import CallerLeftError, Reservation, Workers
from demur.serving.reply_size import MEMORY_PER_BYTE
from demur.serving.request import Answered, Outcomes, PredictionRequest, digest
from demur.serving.stored_state import StoredState
from demur.storage.database import close_if_large
from demur.tasks import AnyAssessment

# How often a retry that waits asks whether its own caller is still there.
LOOK_SECONDS = 1
_ASSESSMENTS = TypeAdapter(list[AnyAssessment])


class Attempt:
    """One try of a request that has an Idempotency-Key. Making it reads every upload."""

    def __init__(self, request: PredictionRequest) -> None:
        self.request, uploads = request, request.uploads
        self.key = digest(request.retry_key)
        self._hashes = [upload.content_hash() for upload in uploads]
        self._references = [upload.reference or request.reference for upload in uploads]
        self._scores = [upload.scores.model_dump() for upload in uploads if upload.scores]
        # The same for the tries that may share one run.
        self.identity = (
            replace(request, uploads=()),
            digest([self._hashes, self._references, self._scores]),
        )

    def receipt(self, model: str, task: str, unreadable: Container[int]) -> Receipt:
        """Return what is stored to tell this request from another with the same key.

        This is a stored format, and no migration can convert a digest. So a new option may
        change it only in the requests that use that option.
        """
        request, extras = self.request, self.request.extras(task)
        options = [model, request.policy, request.samples, "draws" in extras]
        options += sorted(extras - {"draws"})
        hashes = [None if index in unreadable else each for index, each in enumerate(self._hashes)]
        asked = [options, hashes, self._references, request.group]
        if request.part:
            asked.append(request.part)
        if request.is_study:
            asked.append(["study"])
        return Receipt(self.key, digest([asked, self._scores] if self._scores else asked))


class Retries:
    def __init__(self, state: StoredState, workers: Workers) -> None:
        self._state, self._workers = state, workers
        self.running: dict[Hashable, asyncio.Future[Outcomes]] = {}

    async def answer_once(
        self,
        request: PredictionRequest,
        reservation: Reservation,
        answer_afresh: Callable[[Attempt], Awaitable[Outcomes]],
    ) -> Outcomes:
        """Return the outcomes of a try that is running or stored, or else answer afresh."""
        if request.is_small:
            attempt = Attempt(request)
        else:
            attempt = await self._workers.run(lambda: Attempt(request))
        while attempt.identity in self.running:
            first_try = self.running[attempt.identity]
            await asyncio.wait([first_try], timeout=LOOK_SECONDS)
            if first_try.done() and not first_try.cancelled():
                return first_try.result()
            if await reservation.has_left():
                raise CallerLeftError

        async def answer() -> Outcomes:
            return await self._stored_outcomes(attempt, reservation) or await answer_afresh(attempt)

        reservation.has_left = _expected_back
        self.running[attempt.identity] = work = asyncio.ensure_future(answer())
        try:
            return await work
        finally:
            del self.running[attempt.identity]

    async def _stored_outcomes(self, attempt: Attempt, reservation: Reservation) -> Outcomes | None:
        """Return the stored reply to this same request, without its model, which may be gone.

        A retry that gets None here is assessed, and meets its receipt when it comes to be stored.
        """
        request = attempt.request
        if not (request.queue and self._state.stores) or request.return_inputs:
            return None

        def read(connection: Connection) -> tuple[str, list[AnyAssessment]]:
            row = connection.execute(select(receipts).filter_by(key=attempt.key)).first()
            if row is None:
                return "", []
            close_if_large(connection, len(row.assessments))
            reservation.take(size=MEMORY_PER_BYTE * len(row.assessments))
            return row.fingerprint, _ASSESSMENTS.validate_json(row.assessments)

        fingerprint, assessments = await self._state.read(read)
        if not assessments or request.version not in (None, assessments[0].model.version):
            return None
        errors: dict[int, DemurError] = {}
        if len(assessments) < len(request.uploads) and not request.all_or_none:
            # A receipt leaves out the files that could not be read.
            errors = await self._workers.run(lambda: self._find_unreadable(request, reservation))
        model = request.model or assessments[0].model.name
        if attempt.receipt(model, assessments[0].task, errors).fingerprint != fingerprint:
            return None
        if request.is_study:
            return [Answered(assessments[0].with_file_names(request.file_names))]
        answers = map(Answered, assessments)
        return [errors.get(index) or next(answers) for index in range(len(request.uploads))]

    def _find_unreadable(
        self, request: PredictionRequest, reservation: Reservation
    ) -> dict[int, DemurError]:
        limits, errors = ImageLimits.from_settings(self._state.settings), {}
        for index, upload in enumerate(request.uploads):
            try:
                upload.check_readable(limits, reservation)
            except (ImageError, LimitError) as error:
                errors[index] = error.detached()
        return errors


async def _expected_back() -> bool:
    """A caller with a key has not left for good, so their work goes on."""
    return False
