"""Running Demur in this process, on a copy of what a release stored."""

import gzip
import io
import json
import os
import shutil
import threading
import time
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import psycopg
import time_machine
from fastapi.testclient import TestClient

from tests.releases.private import Settings, create_app, main

RELEASES = Path(__file__).parent
ADDRESS = "http://127.0.0.1"
PATIENCE_SECONDS = 60
# The longest period that /v1/stats takes.
ALL_DAYS = 3_660


def frozen_releases():
    """Their folders, oldest first."""
    folders = [file.parent for file in RELEASES.glob("*/release.json")]
    return sorted(folders, key=lambda folder: int(folder.name))


def read_json(file):
    return json.loads(file.read_text(encoding="utf-8"))


def environment(**variables):
    return patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


def demur(*arguments):
    """Run a command and return what it printed. One that fails raises `SystemExit`."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as ending:
            if ending.code:
                raise
    return printed.getvalue()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE_SECONDS} seconds for {what}."
        time.sleep(0.05)
    return found


@dataclass
class Service:
    """A running service, and the keys of its callers. `root` is the admin."""

    http: TestClient
    keys: dict

    def send(self, who, method, route, headers=None, **options):
        key = {"Authorization": f"Bearer {self.keys[who]}"}
        return self.http.request(method, route, headers=key | (headers or {}), **options)

    def call(self, who, method, route, headers=None, **options):
        """As `send`, for a request that must succeed."""
        reply = self.send(who, method, route, headers, **options)
        assert reply.is_success, f"{method} {route}: {reply.status_code} {reply.text}"
        return reply

    def get(self, route, who="root", **query):
        return self.call(who, "GET", route, params=query).json()

    def post(self, route, who="root", **body):
        return self.call(who, "POST", route, json=body).json()

    def predict(self, file, query, headers=None):
        """The file is an image, or JSON with the scores of a model that runs elsewhere."""
        if file.suffix == ".json":
            route, body = "/v1/assess", {"json": read_json(file)}
        else:
            route, body = "/v1/predict", {"files": {"file": (file.name, file.read_bytes())}}
        return self.call("line-4", "POST", route, headers, params=query, **body).json()

    def stats(self):
        return self.get("/v1/stats", days=ALL_DAYS)


@contextmanager
def serving(keys, **variables):
    with environment(**variables), TestClient(create_app(Settings()), base_url=ADDRESS) as http:
        yield Service(http, keys)


@contextmanager
def webhook_receiver(status):
    """Yield a loopback address that answers with `status`, and its list of (body, headers)."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((body, {name.lower(): value for name, value in self.headers.items()}))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        # A whole outbox connects at once.
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{ADDRESS}:{server.server_port}", received
        finally:
            server.shutdown()


def unpack(packed, file):
    file.write_bytes(gzip.decompress(packed.read_bytes()))
    return file


def load_database(release, url):
    """Put the release's database at the empty `url` as the release left it, without Demur."""
    if url.startswith("sqlite:///"):
        unpack(release / "database.sqlite3.gz", Path(url.removeprefix("sqlite:///")))
    else:
        with psycopg.connect(url) as connection:
            connection.execute((release / "database.postgresql.sql").read_text(encoding="utf-8"))


@dataclass
class Installation:
    """A release's frozen folder, its `release.json`, and where the working copies are."""

    release: Path
    facts: dict
    scratch: Path
    database: str

    def serving(self, **variables):
        return serving(self.facts["secrets"]["keys"], **variables)


@contextmanager
def installed(release, scratch, database=None):
    """Point Demur at a copy of the release's store and at an empty database.

    The clock goes back to the moment of freezing, so that no lease, sign-in, receipt or remembered
    answer has run out, and "the last 30 days" are the same days in any year.
    """
    facts = read_json(release / "release.json")
    database = database or f"sqlite:///{scratch / 'cases.sqlite3'}"
    with (
        time_machine.travel(datetime.fromisoformat(facts["frozen_at"])),
        environment(
            DEMUR_MODEL_STORE=shutil.copytree(release / "models", scratch / "models"),
            DEMUR_DEFAULT_MODEL=facts["default_model"],
            DEMUR_DATA_DIR=scratch / "data-folder",
            DEMUR_DATABASE=database,
            DEMUR_AUDIT_RATE=0,
            DEMUR_DEVICE="cpu",
            DEMUR_THREADS=1,
        ),
    ):
        yield Installation(release, facts, scratch, database)
