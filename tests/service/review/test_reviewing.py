import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.stats import mannwhitneyu

from tests.support.both_databases import on_sqlite
from tests.support.review import answer, claim, ok, post, problem, review_of, send, send_many
from tests.support.toy import SURE, UNSURE, picture, toy_bundle


def test_a_lease_keeps_others_out_until_it_lapses(client, skip_ahead):
    case = send(client)
    assert (claim(client, "a"), claim(client, "b"), claim(client, "a")) == (case, None, None)
    assert problem(answer(client, case, "red", "b")) == (409, "case_held")
    assert problem(post(client, "claim", "b", case=case)) == (409, "case_held")
    ok(post(client, f"{case}/release", "b"))
    skip_ahead(200)
    assert claim(client, "a", case=case) == case
    skip_ahead(200)
    assert claim(client, "b") is None
    skip_ahead(101)
    assert claim(client, "b") == case
    assert problem(answer(client, case, "red", "a", revision=0)) == (409, "case_held")
    ok(answer(client, case, "green", "b", revision=0))
    assert problem(answer(client, case, "red", "a", revision=0)) == (409, "stale_revision")


def test_reviewers_on_two_replicas_never_share_a_case(make_client):
    replicas = [make_client(), make_client()]
    made = send_many(replicas[0], [UNSURE] * 48)

    def drain(index):
        client, held = replicas[index % 2], []
        while case := claim(client, f"r{index}", order=("oldest", "doubtful")[index // 4]):
            held.append(case)
            ok(answer(client, case, "red", f"r{index}", revision=0))
        return held

    with ThreadPoolExecutor(8) as pool:
        assert sorted(case for held in pool.map(drain, range(8)) for case in held) == made


def test_orders_filters_skips_and_the_count(store, make_client):
    toy_bundle(store / "other")
    client = make_client(default_model="colours")
    mild = send(client, picture((150, 120, 120)), group="g", reference="r")
    worst = send(client, picture((128, 128, 128)))
    middling = send(client, picture((120, 120, 135)), group="g", model="other")

    def peek(**wanted):
        reply = ok(post(client, "claim", **wanted))
        ok(post(client, f"{reply['case']['id']}/release"))
        return reply["case"]["id"], reply["left"]

    assert peek() == (mild, 3)
    assert peek(order="doubtful") == (worst, 3)
    assert peek(order="doubtful", skip=[worst]) == (middling, 3)
    assert peek(order="doubtful", group="g") == (middling, 2)
    assert peek(order="doubtful", reference="r") == (mild, 1)
    assert peek(model="other") == peek(predicted="blue", model="other") == (middling, 1)
    ok(answer(client, mild, "red"))
    assert (peek(), peek(group="g")) == ((worst, 2), (middling, 1))


def test_the_history_only_grows(client):
    case = send(client)
    ok(answer(client, case, "red", "a", note="first"))
    ok(answer(client, case, "red", "a", note="first", revision=0))
    ok(answer(client, case, "none_of_these", "b"))
    restored = ok(post(client, f"{case}/undo", "b", revision=2))
    assert (restored["state"], restored["verdict"]["note"]) == ("closed", "first")
    assert problem(post(client, f"{case}/undo", "b", revision=2)) == (409, "stale_revision")
    reopened = ok(post(client, f"{case}/undo", "a"))
    assert (reopened["state"], reopened["verdict"], reopened["revision"]) == ("open", None, 4)
    assert problem(post(client, f"{case}/undo")) == (409, "nothing_to_undo")
    history = reopened["history"]
    assert [(entry["action"], entry["reviewer"]) for entry in history] == [
        *(("verdict", "a"), ("correction", "b"), ("undo", "b"), ("undo", "a"))
    ]
    assessment = reopened["assessment"]
    for entry in history:
        assert entry["model"] == assessment["model"]
        assert entry["policy_version"] == assessment["referral"]["policy_version"]
        assert entry["at"] >= reopened["created_at"]
    assert claim(client, "b") is None


def test_a_verdict_records_whether_its_author_saw_the_opinion(client):
    asked, filtered = send(client), send(client, picture((150, 120, 120)))
    assert set(ok(post(client, f"{asked}/opinion", "a"))) == {
        *("prediction", "prediction_set", "probabilities", "uncertainty", "why")
    }
    assert ok(answer(client, asked, "red", "b"))["verdict"]["opinion_seen"] is False
    assert ok(answer(client, asked, "red", "a"))["verdict"]["opinion_seen"] is True
    assert claim(client, predicted="red") == filtered
    assert ok(answer(client, filtered, "red"))["verdict"]["opinion_seen"] is True


@on_sqlite
def test_an_audit_looks_like_any_other_case(make_client):
    client = make_client(audit_rate=1)
    reply = ok(client.post("/v1/predict", content=SURE))["referral"]
    assert (reply["refer"], bool(reply["case"])) == (False, True)
    send(client)
    varying = {"id": None, "created_at": None}
    audit, referral = (ok(post(client, "claim"))["case"] | varying for _ in range(2))
    assert audit == referral
    assert (audit["assessment"], audit["audit"]) == (None, None)


@pytest.mark.parametrize("order", ["oldest", "doubtful"])
@on_sqlite
def test_audits_are_spread_through_the_queue(make_client, order):
    client, chance = make_client(audit_rate=1), random.Random(1)
    random.seed(1)
    greys = [picture((128 + shade, 128, 128)) for shade in range(40)]
    images = chance.sample([*greys, *[SURE] * 20], 60)
    made = send_many(client, images[:30]) + send_many(client, images[30:])
    place = {claim(client, order=order): index for index in range(60)}
    audits = [place[case] for case, image in zip(made, images, strict=True) if image == SURE]
    assert mannwhitneyu(audits, list(set(range(60)) - set(audits))).pvalue > 0.05


@on_sqlite
def test_the_share_audited_is_the_setting(make_client):
    client = make_client(audit_rate=0.2)
    review_of(client).writer.lottery.seed(0)
    audited = [case for case in send_many(client, [SURE] * 250) if case]
    assert 35 <= len(audited) <= 65


def test_a_second_reviewer_settles_an_audit_without_seeing_the_first(make_client):
    client = make_client(audit_rate=1)
    agreed, disputed = send_many(client, [SURE, SURE])
    assert ok(answer(client, agreed, "red", "a"))["state"] == "closed"
    assert ok(answer(client, disputed, "green", "a"))["state"] == "disputed"
    assert ok(answer(client, disputed, "blue", "a"))["state"] == "disputed"
    own = ok(post(client, "claim", "a"))
    assert (own["case"], own["left"]) == (None, 0)
    shown = ok(post(client, "claim", "b"))["case"]
    assert (shown["id"], shown["state"], shown["history"]) == (disputed, "open", [])
    settled = ok(answer(client, disputed, "red", "b", revision=shown["revision"]))
    assert (settled["state"], settled["verdict"]["action"]) == ("closed", "second_opinion")
    assert ok(post(client, f"{disputed}/undo", "b"))["state"] == "disputed"


@on_sqlite
def test_a_case_outlives_its_model(store, tmp_path, make_client):
    case = send(make_client())
    renamed = toy_bundle(tmp_path / "new" / "colours", classes=("x", "y", "z")).folder.parent
    client = make_client(model_store=renamed)
    assert ok(post(client, "claim"))["classes"] == ["red", "green", "blue"]
    assert problem(answer(client, case, "x")) == (422, "unknown_label")
    assert ok(answer(client, case, "blue"))["state"] == "closed"
