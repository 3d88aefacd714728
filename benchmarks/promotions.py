"""Promote and roll back under load, with kills: does any request fail, or any case go missing?

Run from the top of the checkout: python -m benchmarks.promotions
"""

import random
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur.models.versions import add_version, in_service
from tests.support import postgres
from tests.support.crashes import Acknowledged, image_for
from tests.support.review import eventually, ok
from tests.support.server import serving
from tests.support.toy import UNSURE, toy_bundle

NAME = "colours"
CALLERS, CHANGES, KILL_EVERY = 4, 20, 3


class Replicas:
    """Two servers on one store and database, with callers who check every reply."""

    def __init__(self, folder, database, stack):
        self.settings = Settings(model_store=folder / "store")
        self._arguments = "--model-store", folder / "store", "--database", database
        self._stack = stack
        self._folder, self._expected = folder, {}
        self._know(toy_bundle(folder / "store" / NAME))
        self.servers = [self._start(), self._start()]
        self._killed, self._latest = set(), {}
        self.acknowledged, self.counts, self.done = Acknowledged(), Counter(), threading.Event()
        self.faults, self._seconds_a_change = [], 0

    def _start(self):
        variables = {"DEMUR_RELOAD_SECONDS": "0.1", "DEMUR_AUDIT_RATE": "0.2"}
        return self._stack.enter_context(serving(*self._arguments, **variables))

    def _know(self, bundle):
        reply = open_predictor(bundle, self.settings).predict(UNSURE)
        self._expected[bundle.version] = reply.uncertainty.mutual_information
        return bundle

    def add_challenger(self):
        number = len(self._expected)
        bundle = self._know(toy_bundle(self._folder / f"new-{number}", rate=0.3 + number / 50))
        add_version(NAME, bundle.folder, self.settings)

    def call(self, index):
        with httpx.Client(timeout=60) as client:
            while not self.done.wait(0.005):
                server, reference = self.servers[index % 2], secrets.token_hex(8)
                if server.process.pid in self._killed:
                    continue
                try:
                    query, image = {"reference": reference}, image_for(reference)
                    reply = client.post(f"{server.url}/v1/predict", content=image, params=query)
                except httpx.TransportError:
                    if server.process.pid not in self._killed:
                        self.faults.append("failed_requests")
                    continue
                if reply.is_success:
                    self._check(server, reference, reply.json())
                else:
                    self.faults.append("failed_requests")

    def _check(self, server, reference, reply):
        self.acknowledged.cases[reply["referral"]["case"]] = reference
        version = self._latest[server.process.pid] = reply["model"]["version"]
        if reply["uncertainty"]["mutual_information"] != pytest.approx(self._expected[version]):
            self.faults.append("wrong_version")

    def change(self, action, index, kill_at=None):
        """Ask a replica for the change, and perhaps kill it at that share of the usual time."""
        server, before = self.servers[index], self.serving()
        path = f"/v1/models/{NAME}/{action}"
        if kill_at is not None:
            with httpx.Client(timeout=60) as client, suppress(httpx.TransportError):
                killer = threading.Timer(kill_at * self._seconds_a_change, self._kill, [server])
                killer.start()
                client.post(server.url + path)
            killer.join()
            when = "before" if self.serving() == before else "after"
            self.counts[f"kills {when} the change"] += 1
            self.servers[index] = self._start()
        if self.serving() == before:
            with httpx.Client(timeout=60) as client:
                start = time.monotonic()
                ok(client.post(self.servers[index].url + path))
                self._seconds_a_change = time.monotonic() - start
        self.counts[action] += 1
        wanted = {self.serving()}
        eventually(lambda: {self._latest.get(each.process.pid) for each in self.servers} == wanted)

    def _kill(self, server):
        self._killed.add(server.process.pid)
        server.process.kill()
        server.process.wait()

    def serving(self):
        return in_service(NAME, self.settings).version


def change_under_load(folder, database):
    """Return what was done, and the faults of each kind."""
    chance = random.Random(0)
    with ExitStack() as stack, ThreadPoolExecutor(CALLERS) as pool:
        replicas = Replicas(folder, database, stack)
        callers = [pool.submit(replicas.call, index) for index in range(CALLERS)]
        try:
            for step in range(CHANGES):
                action = ("promote", "rollback", "promote", "promote", "rollback")[step % 5]
                if action == "promote":
                    replicas.add_challenger()
                kill_at = chance.random() if step % KILL_EVERY == 1 else None
                replicas.change(action, chance.randrange(2), kill_at)
        finally:
            replicas.done.set()
        for caller in callers:
            caller.result()
        stored = replicas.acknowledged.check(replicas.servers[0])
    faults = {kind: replicas.faults.count(kind) for kind in ("failed_requests", "wrong_version")}
    done = dict(replicas.counts) | {"replies": len(replicas.acknowledged.cases)}
    return done, faults | {"lost_cases": stored["lost_cases"]}


def main():
    total = 0
    with tempfile.TemporaryDirectory() as folder, postgres.cluster(durable=True) as cluster:
        for url in (f"sqlite:///{folder}/cases.sqlite3", cluster.new_database()):
            kind = url.partition(":")[0]
            done, faults = change_under_load(Path(folder) / kind, url)
            print(f"{kind}: {done}\n  {faults}", flush=True)
            total += sum(faults.values())
    sys.exit(total > 0)


if __name__ == "__main__":
    main()
