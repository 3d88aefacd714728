"""Running the app under uvicorn, in this process or in several."""

import gc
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
from fastapi import FastAPI
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from demur.core.logs import configure_logs
from demur.core.settings import Settings
from demur.http.app import create_app
from demur.http.connections import BoundedProtocol
from demur.http.starting import StartingApp
from demur.models.model_store import ModelStore
from demur.runtime.threads import usable_cores
from demur.serving.metrics import SHARED_FOLDER
from demur.serving.review_system import ReviewSystem

# A worker that is loading a large model is slow to answer its supervisor, and is not dead.
WORKER_PATIENCE_SECONDS = 120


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
    settings: Settings, store: ModelStore, review: ReviewSystem, listener: socket.socket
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
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def _app(
    settings: Settings, store: ModelStore | None = None, review: ReviewSystem | None = None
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
