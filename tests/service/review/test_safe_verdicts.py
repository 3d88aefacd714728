"""Requests that must not change a verdict, or take a case, behind someone's back."""

from demur.access import keys
from demur.cli.keys import revoke
from demur.review import claims
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, claim, ok, post, problem, review_of, send, stats
from tests.support.toy import SURE


def label_of(client, case):
    verdict = ok(client.get(f"/v1/cases/{case}"))["verdict"]
    return verdict and verdict["label"]


def test_a_late_retry_without_a_revision_does_not_reverse_a_colleague(client):
    case = send(client)
    ok(answer(client, case, "red", "a"))
    ok(post(client, f"{case}/undo", "a"))
    ok(post(client, f"{case}/release", "a"))
    ok(answer(client, case, "green", "b"))
    for retry in (answer(client, case, "red", "a"), post(client, f"{case}/undo", "a")):
        assert problem(retry) == (409, "stale_revision")
        assert "Already answered by b" in retry.json()["detail"]
    assert label_of(client, case) == "green"
    assert ok(answer(client, case, "red", "a", revision=3))["verdict"]["action"] == "correction"


@on_sqlite
def test_the_first_reviewer_cannot_overrule_the_second_opinion(make_client):
    client = make_client(audit_rate=1)
    case = send(client, SURE)
    ok(answer(client, case, "green", "a"))
    assert stats(client)["backlog"]["oldest_seconds"] is not None
    ok(answer(client, case, "red", "b"))
    assert problem(answer(client, case, "green", "a", revision=2)) == (409, "second_opinion_given")
    assert "second opinion" in ok(post(client, "claim", "a", case=case, look=True))["locked"]
    assert label_of(client, case) == "red"
    ok(answer(client, case, "blue", "c", revision=2))


@on_sqlite
def test_neither_an_undo_nor_a_look_takes_a_case_from_its_holder(client):
    case = send(client)
    ok(answer(client, case, "red", "a"))
    assert ok(post(client, "claim", "c", case=case, look=True))["locked"] is None
    assert claim(client, "b", case=case) == case
    assert problem(post(client, f"{case}/undo", "a", revision=1)) == (409, "case_held")
    looked = ok(post(client, "claim", "a", case=case, look=True))
    assert (looked["case"]["id"], looked["locked"]) == (case, "This case is with b.")
    ok(answer(client, case, "green", "b", revision=1))


def test_a_reviewers_leases_can_be_taken_up_again_or_all_released(client):
    first, second = send(client), send(client)
    assert (claim(client, "a"), claim(client, "b"), claim(client, "a")) == (first, second, None)
    assert claim(client, "b", include_own=True) == second
    with review_of(client).database.writing() as connection:
        claims.release_all(connection, "a")
    assert (claim(client, "c"), claim(client, "c")) == (first, None)


def test_revoking_a_key_hands_back_its_cases(client, database_url):
    case = send(client)
    assert claim(client, "ana") == case
    with review_of(client).database.writing() as connection:
        keys.create(connection, "ana", "review")
        secret = keys.create(connection, "ben", "review")
    revoke("ana", database_url)
    client.headers["authorization"] = f"Bearer {secret}"
    assert claim(client, "ben") == case
