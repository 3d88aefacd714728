import base64
import io
import json
import os
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

import demur
from tests.support.review import ok
from tests.support.server import serving_forked
from tests.support.toy import SURE, UNSURE

ROOT = Path(__file__).parents[3]
INFER = "/v2/models/colours/infer"
KEY = "k" * 32


def files(*images):
    data = [base64.b64encode(image).decode() for image in images]
    return {"name": "image", "datatype": "BYTES", "shape": [len(images)], "data": data}


def outputs(reply):
    return {output["name"]: output["data"] for output in ok(reply)["outputs"]}


def test_tritons_own_client_gets_the_librarys_answers_in_all_four_forms(store, tmp_path):
    python = Path(os.environ.get("TRITON_PYTHON", ROOT / ".venv/triton/bin/python"))
    if not python.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("tritonclient is not installed")
    for name, content in {"key": KEY.encode(), "a": SURE, "b": UNSURE}.items():
        (tmp_path / name).write_bytes(content)
    with serving_forked(
        "--model-store", store, DEMUR_ADMIN_KEY_FILE=str(tmp_path / "key")
    ) as server:
        address = server.url.removeprefix("http://")
        command = [python, ROOT / "tests/support/triton_caller.py", address, KEY, "a", "b"]
        report = json.loads(subprocess.check_output(command, cwd=tmp_path))
        cases = ok(httpx.get(f"{server.url}/v1/cases", headers={"Authorization": f"Bearer {KEY}"}))
        refusal = httpx.post(server.url + INFER)
    assert (refusal.status_code, refusal.json()["code"]) == (401, "key_required")
    assert (report["health"], report["ready"]) == ([True, True], [True, False])
    assert report["server"]["extensions"] == ["binary_tensor_data"]
    expected = [demur.load(store / "colours").predict(image) for image in (SURE, UNSURE)]
    for answer in report["answers"]:
        assert answer.get("refer") == [False, True], answer
        for row, result in enumerate(expected):
            assert answer["label"][row] == result.prediction.label
            means = list(result.probabilities.values())
            assert answer["probabilities"][row] == pytest.approx(means, abs=1e-5)
            for score, value in result.uncertainty:
                assert answer[score][row] == pytest.approx(value, abs=1e-5)
    assert {a["case"][1] for a in report["answers"]} == {case["id"] for case in cases["items"]}
    assert report["junk"]["status"] == "415"
    assert report["junk"]["error"].startswith("Image 0: The file is not an image")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_nested_tensor_is_kept_whole_for_its_reviewer(client, store, channels):
    pixels = np.random.default_rng(0).integers(120, 136, (5, 7, channels), np.uint8)
    tensor = {"name": "image", "datatype": "UINT8", "shape": pixels.shape, "data": pixels.tolist()}
    found = outputs(client.post(INFER, json={"inputs": [tensor], "parameters": {"group": "lot"}}))
    expected = demur.load(store / "colours").predict(pixels)
    assert found["probabilities"] == pytest.approx(list(expected.probabilities.values()), abs=1e-5)
    kept = Image.open(io.BytesIO(client.get(f"/v1/cases/{found['case'][0]}/image").content))
    assert (np.atleast_3d(kept) == pixels).all()
    assert ok(client.get("/v1/groups/lot"))["open"] == 1


def test_a_failed_or_repeated_request_queues_nothing_more(client):
    assert client.post(INFER, json={"inputs": [files(UNSURE, b"junk")]}).status_code == 415
    ok(client.post(INFER, json={"inputs": [files(UNSURE)], "parameters": {"queue": False}}))
    assert ok(client.get("/v1/cases"))["items"] == []
    request = {"id": "é", "inputs": [files(UNSURE)], "outputs": [{"name": "case"}]}
    first, second = (
        client.post(INFER, json=request, headers={"Idempotency-Key": "a"}) for _ in "12"
    )
    (case,) = ok(client.get("/v1/cases"))["items"]
    assert outputs(first) == outputs(second) == {"case": [case["id"]]}
    assert first.json()["id"] == "é"


@pytest.mark.parametrize(
    ("tensor", "more", "status", "cause"),
    [
        ({"datatype": "FP32"}, {}, 400, "'BYTES' or 'UINT8'"),
        ({"shape": [2]}, {}, 400, "says 2 images"),
        ({"shape": [0], "data": []}, {}, 400, "no image"),
        ({"shape": [10**12]}, {}, 413, "256 images at most"),
        ({"data": ["é"]}, {}, 400, "base64"),
        ({"data": None}, {}, 400, "either 'data' or"),
        ({"data": None, "parameters": {"binary_data_size": 9}}, {}, 400, "declares 9"),
        ({"datatype": "UINT8", "shape": [1, 1, 1], "data": [256]}, {}, 400, "0 to 255"),
        ({"datatype": "UINT8", "shape": [1, 3, 8, 8], "data": [0] * 192}, {}, 400, "N, H, W, C"),
        ({"datatype": "UINT8", "shape": [2**40, 2**40, 3], "data": []}, {}, 400, "does not fit"),
        ({"data": [0] * 1_000_001}, {}, 413, "as binary data"),
        ({}, {"outputs": [{"name": "logits"}]}, 400, "no output 'logits'"),
        ({}, {"parameters": {"policy": "absent"}}, 404, "no policy 'absent'"),
    ],
)
def test_an_error_names_its_cause_in_the_protocols_form(client, tensor, more, status, cause):
    reply = client.post(INFER, json={"inputs": [files(SURE) | tensor], **more})
    assert reply.status_code == status
    assert cause in reply.json()["error"]


def test_routing_and_framing_errors_take_that_form_too(client):
    replies = [
        client.get("/v2/models/colours/versions/1"),
        client.get("/v2/absent", headers={"Accept": "text/html"}),
        client.post(INFER, content=b"[" * 100_000),
        client.post(INFER, content=b"{}", headers={"Inference-Header-Content-Length": "3"}),
        client.post(INFER, content=b"{}", headers={"Content-Encoding": "gzip"}),
    ]
    assert [reply.status_code for reply in replies] == [404, 404, 400, 400, 415]
    assert all(reply.json()["error"] for reply in replies)
