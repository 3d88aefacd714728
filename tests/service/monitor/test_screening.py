import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sqlalchemy import select

from demur.core.assessment import Guarantee, Screening, Target
from demur.core.decision import failures_and_trials
from demur.monitor.ledger.counts import Counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.promises import count_trials
from demur.review.tables import cases
from demur.tasks.classification import Classification
from tests.support.audits import review_two_classes
from tests.support.both_databases import on_sqlite
from tests.support.review import ok, post, review_of, send, stats
from tests.support.toy import CLASSES

FOR_RED = {
    "screening": Screening(label="red", rule_out=0.05, rule_in=0.3),
    "threshold": 1.0,
    "guarantee": Guarantee(
        confidence=0.95,
        targets=(
            Target(kind="false_negative", label="red", max=0.3),
            Target(kind="false_positive", label="red", max=0.01),
        ),
    ),
}
FOR_GREEN = {
    "guarantee": Guarantee(confidence=0.95, targets=(Target(kind="error", label="green", max=0.5),))
}


@pytest.mark.parametrize(
    ("policy", "positive"), [({}, "red"), (FOR_GREEN, "green"), (FOR_RED, "red")]
)
def test_the_figures_are_those_of_the_random_sample(store, make_client, policy, positive):
    client, truths = review_two_classes(store, make_client, 50, **policy)
    with review_of(client).database.reading() as connection:
        sampled = set(connection.scalars(select(cases.c.id).where(cases.c.lottery < 0.8)))
    assert len(sampled) < len(truths)
    listed = [case for case in ok(client.get("/v1/cases"))["items"] if case["id"] in sampled]
    undone, deleted = listed.pop(), listed[0]
    ok(post(client, f"{undone['id']}/undo"))
    ok(client.delete(f"/v1/cases/{deleted['id']}"))

    truth = np.array([truths[case["id"]] == positive for case in listed])
    accepted = np.array([case["audit"] for case in listed])
    replies = [case["assessment"] for case in listed]
    probability = np.array([reply["probabilities"][positive] for reply in replies])
    answers = np.array([reply["prediction"]["label"] == positive for reply in replies])
    (found,) = stats(client)["policies"]
    screening = found["screening"]
    assert (screening["positive"], screening["open"]) == (positive, 1)
    for name, true, said, score in (
        ("without_referral", truth, probability > 0.5, probability),
        ("with_referral", truth[accepted], answers[accepted], probability[accepted]),
    ):
        (npv, ppv), (specificity, sensitivity), *_ = metrics.precision_recall_fscore_support(
            true, said
        )
        figures = screening[name]
        rates = [figures[rate]["rate"] for rate in ("sensitivity", "specificity", "ppv", "npv")]
        assert rates == pytest.approx([sensitivity, specificity, ppv, npv])
        assert figures["roc"]["auc"] == pytest.approx(metrics.roc_auc_score(true, score))
    curve, doubt = screening["by_share_referred"], [r["referral"]["value"] for r in replies]
    rest = np.argsort(doubt)[: round(len(doubt) * (1 - curve["referred"][-1]))]
    assert curve["accuracy"][-1] == pytest.approx(((probability > 0.5) == truth)[rest].mean())
    assert f"screening test for “{positive}”" in client.get("/monitor").text
    if not policy:
        assert truth.mean() < 0.5
    if policy is FOR_RED:
        promised = [1 - promise["observed"]["rate"] for promise in found["promises"]]
        assert promised == pytest.approx([sensitivity, specificity])
        assert found["promises"][1]["status"] == "broken"


@on_sqlite
def test_three_classes_have_no_screening_figures(client):
    send(client)
    assert stats(client)["policies"][0]["screening"] is None


@pytest.mark.parametrize("kind", ["error", "missed", "false_negative", "false_positive"])
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.integers(0, 3), st.booleans())))
def test_counts_by_class_agree_with_calibration_s_definition(kind, images):
    """Truth 3 is "none of these". Whatever the waiting images are, the unknown ones cover them."""
    target, counts = Target(kind=kind, label="green", max=0.1), Counts()
    for accepted, answer, truth, waiting in images:
        if waiting:
            counts[Measure.AUDIT_OPEN if accepted else Measure.REFERRAL_OPEN][CLASSES[answer]] += 1
            continue
        if accepted:
            counts[Measure.AUDIT_RIGHT if answer == truth else Measure.AUDIT_WRONG][
                CLASSES[answer]
            ] += 1
        if truth < 3:
            counts[Measure.TRUE][CLASSES[truth]] += 1
            counts[Measure.MISSED][CLASSES[truth]] += accepted and answer != truth
    accepted, answers, truths, waiting = np.array(images, dtype=int).reshape(-1, 4).T
    task, known = Classification(CLASSES), waiting == 0
    failed, tried = failures_and_trials(
        target, task, accepted == 1, task.is_wrong(answers, truths), answers, truths
    )
    tally = count_trials(target, counts)
    assert (tally.failures, tally.trials) == (failed[known].sum(), tried[known].sum())
    assert failed[~known].sum() <= tally.may_fail
    assert (tried & ~failed)[~known].sum() <= tally.may_pass
