"""The prediction set in each kind of reply, and who may see it."""

import base64

import pytest

import demur
from demur.core.policy import PredictionSets
from tests.support.elsewhere import UNSURE_SCORES, scores_bundle
from tests.support.review import ok, post, send
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

POLICIES = {
    "sets": toy_policy(sets=PredictionSets(coverage=0.9, floors=(0.25,))),
    "each": toy_policy(sets=PredictionSets(coverage=0.9, floors=(0.9, 0.9, 0.2))),
    "plain": toy_policy(),
}


@pytest.fixture
def client(make_client, tmp_path):
    toy_bundle(tmp_path / "sets/colours", policies=POLICIES)
    scores_bundle(tmp_path / "sets/remote", policies=POLICIES)
    return make_client(model_store=tmp_path / "sets", default_model="colours")


def test_a_reply_has_a_set_only_under_a_policy_fitted_for_its_draws(client, tmp_path):
    def set_of(image, **query):
        return ok(client.post("/v1/predict", content=image, params=query))["prediction_set"]

    assert set_of(SURE) == ["red"]
    assert sorted(set_of(UNSURE)) == ["blue", "green", "red"]
    assert set_of(UNSURE, policy="plain") is None
    assert set_of(UNSURE, samples=10) is None
    assert demur.load(tmp_path / "sets/colours").predict(SURE).prediction_set == ("red",)


@pytest.mark.parametrize(
    ("policy", "expected"), [("sets", ["green", "red"]), ("each", ["green", "blue"])]
)
def test_scores_from_elsewhere_get_a_set_with_the_likeliest_first(client, policy, expected):
    body = {"probabilities": UNSURE_SCORES | {"blue": 0.21, "red": 0.34}}
    reply = ok(client.post(f"/v1/assess?model=remote&policy={policy}", json=body))
    assert reply["prediction_set"] == expected


def test_the_open_inference_protocol_gives_a_row_of_flags(client):
    data = [base64.b64encode(image).decode() for image in (SURE, UNSURE)]
    inputs = [{"name": "image", "datatype": "BYTES", "shape": [2], "data": data}]

    def tensor(**more):
        reply = ok(client.post("/v2/models/colours/infer", json={"inputs": inputs, **more}))
        return next((each for each in reply["outputs"] if each["name"] == "prediction_set"), None)

    assert (tensor()["shape"], tensor()["data"]) == ([2, 3], [True, False, False, True, True, True])
    plain = {"parameters": {"policy": "plain"}}
    assert tensor(**plain) is None
    assert not any(tensor(**plain, outputs=[{"name": "prediction_set"}])["data"])
    assert ok(client.get("/v2/models/colours"))["outputs"][-1]["shape"] == [-1, 3]


def test_a_reviewer_gets_the_set_only_with_the_opinion(client):
    case = send(client)
    assert "prediction_set" not in post(client, "claim").text
    assert len(ok(post(client, f"{case}/opinion"))["prediction_set"]) == 3
