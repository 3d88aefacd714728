"""An option that would change nothing is refused by name, and no image is answered without it."""

import base64
import re

import pytest

from tests.support.review import ok, problem
from tests.support.toy import UNSURE

DATA = [base64.b64encode(UNSURE).decode()]
TENSOR = {"name": "image", "datatype": "BYTES", "shape": [1], "data": DATA}
INFER = "/v2/models/colours/infer"


def test_every_route_takes_the_query_that_it_documents_and_no_other(client):
    paths = ok(client.get("/openapi.json"))["paths"]
    routes = [(m, p) for p in paths for m in paths[p] if p.startswith(("/v1", "/v2"))]
    assert len(routes) > 30
    for method, path in routes:
        address = re.sub(r"\{\w+\}", "1", path)
        reply = client.request(method, address, params={"polcy": "strict"})
        assert (reply.status_code, "'polcy'" in reply.text) == (422, True), path
        documented = paths[path][method].get("parameters", [])
        query = {each["name"]: "1" for each in documented if each["in"] == "query"}
        assert "Unknown query" not in client.request(method, address, params=query).text, path


@pytest.mark.parametrize("path", ["/v1/predict", "/v1/predict/batch"])
def test_an_option_in_the_form_is_refused(client, path):
    reply = client.post(path, files={"file": UNSURE}, data={"policy": "risk-2"})
    assert problem(reply) == (422, "invalid_request")
    assert "form field 'policy'" in reply.json()["detail"]
    assert ok(client.get("/v1/cases"))["items"] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"polcy": "strict"},
        {"parameters": {"polcy": "strict"}},
        {"inputs": [TENSOR | {"parameters": {"polcy": "strict"}}]},
        {"outputs": [{"name": "refer", "parameters": {"polcy": "strict"}}]},
    ],
)
def test_an_unknown_key_of_an_inference_request_is_refused(client, changes):
    reply = client.post(INFER, json={"inputs": [TENSOR]} | changes)
    assert (reply.status_code, "'polcy'" in reply.json()["error"]) == (422, True)


def test_what_an_inference_client_adds_by_itself_is_passed_over(client):
    parameters = {"sequence_id": 3, "priority": 1, "timeout": 9, "content_type": "base64"}
    ok(client.post(INFER, json={"model_name": "c", "inputs": [TENSOR], "parameters": parameters}))
