"""What `/monitor`, `/models` and the banner tell a manager in each of the guard's states."""

import html
import re

import pytest

from demur.core.policy import PartRule
from demur.models.schemas import Job
from demur.monitor.ledger.counts import DAY, HOUR
from tests.support.audits import settle
from tests.support.guarded import LESS_SURE, calibration, guard, send, send_until_held
from tests.support.review import ok, send_many, stats
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
RIGHT = {SURE: "red", LESS_SURE: "red"}
WORSE = RIGHT | {LESS_SURE: "blue"}


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def advice(client):
    stats(client)
    return words(re.search(r'(?s)"panel advice".*?</section>', client.get("/monitor").text)[0])


def rows(client):
    table = re.search(r'(?s)"list standings".*?</table>', client.get("/monitor").text)[0]
    return [words(row) for row in table.split("<tr>")[2:]]


def test_the_advice_follows_the_guard(serve):
    client = serve()
    assert "fresh start m under p" in advice(client)
    send(client, [SURE] * 100, RIGHT)
    needed = stats(client)["policies"][0]["guard"]["verdicts_needed"]
    assert 70 < needed < 100
    assert f"About {needed} more end the extra checks" in advice(client)
    assert "cannot yet put a ceiling" in advice(client)
    send(client, [SURE] * 1_500, RIGHT)
    bound = stats(client)["policies"][0]["guard"]["bound"]
    text = advice(client)
    assert "the checks confirm every promise" in text
    assert "No case is waiting" in text
    assert "the 1,600 answers given alone, no more were wrong than the promised 20%" in text
    assert f"20% plus {bound['beyond_promise']} answers." in text

    send_until_held(client, WORSE)
    needed = stats(client)["policies"][0]["guard"]["verdicts_needed"]
    assert "Carry on by hand for now" in advice(client)
    for page in ("/monitor", "/models"):
        assert f"About {needed} more should let Demur answer alone" in client.get(page).text
    assert "Demur resumes by itself" in client.get("/").text
    assert "Answer oldest first" in client.get("/review").text

    send(client, [*WORSE] * 40, WORSE)
    assert not any(policy["served"] for policy in stats(client)["policies"])
    for _ in ("before any image", "after one"):
        assert "more work for people" in advice(client)
        (row,) = rows(client)
        assert re.match("m under p default.* Tightened", row)
        assert '"badge warn">Tightened' in client.get("/models").text
        send(client, [SURE])


def test_checks_that_nobody_answers_are_no_good_news(serve):
    client = serve(audit_rate=0.5)
    cases = [each.case for each in send(client, [SURE] * 60) if each.case]
    assert "most checks have no verdict" in advice(client)
    assert f"Answer the {len(cases)} cases" in advice(client)
    settle(client, dict.fromkeys(cases, "red"))
    assert "most checks" not in advice(client)


def test_it_says_how_many_verdicts_would_confirm_the_promise(make_client):
    client = make_client(audit_rate=1)
    settle(client, dict.fromkeys(send_many(client, [SURE] * 5), "red"))
    # 197 flawless audits confirm a promise of 2%.
    assert "About 200 more would confirm the promise" in advice(client)


def test_a_policy_without_recent_images_has_no_say(store, make_client, skip_ahead):
    toy_bundle(store / "m", policies={"usual": toy_policy(), "tried": toy_policy(0.4)})
    client = make_client(default_model="m", audit_rate=0.02)
    send_many(client, [UNSURE] * 40, policy="tried")
    assert "changed since calibration m under tried" in advice(client)
    skip_ahead(2 * DAY)
    assert "fresh start m under usual" in advice(client)
    assert rows(client)[0].startswith("m under tried no recent images Images changed")


def test_the_error_weighs_each_check_by_its_chance_in_the_hour_of_its_image(serve, skip_ahead):
    client = serve()
    wrong = [each.case for each in send(client, [SURE] * 100) if each.case]
    at_first = [each.case for each in send(client, [SURE] * 800) if each.case]
    assert guard(client) == ("normal", 0.02)
    later = [each.case for each in send(client, [SURE] * 300) if each.case]
    skip_ahead(HOUR)
    settle(client, dict.fromkeys(at_first + later, "red") | dict.fromkeys(wrong, "blue"))
    ok(client.post("/v1/models/m/hold"))
    send(client, [SURE] * 3, {SURE: "blue"})

    report = stats(client)
    before, held = [period for period in report["timeline"] if period["images"]]
    answers = (len(wrong) + len(at_first)) / 0.16 + len(later) / 0.02
    assert min(len(wrong), len(later)) > 0
    assert before["error"]["rate"] == pytest.approx(len(wrong) / 0.16 / answers)
    assert report["policies"][0]["error"] == before["error"]
    assert (before["held"], held["held"], held["error"]["rate"]) == (0, 3, None)
    assert "3 images came during a hold" in client.get("/monitor").text
    assert "Demur will not resume by itself" in client.get("/").text
    assert "Answer oldest first" not in client.get("/review").text


def test_each_tag_has_a_row_and_a_hold_of_its_own_under_one_banner(serve):
    rule = PartRule(thresholds={"predictive_entropy": 0.9}, evidence=calibration())
    client = serve(tags=("site",), parts={f"site:{site}": rule for site in "abc"})
    for site in "ab":
        send_until_held(client, {SURE: "blue"}, f"site:{site}")
    for site in "xy":
        send(client, [SURE], part=f"site:{site}")
    states = [re.search(r"\((.*?)\).*? (On hold, new|On hold|New) ", row) for row in rows(client)]
    assert [found.groups() for found in states] == [
        *(("site:a", "On hold"), ("site:b", "On hold")),
        *(("site:x", "On hold, new"), ("site:y", "On hold, new"), ("site:c", "New")),
    ]
    page = client.get("/models").text
    assert page.count('"notice bad hold"') == 1
    assert "on hold for site:a; site:b; site:x; and 1 more" in page
    assert (page.count("<h2>On hold for"), page.count("Resume now")) == (4, 2)

    assert client.post("/models?model=m", data={"action": "resume", "tag": "site:a"}).is_success
    assert [guard(client, f"site:{site}")[0] for site in "ab"] == ["checking", "held"]


def test_another_models_retraining_is_not_shown_as_this_ones(store, make_client, monkeypatch):
    toy_bundle(store / "other")
    job = Job(model="other", by="maria", started_at=0)
    monkeypatch.setattr("demur.http.pages.models.latest_job", lambda _: job)
    client = make_client()
    own, other = (client.get(f"/models?model={name}").text for name in ("colours", "other"))
    assert "must wait until other has been retrained" in own
    assert [">Stop<" in page or "maria" in page for page in (own, other)] == [False, True]


def test_an_existing_policy_becomes_the_default(client):
    assert "mean, with no limit on error" in client.get("/models").text
    form = {"action": "make_default", "policy": "mean", "revision": 0}
    assert "The default is mean." in client.post("/models?model=colours", data=form).text
    assert ok(client.post("/v1/predict", content=SURE))["referral"]["policy"] == "mean"
    for changes, status in (
        ({}, 409),
        ({"revision": 2}, 409),
        ({"revision": 2, "policy": "x"}, 404),
    ):
        assert client.post("/models?model=colours", data=form | changes).status_code == status
