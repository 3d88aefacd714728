"""Each request's share of the backlog, which it holds until its reply has been sent."""

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.core.errors import DemurError
from demur.http.problems import Problem
from demur.serving.backlog import RESERVATION, Backlog, Reservation

# The server takes a piece only once it has sent the one before, so a slow reader stays counted.
PIECE_BYTES = 2**17
# A download up to this size is never refused, so that probes, metrics and pages outlast overload.
SMALL_DOWNLOAD = 2**20


class ReservationMiddleware:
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
