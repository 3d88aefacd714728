"""What every request passes besides the access check: its log line, its memory and its prefix."""

import logging
import re
import secrets
import time

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.core.errors import DemurError
from demur.core.logs import REQUEST_ID
from demur.http.access import PROBES
from demur.http.dependencies import CALLER, RESERVATION
from demur.http.problems import ERROR_CODE, Problem
from demur.serving.capacity import Backlog, Reservation
from demur.serving.metrics import Metrics

HEADER = b"x-request-id"
PLAIN_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
METHODS = frozenset(("GET", "HEAD", "POST", "DELETE", "OPTIONS"))
# Asked for every few seconds, and worth a line only when they fail.
ROUTINE = frozenset((*PROBES, "/metrics"))

# The server takes a piece only once it has sent the one before, so a slow reader stays counted.
PIECE_BYTES = 2**17
# A download up to this size is never refused, so that probes, metrics and pages outlast overload.
SMALL_DOWNLOAD = 2**20

log = logging.getLogger("demur.requests")


class RequestLogMiddleware:
    """Gives each request an id, a line in the log and a count."""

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


class PathPrefixMiddleware:
    """Serves under a path prefix, whether or not the proxy strips it."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["root_path"] = self._prefix
            if scope["path"] == self._prefix:
                scope["path"] += "/"
            elif not scope["path"].startswith(f"{self._prefix}/"):
                scope["path"] = self._prefix + scope["path"]
        await self._app(scope, receive, send)


class ReservationMiddleware:
    """Holds each request's share of the backlog until its reply has been sent."""

    def __init__(self, app: ASGIApp, backlog: Backlog) -> None:
        self._app, self._backlog = app, backlog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        reservation = scope[RESERVATION] = Reservation(self._backlog, request.is_disconnected)
        head: list[Message] = []

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                head.append(message)
                return
            size = len(message.get("body", b""))
            if head and request.method == "GET" and size > SMALL_DOWNLOAD:
                try:
                    reservation.take(size=size - reservation.size)
                except DemurError as error:
                    await Problem.from_error(error).response(request)(scope, receive, send)
                    return
            reservation.hold_only(size)
            if head:
                await send(head.pop())
            await _send_in_pieces(message, send)

        try:
            await self._app(scope, receive, send_counted)
        finally:
            reservation.hold_only(0)


async def _send_in_pieces(message: Message, send: Send) -> None:
    body, start = message.get("body", b""), 0
    while len(body) - start > PIECE_BYTES:
        await send({**message, "body": body[start : start + PIECE_BYTES], "more_body": True})
        start += PIECE_BYTES
    await send({**message, "body": body[start:]} if start else message)
