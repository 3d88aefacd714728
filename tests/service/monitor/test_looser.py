"""A threshold above the stored one is offered only when the verdicts certify it."""

import re

import pytest

from demur.core.policy import Alternative, PartRule, Stopping
from tests.support.audits import guarded_replies
from tests.support.guarded import LESS_SURE, calibration, send, send_until_held
from tests.support.review import ok
from tests.support.toy import SURE, UNSURE

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
# The stored threshold accepts only SURE, and calibration's highest decile also LESS_SURE.
STRICT = {"threshold": 0.3, "audit_rate": 1}
RIGHT = {SURE: "red", LESS_SURE: "red"}


def offered(client):
    found = re.search(r'name="threshold" value="(.*?)"', client.get("/models").text)
    return found and found[1]


def press(client, threshold):
    return client.post("/models?model=m", data={"action": "loosen", "threshold": threshold})


def refers(client, image):
    return guarded_replies(client, [image], store=False)[0].referral.refer


def test_it_is_offered_once_verdicts_support_it_and_keeps_the_guarantee(serve):
    client = serve(**STRICT)
    before = ok(client.get("/v1/models/m"))["policies"]["p"]
    send(client, [*RIGHT] * 3, RIGHT)
    assert offered(client) is None
    send(client, [*RIGHT] * 37, RIGHT)
    assert "50.0%</strong> of all images could be handled alone" in client.get("/models").text
    assert press(client, 5).status_code == 409
    assert refers(client, LESS_SURE)

    assert "80 verdicts certified its threshold" in press(client, offered(client)).text
    model = ok(client.get("/v1/models/m"))
    after = model["policies"][model["default_policy"]]
    assert (model["default_policy"], after["guarantee"]) == ("p-looser", before["guarantee"])
    assert model["policies"]["p"] == before
    assert (refers(client, LESS_SURE), refers(client, UNSURE), offered(client)) == (
        False,
        True,
        None,
    )


def test_the_threshold_of_another_error_target_may_be_offered(serve):
    step = Alternative(max_error=0.3, threshold=0.95, referred=0, wrongly_accepted=0)
    client = serve(**STRICT, alternatives=(step,))
    send(client, [*RIGHT] * 40, RIGHT)
    assert offered(client) == "0.95"


@pytest.mark.parametrize("truths", [RIGHT | {LESS_SURE: "blue"}, None], ids=["wrong", "open"])
def test_it_is_not_offered_if_those_images_are_wrong_or_unanswered(serve, truths):
    client = serve(**STRICT)
    send(client, [*RIGHT] * 40, truths)
    assert offered(client) is None


def test_later_errors_withdraw_it_even_from_a_page_that_is_open(serve):
    client = serve(**STRICT)
    send(client, [*RIGHT] * 40, RIGHT)
    threshold = offered(client)
    send(client, [LESS_SURE] * 10, {LESS_SURE: "blue"})
    assert (press(client, threshold).status_code, offered(client)) == (409, None)
    assert refers(client, LESS_SURE)


def test_it_is_not_offered_on_trial_or_on_hold(serve):
    client = serve(**STRICT)
    send(client, [*RIGHT] * 40, RIGHT)
    ok(client.post("/v1/models/m/hold"))
    assert offered(client) is None
    ok(client.delete("/v1/models/m/hold"))
    assert offered(client)
    send_until_held(client, {SURE: "blue"})
    assert offered(client) is None


@pytest.mark.parametrize(
    "policy",
    [
        {
            "tags": ("site",),
            "parts": {
                "site:a": PartRule(thresholds={"predictive_entropy": 0.3}, evidence=calibration())
            },
        },
        {"stopping": Stopping(after=(10,), standard_errors=3)},
    ],
    ids=["tags", "stopping"],
)
def test_it_is_not_offered_for_a_policy_that_the_checks_cannot_speak_for(serve, policy):
    client = serve(**STRICT, **policy)
    send(client, [*RIGHT] * 40, RIGHT)
    assert offered(client) is None
