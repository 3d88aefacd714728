import json
import re

import httpx
import pytest
from fastapi.testclient import TestClient

from demur.core.errors import BundleError, NotFoundError
from demur.core.settings import Settings
from demur.http.app import create_app
from demur.http.pages.upload import SAMPLES
from demur.runtime.draws import masks
from tests.support.server import serving
from tests.support.toy import SURE, UNSURE, toy_bundle


def test_models_are_described(client):
    listing = client.get("/v1/models").json()
    (model,) = listing["models"]
    assert model == client.get("/v1/models/colours").json()
    assert (listing["default"], model["default_policy"]) == ("colours", "risk-2")
    assert model["classes"] == ["red", "green", "blue"]
    assert "at most 2%" in model["policies"]["risk-2"]["description"]


def test_the_provider_in_use_is_reported(make_client):
    model = make_client(device="cpu").get("/v1/models/colours").json()
    assert model["provider"] == "CPUExecutionProvider"


def test_with_several_models_one_must_be_named(store, make_client):
    toy_bundle(store / "other")
    refusal = make_client().post("/v1/predict", content=SURE)
    assert (refusal.status_code, refusal.json()["code"]) == (422, "model_required")
    assert "colours, other" in refusal.json()["detail"]
    reply = make_client(default_model="other").post("/v1/predict", content=SURE)
    assert reply.json()["model"]["name"] == "other"
    with pytest.raises(NotFoundError, match="no model 'typo'"):
        make_client(default_model="typo")


def test_a_damaged_bundle_is_named_and_the_others_serve(store, make_client):
    (toy_bundle(store / "other").folder / "head.onnx").write_bytes(b"half")
    client = make_client()
    assert "other/head.onnx" in client.get("/v1/models").json()["unavailable"]["other"]["detail"]
    refusal = client.post("/v1/predict?model=other", content=SURE)
    assert (refusal.status_code, refusal.json()["code"]) == (503, "bundle_damaged")
    assert client.post("/v1/predict?model=colours", content=SURE).status_code == 200


def test_a_model_whose_draws_do_not_vary_is_not_served(tmp_path, make_client):
    toy_bundle(tmp_path / "still" / "model", rate=0)
    with pytest.raises(BundleError, match="Every draw"):
        make_client(model_store=tmp_path / "still")


def test_ready_only_after_warm_up(store):
    client = TestClient(create_app(Settings(model_store=store)), base_url="http://127.0.0.1")
    assert (client.get("/livez").status_code, client.get("/readyz").status_code) == (200, 503)
    with client:
        assert client.get("/readyz").json() == {"ready": True}


def test_the_report_is_linked_and_sandboxed(store, client):
    assert client.get("/v1/models/colours/report").json()["code"] == "no_report"
    (store / "colours" / "report.html").write_text("<p>Fine</p>")
    report = client.get(client.get("/v1/models/colours").json()["report"])
    assert report.text == "<p>Fine</p>"
    assert report.headers["content-security-policy"].startswith("sandbox")
    (store / "colours" / "report.html").write_text("<main><p>Fine</p></main>")
    browsed = client.get("/v1/models/colours/report", headers={"accept": "text/html"})
    assert browsed.text.startswith('<main><p><a href="/?model=colours">')
    assert browsed.headers["content-security-policy"].startswith("sandbox")


def test_the_docs_are_local_and_every_schema_resolves(client):
    assert not re.search(r'(src|href)="(https?:)?//', client.get("/docs").text)
    schema = client.get("/openapi.json").json()
    mentioned = set(re.findall(r"#/components/schemas/([\w-]+)", json.dumps(schema)))
    assert {"Assessment", "Problem"} <= mentioned <= schema["components"]["schemas"].keys()


def test_the_answer_survives_a_restart(store):
    replies = []
    for _ in range(2):
        with serving("--model-store", store) as server:
            replies.append(httpx.post(f"{server.url}/v1/predict", content=UNSURE).json())
    assert replies[0]["uncertainty"] == replies[1]["uncertainty"]
    assert replies[0]["uncertainty"]["sigma_pred"] > 0


def test_the_second_shipped_model_opens_its_head_only_when_asked(make_client, monkeypatch):
    opened, rewrite = [], masks.rewrite_head
    monkeypatch.setattr(masks, "rewrite_head", lambda *a: opened.append(a) or rewrite(*a))
    client, cat = make_client(model_store=None, device="cpu"), SAMPLES["cat"].read()
    listing = client.get("/v1/models").json()
    assert listing["default"] == "cifar10"
    assert [model["name"] for model in listing["models"]] == ["cifar10", "cifar10-lenet", "nuclei"]
    assert len(opened) == 1
    for policy in ("mean", "median"):
        reply = client.post(f"/v1/predict?model=cifar10-lenet&policy={policy}", content=cat).json()
        assert (reply["model"]["name"], reply["referral"]["calibrated"]) == ("cifar10-lenet", True)
    assert len(opened) == 2
