"""`/v1/predict` for an image, many or a study, and `/v1/assess` for a model that runs elsewhere."""

import codecs
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError, field_validator

from demur.core.assessment import HEATMAP
from demur.core.errors import DemurError, OptionError
from demur.core.given_scores import Scores
from demur.core.text import Tag, checked_tag
from demur.http.bodies import many_images, one_image, require_images, scores_and_image
from demur.http.dependencies import (
    check_query,
    part_for,
    refuse_unknown,
    require_role,
    reservation_of,
    retry_key_of,
    service_of,
)
from demur.http.limits import within_limit
from demur.http.problems import Problem, problem_responses
from demur.images import ImageLimits
from demur.serving.request import PredictionRequest, Upload
from demur.tasks import TASKS, AnyAssessment

EXTRAS = sorted({extra for task in TASKS.values() for extra in (*task.extras, HEATMAP)})
RETRY_HEADER = "idempotency-key"
RETRY_KEY: dict[str, Any] = {
    "max_length": 255,
    "description": "A retry with the same one gets the first reply.",
}
FILE = {"type": "string", "format": "binary"}
# For each byte of scores as JSON, once its numbers are Python's objects and an array.
MEMORY_PER_BYTE = 32


router = APIRouter(
    prefix="/v1",
    tags=["Predictions"],
    responses=problem_responses(400, 401, 403, 404, 408, 413, 415, 422, 503),
)


class _Options(BaseModel):
    """Read in one validation, at a fraction of the cost of FastAPI's parameter by parameter."""

    model: str | None = Field(None, description="Default: the store's default.")
    policy: str | None = Field(None, description="Default: the model's default.")
    samples: int | None = Field(None, description="T. Any but the model's own voids its guarantee.")
    include: str | None = Field(
        None, description="`heatmap`; for classes `draws`; for segmentation `mask,maps,doubt`."
    )
    reference: Tag | None = Field(None, description="Your own name for the image.")
    group: Tag | None = Field(None, description="What it is part of: a slide, a lot.")
    tag: list[str] = Field(
        [], description="NAME:VALUE, such as `site:north`. Each set of tags has its own guard."
    )
    queue: bool = Field(True, description="False: store and count nothing.")
    retry_key: str | None = Field(None, alias=RETRY_HEADER, **RETRY_KEY)

    @field_validator("include")
    @classmethod
    def _check_extras(cls, names: str) -> str:
        if not set(names.split(",")).issubset(EXTRAS):
            raise ValueError(f"choose among {', '.join(EXTRAS)}, with commas between them")
        return names


OPENAPI_PARAMETERS = [
    {
        "name": name,
        "in": "header" if name == RETRY_HEADER else "query",
        "description": schema["description"],
        # A parameter may be left out, but cannot be null.
        "schema": schema.get("anyOf", [schema])[0],
    }
    for name, schema in _Options.model_json_schema()["properties"].items()
]


class BatchItem(BaseModel):
    """Holds either `result` or `error`."""

    file: str | None = Field(examples=["cat.jpg"])
    result: AnyAssessment | None = Field(None, exclude_if=lambda value: value is None)
    error: Problem | None = Field(None, exclude_if=lambda value: value is None)


class Batch(BaseModel):
    results: list[BatchItem] = Field(description="In the order of the files.")


def _openapi_inputs(fields: dict[str, Any], **other_content: Any) -> dict[str, Any]:
    """The routes read their own options and bodies, so OpenAPI has to be told."""
    form = {"schema": {"type": "object", "required": ["file"], "properties": fields}}
    body = {"required": True, "content": {"multipart/form-data": form, **other_content}}
    return {"parameters": OPENAPI_PARAMETERS, "requestBody": body}


def _openapi_scores() -> dict[str, object]:
    """The route reads its own body, so OpenAPI has to be told."""
    scores = Scores.model_json_schema()
    scores["properties"]["draws"] = scores.pop("$defs")["GivenDraws"]
    text = {"type": "string", "description": "The JSON body, as text."}
    fields = {"scores": text, "file": FILE}
    form = {"type": "object", "required": ["scores"], "properties": fields}
    content = {"application/json": {"schema": scores}, "multipart/form-data": {"schema": form}}
    return {"required": True, "content": content}


@router.post(
    "/predict",
    summary="Assess one image",
    openapi_extra=_openapi_inputs({"file": FILE}, **{"application/octet-stream": {"schema": FILE}}),
)
@within_limit
async def predict(request: Request) -> AnyAssessment:
    """Send the image as the multipart field `file`, or as the raw body."""
    asked = _read_options(request)
    async with one_image(request) as form:
        return await _answer_one(request, replace(asked, uploads=require_images(form)))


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
@within_limit
async def predict_batch(request: Request) -> Batch:
    """Send each image as a `file` part. One that cannot be read fails alone."""
    asked = _read_options(request)
    async with many_images(request) as form:
        asked = replace(asked, uploads=require_images(form))
        outcomes = await service_of(request).pipeline.answer(asked, form.reservation)
    return Batch(
        results=[
            BatchItem(file=upload.name, error=Problem.from_error(outcome))
            if isinstance(outcome, DemurError)
            else BatchItem(file=upload.name, result=outcome.assessment)
            for upload, outcome in zip(asked.uploads, outcomes, strict=True)
        ]
    )


@router.post(
    "/predict/study",
    summary="Assess the images of one patient or part together",
    openapi_extra=_openapi_inputs({"file": {"type": "array", "items": FILE}}),
)
@within_limit
async def predict_study(request: Request) -> AnyAssessment:
    """Send each image as a `file` part. They get one answer, and at most one case."""
    asked = _read_options(request, is_study=True)
    async with many_images(request) as form:
        refuse_unknown("form field", form.fields, ("file",))
        uploads = require_images(form)
        return await _answer_one(request, replace(asked, uploads=uploads, all_or_none=True))


@router.post(
    "/assess",
    summary="Assess the probabilities of a model that runs elsewhere",
    openapi_extra={"parameters": OPENAPI_PARAMETERS, "requestBody": _openapi_scores()},
)
@within_limit
async def assess(request: Request) -> AnyAssessment:
    """Send JSON, or the same in the multipart field `scores` beside a `file` for the reviewer."""
    asked, service = _read_options(request), service_of(request)
    # A retry's model may be gone.
    model = service.models.predictors.get(asked.model or service.models.default or "")
    if model:
        model.input.check_kind(has_scores=True)
    async with scores_and_image(request) as (text, form):
        reference = checked_tag(form.fields.get("reference", ""), "reference")
        # An image that was left out has no bytes.
        upload = form.uploads[0] if form.uploads else Upload(None, bytes)

        def read() -> Scores:
            scores = _parse_scores(text)
            if form.uploads:  # A reviewer must be able to see it.
                upload.check_readable(ImageLimits.from_settings(service.settings), form.reservation)
            return scores

        form.reservation.take(size=MEMORY_PER_BYTE * len(text))
        scores = await service.workers.run(read, form.reservation.has_left)
        sent = len(scores.rows)
        samples = sent if asked.samples is None else asked.samples
        if samples > sent:
            raise OptionError(
                f"samples is {samples}, but the request holds only {sent:,}.",
                code="samples_out_of_range",
            )
        upload = replace(upload, scores=scores, reference=reference)
        return await _answer_one(request, replace(asked, uploads=[upload], samples=samples))


def _read_options(request: Request, *, is_study: bool = False) -> PredictionRequest:
    """Return the request without its uploads, or refuse it before they are sent."""
    require_role(request, "predict")
    check_query(request)
    given: dict[str, object] = {
        **request.query_params,
        RETRY_HEADER: request.headers.get(RETRY_HEADER),
    }
    if "include" in given:
        given["include"] = ",".join(request.query_params.getlist("include"))
    if "tag" in given:
        given["tag"] = request.query_params.getlist("tag")
    try:
        options = _Options.model_validate(given)
    except ValidationError as error:
        causes = [cause | {"loc": ("query", *cause["loc"])} for cause in error.errors()]
        raise RequestValidationError(causes) from None
    asked = PredictionRequest(
        model=options.model,
        policy=options.policy,
        samples=options.samples,
        include=frozenset(options.include.split(",") if options.include else ()),
        reference=options.reference or None,
        group=options.group or None,
        part=part_for(request, options.tag),
        queue=options.queue,
        is_study=is_study,
        retry_key=retry_key_of(request, options.retry_key),
    )
    # A retry's first reply may be on record, whatever has become of its model.
    if asked.retry_key is None:
        asked.choose_model(service_of(request).models)
    return asked


def _parse_scores(text: bytes) -> Scores:
    try:
        return Scores.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ("body", *(str(step)[:80] for step in first["loc"]))
        raise RequestValidationError([first | {"loc": place}]) from None


async def _answer_one(request: Request, asked: PredictionRequest) -> AnyAssessment:
    (outcome,) = await service_of(request).pipeline.answer(asked, reservation_of(request))
    if isinstance(outcome, DemurError):
        raise outcome
    return outcome.assessment
