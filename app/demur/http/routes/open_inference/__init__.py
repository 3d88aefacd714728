"""`/v2`: the Open Inference Protocol of KServe and Triton, with its binary tensor extension."""

from dataclasses import replace
from http import HTTPStatus
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response

from demur.core.errors import DemurError
from demur.core.tags import read_part
from demur.http.bodies import whole_body
from demur.http.dependencies import (
    ServiceDependency,
    needs,
    part_for,
    reservation_of,
    retry_key_of,
    service_of,
)
from demur.http.limits import same_for_all, within_limit
from demur.http.routes import operations
from demur.http.routes.open_inference import outputs, wire
from demur.http.routes.open_inference.inputs import read_request
from demur.http.routes.predictions import RETRY_KEY
from demur.models.predictor import Predictor
from demur.serving.request import Answered, PredictionRequest

MODEL = "/models/{name}"
VERSION = "/models/{name}/versions/{version}"

IdempotencyKey = Annotated[str | None, Header(**RETRY_KEY)]

router = APIRouter(
    prefix="/v2",
    tags=["Open Inference Protocol"],
    responses={
        status: {"model": wire.Failure, "description": HTTPStatus(status).phrase}
        for status in (400, 401, 403, 404, 408, 413, 415, 422, 503)
    },
)
router.get("/health/live", summary="The process answers")(operations.livez)
router.get("/health/ready", summary="The service is ready")(operations.readyz)


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """The schema with each reference replaced by its definition."""
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(part, definitions) for key, part in schema.items() if key != "$defs"}


def _describe_infer(summary: str) -> dict[str, Any]:
    """The route reads its own body, which may not be JSON alone, so OpenAPI has to be told."""
    schema = wire.InferenceRequest.model_json_schema()
    content = {"application/json": {"schema": _inlined(schema, schema["$defs"])}}
    return {
        "summary": summary,
        "dependencies": [needs("predict")],
        "response_model": wire.InferenceResponse,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


async def _model(name: str, service: ServiceDependency) -> Predictor:
    return service.models.get(name)


Model = Annotated[Predictor, Depends(_model)]


async def _versioned(name: str, version: str, service: ServiceDependency) -> Predictor:
    return PredictionRequest(model=name, version=version).choose_model(service.models)


Versioned = Annotated[Predictor, Depends(_versioned)]


@router.get("", summary="Describe the server")
@same_for_all
async def describe_server() -> wire.ServerMetadata:
    version = installed_version("demur")
    return wire.ServerMetadata(name="demur", version=version, extensions=["binary_tensor_data"])


@router.get(MODEL, summary="Describe a model's tensors")
@same_for_all
async def describe_model(model: Model) -> wire.ModelMetadata:
    image = wire.Tensor(name=wire.IMAGE, datatype="BYTES", shape=[-1])
    with_sets = any(policy.sets for policy in model.bundle.policies.values())
    usual = outputs.usual(model.bundle.manifest.task, with_sets)
    return wire.ModelMetadata(
        name=model.name,
        versions=[model.bundle.version],
        platform="onnx_onnxv1",
        inputs=[image] if model.input.kind == "images" else [],
        outputs=[outputs.describe(name, each, len(model.classes)) for name, each in usual.items()],
    )


@router.get(VERSION, summary="Describe a model's tensors, if it is at this version")
@same_for_all
async def describe_version(model: Versioned) -> wire.ModelMetadata:
    return await describe_model(model)


@router.get(f"{MODEL}/ready", summary="The model is served")
@same_for_all
async def model_ready(model: Model) -> wire.ModelReadiness:
    return wire.ModelReadiness(name=model.name, ready=True)


@router.get(f"{VERSION}/ready", summary="This version of the model is served")
@same_for_all
async def version_ready(model: Versioned) -> wire.ModelReadiness:
    return await model_ready(model)


@router.post(f"{MODEL}/infer", **_describe_infer("Assess images"))
@within_limit
async def infer(request: Request, name: str, idempotency_key: IdempotencyKey = None) -> Response:
    """One bad image fails the whole request, and then nothing is queued."""
    return await _infer(request, name, None, idempotency_key)


@router.post(f"{VERSION}/infer", **_describe_infer("Assess images, if at this version"))
@within_limit
async def infer_at_version(
    request: Request, name: str, version: str, idempotency_key: IdempotencyKey = None
) -> Response:
    return await _infer(request, name, version, idempotency_key)


async def _infer(
    request: Request, name: str, version: str | None, idempotency_key: str | None
) -> Response:
    service, task = service_of(request), None
    asked = PredictionRequest(model=name, version=version, all_or_none=True)
    try:
        task = asked.choose_model(service.models).bundle.manifest.task
    except DemurError:
        # Refuse before the upload. A retry cannot be, since its first reply may be on record.
        if not idempotency_key:
            raise
    if request.headers.get("content-encoding", "identity") != "identity":
        raise DemurError("Send the request without compression.", code="unsupported_encoding")
    reservation, length = reservation_of(request), request.headers.get(wire.HEADER_LENGTH)
    body = await whole_body(request)
    message, uploads = await service.workers.run(
        lambda: read_request(body, length, service.settings, reservation)
    )
    given = message.parameters
    asked = replace(
        asked,
        uploads=uploads,
        policy=given.policy,
        samples=given.samples,
        include_if_offered=outputs.extras_for(outputs.choose(message, task) or outputs.OF_ANY_TASK),
        reference=given.reference or None,
        group=given.group or None,
        part=part_for(request, given.tag),
        queue=given.queue,
        retry_key=retry_key_of(request, idempotency_key),
    )
    outcomes = await service.pipeline.answer(asked, reservation)
    assessments = [each.assessment for each in outcomes if isinstance(each, Answered)]
    return outputs.respond(message, assessments)
