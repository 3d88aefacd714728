"""A service whose guard a test can steer, by the truth that it gives for each image."""

import pytest

from demur.core.assessment import Guarantee, Target
from tests.support.audits import guarded_replies, settle
from tests.support.review import review_of
from tests.support.toy import SURE, picture, toy_bundle, toy_policy

# It and SURE are both answered "red", and accepted under the stored threshold.
LESS_SURE = picture((200, 90, 90))


@pytest.fixture
def serve(store, make_client):
    def start(target=Target(kind="error", max=0.2), audit_rate=0.02, **policy):  # noqa: B008
        if not (store / "m").exists():
            guarantee = Guarantee(confidence=0.95, targets=(target,))
            policy = {"threshold": 0.9, "evidence": calibration(), **policy}
            toy_bundle(store / "m", policies={"p": toy_policy(guarantee=guarantee, **policy)})
        client = make_client(default_model="m", audit_rate=audit_rate)
        review_of(client).writer.lottery.seed(0)
        return client

    return start


def calibration():
    """So few images that no drift alarm is raised."""
    few = {"images": 2, "referred": 1, "score_edges": (0.3, 0.9), "score_counts": (1, 0, 1)}
    return toy_policy().evidence.model_copy(update=few)


def send(client, images, truths=None, part=""):
    """Answer the cases by `truths`, let the guard see that, and return the referrals."""
    referrals = [reply.referral for reply in guarded_replies(client, images, part)]
    if truths:
        pairs = zip(referrals, images, strict=True)
        settle(client, {each.case: truths[image] for each, image in pairs if each.case})
    review_of(client).writer.traffic.flush()
    service = client.app.state.service
    review_of(client).guards.refresh({"m": service.models.get("m").bundle})
    return referrals


def guard(client, part=""):
    found = guarded_replies(client, [SURE], part, store=False)[0].referral.guard
    return found.state, found.audit_rate


def send_until_held(client, truths, part=""):
    rates = []
    while (found := guard(client, part))[0] != "held":
        rates.append(found[1])
        send(client, list(truths) * 5, truths, part)
        assert len(rates) < 100
    return rates
