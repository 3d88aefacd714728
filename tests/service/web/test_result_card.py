import html

from demur.schemas.assessment import Screening
from tests.support import data
from tests.support.exported import write_onnx
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy


def test_a_model_without_draws_claims_none(make_client, tmp_path):
    data.demur("import", write_onnx(tmp_path / "model.onnx"), "--out", tmp_path / "plain")
    page = make_client(model_store=tmp_path / "plain").post("/", files={"file": SURE}).text
    assert "looks at each image once" in page
    assert "predictive_entropy" in page
    for claim in ("of the draws", "Draws from", "One dot a draw", "sigma_pred"):
        assert claim not in page


def test_a_screening_card_shows_the_band_that_decided(make_client, tmp_path):
    band = Screening(label="red", rule_out=0.05, rule_in=0.9)
    policy = toy_policy(
        score="least_confidence", thresholds={"least_confidence": 1}, screening=band
    )
    folder = toy_bundle(tmp_path / "screened", policies={"screening": policy}).folder
    page = html.unescape(make_client(model_store=folder).post("/", files={"file": UNSURE}).text)
    assert "neither ruled in nor out" in page
    assert "rules it out up to 5.0%, and in above 90.0%" in page
    assert 'class="decides"' not in page
    assert "no threshold meets" not in page
