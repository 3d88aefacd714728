"""Labels that came later count towards a status only if they cover nearly every image."""

import pytest

from demur.core.assessment import Guarantee, Target
from demur.monitor.ledger.counts import DAY
from tests.support.review import ok, stats
from tests.support.toy import SURE, toy_bundle, toy_policy

GUARANTEE = Guarantee(confidence=0.95, targets=(Target(kind="error", max=0.1),))


@pytest.fixture
def client(store, make_client):
    toy_bundle(store / "m", policies={"p": toy_policy(guarantee=GUARANTEE)})
    return make_client(default_model="m")


def send_and_label(client, labels):
    """An empty label stands for an image that gets none."""
    files = [("file", ("image.png", SURE))] * len(labels)
    replies = ok(client.post("/v1/predict/batch", files=files))["results"]
    rows = [f"{reply['result']['id']},{name}" for reply, name in zip(replies, labels, strict=True)]
    ok(client.post("/v1/labels/file", content="\n".join(["id,label", *rows])))
    (policy,) = stats(client)["policies"]
    return policy["promises"][0]["status"], policy["late_labels"]["fair"]


def test_complaints_alone_break_no_promise_and_a_fully_labelled_day_counts(client, skip_ahead):
    assert send_and_label(client, ["blue"] * 10 + [""] * 100) == ("undecided", 0)
    skip_ahead(DAY)
    assert send_and_label(client, ["red"] * 100) == ("kept", 100)
    assert "A fair sample" in client.get("/monitor").text
    skip_ahead(DAY)
    assert send_and_label(client, ["blue"] * 40) == ("broken", 140)


def test_leaving_the_errors_unlabelled_confirms_nothing(client):
    assert send_and_label(client, ["red"] * 100 + [""] * 11) == ("undecided", 100)
