"""`/v1/predict`: one image, or many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from demur.core.errors import DemurError, OptionError
from demur.core.text import checked_tag
from demur.http.bodies import many_images, one_image, require_images
from demur.http.dependencies import require_role
from demur.http.problems import Problem, problem_responses
from demur.http.routes.predict_options import OPENAPI_PARAMETERS, read_options
from demur.serving.queueing import QueueOptions
from demur.serving.retries import assess_or_repeat
from demur.serving.service import Service
from demur.tasks import AnyAssessment

router = APIRouter(
    prefix="/v1",
    tags=["Predictions"],
    responses=problem_responses(400, 401, 403, 404, 408, 413, 415, 422, 503),
)

FILE = {"type": "string", "format": "binary"}


class BatchItem(BaseModel):
    """Holds either `result` or `error`."""

    file: str | None = Field(examples=["cat.jpg"])
    result: AnyAssessment | None = Field(None, exclude_if=lambda value: value is None)
    error: Problem | None = Field(None, exclude_if=lambda value: value is None)


class Batch(BaseModel):
    results: list[BatchItem] = Field(description="In the order of the files.")


def _with_references(
    queue_options: QueueOptions | None, parts: Sequence[object], files: int
) -> QueueOptions | None:
    """A reference in the query serves for every image that has none of its own."""
    if parts and len(parts) != files:
        raise OptionError(
            f"Send one 'reference' part for each file, or none: got {len(parts)} for {files}.",
            code="references_do_not_match",
        )
    own = [checked_tag(part, "reference") for part in parts or [""] * files]
    return queue_options and replace(
        queue_options, references=[each or queue_options.references[0] for each in own]
    )


def _openapi_inputs(fields: dict[str, Any], **other_content: Any) -> dict[str, Any]:
    """The routes read their own options and bodies, so OpenAPI has to be told."""
    form = {"schema": {"type": "object", "required": ["file"], "properties": fields}}
    body = {"required": True, "content": {"multipart/form-data": form, **other_content}}
    return {"parameters": OPENAPI_PARAMETERS, "requestBody": body}


@router.post(
    "/predict",
    summary="Assess one image",
    openapi_extra=_openapi_inputs({"file": FILE}, **{"application/octet-stream": {"schema": FILE}}),
)
async def predict(request: Request) -> AnyAssessment:
    """Send the image as the multipart field `file`, or as the raw body."""
    require_role(request, "predict")
    service: Service = request.app.state.service
    options, queue_options = read_options(request, service)
    async with one_image(request) as form:
        queue_options = _with_references(queue_options, form.fields.getlist("reference"), 1)
        (outcome,) = await assess_or_repeat(
            service, options, require_images(form), form.reservation, queue_options
        )
    if isinstance(outcome, DemurError):
        raise outcome
    return outcome


@router.post(
    "/predict/batch",
    summary="Assess many images",
    openapi_extra=_openapi_inputs(
        {
            "file": {"type": "array", "items": FILE},
            "reference": {"type": "array", "items": {"type": "string"}},
        }
    ),
)
async def predict_batch(request: Request) -> Batch:
    """Send each image as a `file` part. One that cannot be read fails alone."""
    require_role(request, "predict")
    service: Service = request.app.state.service
    options, queue_options = read_options(request, service)
    async with many_images(request) as form:
        uploads = require_images(form)
        queue_options = _with_references(
            queue_options, form.fields.getlist("reference"), len(uploads)
        )
        outcomes = await assess_or_repeat(
            service, options, uploads, form.reservation, queue_options
        )
    return Batch(
        results=[
            BatchItem(file=upload.name, error=Problem.from_error(outcome))
            if isinstance(outcome, DemurError)
            else BatchItem(file=upload.name, result=outcome)
            for upload, outcome in zip(form.uploads, outcomes, strict=True)
        ]
    )
