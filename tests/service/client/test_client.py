"""The clients against a real server, some through a proxy that loses or refuses requests."""

import asyncio
import csv
import io
import subprocess
import sys
import threading
import time
import uuid
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from PIL import Image

import demur
from demur.client import exchange
from tests.support import data
from tests.support.postgres import free_port
from tests.support.review import answer, ok
from tests.support.server import serving_forked
from tests.support.toy import CLASSES, SURE, UNSURE, toy_bundle

KEY = "k" * 32


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return toy_bundle(tmp_path_factory.mktemp("store") / "colours").folder


@pytest.fixture(scope="module")
def service(bundle, tmp_path_factory):
    key = tmp_path_factory.mktemp("key") / "key"
    key.write_text(KEY)
    limits = {"DEMUR_MAX_BATCH_IMAGES": "20", "DEMUR_MAX_REQUEST_MB": "0.1"}
    with (
        serving_forked("--model-store", bundle, DEMUR_ADMIN_KEY_FILE=str(key), **limits) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}) as plain,
    ):
        yield plain


class Awaited:
    """An `AsyncClient` that the same tests can call."""

    def __init__(self, *arguments, **options):
        self._runner, self._client = asyncio.Runner(), demur.AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(params=[demur.Client, Awaited], ids=["blocking", "async"])
def connect(request):
    return request.param


@pytest.fixture
def client(connect, service):
    with connect(str(service.base_url), KEY) as client:
        yield client


class Unreliable(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.times.append(time.monotonic())
        fault = self.server.faults.pop(0) if self.server.faults else None
        status, content = 503, b""
        if fault in (None, "lose the reply"):
            reply = self.server.service.post(self.path, content=body, headers=dict(self.headers))
            status, content = reply.status_code, reply.content
        if fault != "lose the reply":
            self.send_response(status)
            self.send_header("Retry-After", fault or "0")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(service):
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as proxy:
        proxy.service, proxy.times, proxy.url = service, [], f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        yield proxy
        proxy.shutdown()


def test_every_form_of_image_gets_the_answer_of_a_local_model(client, bundle, tmp_path):
    (path := tmp_path / 'odd "name\n.png').write_bytes(SURE)
    values = np.random.default_rng(0).random((9, 12, 4))
    images = [SURE, path, str(path), Image.new("CMYK", (8, 8), (9, 200, 90, 0))]
    images += [(values[..., :c] * 255).astype(np.uint8) for c in (1, 4)]
    images += [(values[..., :c] * 4_000).astype(np.uint16) for c in (1, 2, 3, 4)]
    images += [values[..., 0], Image.fromarray((values[..., 0] * 4_000).astype(np.uint16))]
    model = demur.load(bundle)
    for image in images:
        expected = model.predict(image, samples=10).probabilities
        found = client.predict(image, samples=10, include_draws=True, queue=False)
        assert found.probabilities == pytest.approx(expected, abs=1e-5)
        assert len(found.draws.values) == 10
    assert client.classes() == CLASSES


def test_a_batch_keeps_its_order_whatever_fails_and_however_little_the_service_takes(client):
    images = [SURE, UNSURE] * 20 + [b"junk", "absent.png", bytes(200_000), UNSURE]
    found = client.predict_many(images, references=[str(index) for index in range(44)])
    assert [result.referral.refer for result in found[:40]] == [False, True] * 20
    codes = [error.code for error in found[40:43]]
    assert codes == ["not_an_image", "unreadable_file", "request_too_large"]
    assert [client.case(found[i].referral.case).reference for i in (1, 39, 43)] == ["1", "39", "43"]


def test_a_lost_reply_is_retried_and_queues_one_case(connect, proxy, service):
    group = uuid.uuid4().hex
    with connect(proxy.url, KEY) as client:
        proxy.faults = ["lose the reply", None] * 2
        results = [client.predict(UNSURE, group=group), *client.predict_many([UNSURE], group=group)]
    cases = ok(service.get("/v1/cases", params={"group": group}))["items"]
    assert len(proxy.times) == 4
    assert sorted(case["id"] for case in cases) == sorted(r.referral.case for r in results)


def test_retry_after_is_honoured_or_else_not_waited_for(connect, proxy):
    with connect(proxy.url, KEY, retry_seconds=30) as client:
        proxy.faults = ["1"]
        assert client.predict(SURE).prediction.label == "red"
        assert proxy.times[1] - proxy.times[0] >= 1
        proxy.faults = [formatdate(time.time() + 3_600, usegmt=True)]
        with pytest.raises(demur.ServiceError, match="503"):
            client.predict(SURE)
        assert len(proxy.times) == 3


def test_a_try_that_outlasts_the_time_for_retries_is_still_retried(monkeypatch):
    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: now))
    now, call = 0, exchange.Call("GET", "/")
    plan = exchange.fetch(call, retry_seconds=60)
    assert next(plan) is call
    now = 120
    assert plan.send(httpx.ReadTimeout("")) < 1
    assert next(plan) is call
    now = 240
    with pytest.raises(demur.ServiceError, match="ReadTimeout"):
        plan.send(httpx.ReadTimeout(""))


def test_an_outage_midway_does_not_hide_the_cases_already_queued(connect, proxy):
    # The first request is too large for this service, and is sent again in two halves.
    proxy.faults = [None, None, "3600"]
    with connect(proxy.url, KEY) as client:
        found = client.predict_many([UNSURE] * 40)
    assert [type(each) for each in found] == [demur.Assessment] * 16 + [demur.ServiceError] * 24


def test_waiting_for_a_verdict(client, service):
    case = client.predict(UNSURE).referral.case
    with pytest.raises(demur.ServiceError, match="still open") as waited:
        client.wait_for_verdict(case, timeout=0.05)
    assert waited.value.code == "no_verdict"
    (reviewer := threading.Timer(0.1, answer, (service, case, "blue"))).start()
    assert client.wait_for_verdict(case, timeout=60).verdict.label == "blue"
    reviewer.join()


def test_failures_are_demurs_own_errors(client, connect, service):
    with pytest.raises(demur.ImageError, match="damaged"):
        client.predict(SURE[:40])
    with pytest.raises(demur.NotFoundError, match="the store has colours"):
        client.predict_many([SURE], model="absent")
    with pytest.raises(demur.OptionError, match="URL"):
        connect("localhost:8000")
    with connect(str(service.base_url)) as keyless, pytest.raises(demur.ServiceError, match="key"):
        keyless.predict(SURE)
    with (
        connect(f"http://127.0.0.1:{free_port()}", retry_seconds=0) as lost,
        pytest.raises(demur.ServiceError, match="cannot be reached"),
    ):
        lost.predict(SURE)


def test_the_command_prints_the_same_through_a_service(
    service, bundle, tmp_path, monkeypatch, capsys
):
    folder = data.write_colours(tmp_path / "images", 70)
    (folder / "junk.png").write_bytes(b"junk")
    monkeypatch.setenv("DEMUR_API_KEY", KEY)
    tables = []
    for place in (("--url", service.base_url), ("--model", bundle)):
        assert "1 of 71" in data.demur("predict", folder, "--format", "csv", *place)
        rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
        tables.append([(row["file"], row["label"], row["refer"], row["error"]) for row in rows])
    assert len(tables[0]) == 71
    assert tables[0] == tables[1]


def test_importing_demur_imports_no_client_and_no_ray():
    check = "import sys, demur; print({'httpx', 'sqlalchemy', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_the_client_loads_no_database_or_model_code():
    program = "import sys, demur; demur.Client('http://127.0.0.1'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "demur.client" in loaded
    assert not {"sqlalchemy", "onnx", "onnxruntime", "demur.bundles"} & set(loaded)
