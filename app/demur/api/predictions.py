"""`/v1/predict`: one image, or many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request
from pydantic import BaseModel, Field

from demur.api.batching import Question
from demur.api.callers import caller_of, needs
from demur.api.problems import Problem, problem_responses
from demur.api.service import Filing, ServiceDependency
from demur.api.uploads import many_images, one_image, require_images
from demur.errors import DemurError, OptionError
from demur.results import Assessment
from demur.review.text import Tag, checked_tag

router = APIRouter(
    prefix="/v1",
    tags=["Predictions"],
    dependencies=[needs("predict")],
    responses=problem_responses(400, 401, 403, 404, 408, 413, 415, 422, 503),
)

FILE = {"type": "string", "format": "binary"}
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="A retry with the same one gets the first reply."),
]


class BatchItem(BaseModel):
    """Holds either `result` or `error`."""

    file: str | None = Field(examples=["cat.jpg"])
    result: Assessment | None = Field(None, exclude_if=lambda value: value is None)
    error: Problem | None = Field(None, exclude_if=lambda value: value is None)


class Batch(BaseModel):
    results: list[BatchItem] = Field(description="In the order of the files.")


async def _question(
    service: ServiceDependency,
    model: Annotated[str | None, Query(description="Default: the store's default.")] = None,
    policy: Annotated[str | None, Query(description="Default: the model's default.")] = None,
    samples: Annotated[
        int | None, Query(description="T. Any but the model's own voids its guarantee.")
    ] = None,
    include: Annotated[Literal["draws"] | None, Query(description="Add every draw.")] = None,
) -> Question:
    return Question(service.models.get(model), policy, samples, include == "draws")


QuestionDependency = Annotated[Question, Depends(_question)]


async def _filing(
    request: Request,
    reference: Annotated[Tag | None, Query(description="Your own name for the image.")] = None,
    group: Annotated[Tag | None, Query(description="What it is part of: a slide, a lot.")] = None,
    queue: Annotated[bool, Query(description="False: store and count nothing.")] = True,
    idempotency_key: IdempotencyKey = None,
) -> Filing | None:
    if not queue:
        return None
    retry_key = (caller_of(request).name, idempotency_key) if idempotency_key else None
    return Filing([reference or None], group or None, retry_key)


FilingDependency = Annotated[Filing | None, Depends(_filing)]


def _with_references(filing: Filing | None, parts: Sequence[object], files: int) -> Filing | None:
    """A reference in the query serves for every image that has none of its own."""
    if parts and len(parts) != files:
        raise OptionError(
            f"Send one 'reference' part for each file, or none: got {len(parts)} for {files}.",
            code="references_do_not_match",
        )
    own = [checked_tag(part, "reference") for part in parts or [""] * files]
    return filing and replace(filing, references=[each or filing.references[0] for each in own])


def _request_body(fields: dict[str, Any], **other_content: Any) -> dict[str, Any]:
    """The routes read their own bodies, to refuse large ones early, so OpenAPI has to be told."""
    form = {"schema": {"type": "object", "required": ["file"], "properties": fields}}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": form, **other_content}}
    }


@router.post(
    "/predict",
    summary="Assess one image",
    openapi_extra=_request_body({"file": FILE}, **{"application/octet-stream": {"schema": FILE}}),
)
async def predict(
    request: Request,
    service: ServiceDependency,
    question: QuestionDependency,
    filing: FilingDependency,
) -> Assessment:
    """Send the image as the multipart field `file`, or as the raw body."""
    async with one_image(request, service.settings, service.backlog) as form:
        filing = _with_references(filing, form.fields.getlist("reference"), 1)
        (outcome,) = await service.assess(question, require_images(form), form.share, filing)
    if isinstance(outcome, DemurError):
        raise outcome
    return outcome.assessment


@router.post(
    "/predict/batch",
    summary="Assess many images",
    openapi_extra=_request_body(
        {
            "file": {"type": "array", "items": FILE},
            "reference": {"type": "array", "items": {"type": "string"}},
        }
    ),
)
async def predict_batch(
    request: Request,
    service: ServiceDependency,
    question: QuestionDependency,
    filing: FilingDependency,
) -> Batch:
    """Send each image as a `file` part. One that cannot be read fails alone."""
    async with many_images(request, service.settings, service.backlog) as form:
        uploads = require_images(form)
        filing = _with_references(filing, form.fields.getlist("reference"), len(uploads))
        outcomes = await service.assess(question, uploads, form.share, filing)
    return Batch(
        results=[
            BatchItem(file=upload.name, error=Problem.from_error(outcome))
            if isinstance(outcome, DemurError)
            else BatchItem(file=upload.name, result=outcome.assessment)
            for upload, outcome in zip(form.uploads, outcomes, strict=True)
        ]
    )
