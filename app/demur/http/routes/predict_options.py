"""The query and headers of a prediction.

They are read here in one validation, at a fraction of the cost of FastAPI's parameter by parameter.
"""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError, field_validator

from demur.core.text import Tag
from demur.http.dependencies import caller_of, check_query
from demur.serving.queueing import QueueOptions
from demur.serving.retries import RequestedOptions
from demur.serving.service import Service
from demur.tasks import TASKS

EXTRAS = sorted({extra for task in TASKS.values() for extra in task.extras})
RETRY_HEADER = "idempotency-key"
RETRY_KEY: dict[str, Any] = {
    "max_length": 255,
    "description": "A retry with the same one gets the first reply.",
}


class _Options(BaseModel):
    model: str | None = Field(None, description="Default: the store's default.")
    policy: str | None = Field(None, description="Default: the model's default.")
    samples: int | None = Field(None, description="T. Any but the model's own voids its guarantee.")
    include: str | None = Field(
        None, description="For classification `draws`; for segmentation any of `mask,maps,doubt`."
    )
    reference: Tag | None = Field(None, description="Your own name for the image.")
    group: Tag | None = Field(None, description="What it is part of: a slide, a lot.")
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


def read_options(
    request: Request, service: Service
) -> tuple[RequestedOptions, QueueOptions | None]:
    check_query(request)
    given = {**request.query_params, RETRY_HEADER: request.headers.get(RETRY_HEADER)}
    if "include" in given:
        given["include"] = ",".join(request.query_params.getlist("include"))
    try:
        options = _Options.model_validate(given)
    except ValidationError as error:
        causes = [cause | {"loc": ("query", *cause["loc"])} for cause in error.errors()]
        raise RequestValidationError(causes) from None
    include = frozenset(options.include.split(",") if options.include else ())
    retry_key = (caller_of(request).name, options.retry_key) if options.retry_key else None
    requested = RequestedOptions(
        options.model, options.policy, options.samples, include, retry_key=retry_key
    )
    if not retry_key:
        # Refuse before the upload. A retry cannot be, since its first reply may be on record.
        requested.resolve(service.models)
    if not options.queue:
        return requested, None
    return requested, QueueOptions([options.reference or None], options.group or None, retry_key)
