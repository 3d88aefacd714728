"""`/v1/assess`: the probabilities of a model that runs elsewhere, with or without the image."""

import codecs
from dataclasses import replace

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from demur.core.errors import DemurError, OptionError
from demur.core.given_scores import Scores
from demur.core.text import checked_tag
from demur.http.bodies import scores_and_image
from demur.http.dependencies import require_role
from demur.http.problems import problem_responses
from demur.http.routes.predict_options import OPENAPI_PARAMETERS, read_options
from demur.images import ImageLimits, Preprocessing, read_pixels
from demur.serving.capacity import Reservation
from demur.serving.request import Upload
from demur.serving.retries import assess_or_repeat
from demur.serving.service import Service
from demur.tasks import AnyAssessment

# For each byte of JSON, once its numbers are Python's objects and an array.
MEMORY_PER_BYTE = 32
# An image is decoded only to learn that a reviewer will be able to see it.
TRIAL_SIZE = Preprocessing(width=32, height=32)

router = APIRouter(
    prefix="/v1",
    tags=["Predictions"],
    responses=problem_responses(400, 401, 403, 404, 408, 413, 415, 422, 503),
)


def _request_body() -> dict[str, object]:
    """The route reads its own body, so OpenAPI has to be told."""
    scores = Scores.model_json_schema()
    scores["properties"]["draws"] = scores.pop("$defs")["GivenDraws"]
    text = {"type": "string", "description": "The JSON body, as text."}
    fields = {"scores": text, "file": {"type": "string", "format": "binary"}}
    form = {"type": "object", "required": ["scores"], "properties": fields}
    content = {"application/json": {"schema": scores}, "multipart/form-data": {"schema": form}}
    return {"required": True, "content": content}


@router.post(
    "/assess",
    summary="Assess the probabilities of a model that runs elsewhere",
    openapi_extra={"parameters": OPENAPI_PARAMETERS, "requestBody": _request_body()},
)
async def assess(request: Request) -> AnyAssessment:
    """Send JSON, or the same in the multipart field `scores` beside a `file` for the reviewer."""
    require_role(request, "predict")
    service: Service = request.app.state.service
    options, queue = read_options(request, service)
    if model := service.models.predictors.get(options.model or service.models.default or ""):
        model.input.check_kind(has_scores=True)
    limits = ImageLimits.from_settings(service.settings)
    async with scores_and_image(request) as (text, form):
        if (reference := checked_tag(form.fields.get("reference", ""), "reference")) and queue:
            queue = replace(queue, references=[reference])
        form.reservation.take(size=MEMORY_PER_BYTE * len(text))
        upload = await service.workers.run(
            lambda: _read(text, form.uploads, limits, form.reservation), form.reservation.has_left
        )
        sent = len(upload.scores.rows) if upload.scores else 0
        if options.samples is None:
            options = replace(options, samples=sent)
        elif options.samples > sent:
            raise OptionError(
                f"samples is {options.samples}, but the request holds only {sent:,}.",
                code="samples_out_of_range",
            )
        (outcome,) = await assess_or_repeat(service, options, [upload], form.reservation, queue)
    if isinstance(outcome, DemurError):
        raise outcome
    return outcome


def _read(
    text: bytes, images: list[Upload], limits: ImageLimits, reservation: Reservation
) -> Upload:
    """The scores together with their image. An image that was left out has no bytes."""
    try:
        scores = Scores.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ("body", *(str(step)[:80] for step in first["loc"]))
        raise RequestValidationError([first | {"loc": place}]) from None
    if not images:
        return Upload(None, bytes, scores=scores)
    with reservation.decoding(limits) as reserving:
        read_pixels(images[0].read(), TRIAL_SIZE, reserving)
    return replace(images[0], scores=scores)
