"""A real service in this process, behind a wire on which a test can make things go wrong."""

import os
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from demur.cli import main
from demur.client import Client, clients
from demur.images import ImageLimits
from demur.watch.journal import Journal
from demur.watch.pictures import Reading
from demur.watch.results import OWN_FOLDER, Results
from demur.watch.sender import Sender
from demur.watch.sources import Folder
from demur.watch.watcher import Timing, Watcher
from tests.support.review import eventually, stats

URL = "http://127.0.0.1"


class Site:
    def __init__(self, service, folder):
        self.service, self.source, self.out = service, folder / "in", folder / "out"
        self.source.mkdir()
        self.uploads = []
        # The status that uploads get in place of an answer; and whether their answers are lost.
        self.refusal, self.loses_replies = None, False

    def carry(self, request):
        is_upload, body = request.method == "POST", request.read()
        if is_upload and self.refusal:
            return httpx.Response(self.refusal)
        reply = self.service.request(
            request.method, str(request.url), headers=dict(request.headers), content=body
        )
        if is_upload:
            self.uploads.append(str(request.url).encode() + body)
            if self.loses_replies:
                raise httpx.ReadError("The connection was reset.")
        return httpx.Response(reply.status_code, content=reply.content)

    def put(self, name, content):
        path = self.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def answers(self):
        """How many the service has counted."""
        return stats(self.service)["images"]

    def once(self, *options, source=None):
        """Run the command, and return its error, if any."""
        usual = ["--url", URL, "--out", self.out, "--once", "--settle", 0, "--quiet", 0]
        try:
            main(list(map(str, ["watch", source or self.source, *usual, "--poll", 0, *options])))
        except SystemExit as end:
            return end.code or None

    @contextmanager
    def watching(self, source=None, poll=0, settle=0, quiet=0, **choices):
        """Yield a function that lets a watcher work until something is true."""
        (self.out / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        reading = Reading(limits=ImageLimits(), study_megabytes=200, **choices)
        with ExitStack() as stack:
            client = stack.enter_context(Client(URL, retry_seconds=0))
            journal = stack.enter_context(closing(Journal(self.out / OWN_FOLDER)))
            images = stack.enter_context(closing(source() if source else Folder(self.source)))
            results = Results(self.out, journal)
            sender = Sender(client, None, {}, images, reading, journal, results)
            watcher = Watcher(sender, Timing(poll, settle, quiet))

            def work(until=lambda: True):
                def is_done():
                    while watcher.step():
                        pass
                    return until()

                return eventually(is_done)

            yield work


@pytest.fixture
def site(client, tmp_path, monkeypatch):
    site, usual = Site(client, tmp_path), clients.connection_options
    wire = {"transport": httpx.MockTransport(site.carry)}
    monkeypatch.setattr(clients, "connection_options", lambda *given: usual(*given) | wire)
    monkeypatch.setattr("demur.cli.watch.RETRY_SECONDS", 0)
    monkeypatch.setattr("demur.cli.watch.configure_logs", lambda _: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return site


@pytest.fixture
def clock(monkeypatch):
    """The watcher's clock stands still, but for what a test adds to `clock.now`."""

    class Clock:
        now = 100.0

        def monotonic(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr("demur.watch.watcher.time", clock)
    return clock
