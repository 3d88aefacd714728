import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from demur.core.errors import OptionError
from demur.core.settings import read_settings
from demur.models.predictor import Predictor
from tests.support.review import eventually, ok, problem, review_of, send, send_many
from tests.support.server import metric, serving
from tests.support.toy import SURE, UNSURE

KEY = "0123456789abcdef" * 2


def test_metrics_count_what_happened(client):
    send(client, SURE)
    send_many(client, [UNSURE] * 60)
    client.post("/v1/predict", content=b"junk")
    client.get("/no/such/page")
    review_of(client).writer.traffic.flush()
    found = client.get("/metrics")
    assert metric(found, "images_total", decision="accept", model="colours", policy="risk-2") == 1
    assert metric(found, "referrals_total", reason="uncertain") == 60
    assert metric(found, "requests_total", route="/v1/predict", status="415") == 1
    assert metric(found, "requests_total", route="other", status="404") == 1
    assert metric(found, "batch_images_sum") == 61
    for stage in ("upload", "decode", "model", "store"):
        assert metric(found, "stage_seconds_count", stage=stage) == 3
    assert metric(found, "review_cases", state="open") == 60
    assert metric(found, "drift_alarm", model="colours") == 1
    assert metric(found, "backlog_images") == 0


def test_metrics_outlast_the_database(make_client, postgres_cluster):
    client = make_client(database=postgres_cluster.new_database())
    send(client, SURE)
    postgres_cluster.stop()
    try:
        found = client.get("/metrics")
    finally:
        postgres_cluster.start()
    assert (metric(found, "database_up"), metric(found, "images_total")) == (0, 1)


def start_upload(url, sent):
    """A request that the server has begun, and that lacks the rest of its body."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    head = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(UNSURE)}\r\n\r\n"
    connection.sendall(head.encode() + UNSURE[:sent])
    eventually(lambda: metric(httpx.get(f"{url}/metrics"), "backlog_bytes") == sent)
    return connection


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_add_up_their_metrics_and_finish_their_work_on_sigterm(store, tmp_path, workers):
    options = ("--model-store", store, "--workers", workers)
    settings = {"DEMUR_DATA_DIR": str(tmp_path / "data"), "DEMUR_MAX_STALL_SECONDS": "60"}
    with serving(*options, TMPDIR=str(tmp_path), **settings) as server:
        url, sent = server.url, 0

        def every_worker_has_counted():
            nonlocal sent
            with ThreadPoolExecutor(4) as pool:
                replies = pool.map(
                    lambda _: httpx.post(f"{url}/v1/predict", content=SURE), range(4)
                )
                sent += len(list(map(ok, replies)))
            files = tmp_path.glob("demur-metrics-*/counter_*.db")
            return workers == 1 or sum(b"demur_images" in f.read_bytes() for f in files) == workers

        eventually(every_worker_has_counted, patience=120)
        assert {metric(httpx.get(f"{url}/metrics"), "images_total") for _ in range(6)} == {sent}

        def refuses_newcomers():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", httpx.URL(url).port))

        with start_upload(url, 20) as connection:
            server.process.terminate()
            eventually(refuses_newcomers)
            connection.sendall(UNSURE[20:])
            reply = b"".join(iter(lambda: connection.recv(65_536), b""))
        server.process.wait(60)
    assert reply.startswith(b"HTTP/1.1 200")
    case = json.loads(reply.partition(b"\r\n\r\n")[2])["referral"]["case"]
    assert case.encode() in (tmp_path / "data/demur.sqlite3").read_bytes()


def test_json_logs_have_request_ids_and_nothing_private(store, tmp_path):
    (tmp_path / "key").write_text(KEY)
    settings = {"DEMUR_LOG_FORMAT": "json", "DEMUR_ADMIN_KEY_FILE": str(tmp_path / "key")}
    with (
        serving("--model-store", store, **settings) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}) as client,
    ):
        replies = [
            client.post(
                "/v1/predict?reference=private",
                files={"file": ("private.png", UNSURE)},
                headers={"X-Request-ID": "line-4.17"},
            ),
            client.post("/v1/predict", content=b"II*\0private", headers={"X-Request-ID": 'a "b'}),
            client.get("/v1/groups/private"),
            client.get("/v1/models", headers={"Authorization": "Bearer private"}),
        ]
        ids = [reply.headers["x-request-id"] for reply in replies]
        eventually(lambda: ids[-1] in server.log.read_text())
        text = server.log.read_text()
    lines = {line.get("request_id"): line for line in map(json.loads, text.splitlines())}
    assert ids[0] == "line-4.17"
    assert re.fullmatch("[0-9a-f]{16}", ids[1])
    assert [lines[each]["status"] for each in ids] == [reply.status_code for reply in replies]
    assert lines[ids[2]]["route"] == "/v1/groups/{name:path}"
    assert lines[ids[3]]["code"] == "invalid_key"
    assert not any(secret in text for secret in ("private", KEY, "PNG"))


def test_no_first_key_is_printed_into_a_log_that_is_shipped(make_client, capsys, caplog):
    client = make_client(host="0.0.0.0", log_format="json")
    assert problem(client.get("/metrics")) == (401, "key_required")
    assert "Admin key" not in capsys.readouterr().err
    assert "demur keys create" in caplog.text


def test_a_fault_is_counted_and_its_reply_has_the_request_id(client, monkeypatch):
    monkeypatch.setattr(Predictor, "assess_with_pauses", lambda *_: 1 / 0)
    monkeypatch.setattr(client._transport, "raise_server_exceptions", False)
    reply = client.post("/v1/predict", content=SURE, headers={"X-Request-ID": "mine"})
    assert (reply.status_code, reply.headers["x-request-id"]) == (500, "mine")
    assert metric(client.get("/metrics"), "requests_total", status="500") == 1


@pytest.mark.parametrize("passed_on", ["", "/lab/demur"], ids=["stripped", "kept"])
def test_everything_works_under_a_prefix(make_client, passed_on):
    client = make_client(root_path="/lab/demur/")
    ok(client.post(f"{passed_on}/v1/predict", content=UNSURE))
    for page in ("/", "/review", "/review/cases", "/monitor", "/docs"):
        links = re.findall(r'(?:href|src|action)="(/[^"?#]*)', client.get(passed_on + page).text)
        assert links
        for link in links:
            assert link.startswith("/lab/demur/")
            assert client.get(passed_on + link.removeprefix("/lab/demur")).status_code == 200
    assert ok(client.get(f"{passed_on}/openapi.json"))["servers"] == [{"url": "/lab/demur"}]
    assert "error" in client.get(f"{passed_on}/v2/models/absent").json()


def test_only_listed_origins_may_call_from_a_browser(make_client, tmp_path):
    (tmp_path / "key").write_text(KEY)
    listed = "https://lims.example"
    open_, keyed = (
        make_client(cors_origins=listed, admin_key_file=file) for file in (None, tmp_path / "key")
    )
    for origin, allowed in ((listed, listed), ("https://other.example", None)):
        headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        replies = [
            keyed.options("/v1/predict", headers=headers | asking),
            keyed.post("/v1/predict", content=SURE, headers=headers),
            open_.post("/v1/predict", content=SURE, headers=headers),
        ]
        assert [r.headers.get("access-control-allow-origin") for r in replies] == [allowed] * 3
        assert [r.status_code for r in replies] == ([200, 401, 200] if allowed else [400, 401, 403])


@pytest.mark.parametrize(
    "setting", [{"cors_origins": "*"}, {"root_path": "demur"}, {"root_path": "//other.example"}]
)
def test_an_unsafe_setting_is_refused(setting):
    with pytest.raises(OptionError, match="DEMUR_"):
        read_settings(**setting)
