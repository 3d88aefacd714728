"""Usage: python -m benchmarks.reliability.outages

Times a server with the shipped models and default settings while its database is locked, frozen
or full, and while its workers are killed. Linux only; the full disk needs the right to mount.
"""

import os
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from benchmarks.speed.load import png
from tests.support import postgres
from tests.support.outages import all_at_once, fill, locked, small_disk, writers
from tests.support.processes import is_running, workers_of
from tests.support.review import eventually, send
from tests.support.server import metric, serving

CROWD = 150
NOISE = png(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8))


def seconds_until(condition):
    started = time.monotonic()
    eventually(condition, patience=120)
    return time.monotonic() - started


@contextmanager
def disk_full(folder, client):
    filler = fill(folder)
    while client.post("/v1/predict", content=NOISE).is_success:
        pass
    yield
    filler.unlink()


def outage(name, url, begin):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        serving("--device", "cpu", "--database", url) as server,
        httpx.Client(base_url=server.url, timeout=120, limits=limits) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        case = send(client, NOISE)
        with begin(client):
            noticed = pool.submit(seconds_until, lambda: not client.get("/readyz").is_success)
            crowd = pool.submit(all_at_once, writers(client, case, CROWD, NOISE, "cat"))
            time.sleep(2)
            (read,), reading = all_at_once([lambda: client.get(f"/v1/cases/{case}")])
            replies, slowest = crowd.result()
            noticed, up = noticed.result(), metric(client.get("/metrics"), "database_up")
        recovered = seconds_until(lambda: client.get("/readyz").is_success)
        cases = metric(client.get("/metrics"), "review_cases")
        with begin(client):
            pool.submit(client.post, "/v1/predict", content=NOISE)
            time.sleep(1)
            server.process.terminate()
            stopped = seconds_until(lambda: server.process.poll() is not None)
    print(
        f"{name}: {dict(Counter(reply.status_code for reply in replies))} within {slowest:.1f} s; "
        f"a read {read.status_code} in {reading:.1f} s; not ready after {noticed:.1f} s, up {up}; "
        f"ready again after {recovered:.1f} s with {cases:.0f} cases; stopped in {stopped:.1f} s",
        flush=True,
    )
    assert slowest < 20


def killed_workers():
    with serving("--device", "cpu", "--workers", 2) as server:
        # All of them, so that only a new one can answer.
        killed = workers_of(server.process.pid)
        for worker in killed:
            os.kill(worker, signal.SIGKILL)
        replaced = seconds_until(lambda: len(workers_of(server.process.pid) - killed) == 2)
        ready = replaced + seconds_until(lambda: httpx.get(f"{server.url}/readyz", timeout=120))
        workers = workers_of(server.process.pid)
        server.process.kill()
        gone = seconds_until(lambda: not any(map(is_running, workers)))
    print(f"Killed workers: replaced after {replaced:.1f} s, and serving after {ready:.1f} s")
    print(f"A killed parent: its workers were gone after {gone:.1f} s")


def main():
    with tempfile.TemporaryDirectory() as folder, postgres.cluster() as cluster:
        file, schema = f"sqlite:///{folder}/locked", cluster.new_database()
        outage("SQLite locked", file, lambda _: locked(file))
        outage("PostgreSQL locked", schema, lambda _: locked(schema))
        outage("PostgreSQL frozen", cluster.new_database(), lambda _: cluster.frozen())
        with small_disk(Path(folder) / "disk") as disk:
            outage("SQLite full", f"sqlite:///{disk}/full", lambda client: disk_full(disk, client))
    killed_workers()


if __name__ == "__main__":
    main()
