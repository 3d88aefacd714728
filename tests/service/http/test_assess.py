"""`/v1/assess`, and what else a model that runs elsewhere meets in the service."""

import json
import shutil

import numpy as np
import pytest
from scipy.stats import entropy

from demur.cli import main
from tests.support.elsewhere import SURE_SCORES, UNSURE_SCORES, scores_bundle
from tests.support.toy import CLASSES, SURE, UNSURE, toy_bundle, toy_policy

DRAWS = [[0.9, 0.1, 0.0], [0.99, 0.0, 0.01], [0.96, 0.02, 0.02]]


@pytest.fixture
def store(tmp_path):
    return scores_bundle(tmp_path / "store" / "remote").folder.parent


def assess(client, probabilities=UNSURE_SCORES, key=None, **query):
    headers = {"Idempotency-Key": key} if key else {}
    body = {"probabilities": probabilities}
    return client.post("/v1/assess", json=body, params=query, headers=headers)


def send_draws(client, values, **query):
    body = {"draws": {"classes": CLASSES, "values": values}}
    return client.post("/v1/assess", json=body, params=query)


def test_one_vector_has_a_guarantee_and_null_for_the_scores_that_need_draws(client):
    reply = assess(client, SURE_SCORES).json()
    assert reply["probabilities"] == pytest.approx(SURE_SCORES, abs=1e-12)
    assert reply["samples"] == 1
    real = {name: value for name, value in reply["uncertainty"].items() if value is not None}
    assert real == {"predictive_entropy": pytest.approx(entropy([0.98, 0.01, 0.01]))}
    assert not reply["referral"]["refer"]
    assert reply["referral"]["guarantee"]["targets"][0]["max"] == 0.02


def test_a_doubtful_vector_is_queued_without_an_image_and_counted(client):
    reply = assess(client, reference="cell-3").json()
    assert reply["prediction"]["label"] == "green"
    case = client.get(f"/v1/cases/{reply['referral']['case']}").json()
    assert (case["reference"], case["state"]) == ("cell-3", "open")
    assert assess(client, queue=False).json()["referral"]["case"] is None
    assert len(client.get("/v1/cases").json()["items"]) == 1
    assert client.get("/monitor").status_code == 200


@pytest.mark.parametrize("file_name", [None, "scores.json"])
def test_the_image_beside_the_scores_is_kept_for_the_reviewer(client, file_name):
    text = json.dumps({"probabilities": UNSURE_SCORES}) + " " * 100_000
    files = {"scores": (file_name, text), "file": ("a.png", UNSURE)}
    case = client.post("/v1/assess", files=files).json()["referral"]["case"]
    assert client.get(f"/v1/cases/{case}/image").content == UNSURE

    misplaced = client.post("/v1/assess", files=files, data={"policy": "risk-2"})
    assert "form field 'policy'" in misplaced.json()["detail"]
    refused = client.post("/v1/assess", files=files | {"file": ("a.png", b"no image")})
    assert refused.json()["code"] == "not_an_image"
    assert len(client.get("/v1/cases").json()["items"]) == 1


def test_the_guarantee_stays_only_with_as_many_draws_as_were_calibrated(make_client, store):
    scores_bundle(store / "three", samples=3)
    client = make_client()

    def promised(reply):
        referral = reply.json()["referral"]
        assert referral["calibrated"] == (referral["guarantee"] is not None)
        return referral["calibrated"]

    reply = send_draws(client, DRAWS, model="three", include="draws")
    assert promised(reply)
    assert np.allclose(reply.json()["draws"]["values"], DRAWS)
    found, draws = reply.json()["uncertainty"], np.array(DRAWS)
    assert found["sigma_pred"] == pytest.approx(draws[:, 0].std())
    information = entropy(draws.mean(axis=0)) - entropy(draws, axis=1).mean()
    assert found["mutual_information"] == pytest.approx(information)
    assert not promised(send_draws(client, DRAWS, model="remote"))
    assert not promised(send_draws(client, DRAWS[:2], model="three"))
    assert not promised(assess(client, model="three"))
    assert promised(send_draws(client, DRAWS * 2, model="three", samples=3))
    assert send_draws(client, DRAWS[:2], model="three", samples=3).status_code == 422


def test_one_vector_is_referred_by_a_policy_whose_score_needs_draws(make_client, store):
    scores_bundle(store / "three", 3, {"spread": toy_policy(score="sigma_pred")})
    referral = assess(make_client(), SURE_SCORES, model="three").json()["referral"]
    assert (referral["reasons"], referral["value"]) == (["non_finite"], None)


def test_a_retry_gets_the_first_reply_and_other_scores_do_not(client):
    first = assess(client, key="a").json()
    assert assess(client, key="a").json() == first
    assert assess(client, SURE_SCORES, key="a").status_code == 422
    assert len(client.get("/v1/cases").json()["items"]) == 1


def test_what_is_no_probability_is_refused_with_its_cause(client):
    def vector(**changes):
        return json.dumps({"probabilities": SURE_SCORES | changes})

    def draws(values, classes=CLASSES):
        return json.dumps({"draws": {"classes": classes, "values": values}})

    for body, cause in [
        (vector(red=0.88), "sum to 0.9,"),
        (vector(red=0.5, green=0.4, blue=0), "sum to 0.9,"),
        (vector(red=1.0, green=-0.01), "'green' has -0.01"),
        (vector(red=98, green=1, blue=1), "'red' has 98"),
        (vector(red=1e308, green=1e308), "'red' has 1e+308"),
        (vector(red=float("nan")), "finite"),
        (vector(red="0.98"), "number"),
        (vector(red=True), "number"),
        (vector(pink=0), "no class 'pink'"),
        ('{"probabilities": {"red": 1}}', "class 'green'"),
        ('{"probabilities": {}}', "class 'red'"),
        ("{}", "either"),
        ("[" * 10_000, "JSON"),
        (draws([]), "at least 1"),
        (draws([[1, 0, 0], [1, 0]]), "draw 2 has 2"),
        (draws([[1, 0, 0], [0, 0, 0]]), "draw 2"),
        (draws([[1, 0, 0, 0]], [*CLASSES, "red"]), "twice"),
        (draws([[1, 0, 0]] * 5_000), "samples must be"),
    ]:
        reply = client.post("/v1/assess", content=body)
        assert reply.status_code == 422, body
        assert cause in reply.json()["detail"]
    assert client.post("/v1/assess", files={"file": SURE}).json()["code"] == "scores_required"
    assert client.get("/v1/cases").json()["items"] == []
    assert assess(client, dict.fromkeys(CLASSES, 0.33)).status_code == 200


def test_requests_and_replies_are_bounded(make_client):
    client, large = make_client(max_reply_mb=0.01), " " * 4_000_001
    assert client.post("/v1/assess", content=large).status_code == 413
    assert client.post("/v1/assess", files={"scores": (None, large)}).status_code == 413
    assert send_draws(client, DRAWS * 100, include="draws").json()["code"] == "reply_too_large"


def test_each_kind_of_model_says_what_it_takes(make_client, store, tmp_path, capsys):
    toy_bundle(store / "colours")
    client = make_client(default_model="remote")
    assert assess(client, model="colours").json()["code"] == "model_takes_images"
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 1], "data": [0]}
    for reply in (
        client.post("/v1/predict", content=SURE),
        client.post("/v1/predict/batch", files={"file": SURE}),
        client.post("/v2/models/remote/infer", json={"inputs": [tensor]}),
    ):
        assert (reply.status_code, reply.json()["code"]) == (422, "model_takes_scores")
    assert "not images" in client.post("/", files={"file": SURE}).text
    assert "/v1/assess?model=remote" in client.get("/").text
    assert client.get("/v1/models/remote").json()["input"] == {"scores": "probabilities"}
    assert client.get("/v2/models/remote").json()["inputs"] == []

    shutil.rmtree(store / "colours")
    (tmp_path / "a.png").write_bytes(SURE)
    with pytest.raises(SystemExit, match="not images"):
        main(["predict", str(tmp_path / "a.png"), "--model-store", str(store)])
    assert capsys.readouterr().out == ""
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["doctor", "--model-store", str(store)])
