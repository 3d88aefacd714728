"""Each request's id, its line in the log, and its count."""

import logging
import re
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.core.logs import REQUEST_ID
from demur.http.callers import CALLER
from demur.http.middleware.access import PROBES
from demur.http.problems import ERROR_CODE
from demur.serving.metrics import Metrics

HEADER = b"x-request-id"
PLAIN_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
METHODS = frozenset(("GET", "HEAD", "POST", "DELETE", "OPTIONS"))
# Asked for every few seconds, and worth a line only when they fail.
ROUTINE = frozenset((*PROBES, "/metrics"))

log = logging.getLogger("demur.requests")


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, request_id = time.perf_counter(), 500, _request_id(scope)
        # Never reset: a request has its task to itself, and a traceback is logged after this ends.
        REQUEST_ID.set(request_id)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (HEADER, request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The pattern and not the path or query, which may name a patient or a part.
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in METHODS else "other"
        self._metrics.answered(method, route, status, seconds)
        if log.isEnabledFor(logging.INFO) and (status != 200 or route not in ROUTINE):
            caller = scope.get(CALLER)
            fields = {
                "method": method,
                "route": route,
                "status": status,
                "seconds": round(seconds, 4),
                "caller": caller.name if caller else None,
                "code": scope.get(ERROR_CODE),
            }
            values = (method, route, status, seconds * 1e3)
            log.info("%s %s %d in %.1f ms", *values, extra={"fields": fields})


def _request_id(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == HEADER and PLAIN_ID.fullmatch(value):
            return str(value.decode())
    return secrets.token_hex(8)
