import pytest

from demur.errors import OptionError
from demur.review import retention
from demur.webhooks import outbox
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
def test_a_refused_message_is_sent_again_under_its_id(hooked, receiver, monkeypatch, status):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.05)
    client, receiver.status = hooked(), status
    ok(answer(client, send(client), "red"))
    eventually(lambda: len(receiver.attempts) >= 2)
    assert f"status {status}" in stats(client)["webhook"]["last_error"]
    receiver.status = 200
    eventually(lambda: stats(client)["webhook"] == {"waiting": 0, "last_error": None})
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


def test_retries_back_off_to_an_hour_and_never_end():
    for failures, most in ((1, 1), (2, 2), (6, 32), (13, 3_600), (100_000, 3_600)):
        assert 0.75 * most <= outbox.retry_delay(failures) <= most


def test_a_webhook_needs_a_sound_secret(make_client):
    for secret in (None, "whsec_c2hvcnQ=", "whsec_" + "!" * 44, "é" * 44):
        with pytest.raises(OptionError, match="DEMUR_WEBHOOK_SECRET"):
            make_client(webhook_url="http://127.0.0.1:1", webhook_secret=secret)
