"""Running the app under uvicorn, in this process or in several, with limits on connections."""

import asyncio
import gc
import logging
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.supervisors import Multiprocess

from demur.core.logs import configure_logs
from demur.core.settings import Settings
from demur.http.app import create_app
from demur.http.problems import HEADERS_BY_STATUS, Problem, route_path
from demur.http.routes.operations import Liveness
from demur.models.model_store import ModelStore
from demur.runtime.threads import usable_cores
from demur.serving.metrics import SHARED_FOLDER
from demur.serving.stored_state import StoredState

# A worker that is loading a large model is slow to answer its supervisor, and is not dead.
WORKER_PATIENCE_SECONDS = 120

# The parser keeps a request's line, headers and trailers in memory, whatever their size.
MOST_HEADER_BYTES = 2**19

LIVENESS_PROBES = ("/livez", "/v2/health/live")

log = logging.getLogger("demur")


class StartingApp:
    """Answers on the port until the service does, since an upgrade can take minutes.

    It passes the liveness probes, and tells every other request what it has to wait for.
    """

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


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # While this process holds a worker's end of their pipe too, a worker that dies before it
        # answers a ping looks like one that is slow, and is waited for.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        # Left open, the port would take in connections that no worker will ever answer.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


@contextmanager
def answering_meanwhile(settings: Settings, listener: socket.socket) -> Iterator[StartingApp]:
    """Answer on the port during the block. Later connections wait for the service itself."""
    app = StartingApp(settings.root_path)
    config = _config(lambda: app, settings.model_copy(update={"workers": 1}))
    config.lifespan = "off"
    server = uvicorn.Server(config)
    # A copy, since the server closes its socket when it stops.
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="demur-starting")
    thread.start()
    try:
        yield app
    finally:
        server.should_exit = True
        thread.join()


def run_alone(
    settings: Settings, store: ModelStore, review: StoredState, listener: socket.socket
) -> None:
    uvicorn.Server(_config(partial(_app, settings, store, review), settings)).run([listener])


def run_workers(settings: Settings, listener: socket.socket) -> None:
    threads = settings.threads or max(1, usable_cores() // settings.workers)
    each = settings.model_copy(update={"threads": threads})
    with tempfile.TemporaryDirectory(prefix="demur-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        _Supervisor(_config(partial(_worker_app, each), settings), [listener]).run()


def _worker_app(settings: Settings) -> FastAPI:
    configure_logs(settings.log_format)
    threading.Thread(target=_stop_with_parent, name="demur-parent", daemon=True).start()
    return _app(settings)


def _stop_with_parent() -> None:
    """A parent that is killed cannot tell its workers to stop, and they would keep the port."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def _app(
    settings: Settings, store: ModelStore | None = None, review: StoredState | None = None
) -> FastAPI:
    app = create_app(settings, store, review)
    # Otherwise each full garbage collection scans all that start-up made, and stalls requests.
    gc.collect()
    gc.freeze()
    return app


def _config(make_app: Callable[[], ASGIApp], settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        make_app,
        factory=True,
        workers=settings.workers,
        http=BoundedProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        timeout_keep_alive=math.ceil(settings.max_stall_seconds),
        timeout_graceful_shutdown=settings.shutdown_seconds,
        timeout_worker_healthcheck=WORKER_PATIENCE_SECONDS,
    )


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection whose next request is too long in coming, or whose reply is not read.

    The first ends idle connections, headers that trickle, and the rest of a body that was refused.
    That body is not cut off at once, since a caller who is still sending would miss the refusal.
    """

    _deadline: asyncio.TimerHandle | None = None
    _reading_deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        if self._reading_deadline:
            self._reading_deadline.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._reading_deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._reading_deadline:
            self._reading_deadline.cancel()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
