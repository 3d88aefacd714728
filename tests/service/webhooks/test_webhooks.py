import base64

import pytest
from standardwebhooks import Webhook

from demur.core.errors import OptionError
from demur.monitor.webhooks import outbox as outbox
from demur.review import retention
from tests.support.both_databases import on_sqlite
from tests.support.postgres import free_port
from tests.support.review import (
    WEBHOOK_SECRET,
    answer,
    eventually,
    ok,
    post,
    receiving,
    review_of,
    send,
    send_many,
    stats,
)
from tests.support.toy import UNSURE

NOTHING_WAITS = {"waiting": 0, "last_error": None, "given_up": 0}


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def hooked(receiver, make_client):
    return lambda: make_client(webhook_url=receiver.url, webhook_secret=WEBHOOK_SECRET)


def test_every_change_is_a_signed_revision(hooked, receiver):
    client = hooked()
    case = send(client, reference="Größe 1")
    decided = ok(answer(client, case, "red", note="naïve\n☃"))
    ok(post(client, f"{case}/undo"))
    ok(answer(client, case, "green"))
    ok(answer(client, case, "unusable"))
    eventually(lambda: len(receiver.messages) == 4)
    ok(client.delete(f"/v1/cases/{case}"))
    eventually(lambda: len(receiver.messages) == 5)
    messages = sorted(receiver.messages, key=lambda message: message["data"]["revision"])
    assert [message["type"].removeprefix("case.") for message in messages] == [
        *("decided", "reopened", "decided", "decided", "deleted")
    ]
    assert messages[0]["data"] == decided
    assert messages[4]["data"] == {"id": case, "revision": 5}
    assert len(set(receiver.attempts)) == 5


@pytest.mark.parametrize("status", [302, 500])
@on_sqlite
def test_a_refused_message_is_sent_again_under_its_id(hooked, receiver, monkeypatch, status):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.05)
    client, receiver.status = hooked(), status
    ok(answer(client, send(client), "red"))
    eventually(lambda: len(receiver.attempts) >= 2)
    assert f"status {status}" in stats(client)["webhook"]["last_error"]
    receiver.status = 200
    eventually(lambda: stats(client)["webhook"] == NOTHING_WAITS)
    assert (len(set(receiver.attempts)), len(receiver.messages)) == (1, 1)


def test_two_replicas_send_each_message_once(hooked, receiver):
    one, _ = hooked(), hooked()
    made = send_many(one, [UNSURE] * 20)
    for case in made:
        ok(answer(one, case, "red"))
    eventually(lambda: stats(one)["webhook"]["waiting"] == 0)
    assert sorted(message["data"]["id"] for message in receiver.messages) == made


def test_retention_waits_for_a_verdict_to_be_delivered(make_client):
    nowhere = f"http://127.0.0.1:{free_port()}"
    client = make_client(webhook_url=nowhere, webhook_secret=WEBHOOK_SECRET)
    case = send(client)
    ok(answer(client, case, "red"))
    assert "reached" in eventually(lambda: stats(client)["webhook"]["last_error"])
    retention.sweep(review_of(client).database, 1e-9)
    assert ok(client.get(f"/v1/cases/{case}"))["state"] == "closed"


def test_a_message_is_given_up_on_visibly_and_lets_its_case_go(
    hooked, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(outbox, "MOST_ATTEMPTS", 3)
    client, receiver.status = hooked(), 500
    cases = send_many(client, [UNSURE] * 2)
    for case in cases:
        ok(answer(client, case, "red"))
    eventually(lambda: stats(client)["webhook"] == NOTHING_WAITS | {"given_up": 2})
    assert len(receiver.attempts) == 6
    assert f"Gave up on the webhook message case.decided of case {cases[0]}" in caplog.text
    retention.sweep(review_of(client).database, 1e-9)
    assert ok(client.get("/v1/cases"))["items"] == []


def test_after_a_410_nothing_is_sent_until_a_restart(hooked, receiver, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "LONGEST_RETRY_SECONDS", 0.5)
    client, receiver.status = hooked(), 410
    ok(answer(client, send(client), "red"))
    assert "410" in eventually(lambda: stats(client)["webhook"]["last_error"])
    receiver.status = 200
    ok(answer(client, send(client), "red"))
    eventually(lambda: caplog.text.count("were not delivered") >= 3)
    assert (len(receiver.attempts), stats(client)["webhook"]["waiting"]) == (1, 2)
    hooked()
    eventually(lambda: len(receiver.messages) == 2)


def test_retry_after_holds_back_every_message(hooked, receiver, monkeypatch, caplog, skip_ahead):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.01)
    client, receiver.status, receiver.reply_headers = hooked(), 429, {"Retry-After": "600"}
    ok(answer(client, send(client), "red"))
    eventually(lambda: "status 429" in caplog.text)
    receiver.status = 200
    ok(answer(client, send(client), "red"))
    eventually(lambda: caplog.text.count("status 429") == 2)
    assert len(receiver.attempts) == 1
    skip_ahead(601)
    eventually(lambda: len(receiver.messages) == 2)


@on_sqlite
def test_either_secret_verifies_while_one_replaces_the_other(make_client, receiver):
    new = "whsec_" + base64.b64encode(bytes(range(32))).decode()
    client = make_client(webhook_url=receiver.url, webhook_secret=f"{new} {WEBHOOK_SECRET}")
    case = send(client)
    ok(answer(client, case, "red"))
    ((headers, body),) = eventually(lambda: receiver.requests)
    for secret in (new, WEBHOOK_SECRET):
        assert Webhook(secret).verify(body, dict(headers))["data"]["id"] == case


def test_retries_back_off_to_an_hour_and_end_after_about_a_week():
    assert 6 < sum(map(outbox.retry_delay, range(1, outbox.MOST_ATTEMPTS))) / 86_400 < 8
    for failures, most in ((1, 1), (2, 2), (6, 32), (13, 3_600), (100_000, 3_600)):
        assert 0.75 * most <= outbox.retry_delay(failures) <= most


@on_sqlite
def test_a_webhook_needs_a_sound_secret(make_client):
    for secret in (None, "whsec_c2hvcnQ=", "whsec_" + "!" * 44, "é" * 44, f"{WEBHOOK_SECRET} x"):
        with pytest.raises(OptionError, match="DEMUR_WEBHOOK_SECRET"):
            make_client(webhook_url="http://127.0.0.1:1", webhook_secret=secret)
