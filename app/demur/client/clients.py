"""`demur.Client` and `demur.AsyncClient`, which carry out the same plans."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Self, Unpack

import httpx

from demur.client.exchange import Call, Done, Outcome, Plan, Result, advance, connection_options
from demur.client.plans import AnswerFilters, LabelOptions, Options, Plans, ScoresInput
from demur.core.errors import DemurError
from demur.core.tags import GivenTags
from demur.images import ImageInput
from demur.review.schemas import Case, Erasure, RecordedAnswer, RecordedLabel
from demur.tasks import AnyAssessment


class Client:
    """Calls a running service. Safe to share between threads.

    `timeout` bounds each wait on the network. A request that fails for a temporary reason is tried
    again for up to `retry_seconds`, and cannot queue a case twice.
    """

    def __init__(
        self, url: str, key: str | None = None, *, timeout: float = 120, retry_seconds: float = 60
    ) -> None:
        self._http = httpx.Client(**connection_options(url, key, timeout))
        self._plans = Plans(retry_seconds)

    def predict(
        self,
        image: ImageInput,
        *,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        """Assess a path, a file's bytes, a Pillow image or an (H, W) or (H, W, C) array."""
        return self._run(self._plans.predict(image, reference, idempotency_key, options))

    def predict_many(
        self,
        images: Iterable[ImageInput],
        *,
        references: Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> list[AnyAssessment | DemurError]:
        """One outcome an image, in order. An image that fails has its error in its place."""
        return self._run(self._plans.predict_many(images, references, options))

    def predict_study(
        self,
        images: Iterable[ImageInput],
        *,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        """One answer for all the images of a patient or a part."""
        return self._run(self._plans.predict_study(images, reference, idempotency_key, options))

    def assess(
        self,
        scores: ScoresInput,
        *,
        classes: Sequence[str] | None = None,
        image: ImageInput | None = None,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        """Assess what a model that runs elsewhere said of one image.

        `scores` maps each class to its probability. With `classes`, it is instead an array of K
        probabilities, or of (T, K) draws. `image` is only shown to the reviewer.
        """
        plan = self._plans.assess(scores, classes, image, reference, idempotency_key, options)
        return self._run(plan)

    def classes(self, model: str | None = None) -> tuple[str, ...]:
        return self._run(self._plans.model(model)).classes

    def task(self, model: str | None = None) -> str:
        return self._run(self._plans.model(model)).task

    def case(self, case: str) -> Case:
        return self._run(self._plans.case(case))

    def changed_cases(self, seconds: float) -> list[Case]:
        """The cases whose verdict was given, changed or undone in so many last seconds."""
        return self._run(self._plans.changed_cases(seconds))

    def mask(self, case: str) -> bytes:
        """The mask of the case's verdict, as a PNG file of class numbers."""
        return self._run(self._plans.mask(case))

    def label(self, label: str | None = None, **options: Unpack[LabelOptions]) -> RecordedLabel:
        """Record the truth about an earlier image, named by its reply's `id` or `reference`."""
        return self._run(self._plans.label(label, options))

    def wait_for_verdict(self, case: str, *, timeout: float | None = None) -> Case:
        """The case once it is closed. Raises `no_verdict` after `timeout` seconds."""
        return self._run(self._plans.wait_for_verdict(case, timeout))

    def answer(self, id: str) -> RecordedAnswer:
        """The record of an earlier reply, by its `id` or that of its case."""
        return self._run(self._plans.answer(id))

    def answers(self, **filters: Unpack[AnswerFilters]) -> Iterator[RecordedAnswer]:
        """Every answer that matches and is still kept, the newest first."""
        page = self._run(self._plans.answers(filters, None))
        yield from page.items
        while page.next:
            page = self._run(self._plans.answers(filters, page.next))
            yield from page.items

    def erase(
        self, *, group: str | None = None, reference: str | None = None, tags: GivenTags = None
    ) -> Erasure:
        """Erase a group, or the answers with a reference. With both, only those in that group."""
        return self._run(self._plans.erase(group, reference, tags))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, plan: Plan[Result]) -> Result:
        outcome: Outcome = None
        while True:
            step = advance(plan, outcome)
            if isinstance(step, Done):
                return step.result
            outcome = None
            if not isinstance(step, Call):
                time.sleep(step)
                continue
            try:
                outcome = self._http.request(step.method, step.path, **step.options)
            except httpx.RequestError as error:
                outcome = error


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods."""

    def __init__(
        self, url: str, key: str | None = None, *, timeout: float = 120, retry_seconds: float = 60
    ) -> None:
        self._http = httpx.AsyncClient(**connection_options(url, key, timeout))
        self._plans = Plans(retry_seconds)

    async def predict(
        self,
        image: ImageInput,
        *,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        return await self._run(self._plans.predict(image, reference, idempotency_key, options))

    async def predict_many(
        self,
        images: Iterable[ImageInput],
        *,
        references: Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> list[AnyAssessment | DemurError]:
        return await self._run(self._plans.predict_many(images, references, options))

    async def predict_study(
        self,
        images: Iterable[ImageInput],
        *,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        plan = self._plans.predict_study(images, reference, idempotency_key, options)
        return await self._run(plan)

    async def assess(
        self,
        scores: ScoresInput,
        *,
        classes: Sequence[str] | None = None,
        image: ImageInput | None = None,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AnyAssessment:
        plan = self._plans.assess(scores, classes, image, reference, idempotency_key, options)
        return await self._run(plan)

    async def classes(self, model: str | None = None) -> tuple[str, ...]:
        return (await self._run(self._plans.model(model))).classes

    async def task(self, model: str | None = None) -> str:
        return (await self._run(self._plans.model(model))).task

    async def case(self, case: str) -> Case:
        return await self._run(self._plans.case(case))

    async def changed_cases(self, seconds: float) -> list[Case]:
        return await self._run(self._plans.changed_cases(seconds))

    async def mask(self, case: str) -> bytes:
        return await self._run(self._plans.mask(case))

    async def label(
        self, label: str | None = None, **options: Unpack[LabelOptions]
    ) -> RecordedLabel:
        return await self._run(self._plans.label(label, options))

    async def wait_for_verdict(self, case: str, *, timeout: float | None = None) -> Case:
        return await self._run(self._plans.wait_for_verdict(case, timeout))

    async def answer(self, id: str) -> RecordedAnswer:
        return await self._run(self._plans.answer(id))

    async def answers(self, **filters: Unpack[AnswerFilters]) -> AsyncIterator[RecordedAnswer]:
        cursor = None
        while True:
            page = await self._run(self._plans.answers(filters, cursor))
            for answer in page.items:
                yield answer
            cursor = page.next
            if cursor is None:
                return

    async def erase(
        self, *, group: str | None = None, reference: str | None = None, tags: GivenTags = None
    ) -> Erasure:
        return await self._run(self._plans.erase(group, reference, tags))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, plan: Plan[Result]) -> Result:
        outcome: Outcome = None
        while True:
            # In a thread, since a step may read or encode images.
            step = await asyncio.to_thread(advance, plan, outcome)
            if isinstance(step, Done):
                return step.result
            outcome = None
            if not isinstance(step, Call):
                await asyncio.sleep(step)
                continue
            try:
                outcome = await self._http.request(step.method, step.path, **step.options)
            except httpx.RequestError as error:
                outcome = error
