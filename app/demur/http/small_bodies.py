"""Route classes for requests that carry no image, since FastAPI would read a body of any size."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

from demur.http.uploads import small_body, verdict_body


class SmallBodyRoute(APIRoute):
    read_body = staticmethod(small_body)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            body = await self.read_body(request)

            async def replay() -> Message:
                return {"type": "http.request", "body": body}

            return await handle(Request(request.scope, replay))

        return bounded


class VerdictRoute(SmallBodyRoute):
    """The body may hold a mask."""

    read_body = staticmethod(verdict_body)
