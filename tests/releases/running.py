"""Running Demur as a user does, on a copy of what a release stored. Nothing private is imported."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

import httpx
import psycopg

RELEASES = Path(__file__).parent
DEMUR = [sys.executable, "-m", "demur"]
PATIENCE_SECONDS = 120


def frozen_releases():
    """Their folders, oldest first."""
    folders = [file.parent for file in RELEASES.glob("*/release.json")]
    return sorted(folders, key=lambda folder: read_json(folder / "release.json")["frozen_at"])


def read_json(file):
    return json.loads(file.read_text(encoding="utf-8"))


def program(release, name):
    return import_module(f"tests.releases.{release.name}.programs.{name}")


def _environment(variables):
    own = {"DEMUR_DEVICE": "cpu", "DEMUR_THREADS": "1", "COLUMNS": "200"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DEMUR_")}
    return inherited | own | {name: str(value) for name, value in variables.items()}


def demur(*arguments, status=0, **variables):
    """Run a command, check its exit status, and return what it printed."""
    done = subprocess.run(
        [*DEMUR, *map(str, arguments)],
        env=_environment(variables),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == status, done.stderr
    return done.stdout


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} seconds for {what}."
        time.sleep(0.05)
    return found


@contextmanager
def serving(log, **variables):
    """Yield the address of `demur serve` on a free loopback port."""

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"(http://127\.0\.0\.1:\d+)\s", log.read_text())

    with log.open("w") as output:
        process = subprocess.Popen(
            [*DEMUR, "serve", "--port", "0"],
            env=_environment(variables),
            stdout=output,
            stderr=output,
        )
        try:
            url = wait_until(address, "the server", PATIENCE_SECONDS)[1]
            httpx.get(f"{url}/readyz", timeout=PATIENCE_SECONDS).raise_for_status()
            yield url
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()


@contextmanager
def webhook_receiver(status):
    """Yield a loopback address that answers with `status`, and its list of (body, headers)."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((body, dict(self.headers)))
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
            yield f"http://127.0.0.1:{server.server_port}", received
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
class Service:
    """What a frozen program is given."""

    release: Path
    scratch: Path
    database: str
    url: str
    secrets: dict
    webhooks: list


@contextmanager
def service(release, database, scratch):
    """Today's Demur, serving a copy of the release's bundles from a database that is filled."""
    secrets = read_json(release / "release.json")["secrets"]
    with (
        webhook_receiver(204) as (receiver, webhooks),
        serving(
            scratch / "server.log",
            DEMUR_MODEL_STORE=shutil.copytree(release / "models", scratch / "models"),
            DEMUR_DEFAULT_MODEL="colours",
            DEMUR_DATA_DIR=scratch / "data",
            DEMUR_DATABASE=database,
            DEMUR_AUDIT_RATE=0,
            DEMUR_WEBHOOK_URL=receiver,
            DEMUR_WEBHOOK_SECRET=secrets["webhook"],
        ) as url,
    ):
        yield Service(release, scratch, database, url, secrets, webhooks)


def scrape(running, route):
    """A reply from a running service to its admin."""
    headers = {"Authorization": f"Bearer {running.secrets['keys']['root']}"}
    return httpx.get(running.url + route, headers=headers, timeout=60).raise_for_status()
