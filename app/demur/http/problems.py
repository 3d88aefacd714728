"""Errors as RFC 9457 problem details."""

from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from demur.core.errors import (
    ConflictError,
    DemurError,
    ForbiddenError,
    ImageError,
    LimitError,
    NotFoundError,
    OptionError,
)
from demur.core.logs import REQUEST_ID
from demur.core.text import repaired
from demur.http.rendering import render

# Where the log finds it in a request's scope.
ERROR_CODE = "demur.error"
MEDIA_TYPE = "application/problem+json"
STATUS_BY_CODE = {
    "not_an_image": 415,
    "missing_extra": 415,
    "malformed_request": 400,
    "caller_left": 400,
    "unknown_host": 400,
    "upload_too_slow": 408,
    "unsupported_encoding": 415,
    "key_required": 401,
    "invalid_key": 401,
}
# Anything else is the service's own trouble: 503.
STATUS_BY_KIND = {
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    LimitError: 413,
    ImageError: 422,
    OptionError: 422,
}
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "5"},
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str = Field(examples=["Unsupported Media Type"])
    status: int = Field(examples=[415])
    code: str = Field(description="Stable; branch on this.", examples=["not_an_image"])
    detail: str = Field(examples=["The file is not an image in JPEG, PNG, ... format."])

    @classmethod
    def of(cls, status: int, code: str, detail: str) -> "Problem":
        title = HTTPStatus(status).phrase
        return cls(title=title, status=status, code=code, detail=repaired(detail))

    @classmethod
    def from_error(cls, error: DemurError) -> "Problem":
        by_kind = (status for kind, status in STATUS_BY_KIND.items() if isinstance(error, kind))
        return cls.of(STATUS_BY_CODE.get(error.code) or next(by_kind, 503), error.code, str(error))

    def response(self, request: Request, headers: dict[str, str] | None = None) -> Response:
        """A page for someone who was browsing, and JSON for everyone else."""
        response: Response
        request.scope[ERROR_CODE] = self.code
        if wants_page(request) and not _is_open_inference(request):
            response = render(request, "problem.html", self.status, problem=self)
        else:
            response = self.json_response(request)
        response.headers.update(HEADERS_BY_STATUS.get(self.status, {}) | (headers or {}))
        return response

    def json_response(self, request: Request) -> Response:
        if _is_open_inference(request):
            return JSONResponse({"error": self.detail, "code": self.code}, self.status)
        return JSONResponse(self.model_dump(), self.status, media_type=MEDIA_TYPE)


def _is_open_inference(request: Request) -> bool:
    return f"{route_path(request)}/".startswith("/v2/")


def route_path(request: Request) -> str:
    """The path without the prefix that a proxy serves the app under."""
    path: str = request.scope["path"]
    root = request.scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def wants_page(request: Request) -> bool:
    path = route_path(request)
    is_page = not path.startswith("/v1/") or fnmatchcase(path, "/v1/models/*/report")
    return is_page and "text/html" in request.headers.get("accept", "")


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """OpenAPI entries for the errors that a route can give."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": HTTPStatus(status).phrase, "content": content}
        for status in statuses
    }


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(DemurError)
    async def expected(request: Request, error: DemurError) -> Response:
        return Problem.from_error(error).response(request)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        causes = (
            f"{'.'.join(map(str, e['loc'][1:])) or 'body'}: {e['msg']}" for e in error.errors()
        )
        return Problem.of(422, "invalid_request", "; ".join(causes) + ".").response(request)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        problem = Problem.of(error.status_code, code, error.detail)
        return problem.response(request, dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        problem = Problem.of(500, "internal_error", "The service failed; see its log.")
        # This reply is sent from outside the middleware that adds the header to the rest.
        return problem.response(request, {"X-Request-ID": REQUEST_ID.get() or ""})
