"""The reply's `novelty`, wherever a reply is given."""

import base64
import csv
import io

import numpy as np
import pytest

from demur.bundles import FAMILIARITY
from demur.runtime.familiarity import Familiarity, FeatureGroup
from demur_training.writing import add_file, add_policies
from tests.support.data import demur
from tests.support.review import ok
from tests.support.toy import picture, toy_bundle, toy_policy

BLUE = picture((0, 0, 255))
# The check is centred on pure red, and blue lies at a squared distance of 2 from it.
VALUE = pytest.approx(np.log(2), abs=1e-5)


@pytest.fixture
def store(tmp_path):
    bundle = toy_bundle(tmp_path / "store" / "colours", policies={})
    red = FeatureGroup(np.float32([1, 0, 0]), np.eye(3, dtype=np.float32))
    bundle = add_file(bundle, FAMILIARITY, Familiarity((red,), 0.5).to_bytes())
    add_policies(bundle, {"checked": toy_policy(unfamiliar_above=0.5), "unchecked": toy_policy()})
    return bundle.folder.parent


def test_a_reply_and_its_case_hold_the_value_and_the_threshold(client):
    reply = ok(client.post("/v1/predict", content=BLUE))
    assert reply["novelty"] == {"value": VALUE, "threshold": 0.5}
    assert reply["referral"]["reasons"] == ["unfamiliar"]
    case = ok(client.get(f"/v1/cases/{reply['referral']['case']}"))
    assert case["assessment"]["novelty"] == reply["novelty"]
    assert ok(client.post("/v1/predict?policy=unchecked", content=BLUE))["novelty"] is None


@pytest.mark.parametrize(("policy", "value"), [("checked", VALUE), ("unchecked", None)])
def test_the_open_inference_protocol_has_it(client, policy, value):
    data = [base64.b64encode(BLUE).decode()]
    request = {
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}],
        "outputs": [{"name": "novelty"}],
        "parameters": {"policy": policy},
    }
    (output,) = ok(client.post("/v2/models/colours/infer", json=request))["outputs"]
    assert output["data"] == [value]


def test_the_command_lines_csv_has_it(store, tmp_path, capsys):
    (file := tmp_path / "blue.png").write_bytes(BLUE)
    assert demur("predict", file, "--model", store / "colours", "--format", "csv") is None
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (float(row["novelty"]), float(row["novelty_threshold"])) == (VALUE, 0.5)
