"""Masks for the review page's editor. Nothing here is stored."""

import asyncio
import base64

import numpy as np
from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from demur.api.callers import needs
from demur.api.service import ReviewDependency
from demur.api.serving.judging import judge_verdict
from demur.api.serving.uploads import verdict_body
from demur.errors import OptionError
from demur.images import encode_mask
from demur.review import verdicts
from demur.review.case_state import read_case
from demur.review.cases import read_assessments
from demur.schemas.cases import Verdict
from demur.schemas.replies import AnyAssessment
from demur.schemas.segmentation import SegmentationAssessment
from demur.tasks.dice import counted_classes

router = APIRouter(prefix="/review/cases", include_in_schema=False, dependencies=[needs("review")])


@router.get("/{id}/empty-mask")
async def get_empty_mask(id: str, review: ReviewDependency) -> Response:
    """All background, or else all of the first class. It tells nothing of the model's opinion."""

    def read(connection: Connection) -> AnyAssessment:
        return read_assessments(connection, [read_case(connection, id).id])[id]

    if not isinstance(reply := await review.read(read), SegmentationAssessment):
        raise OptionError(f"A {reply.task} case has no mask.", code="wrong_task")
    background = counted_classes(reply.classes).argmin()
    mask = np.full((reply.height, reply.width), background, dtype=np.uint8)
    return _png(await asyncio.to_thread(encode_mask, mask))


@router.post("/{id}/mask")
async def check_mask(id: str, request: Request, review: ReviewDependency) -> Response:
    """A reviewer's file as it would be stored. A browser cannot read a palette's numbers."""
    verdict = Verdict(mask=base64.b64encode(await verdict_body(request)).decode())
    answer = await review.read(lambda connection: verdicts.read_answer(connection, id))
    judged = await judge_verdict(request, answer, verdict)
    return _png(judged.mask or "")


def _png(mask: str) -> Response:
    return Response(base64.b64decode(mask), media_type="image/png")
