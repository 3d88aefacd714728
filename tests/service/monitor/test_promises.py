import random
from collections import Counter, defaultdict

import pytest
from sqlalchemy import select, update

from demur.core.assessment import Guarantee, ModelIdentity, Target
from demur.core.policy import Budget
from demur.monitor.ledger.counts import DAY, Counts, Unit
from demur.monitor.ledger.groups import GroupUnit
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import group_units, streams
from demur.monitor.promises import Sample, Samples, promises
from demur.review import retention
from tests.support.audits import arrive, entry, settle
from tests.support.both_databases import on_sqlite
from tests.support.review import ok, review_of, stats
from tests.support.toy import CLASSES, SURE, UNSURE, toy_bundle, toy_policy

# Loose, so that 19 audits with no error confirm it, or 24 groups.
LIMIT = 0.2
GUARANTEE = Guarantee(confidence=0.95, targets=(Target(kind="error", max=LIMIT),))
BY_GROUP = toy_policy().evidence.model_copy(update={"unit": "group"})


@pytest.fixture
def serve(store, make_client):
    def start(audit_rate=1, **policy):
        toy_bundle(store / "m", policies={"p": toy_policy(**{"guarantee": GUARANTEE} | policy)})
        client = make_client(default_model="m", audit_rate=audit_rate)
        review_of(client).writer.lottery.seed(0)
        return client

    return start


def promise(client, **query):
    (found,) = stats(client, **query)["policies"][0]["promises"]
    return found


def audit(client, labels, groups=None):
    cases = arrive(client, [(SURE, group) for group in groups or [None] * len(labels)])
    settle(client, dict(zip(cases, labels, strict=True)))


def test_an_audit_that_is_deleted_unsettled_cannot_help(serve):
    client = serve()
    audit(client, ["red"] * 20)
    assert promise(client)["status"] == "kept"
    waiting = arrive(client, [(SURE, None)] * 3)
    before = promise(client)
    for case in waiting:
        ok(client.delete(f"/v1/cases/{case}"))
    after = promise(client)
    assert (before["status"], before["open"], before["basis"]["unknown"]) == ("undecided", 3, 3)
    assert (after["status"], after["open"], after["basis"]) == ("undecided", 0, before["basis"])


@on_sqlite
def test_the_status_does_not_depend_on_the_period(serve, skip_ahead):
    client = serve()
    audit(client, ["blue"] * 4 + ["red"] * 4)
    skip_ahead(40 * DAY)
    audit(client, ["red"] * 20)
    today, year = promise(client, days=1), promise(client, days=365)
    assert (today["observed"]["of"], year["observed"]["of"]) == (20, 28)
    assert today["observed"]["high"] < LIMIT
    assert (today["status"], today["basis"]) == ("undecided", year["basis"])


def test_a_bad_month_breaks_a_promise_whose_whole_time_is_within_it(serve, skip_ahead):
    client = serve()
    audit(client, ["red"] * 60)
    skip_ahead(40 * DAY)
    audit(client, ["blue"] * 12)
    found = promise(client, days=365)
    assert found["observed"]["rate"] < LIMIT
    assert (found["status"], found["basis"]["days"], found["basis"]["of"]) == ("broken", 30, 12)


def test_a_policy_calibrated_by_group_counts_each_group_once(serve, skip_ahead):
    client = serve(evidence=BY_GROUP)
    for _ in range(2):
        audit(client, ["red"] * 15, ["one slide"] * 15)
    found = promise(client)
    assert (found["status"], found["unit"], found["observed"]["of"]) == ("undecided", "group", 1)
    audit(client, ["red"] * 24, [*map(str, range(20)), None, None, None, None])
    found = promise(client)
    assert (found["status"], found["basis"]["of"], found["basis"]["unknown"]) == ("kept", 25, 0)

    skip_ahead(3 * DAY)
    retention.sweep(review_of(client).database, 1)
    with review_of(client).database.reading() as connection:
        assert connection.execute(select(group_units)).all() == []
    assert promise(client) == found


def test_the_image_that_stands_for_a_group_is_the_one_with_the_lowest_number(serve):
    client = serve(audit_rate=0.5, evidence=BY_GROUP)
    review_of(client).writer.lottery.random = iter([0.4, 0.1, 0.3, 0.9]).__next__
    audit(client, ["red"], ["a"])
    audit(client, ["blue", "red"], ["a", "a"])
    assert arrive(client, [(SURE, "b")]) == [None]
    observed = promise(client)["observed"]
    assert (observed["count"], observed["of"]) == (1, 1)


def test_a_group_is_not_drawn_again_once_ten_newer_ones_have_begun(serve):
    client = serve(evidence=BY_GROUP)
    review_of(client).writer.lottery.random = iter([0.5] * 11 + [0.1]).__next__
    audit(client, ["blue"], ["old"])
    audit(client, ["red"] * 10, list("abcdefghij"))
    audit(client, ["red"], ["old"])
    observed = promise(client)["observed"]
    assert (observed["count"], observed["of"]) == (1, 11)


@pytest.mark.parametrize(("referred", "status"), [(2, "kept"), (12, "undecided"), (25, "broken")])
@on_sqlite
def test_a_budget_is_judged_on_every_image(serve, referred, status):
    budget = Budget(max_referred=0.3, confidence=0.95)
    client = serve(audit_rate=0, rule="budget", guarantee=None, budget=budget)
    arrive(client, [(UNSURE, None)] * referred + [(SURE, None)] * (40 - referred))
    found = promise(client)
    assert found["target"] == {"kind": "referred", "label": None, "max": 0.3}
    assert (found["observed"]["count"], found["observed"]["of"]) == (referred, 40)
    assert found["status"] == status
    broken = f'demur_promises_broken{{model="m",policy="p"}} {float(status == "broken")}'
    assert broken in client.get("/metrics").text

    with review_of(client).database.writing() as connection:
        description = connection.scalar(select(streams.c.description))
        del description["budget"]
        connection.execute(update(streams).values(description=description))
    arrive(client, [(SURE, None)])
    assert promise(client)["observed"]["of"] == 41


def group_traffic(chance, groups, audit_rate):
    """Yield each group, and the verdicts of its audits. Its mean error is just over the limit.

    Large groups are mostly right and small ones mostly wrong, and a group's first image is right.
    """
    for _ in range(groups):
        size, error = chance.choice([(2, 0.8), (40, 0.003)])
        group, verdicts = GroupUnit("", "", 0, ""), []
        for index in range(size):
            lottery, wrong = chance.random(), index > 0 and chance.random() < error
            group.add(entry(lottery, audit_rate, id=str(index)))
            if lottery < audit_rate:
                verdicts.append((Measure.AUDIT_WRONG if wrong else Measure.AUDIT_RIGHT, "red"))
                if group.entry_id == str(index):
                    group.measures = verdicts[-1:]
        yield group, verdicts


def no_samples():
    return Samples(*(Sample(Counts(), Counts(), Counts()) for _ in range(2)))


def test_groups_of_any_size_and_order_rarely_confirm_a_false_promise():
    by_group = Stream(
        task="classification",
        model=ModelIdentity(name="m", version="1"),
        policy="p",
        policy_version="1",
        calibrated=True,
        classes=CLASSES,
        intensity_range=None,
        guarantee=GUARANTEE,
        evidence=BY_GROUP,
    )
    by_image = by_group.model_copy(update={"evidence": None})
    chance, ever_kept = random.Random(0), defaultdict(set)
    for run in range(20):
        groups, images, audited_groups = no_samples(), no_samples(), no_samples()
        for index, (group, verdicts) in enumerate(group_traffic(chance, 400, 0.15), 1):
            counted = [(groups.every_unit, group.counts_as()), (images.every_unit, verdicts)]
            counted += [(audited_groups.every_unit, group.measures)]
            if group.unit == Unit.GROUP:
                counted += [(groups.without_surplus_groups, group.counts_as())]
            for sample, measures in counted:
                for (measure, label), amount in Counter(measures).items():
                    sample.all_time[measure][label] += amount
            if index % 100 == 0:
                for way, stream, samples in (
                    ("as served", by_group, groups),
                    ("every audit", by_image, images),
                    ("one of each group", by_image, audited_groups),
                ):
                    if promises(stream, samples)[0].status == "kept":
                        ever_kept[way].add(run)
    assert len(ever_kept["as served"]) <= 1
    assert min(len(ever_kept["every audit"]), len(ever_kept["one of each group"])) > 15
