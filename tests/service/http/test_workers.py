"""Killing the processes of `demur serve --workers 2`."""

import os
import signal
import socket
import sys

import httpx
import pytest

from tests.service.http.test_operations import start_upload
from tests.support.processes import is_running, workers_of
from tests.support.review import eventually
from tests.support.server import metric, serving


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's /proc")
def test_killed_workers_come_back_without_their_gauges_and_end_with_their_parent(store, tmp_path):
    settings = {"DEMUR_MAX_STALL_SECONDS": "120", "TMPDIR": str(tmp_path)}
    with serving("--model-store", store, "--workers", 2, **settings) as server:

        def kill_workers():
            killed = workers_of(server.process.pid)
            for worker in killed:
                os.kill(worker, signal.SIGKILL)
            eventually(lambda: len(workers_of(server.process.pid) - killed) == 2)

        with start_upload(server.url, 20):
            kill_workers()
        # These are killed as they start, while their supervisor waits for their first answer.
        kill_workers()
        assert metric(httpx.get(f"{server.url}/metrics", timeout=120), "backlog_bytes") == 0

        workers = workers_of(server.process.pid)
        server.process.kill()
        eventually(lambda: not any(map(is_running, workers)), patience=60)
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port))
