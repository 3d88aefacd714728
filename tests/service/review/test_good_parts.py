"""To a model that knows only good parts, anything else is a defect."""

import pytest

from demur.core.assessment import Guarantee, Target
from demur_training.writing import add_policies, rewrite
from tests.support.review import answer, ok, problem, send, stats
from tests.support.toy import SURE, WEIGHTS, picture, toy_bundle, toy_policy

ESCAPES = Guarantee(confidence=0.95, targets=(Target(kind="missed", label="crack", max=0.1),))


@pytest.fixture
def store(tmp_path):
    folder = tmp_path / "store" / "line"
    plain = toy_bundle(folder, ("good", "crack"), weights=WEIGHTS[:, :2], policies={})
    policy = toy_policy(guarantee=ESCAPES, always_refer=("crack",))
    return add_policies(rewrite(plain, folder, {}, normal=True), {"escapes": policy}).folder.parent


def test_a_defect_of_a_new_kind_that_passed_is_an_escape(make_client):
    client = make_client(audit_rate=1)
    case = send(client, SURE)
    for reviewer in "ab":
        given = ok(answer(client, case, "none_of_these", reviewer))
    assert (given["audit"], given["verdict"]["label"]) == (True, "crack")
    (promise,) = stats(client)["policies"][0]["promises"]
    assert (promise["observed"]["count"], promise["observed"]["of"]) == (1, 1)
    refused = client.post("/v1/models/line/classes", json={"name": "dent"})
    assert problem(refused) == (422, "wrong_task")


def test_one_defect_among_a_studys_images_is_not_outvoted(client):
    files = [("file", ("view", image)) for image in (SURE, SURE, SURE, picture((10, 250, 10)))]
    assert ok(client.post("/v1/predict/study", files=files))["prediction"]["label"] == "crack"
