"""Errors as RFC 9457 problem details."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from demur.errors import DemurError, ImageError, LimitError, NotFoundError, OptionError

MEDIA_TYPE = "application/problem+json"
STATUS_BY_CODE = {"not_an_image": 415, "missing_extra": 415, "malformed_request": 400}
# Anything else is the service's own trouble: 503.
STATUS_BY_KIND = {NotFoundError: 404, LimitError: 413, ImageError: 422, OptionError: 422}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str = Field(examples=["Unsupported Media Type"])
    status: int = Field(examples=[415])
    code: str = Field(description="Stable; branch on this.", examples=["not_an_image"])
    detail: str = Field(examples=["The file is not an image in JPEG, PNG, ... format."])

    @classmethod
    def of(cls, status: int, code: str, detail: str) -> "Problem":
        return cls(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)

    @classmethod
    def from_error(cls, error: DemurError) -> "Problem":
        by_kind = (status for kind, status in STATUS_BY_KIND.items() if isinstance(error, kind))
        return cls.of(STATUS_BY_CODE.get(error.code) or next(by_kind, 503), error.code, str(error))

    def response(self, headers: dict[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.model_dump(), self.status, headers, MEDIA_TYPE)


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """OpenAPI entries for the errors that a route can give."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": HTTPStatus(status).phrase, "content": content}
        for status in statuses
    }


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(DemurError)
    async def expected(_: Request, error: DemurError) -> JSONResponse:
        return Problem.from_error(error).response()

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = (
            f"{'.'.join(map(str, e['loc'][1:])) or 'body'}: {e['msg']}" for e in error.errors()
        )
        return Problem.of(422, "invalid_request", "; ".join(causes) + ".").response()

    @app.exception_handler(HTTPException)
    async def routing(_: Request, error: HTTPException) -> JSONResponse:
        code = HTTPStatus(error.status_code).name.lower()
        return Problem.of(error.status_code, code, error.detail).response(dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> JSONResponse:
        return Problem.of(500, "internal_error", "The service failed; see its log.").response()
