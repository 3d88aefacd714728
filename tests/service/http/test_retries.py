"""A retried Idempotency-Key gets its first reply, whatever has become of its model."""

import base64
import shutil

import pytest

from tests.releases import running
from tests.support.review import ok, problem
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

KEY = {"Idempotency-Key": "7f3a"}


def one(client, query, image=UNSURE):
    return client.post(f"/v1/predict?{query}", content=image, headers=KEY)


def batch(client, query, image=UNSURE):
    files = [("file", ("a.png", each)) for each in (SURE, b"junk", image)]
    return client.post(f"/v1/predict/batch?{query}&group=g", files=files, headers=KEY)


def infer(client, path, image=UNSURE):
    data = [base64.b64encode(image).decode()]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
    return client.post(f"/v2/models/{path}/infer", json={"inputs": [tensor]}, headers=KEY)


@pytest.mark.parametrize(
    ("ask", "how", "now_served", "otherwise"),
    [
        (one, "model=colours&include=draws", "other", "unknown_model"),
        (one, "reference=r", "other", "idempotency_key_reused"),
        (one, "policy=risk-2", "colours", "unknown_policy"),
        (batch, "model=colours", "other", "unknown_model"),
        (infer, "colours", "other", "unknown_model"),
        (infer, "colours/versions/{version}", "colours", "unknown_version"),
    ],
)
def test_the_first_reply_outlasts_its_model(make_client, store, ask, how, now_served, otherwise):
    before = make_client()
    how = how.format(version=ok(before.get("/v1/models/colours"))["version"])
    first = ok(ask(before, how))
    shutil.rmtree(store / "colours")
    toy_bundle(store / now_served, rate=0.1, policies={"only": toy_policy()})
    after = make_client()
    assert ok(ask(after, how)) == first
    assert ask(after, how, SURE).json()["code"] == otherwise
    assert len(ok(after.get("/v1/cases"))["items"]) == 1


def test_a_receipt_of_release_1_outlasts_its_model(make_client, store, database_url):
    release = running.frozen_releases()[0]
    running.load_database(release, database_url)
    (store / "colours").rename(store / "other")
    client, secrets = (
        make_client(database=database_url),
        running.read_json(release / "release.json")["secrets"],
    )
    client.headers["Authorization"] = f"Bearer {secrets['keys']['line-4']}"

    def retry(key):
        image = (release / "images/grey.png").read_bytes()
        path = "/v1/predict?model=colours&reference=retried"
        return client.post(path, content=image, headers={"Idempotency-Key": key})

    (case,) = ok(client.get("/v1/cases?reference=retried"))["items"]
    assert ok(retry("retry-1")) == case["assessment"]
    assert problem(retry("never sent")) == (404, "unknown_model")
