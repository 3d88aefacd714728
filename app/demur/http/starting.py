"""What answers on the port until the service does, since an upgrade can take minutes."""

import logging

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from demur.http.problems import HEADERS_BY_STATUS, Problem, route_path
from demur.http.routes.probes import Liveness

LIVENESS_PROBES = ("/livez", "/v2/health/live")

log = logging.getLogger("demur")


class StartingApp:
    """Passes the liveness probes, and tells every other request what it has to wait for."""

    def __init__(self, root_path: str) -> None:
        self._root_path = root_path
        self._detail = "Demur is starting."

    def announce(self, step: str) -> None:
        self._detail = f"Demur is starting: {step}."
        log.info("%s", self._detail)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request({**scope, "root_path": self._root_path})
        response: Response = JSONResponse(Liveness().model_dump())
        if route_path(request) not in LIVENESS_PROBES:
            response = Problem.of(503, "not_ready", self._detail).json_response(request)
            response.headers.update(HEADERS_BY_STATUS[503])
        response.headers["Connection"] = "close"
        await response(scope, receive, send)
