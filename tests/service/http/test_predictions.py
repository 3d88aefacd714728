import numpy as np
import pytest

from demur.core.policy import SIX_SCORES
from demur.tasks.classification import Classification
from demur.tasks.task import summarise
from tests.support.toy import CLASSES, SURE, UNSURE, WEIGHTS, picture, toy_bundle


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]


def files(*contents):
    return [("file", (f"{index}.png", content)) for index, content in enumerate(contents)]


def test_a_clear_image_is_accepted_with_the_whole_reply(client):
    reply = client.post("/v1/predict", files=files(SURE)).json()
    assert list(reply) == [
        *("id", "task", "model", "samples", "prediction", "runner_up"),
        *("probabilities", "prediction_set", "uncertainty", "novelty", "referral"),
    ]
    assert reply["prediction"]["label"] == "red"
    assert sum(reply["probabilities"].values()) == pytest.approx(1)
    assert tuple(reply["uncertainty"]) == tuple(reply["referral"]["thresholds"]) == SIX_SCORES
    assert (reply["referral"]["refer"], reply["referral"]["reasons"]) == (False, [])
    assert reply["referral"]["guarantee"] == {
        "confidence": 0.95,
        "targets": [{"kind": "error", "label": None, "max": 0.02}],
        "unit": "image",
    }


def test_the_chosen_policy_decides(client):
    strict = client.post("/v1/predict", content=UNSURE).json()["referral"]
    loose = client.post("/v1/predict?policy=mean", content=UNSURE).json()["referral"]
    assert strict["reasons"] == ["uncertain"]
    assert loose["threshold"] > loose["value"] == strict["value"] > strict["threshold"]
    assert (loose["refer"], loose["guarantee"]) == (False, None)
    assert strict["policy_version"] != loose["policy_version"]


@pytest.mark.parametrize("claim", ["image/jpeg", "application/x-www-form-urlencoded", "text/plain"])
def test_a_raw_body_equals_a_form_whatever_its_content_type(client, claim):
    raw = client.post("/v1/predict", content=UNSURE, headers={"content-type": claim})
    form = client.post("/v1/predict", files=files(UNSURE))
    assert raw.json()["probabilities"] == form.json()["probabilities"]


def test_the_scores_are_those_of_the_included_draws(client):
    reply = client.post("/v1/predict?include=draws", content=UNSURE).json()
    draws = np.array(reply["draws"]["values"])
    assert draws.shape == (100, 3)
    scores = summarise(Classification(CLASSES), draws[None]).scores
    assert reply["uncertainty"] == pytest.approx({name: scores[name][0] for name in SIX_SCORES})


@pytest.mark.parametrize(("samples", "calibrated"), [(2, False), (100, True), (1000, False)])
def test_another_number_of_draws_voids_the_guarantee(client, samples, calibrated):
    reply = client.post(f"/v1/predict?samples={samples}", content=SURE).json()
    assert reply["samples"] == samples
    assert reply["referral"]["calibrated"] is calibrated
    assert (reply["referral"]["guarantee"] is not None) is calibrated


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("", b"", (422, "empty_file")),
        ("", b"%PDF-1.7 not a picture", (415, "not_an_image")),
        ("", SURE[:50], (422, "damaged_image")),
        ("model=../colours", SURE, (404, "unknown_model")),
        ("policy=lenient", SURE, (404, "unknown_policy")),
        ("samples=1", SURE, (422, "samples_out_of_range")),
        ("samples=1001", SURE, (422, "samples_out_of_range")),
        ("samples=many", SURE, (422, "invalid_request")),
        ("include=all", SURE, (422, "invalid_request")),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_bad_input_is_named(client, query, body, expected):
    assert problem(client.post(f"/v1/predict?{query}", content=body)) == expected


@pytest.mark.parametrize("route", ["/v1/predict", "/v1/predict/batch"])
def test_a_form_without_an_image_is_named(client, route):
    assert problem(client.post(route, files={"image": SURE})) == (422, "file_required")
    assert problem(client.post(route, files={"file": (None, "a.png")})) == (422, "file_required")
    broken = client.post(route, content=b"x", headers={"content-type": "multipart/form-data"})
    assert problem(broken) == (400, "malformed_request")


def test_a_batch_cut_short_is_refused_rather_than_shortened(client):
    whole = client.build_request("POST", "/v1/predict/batch", files=files(SURE, UNSURE))
    headers = {"content-type": whole.headers["content-type"]}
    cut = client.post("/v1/predict/batch", content=whole.read()[:-60], headers=headers)
    assert problem(cut) == (400, "malformed_request")


def test_a_bad_item_fails_alone_and_order_is_kept(client):
    sent = files(SURE, b"junk", picture("blue"), b"")
    items = client.post("/v1/predict/batch", files=sent).json()["results"]
    assert [item["file"] for item in items] == ["0.png", "1.png", "2.png", "3.png"]
    assert [items[i]["result"]["prediction"]["label"] for i in (0, 2)] == ["red", "blue"]
    assert [items[i]["error"]["code"] for i in (1, 3)] == ["not_an_image", "empty_file"]
    assert all(len(item) == 2 for item in items)


def test_limits_are_adjustable_and_named(make_client):
    client = make_client(max_image_mb=0.1, max_request_mb=1, max_batch_images=2, max_megapixels=1)
    large = SURE + bytes(200_000)
    assert problem(client.post("/v1/predict", content=large)) == (413, "image_too_large")
    assert problem(client.post("/v1/predict", content=iter([large]))) == (413, "image_too_large")
    assert problem(client.post("/v1/predict", files=files(large))) == (413, "image_too_large")
    wide = picture("red", size=(1001, 1000))
    assert problem(client.post("/v1/predict", content=wide)) == (413, "too_many_pixels")
    assert problem(client.post("/v1/predict", files=files(SURE, SURE))) == (422, "too_many_images")

    def batch(*contents):
        return client.post("/v1/predict/batch", files=files(*contents))

    assert problem(batch(SURE, SURE, SURE)) == (413, "too_many_images")
    assert problem(batch(large * 6)) == (413, "request_too_large")
    first, second = batch(large, SURE).json()["results"]
    assert (first["error"]["code"], second["result"]["samples"]) == ("image_too_large", 100)


def test_numbers_that_are_not_finite_are_null_and_referred(store, make_client):
    toy_bundle(store / "wild", weights=WEIGHTS * np.float32(5e37))
    reply = make_client().post("/v1/predict?model=wild&include=draws", content=picture("white"))
    assert reply.json()["referral"]["reasons"] == ["non_finite"]
    assert set(reply.json()["uncertainty"].values()) == {None}
    assert reply.json()["prediction"]["probability"] is None


def test_a_model_without_policies_refers_everything(store, make_client):
    toy_bundle(store / "new", policies={})
    referral = make_client().post("/v1/predict?model=new", content=SURE).json()["referral"]
    assert (referral["reasons"], referral["calibrated"]) == (["uncertified"], False)
