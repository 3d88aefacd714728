"""`demur.AsyncClient`."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Self, Unpack

import httpx

from demur.client.exchange import Call, Done, Outcome, Plan, Result, advance, connection_options
from demur.client.plans import LabelOptions, Options, Plans, ScoresInput
from demur.core.errors import DemurError
from demur.core.schemas.assessment import Assessment
from demur.core.schemas.cases import Case
from demur.core.schemas.learning import RecordedLabel
from demur.core.schemas.replies import AnyAssessment
from demur.images import ImageInput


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

    async def assess(
        self,
        scores: ScoresInput,
        *,
        classes: Sequence[str] | None = None,
        image: ImageInput | None = None,
        reference: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> Assessment:
        plan = self._plans.assess(scores, classes, image, reference, idempotency_key, options)
        return await self._run(plan)

    async def classes(self, model: str | None = None) -> tuple[str, ...]:
        return (await self._run(self._plans.model(model))).classes

    async def task(self, model: str | None = None) -> str:
        return (await self._run(self._plans.model(model))).task

    async def case(self, case: str) -> Case:
        return await self._run(self._plans.case(case))

    async def mask(self, case: str) -> bytes:
        return await self._run(self._plans.mask(case))

    async def label(
        self, label: str | None = None, **options: Unpack[LabelOptions]
    ) -> RecordedLabel:
        return await self._run(self._plans.label(label, options))

    async def wait_for_verdict(self, case: str, *, timeout: float | None = None) -> Case:
        return await self._run(self._plans.wait_for_verdict(case, timeout))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, plan: Plan[Result]) -> Result:
        outcome: Outcome = None
        # In a thread, since a step may read or encode images.
        while not isinstance(step := await asyncio.to_thread(advance, plan, outcome), Done):
            outcome = None
            if not isinstance(step, Call):
                await asyncio.sleep(step)
                continue
            try:
                outcome = await self._http.request(step.method, step.path, **step.options)
            except httpx.RequestError as error:
                outcome = error
        return step.result
