import html

import pytest

import demur
from demur.core.assessment import Guard, Novelty, Screening, held_back
from demur.http.access import ANYONE
from demur.http.pages.result_card import Preview, checks, other_scores, result_card
from demur.http.rendering import TEMPLATES
from demur.monitor.guard.guards import TIGHTENED
from tests.support import data
from tests.support.exported import write_onnx
from tests.support.review import ok, stats
from tests.support.tasks import UNSURE_NUMBER, number_bundle
from tests.support.toy import SURE, UNSURE, picture, toy_bundle, toy_policy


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
    assert "What the policy checks" not in page
    assert "no threshold meets" not in page


@pytest.mark.parametrize("image", [SURE, UNSURE_NUMBER], ids=["sure", "unsure"])
def test_a_held_models_card_shows_no_threshold_and_no_promise(tmp_path, image):
    model = demur.load(number_bundle(tmp_path / "sizes").folder)
    reply = model.predict(image)
    held = {"refer": True, "reasons": ("held", *reply.referral.reasons), "guarantee": None}
    referral = reply.referral.model_copy(update=held | {"explanation": "It is on hold."})
    reply = reply.model_copy(update={"referral": referral})
    card = result_card("id", "a.png", Preview(), model.read(image), reply, model)
    template = TEMPLATES.get_template("results.html")
    page = template.render(cards=[card], is_sample=False, root="", caller=ANYONE)
    assert "It is on hold." in page
    assert ",TRUE,held" in page
    for claim in ("Accepted", "threshold", "refers it", "confidence", "intervals hold"):
        assert claim not in page


def test_a_card_under_a_tightened_threshold_shows_that_threshold(store):
    model = demur.load(store / "colours")
    reply = model.predict(SURE)
    tighter = {
        "threshold": reply.referral.value / 2,
        "guard": Guard(state="checking", audit_rate=1),
    }
    referral = held_back(reply.referral.model_copy(update=tighter), TIGHTENED)
    reply = reply.model_copy(update={"referral": referral})
    card = result_card("id", "a.png", Preview(), model.read(SURE), reply, model)
    template = TEMPLATES.get_template("results.html")
    page = template.render(cards=[card], is_sample=False, root="", caller=ANYONE)
    assert all(words in page for words in (TIGHTENED, "tighter than usual", "refers it"))
    assert "on hold" not in page


def test_a_form_sent_twice_makes_one_case_and_a_sample_none(client):
    for visit, image in [("a", UNSURE), ("a", UNSURE), ("b", UNSURE), ("a", picture("grey"))]:
        page = client.post("/", data={"visit": visit}, files={"file": ('say "hi".png', image)})
        assert "Review this case" in page.text
    assert [case["file"] for case in ok(client.get("/v1/cases"))["items"]] == ['say "hi".png'] * 3
    page = client.post("/", files={"sample": (None, "rocket")})
    assert "A sample does not enter the review queue" in page.text
    assert stats(client)["images"] == 3


def test_the_check_that_referred_an_image_comes_first_and_alone_stands_out(store):
    model = demur.load(store / "colours")
    result = model.predict(SURE)
    for value, first, fill in [(3, "novelty", 0.75), (-1, "predictive_entropy", 0)]:
        changed = result.model_copy(update={"novelty": Novelty(value=value, threshold=1)})
        gauges = checks(changed, model.task)
        assert gauges[0].name == first
        assert [gauge.fill for gauge in gauges if gauge.name == "novelty"] == [fill]
    assert not any(gauge.above for gauge in other_scores(model.predict(UNSURE), model.task))


def test_a_form_sent_after_the_sign_in_ended_leads_to_signing_in(make_client, tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    client = make_client(admin_key_file=tmp_path / "key")
    client.headers["accept"] = "text/html"
    page = client.post("/?model=colours", files={"file": SURE})
    assert "so nothing was sent" in page.text
    assert page.url.params["next"] == "/?model=colours"
    page = client.post("/sign-out")
    assert (page.status_code, page.url.path) == (200, "/sign-in")
    assert "nothing was sent" not in page.text
    report = "/v1/models/colours/report"
    signed_in = client.post("/sign-in", params={"next": report}, data={"key": "k" * 32})
    assert signed_in.url.path == report
