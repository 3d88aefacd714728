import random

from demur.monitor.ledger.fair_sample import kept_apart_sample
from demur.review.stored_cases import read_case
from tests.support.data import demur
from tests.support.review import answer, claim, ok, post, problem, review_of, send, send_many
from tests.support.toy import CLASSES, SURE, UNSURE, picture


def draw(client, *numbers):
    review_of(client).writer.lottery.random = iter(numbers).__next__


def read(client, work, *arguments):
    with review_of(client).database.reading() as connection:
        return work(connection, *arguments)


def test_an_untrained_model_refers_all_and_its_random_share_is_answered_in_order(
    store, make_client
):
    assert demur("init", "--classes", "red, green", "--out", store / "new") is None
    client, numbers = make_client(default_model="new"), [n / 20 for n in range(20)]
    random.Random(0).shuffle(numbers)
    draw(client, *numbers)
    number_of = dict(zip(send_many(client, [SURE] * 20), numbers, strict=True))
    taken = []
    while case := claim(client, order="teaching"):
        ok(answer(client, case, "green"))
        taken.append(case)
    kept_apart = [case for case in taken if number_of[case] < 0.5]
    assert kept_apart == sorted(kept_apart, key=number_of.get)
    sample = read(client, kept_apart_sample, "new", 0)
    assert [drawn.case_id for drawn in sample.inside] == kept_apart
    assert len(taken) == 20
    assert ok(client.get("/v1/models/new/label-studio/tasks.json")) == []


def test_close_calls_come_first_in_turn_with_the_audits(make_client, monkeypatch):
    client = make_client(audit_rate=0.1)
    draw(client, 0.9, 0.2, 0.09, 0.01, 0.3)
    images = [picture((140, 120, 120)), UNSURE, SURE, UNSURE, SURE]
    clear, close, audit, sampled, accepted = send_many(client, images)
    assert accepted is None
    turns = iter([1, -1, -1, -1, 1])
    monkeypatch.setattr(random, "sample", lambda queues, _: queues[:: next(turns)])
    assert [claim(client, order="teaching") for _ in range(5)] == [
        sampled,
        close,
        clear,
        audit,
        None,
    ]
    assert read(client, read_case, audit).worth is None


def test_none_of_these_cases_become_a_class_that_reviewers_can_choose(client):
    grey, labelled, waiting = send_many(client, [UNSURE] * 3)
    ok(answer(client, grey, "none_of_these"))
    ok(answer(client, labelled, "red"))
    assert problem(answer(client, waiting, "grey")) == (422, "unknown_label")
    route = "/v1/models/colours/classes"
    for name in ("Red", " ", "a\x07"):
        assert problem(client.post(route, json={"name": name})) == (422, "invalid_name")

    result = ok(
        client.post(route, json={"name": " grey ", "cases": [grey, labelled, waiting, "x"]})
    )
    assert (result["recorded"], len(result["refused"])) == (1, 3)
    verdicts = [ok(client.get(f"/v1/cases/{case}"))["verdict"] for case in (grey, labelled)]
    assert [verdict["label"] for verdict in verdicts] == ["grey", "red"]
    assert ok(post(client, "claim"))["classes"] == [*CLASSES, "grey"]
    ok(answer(client, waiting, "grey"))
    assert "none of these”: 0." in client.get("/learning").text

    ok(client.delete(route, params={"label": "grey"}))
    assert "none of these”: 2." in client.get("/learning").text
    assert problem(answer(client, send(client), "grey")) == (422, "unknown_label")
