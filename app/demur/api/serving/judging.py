"""Judging a verdict before its transaction begins, since a large mask takes a second or more."""

import asyncio

from fastapi import Request

from demur.api.serving.backlog import reservation_of
from demur.review.judging import Judged, ModelAnswer
from demur.schemas.cases import Verdict

# A browser's mask is decoded as four channels and copied, and then compared with the model's.
BYTES_A_PIXEL = 12


async def judge_verdict(request: Request, answer: ModelAnswer, verdict: Verdict) -> Judged:
    if verdict.mask is None:
        return answer.judge(verdict)
    reservation_of(request).take(size=BYTES_A_PIXEL * answer.pixels)
    return await asyncio.to_thread(answer.judge, verdict)
