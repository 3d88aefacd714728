"""Replies are limited in size, and counted against the backlog until they have been read."""

import base64
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from demur.models.predictor import Predictor
from demur.serving.capacity import Reservation
from demur.serving.reply_size import ReplySize
from demur.serving.request import PredictionRequest
from tests.support.bad_uploads import head
from tests.support.review import eventually, ok, problem, send
from tests.support.server import metric, serving_forked
from tests.support.toy import SURE, UNSURE, many_classes_bundle, picture


@pytest.fixture
def store(store):
    many_classes_bundle(store / "many")
    return store


def files(count):
    return [("file", ("a.png", UNSURE))] * count


def test_a_reply_past_the_limit_is_refused_before_any_work(make_client, monkeypatch):
    usual, strict = make_client(), make_client(max_reply_mb=0.1)
    monkeypatch.setattr(Predictor, "assess_with_pauses", lambda *_: pytest.fail("It was assessed."))
    refusal = usual.post("/v1/predict/batch?model=many&samples=1000&include=draws", files=files(32))
    assert problem(refusal) == (413, "reply_too_large")
    assert "at most 2 images" in refusal.json()["detail"]
    assert "fewer draws" in strict.post("/v1/predict?model=many&include=draws", content=SURE).text
    data = [base64.b64encode(SURE).decode()] * 3
    tensor = {"name": "image", "datatype": "BYTES", "shape": [3], "data": data}
    refusal = strict.post("/v2/models/many/infer", json={"inputs": [tensor]})
    assert (refusal.status_code, refusal.json()["code"]) == (413, "reply_too_large")
    page = usual.post("/?model=many", files=files(32))
    assert (page.status_code, "at most 26 images" in page.text) == (413, True)
    assert ok(usual.get("/v1/cases"))["items"] == []


def test_the_upload_page_shows_the_draws_of_a_model_with_many_classes(client):
    page = client.post("/?model=many&cards_only=true", files=files(1))
    assert (page.status_code, "All 100 draws" in page.text) == (200, True)


@pytest.mark.parametrize(("model", "draws"), [("colours", True), ("many", False), ("many", True)])
def test_the_foreseen_size_is_a_close_upper_bound(client, model, draws):
    query = {"model": model} | ({"include": "draws"} if draws else {})
    size = len(client.post("/v1/predict", content=UNSURE, params=query).content)
    include = frozenset(query.get("include", "").split())
    predictor = client.app.state.service.models.get(model)
    assert (
        size <= ReplySize(predictor, PredictionRequest(include=include)).bytes_an_image < 1.5 * size
    )


def test_a_page_of_cases_is_cut_to_the_limit_and_loses_none(make_client):
    client = make_client(max_reply_mb=0.1)
    made = [send(client, model="many") for _ in range(3)]
    first = ok(client.get("/v1/cases"))
    second = ok(client.get("/v1/cases", params={"cursor": first["next"]}))
    pages = [[case["id"] for case in page["items"]] for page in (first, second)]
    assert pages == [[made[2], made[1]], [made[0]]]


def test_a_preview_reserves_the_memory_to_decode_it(make_client):
    client = make_client(max_backlog_mb=5)
    case = send(client, picture("grey", size=(1_000, 1_000)), model="colours")
    other = Reservation(client.app.state.service.backlog, None)
    other.take(size=1)
    assert problem(client.get(f"/v1/cases/{case}/preview")) == (503, "overloaded")
    other.hold_only(0)
    assert client.get(f"/v1/cases/{case}/preview").status_code == 200


def test_replies_that_nobody_reads_fill_the_backlog_until_they_are_cut_off(store):
    large = UNSURE + np.random.default_rng(0).bytes(20_000_000)
    limits = {"DEMUR_MAX_BACKLOG_MB": "50", "DEMUR_MAX_STALL_SECONDS": "3"}
    with (
        serving_forked("--model-store", store, **limits) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
        ExitStack() as stack,
    ):
        path = f"/v1/cases/{send(client, large, model='colours')}/image"
        statuses = []
        for _ in range(3):
            address = ("127.0.0.1", httpx.URL(server.url).port)
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(head(path).replace(b"POST", b"GET"))
            statuses.append(int(connection.recv(12).split()[1]))
        assert statuses == [200, 200, 503]
        eventually(lambda: metric(client.get("/metrics"), "backlog_bytes") == 0)
        assert client.get(path).content == large


def test_a_limit_may_be_as_large_as_a_number_can_be(make_client):
    assert make_client(max_reply_mb=1e308).get("/v1/cases").status_code == 200
