"""The queue, the audits and late labels for segmentation and regression."""

import base64
import csv
import hashlib
import io
from contextlib import closing

import numpy as np
import pytest
from sqlalchemy import event, func, select

from demur.access import keys
from demur.core.settings import Settings
from demur.images import decode_mask, encode_mask
from demur.review import retention
from demur.review.tables import attachments
from demur.storage.backup import back_up, restore
from demur.storage.database import Database
from tests.support.both_databases import on_sqlite
from tests.support.review import (
    WEBHOOK_SECRET,
    eventually,
    ok,
    post,
    problem,
    receiving,
    review_of,
    send,
    stats,
)
from tests.support.tasks import (
    SURE_MASK,
    SURE_NUMBER,
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square_mask,
)

# The square is 12 rows high, so these have a Dice of 10/12 and 9/12 with it. The limit is 0.8.
NEAR, FAR = (encode_mask(np.roll(square_mask(), rows, axis=0)) for rows in (2, 3))
ROLES = {"app": "predict", "first": "review", "second": "review"}
# For each model: an image that it accepts, and a verdict that confirms it and one that does not.
TRUTHS = {
    "cells": (SURE_MASK, {"mask": NEAR}, {"mask": FAR}),
    "redness": (SURE_NUMBER, {"value": 8.5}, {"value": 0}),
}


@pytest.fixture
def store(store):
    mask_bundle(store / "cells")
    number_bundle(store / "redness")
    return store


def mask_of(client, case, **query):
    reply = client.get(f"/v1/cases/{case}/mask", params=query)
    assert reply.status_code == 200, reply.text
    return decode_mask(base64.b64encode(reply.content).decode()).tolist()


def attached(client):
    with review_of(client).database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(attachments))


def test_a_mask_is_corrected_sent_on_backed_up_and_removed(make_client, tmp_path, skip_ahead):
    with receiving() as receiver:
        client = make_client(webhook_url=receiver.url, webhook_secret=WEBHOOK_SECRET)
        case = send(client, UNSURE_MASK, model="cells")
        assert problem(client.get(f"/v1/cases/{case}/mask")) == (404, "no_mask")
        opinion = ok(post(client, f"{case}/opinion"))
        assert decode_mask(opinion["mask"]).tolist() == square_mask().tolist()
        assert decode_mask(opinion["maps"]["predictive_entropy"])[10, 10] > 200
        assert "referral" not in opinion

        for mask, revision in ((NEAR, 0), (NEAR, 0), (FAR, 1)):
            answered = ok(post(client, f"{case}/verdict", mask=mask, revision=revision))
        assert [entry["action"] for entry in answered["history"]] == ["verdict", "correction"]
        assert mask_of(client, case) == decode_mask(FAR).tolist()
        ok(post(client, f"{case}/undo"))
        assert mask_of(client, case) == decode_mask(NEAR).tolist()
        assert mask_of(client, case, revision=2) == decode_mask(FAR).tolist()
        eventually(lambda: len(receiver.messages) == 3)
        eventually(lambda: stats(client)["webhook"]["waiting"] == 0)
    latest = max((message["data"] for message in receiver.messages), key=lambda c: c["revision"])
    file = client.get(f"/v1/cases/{case}/mask").content
    assert latest["verdict"]["mask_sha256"] == hashlib.sha256(file).hexdigest()

    database, statements = review_of(client).database, []
    event.listen(database.engine, "before_cursor_execute", lambda *sent: statements.append(sent[2]))
    listed = client.get("/v1/cases")
    assert "Mask</a>" in client.get("/review/cases").text
    assert ok(listed)["items"][0]["assessment"]["areas"]["cell"] == 0.1
    assert NEAR[:8] not in listed.text
    assert statements
    assert not any("attachments" in statement for statement in statements)

    back_up(database, tmp_path / "backup", lambda *_: None)
    elsewhere = f"sqlite:///{tmp_path / 'restored'}"
    with closing(Database(Settings(database=elsewhere))) as restored:
        restored.prepare()
        restore(tmp_path / "backup", restored, lambda *_: None)
    copy = make_client(database=elsewhere)
    assert mask_of(copy, case) == decode_mask(NEAR).tolist()
    assert ok(post(copy, f"{case}/opinion")) == opinion

    assert attached(client) == 3
    skip_ahead(2 * 86_400)
    retention.sweep(database, retention_days=1)
    assert attached(client) == 0


def test_one_audit_and_one_monitor_serve_both_tasks(make_client):
    client = make_client(audit_rate=1)
    for model, (image, right, wrong) in TRUTHS.items():
        confirmed, error, slip = (send(client, image, model=model, group="g") for _ in range(3))
        assert ok(post(client, f"{confirmed}/verdict", **right))["state"] == "closed"
        for case, second_opinion in ((error, wrong), (slip, right)):
            assert ok(post(client, f"{case}/verdict", **wrong))["state"] == "disputed"
            assert ok(post(client, "claim", "b", case=case))["case"]["history"] == []
            assert ok(post(client, f"{case}/verdict", "b", **second_opinion))["state"] == "closed"
        send(client, image, model=model, group="g")

        (policy,) = stats(client, model=model)["policies"]
        (promise,) = policy["promises"]
        assert [promise["basis"][name] for name in ("count", "of", "unknown")] == [1, 2, 2]
        assert (policy["audits"]["overturned"], policy["drift"]["images"]) == (1, 4)
        assert (policy["agreement"], policy["screening"]) == ([], None)
        group = ok(client.get("/v1/groups/g", params={"model": model}))
        assert (group["images"], group["counts"]) == (4, {})
        assert group["without_class"] == {"accepted": 1, "reviewed": 3}
        learning = client.get("/learning", params={"model": model}).text
        assert "Upload labels" in learning
        assert "A new class" not in learning
        assert client.get("/models", params={"model": model}).is_success
    assert "A mask is wrong if its Dice is under 0.8." in client.get("/monitor").text
    # The page is a reviewer's, so an open audit is not shown as accepted.
    assert "4 images: 0 accepted, 3 labelled" in client.get("/review/cases?group=g").text
    rows = csv.DictReader(io.StringIO(client.get("/review/verdicts.csv?state=closed").text))
    assert [row["value"] for row in rows] == ["8.5", "0.0", "8.5", "", "", ""]


@on_sqlite
def test_truth_may_come_later_for_an_accepted_image(make_client):
    client = make_client()

    def errors(model):
        error = stats(client, model=model)["policies"][0]["late_labels"]["error"]
        return error["count"], error["of"]

    for model, (image, right, wrong) in TRUTHS.items():
        assert send(client, image, model=model, reference=model) is None
        for truth, changed, counted in ((wrong, True, 1), (wrong, False, 1), (right, True, 0)):
            recorded = ok(client.post("/v1/labels", json={"reference": model, **truth}))
            assert (recorded["changed"], errors(model)) == (changed, (counted, 1))

    case = send(client, UNSURE_NUMBER, model="redness")
    table = f"id;reference;value;mask\n;redness;9,75;\n{case};;-0,5;\n;cells;;{FAR}\n;x;3 mm;"
    result = ok(client.post("/v1/labels/file", content=table))
    assert (result["recorded"], [each["where"] for each in result["refused"]]) == (3, ["line 5"])
    assert errors("redness") == errors("cells") == (1, 1)
    assert ok(client.get(f"/v1/cases/{case}"))["verdict"]["value"] == -0.5
    unquoted = client.post("/v1/labels/file", content="reference,value\nredness,8,5")
    assert problem(unquoted) == (422, "invalid_labels")


@on_sqlite
def test_what_does_not_fit_the_task_is_named_and_changes_nothing(make_client):
    client = make_client()
    cells = send(client, UNSURE_MASK, model="cells")
    number, colour = send(client, UNSURE_NUMBER, model="redness"), send(client, model="colours")
    for case, verdict, code in (
        (cells, {"label": "cell"}, "wrong_task"),
        (cells, {"mask": encode_mask(square_mask((40, 48)))}, "invalid_mask"),
        (cells, {"mask": encode_mask(square_mask() * 2)}, "invalid_mask"),
        (number, {"mask": NEAR}, "wrong_task"),
        (number, {"value": True}, "invalid_request"),
        (number, {"value": 1, "label": "1"}, "invalid_request"),
        (colour, {"value": 1}, "wrong_task"),
    ):
        assert problem(post(client, f"{case}/verdict", **verdict)) == (422, code), verdict
    for refusal in (
        client.post("/v1/models/cells/classes", json={"name": "debris"}),
        client.get("/v1/models/redness/label-studio/tasks.json"),
    ):
        assert problem(refusal) == (422, "wrong_task")
    assert stats(client)["backlog"]["open"] == 3
    assert set(ok(post(client, f"{number}/opinion"))) == {"prediction", "uncertainty", "why"}


@on_sqlite
def test_a_second_reviewer_cannot_fetch_the_first_ones_mask(make_client, database_url):
    with closing(Database(Settings(database=database_url))) as database:
        database.prepare()
        with database.writing() as connection:
            made = {name: keys.create(connection, name, role) for name, role in ROLES.items()}
    client = make_client(audit_rate=1, default_model="cells")
    as_ = {name: {"Authorization": f"Bearer {key}"} for name, key in made.items()}
    case = ok(client.post("/v1/predict", content=SURE_MASK, headers=as_["app"]))["referral"]["case"]
    ok(client.post(f"/v1/cases/{case}/verdict", json={"mask": FAR}, headers=as_["first"]))
    for url in (f"/v1/cases/{case}/mask", f"/v1/cases/{case}/mask?revision=1"):
        found = {name: client.get(url, headers=as_[name]).status_code for name in ROLES}
        assert found == {"app": 200, "first": 200, "second": 404}


@on_sqlite
@pytest.mark.parametrize("model", TRUTHS)
def test_the_guard_holds_both_tasks_and_resumes_them_by_itself(make_client, model):
    client, (image, right, wrong) = make_client(audit_rate=1), TRUTHS[model]
    bundle = client.app.state.service.models.get(model).bundle

    def answer_until(verdict, *, held):
        for _ in range(400):
            reply = ok(client.post("/v1/predict", content=image, params={"model": model}))
            referral = reply["referral"]
            if (referral["guard"]["state"] == "held") == held:
                return referral
            ok(post(client, f"{referral['case']}/verdict", **verdict))
            review_of(client).guards.refresh({model: bundle})
        pytest.fail("The guard did not change its state.")

    held = answer_until(wrong, held=True)
    assert (held["reasons"], held["guarantee"]) == (["held"], None)
    resumed = answer_until(right, held=False)
    assert (resumed["refer"], bool(resumed["guarantee"])) == (False, True)
