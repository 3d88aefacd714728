"""Batching and the backlog, on a real server whose engine can be held still."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
import uvicorn

from demur.core.settings import Settings
from demur.http.app import create_app
from demur.images import ImageLimits
from demur.models.predictor import Predictor
from demur.serving.capacity import Backlog, Reservation
from tests.support.toy import SURE, picture

COLOURS = ["red", "green", "blue"] * 2


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Held:
    """A server that is busy with one image until `release` is set."""

    def __init__(self, app, port):
        self.service, self.port = app.state.service, port
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)
        self.pool, self.release, self.batches = ThreadPoolExecutor(8), threading.Event(), []

    def post(self, image, query=""):
        return self.pool.submit(self.client.post, f"/v1/predict{query}", content=image)

    def wait_for(self, jobs):
        wait_until(lambda: len(self.service.pipeline._batchers["colours"]._waiting) == jobs)


@pytest.fixture
def held(store, monkeypatch):
    app = create_app(
        Settings(model_store=store, storage="off", max_backlog_images=7, max_backlog_mb=5)
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    assess = Predictor.assess_with_pauses
    with socket.create_server(("127.0.0.1", 0)) as listener:
        held = Held(app, listener.getsockname()[1])

        def slowly(self, pixels, *options, **extras):
            held.batches.append(len(pixels))
            assert held.release.wait(60)
            return assess(self, pixels, *options, **extras)

        monkeypatch.setattr(Predictor, "assess_with_pauses", slowly)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with held.client, held.pool:
                first = held.post(SURE)
                wait_until(lambda: held.batches == [1])
                yield held
                held.release.set()
                assert first.result().status_code == 200
            wait_until(lambda: held.service.backlog.images == held.service.backlog.size == 0)
        finally:
            server.should_exit = True
            thread.join()


def test_requests_that_wait_share_a_batch_and_each_gets_its_own_answer(held):
    replies = [held.post(picture(colour)) for colour in COLOURS[:5]]
    other = held.post(SURE, "?samples=10")
    held.wait_for(6)
    held.release.set()
    assert [reply.result().json()["prediction"]["label"] for reply in replies] == COLOURS[:5]
    assert other.result().json()["samples"] == 10
    assert sorted(held.batches) == [1, 1, 5]


def test_a_full_backlog_says_retry_while_the_probes_answer(held):
    replies = [held.post(picture(colour)) for colour in COLOURS]
    held.wait_for(6)
    refusal = held.post(SURE).result()
    assert (refusal.status_code, refusal.json()["code"]) == (503, "overloaded")
    assert int(refusal.headers["retry-after"]) > 0
    assert [held.client.get(path).status_code for path in ("/livez", "/readyz")] == [200, 200]
    held.release.set()
    assert {reply.result().status_code for reply in replies} == {200}
    assert held.post(SURE).result().status_code == 200


def test_memory_is_reserved_from_the_header_and_a_lone_request_gets_in(held):
    large = picture("red", size=(1000, 1000))
    assert len(large) < 10_000
    assert held.post(large).result().json()["code"] == "overloaded"
    held.release.set()
    wait_until(lambda: held.service.backlog.size == 0)
    assert held.post(large).result().status_code == 200


def test_an_image_waits_for_the_memory_of_one_that_is_being_decoded():
    backlog, limits = Backlog(10, 1_000), ImageLimits()

    def decode():
        with Reservation(backlog, None).decoding(limits) as reserving:
            reserving.reserve(600)
            return backlog.size

    with ThreadPoolExecutor(1) as pool:
        with Reservation(backlog, None).decoding(limits) as reserving:
            reserving.reserve(700)
            second = pool.submit(decode)
            assert not wait([second], 0.2).done
        assert second.result(30) == 600
    assert backlog.size == 0


def test_work_for_a_client_that_has_gone_is_dropped(held):
    with socket.create_connection(("127.0.0.1", held.port)) as connection:
        head = (
            f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(SURE)}\r\n\r\n"
        )
        connection.sendall(head.encode() + SURE)
        held.wait_for(1)
    staying = held.post(SURE)
    held.wait_for(2)
    held.release.set()
    assert staying.result().status_code == 200
    assert held.batches == [1, 1]
