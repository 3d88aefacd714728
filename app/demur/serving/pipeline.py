"""The steps that every upload takes: read it, assess it in a batch, and store its case."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial

from demur.core.assessment import HEATMAP
from demur.core.errors import DemurError, ImageError, LimitError
from demur.images import Pixels, placement_of
from demur.images.placement import with_placement
from demur.images.studies import pack_study
from demur.models.model_store import ModelStore
from demur.models.predictor import Predictor
from demur.review.intake import Submission
from demur.runtime.inputs import InputArray
from demur.serving.batching import Batcher
from demur.serving.capacity import Reservation, Workers
from demur.serving.metrics import Metrics
from demur.serving.reply_size import ReplySize
from demur.serving.request import Answered, Outcomes, PredictionRequest, Upload
from demur.serving.retries import Attempt, Retries
from demur.serving.stored_state import StoredState
from demur.tasks import AnyAssessment

TINY_UPLOAD = 2**15

# For each upload: the model's input, or the reason why there is none.
Readings = list[InputArray | DemurError]


class Pipeline:
    def __init__(
        self, models: ModelStore, state: StoredState, workers: Workers, metrics: Metrics
    ) -> None:
        self._models, self._state = models, state
        self._workers, self._metrics = workers, metrics
        self._batchers = defaultdict[str, Batcher](lambda: Batcher(metrics))
        self.retries = Retries(state, workers)

    async def answer(self, request: PredictionRequest, reservation: Reservation) -> Outcomes:
        """Return an outcome for each upload. A retry gets those of its first try."""
        answer_afresh = partial(self._answer_afresh, request, reservation)
        if request.retry_key is None:
            outcomes = await answer_afresh(None)
        else:
            outcomes = await self.retries.answer_once(request, reservation, answer_afresh)
        for outcome in outcomes:
            if isinstance(outcome, Answered):
                self._metrics.assessed(outcome.assessment)
        return outcomes

    async def _answer_afresh(
        self, request: PredictionRequest, reservation: Reservation, attempt: Attempt | None
    ) -> Outcomes:
        started = time.perf_counter()
        predictor = request.choose_model(self._models)
        reply_size, count = ReplySize(predictor, request), len(request.uploads)
        reservation.take(images=count, size=reply_size.memory(count))
        readings = await self._read(predictor, request, reservation)
        started = self._metrics.stage("decode", started)
        inputs = [reading for reading in readings if not isinstance(reading, DemurError)]
        errors = {
            index: each for index, each in enumerate(readings) if isinstance(each, DemurError)
        }
        if errors and request.all_or_none:
            index, error = next(iter(errors.items()))
            # A study's images are numbered from 1 wherever people see them.
            place = f"{index + 1} of the study" if request.is_study else index
            raise type(error)(f"Image {place}: {error}", code=error.code)

        stores = request.queue and self._state.stores
        if stores and inputs:
            self._state.guards.admit(predictor.bundle, request.part)
        extras = request.extras(predictor.task.name)
        # Any image may become a case, and its reviewer needs more than the caller asked for.
        computed = extras.union(predictor.task.for_review) if stores else extras
        reservation.take(size=reply_size.picture_memory(computed, inputs))
        if stores and request.is_study:
            # Its files, and the one that they are packed into.
            reservation.take(size=2 * sum(upload.size for upload in request.uploads))
        batcher = self._batchers[predictor.name]
        replies = await batcher.assess(predictor, request, computed, inputs, reservation.has_left)
        if request.is_study:
            replies = [replies[0].with_file_names(request.file_names)]
        started = self._metrics.stage("model", started)

        # Asked last, so that a hold also reaches the images that were waiting for the model.
        audit_rate = self._state.settings.audit_rate if stores else None
        replies = self._state.guards.apply(predictor.bundle, replies, audit_rate, request.part)
        if stores and replies:
            prepare = partial(self._submission, predictor, request, errors, replies, attempt)
            is_quick = count == 1 and request.is_small
            submission = prepare() if is_quick else await asyncio.to_thread(prepare)
            stored = await self._state.writer.submit(submission, reply_size.json_bytes(inputs))
            replies = [reply.only(extras) for reply in stored]
        if stores:
            self._metrics.stage("store", started)

        if request.is_study:
            # It may be the stored reply of an earlier try.
            return [Answered(replies[0].with_file_names(request.file_names))]
        in_order = iter(replies)
        return [
            reading
            if isinstance(reading, DemurError)
            else Answered(next(in_order), reading if request.return_inputs else None)
            for reading in readings
        ]

    async def heatmap(
        self,
        predictor: Predictor,
        reply: AnyAssessment,
        pixels: Pixels,
        longest_side: int,
        reservation: Reservation,
    ) -> str:
        """Return the heatmap of one image of an earlier reply. It stores and counts nothing.

        The image is assessed again, as it was then if the model still has that policy.
        """
        referral, extras = reply.referral, frozenset([HEATMAP])
        policy = referral.policy if referral.policy in predictor.bundle.policies else None
        asked = PredictionRequest(
            policy=policy, samples=None if referral.calibrated else reply.samples, include=extras
        )
        inputs = [with_placement(pixels, placement_of(pixels).reduced(longest_side))]
        reservation.take(size=ReplySize(predictor, asked).picture_memory(extras, inputs))
        batcher = self._batchers[predictor.name]
        (again,) = await batcher.assess(predictor, asked, extras, inputs, reservation.has_left)
        return str(again.heatmap)

    async def _read(
        self, predictor: Predictor, request: PredictionRequest, reservation: Reservation
    ) -> Readings:
        """Read the uploads within the memory that the backlog has room for."""
        uploads = request.uploads
        model_input, limits, first = predictor.input, predictor.limits, uploads[0]
        model_input.check_kind(has_scores=first.scores is not None)
        reservation.take(size=len(uploads) * model_input.memory_before_reading())
        if len(uploads) == 1 and first.size <= TINY_UPLOAD:
            with suppress(LimitError):
                tiny = model_input.read_if_tiny(first.read(), limits)
                if tiny is not None:
                    return [tiny]
        inputs = []

        def read(upload: Upload) -> InputArray | DemurError:
            try:
                with reservation.decoding(limits) as reserving:
                    one = model_input.read(upload.read(), reserving, upload.scores)
                model_input.check_size(one, request.include, limits)
            except (ImageError, LimitError) as error:
                return error.detached()
            inputs.append(one)
            reservation.take(size=model_input.memory_after_reading(inputs, limits))
            return inputs[-1]

        return await self._workers.run(lambda: list(map(read, uploads)), reservation.has_left)

    def _submission(
        self,
        predictor: Predictor,
        request: PredictionRequest,
        unreadable: Container[int],
        replies: Sequence[AnyAssessment],
        attempt: Attempt | None,
    ) -> Submission:
        """Decide which images become cases. It may read their files."""
        uploads = [each for index, each in enumerate(request.uploads) if index not in unreadable]
        if request.is_study:
            uploads = [Upload(None, lambda: pack_study([each.read() for each in request.uploads]))]
        arrivals = [
            self._state.writer.prepare(
                predictor.bundle,
                reply,
                upload.read,
                upload.name,
                upload.reference or request.reference,
                request.group,
                upload.scores,
                request.part,
            )
            for upload, reply in zip(uploads, replies, strict=True)
        ]
        receipt = (
            attempt.receipt(predictor.name, predictor.task.name, unreadable) if attempt else None
        )
        return Submission(arrivals, receipt, request.extras(predictor.task.name))
