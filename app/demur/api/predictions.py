"""`/v1/predict`: one image, or many."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, Field

from demur.api.problems import Problem, problem_responses
from demur.api.service import Question, ServiceDependency
from demur.api.uploads import many_images, one_image, require_images
from demur.errors import DemurError
from demur.results import Assessment

router = APIRouter(
    prefix="/v1", tags=["Predictions"], responses=problem_responses(400, 404, 413, 415, 422, 503)
)

FILE = {"type": "string", "format": "binary"}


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


def _request_body(file: dict[str, Any], **other_content: Any) -> dict[str, Any]:
    """The routes read their own bodies, to refuse large ones early, so OpenAPI has to be told."""
    form = {"schema": {"type": "object", "required": ["file"], "properties": {"file": file}}}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": form, **other_content}}
    }


@router.post(
    "/predict",
    summary="Assess one image",
    openapi_extra=_request_body(FILE, **{"application/octet-stream": {"schema": FILE}}),
)
async def predict(
    request: Request, service: ServiceDependency, question: QuestionDependency
) -> Assessment:
    """Send the image as the multipart field `file`, or as the raw body."""
    async with one_image(request, service.settings) as upload:
        (outcome,) = await service.assess(question, [upload])
    if isinstance(outcome, DemurError):
        raise outcome
    return outcome.assessment


@router.post(
    "/predict/batch",
    summary="Assess many images",
    openapi_extra=_request_body({"type": "array", "items": FILE}),
)
async def predict_batch(
    request: Request, service: ServiceDependency, question: QuestionDependency
) -> Batch:
    """Send each image as a `file` part. One that cannot be read fails alone."""
    async with many_images(request, service.settings) as form:
        outcomes = await service.assess(question, require_images(form))
    return Batch(
        results=[
            BatchItem(file=upload.name, error=Problem.from_error(outcome))
            if isinstance(outcome, DemurError)
            else BatchItem(file=upload.name, result=outcome.assessment)
            for upload, outcome in zip(form.uploads, outcomes, strict=True)
        ]
    )
