"""An image of many tiles, on a real server whose engine can be held still between them."""

import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from demur.core.settings import Settings
from demur.http.app import create_app
from demur.images import decode_mask
from demur.serving import retries
from tests.support.review import eventually, ok
from tests.support.tasks import SURE_MASK, mask_bundle, number_bundle, square

TILES = 9
LARGE, OTHER_LARGE = square(135, (640, 640), "BMP"), square(255, (640, 640), "BMP")
KEY = {"Idempotency-Key": "7f3a"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    store = mask_bundle(tmp_path / "store/cells").folder.parent
    number_bundle(store / "sizes")
    settings = Settings(model_store=store, default_model="cells", data_dir=tmp_path, audit_rate=0)
    app = create_app(settings)
    server, service = uvicorn.Server(uvicorn.Config(app, log_config=None)), app.state.service
    monkeypatch.setattr(retries, "LOOK_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as pool:
        port, release, tiles = listener.getsockname()[1], threading.Event(), []
        running = pool.submit(server.run, [listener])
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)
        try:
            ok(client.get("/readyz"))
            source = service.models.get("cells").source
            begin = source.begin

            def held(pixels):
                tiles.append("large" if pixels.shape[1] == 256 else "small")
                assert release.wait(60)
                return begin(pixels)

            def post(image, query="", headers=KEY):
                path = f"/v1/predict?{query}"
                return pool.submit(client.post, path, content=image, headers=headers)

            def post_and_leave(image, query="", headers=KEY):
                """Leaves once the service has the whole image."""
                held_before = service.backlog.size
                with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                    connection.request("POST", f"/v1/predict?{query}", image, headers)
                    eventually(lambda: tiles and service.backlog.size >= held_before + len(image))
                # The server has seen that connection close before it answers on another.
                ok(client.get("/livez"))

            monkeypatch.setattr(source, "begin", held)
            yield SimpleNamespace(
                service=service,
                client=client,
                release=release,
                tiles=tiles,
                post=post,
                post_and_leave=post_and_leave,
            )
            eventually(lambda: service.backlog.images == service.backlog.size == 0)
            assert not service.pipeline.retries.running
        finally:
            release.set()
            client.close()
            server.should_exit = True
            running.result()


def test_a_small_image_takes_its_turn_between_the_tiles_of_a_large_one(site):
    large = site.post(LARGE, "include=mask,maps", {})
    eventually(lambda: site.tiles)
    small = site.post(SURE_MASK, headers={})
    eventually(lambda: site.service.pipeline._batchers["cells"]._waiting)
    site.release.set()
    shared, _ = ok(large.result()), ok(small.result())
    assert site.tiles == ["large", "small", *["large"] * (TILES - 1)]
    alone = ok(site.post(LARGE, "include=mask,maps", {}).result())
    assert all(shared[field] == alone[field] for field in ("mask", "maps", "uncertainty"))


def test_a_plain_request_takes_its_turn_between_the_runs_of_a_heatmap(site, monkeypatch):
    ok(site.post(SURE_MASK, "model=sizes", {}).result())
    source, sizes = site.service.models.get("sizes").source, []
    begin = source.begin

    def held(pixels):
        sizes.append(len(pixels))
        assert site.release.wait(60)
        return begin(pixels)

    monkeypatch.setattr(source, "begin", held)
    monkeypatch.setattr(source, "batch_size", 7)
    first = site.post(SURE_MASK, "model=sizes&include=heatmap", {})
    eventually(lambda: sizes)
    second = site.post(LARGE, "model=sizes&include=heatmap", {})
    plain = site.post(SURE_MASK, "model=sizes", {})
    eventually(lambda: len(site.service.pipeline._batchers["sizes"]._waiting) == 2)
    site.release.set()
    maps = [decode_mask(ok(each.result())["heatmap"]).shape for each in (first, second)]
    assert maps == [(40, 48), (640, 640)]
    ok(plain.result())
    # Three answers and two uncovered passes come before the first covers.
    assert sizes == [1] * 5 + [7] * 14


def test_the_other_tiles_are_dropped_when_a_caller_without_a_key_leaves(site):
    site.post_and_leave(LARGE, headers={})
    site.release.set()
    eventually(lambda: site.service.backlog.images == 0)
    assert site.tiles == ["large"]


@pytest.mark.parametrize(("query", "cases"), [("", 1), ("queue=false", 0)])
def test_a_retry_joins_the_work_of_a_caller_who_left(site, monkeypatch, query, cases):
    site.post_and_leave(LARGE, query)
    one_try = site.service.backlog.size
    site.post_and_leave(LARGE, query)
    eventually(lambda: site.service.backlog.size == one_try)

    arrived, join = threading.Event(), retries.Retries.answer_once
    monkeypatch.setattr(
        retries.Retries, "answer_once", lambda *given: arrived.set() or join(*given)
    )
    retry = site.post(LARGE, query)
    assert arrived.wait(60)
    site.release.set()
    assert ok(retry.result())["width"] == 640
    assert len(site.tiles) == TILES
    assert len(ok(site.client.get("/v1/cases"))["items"]) == cases


def test_a_retry_after_the_work_gets_the_stored_reply_without_the_model(site):
    site.post_and_leave(LARGE)
    site.release.set()
    (case,) = eventually(lambda: ok(site.client.get("/v1/cases"))["items"])
    eventually(lambda: site.service.backlog.images == 0)
    assert ok(site.post(LARGE).result())["referral"]["case"] == case["id"]
    assert len(site.tiles) == TILES


def test_another_image_under_the_same_key_does_not_get_the_first_ones_answer(site):
    assert len(LARGE) == len(OTHER_LARGE)
    first = site.post(LARGE, "queue=false")
    eventually(lambda: site.tiles)
    other = site.post(OTHER_LARGE, "queue=false")
    eventually(lambda: site.service.backlog.images == 2)
    site.release.set()
    assert [ok(each.result())["referral"]["refer"] for each in (first, other)] == [True, False]
