"""With DEMUR_READERS=2, each case gets two blind verdicts, and a disagreement a third."""

import numpy as np
import pytest

from demur.access import keys
from demur.images import IGNORED, encode_mask
from tests.support.review import (
    WEBHOOK_SECRET,
    answer,
    claim,
    eventually,
    ok,
    post,
    problem,
    receiving,
    review_of,
    send,
    send_many,
    stats,
)
from tests.support.tasks import (
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square_mask,
)
from tests.support.toy import SURE, UNSURE


def seen_by(client, reviewer, case):
    return ok(post(client, "claim", reviewer, case=case, look=True))["case"]


def left_for(client, reviewer):
    return ok(post(client, "claim", reviewer, look=True))["left"]


def stored(client, case):
    found = ok(client.get(f"/v1/cases/{case}"))
    return found["state"], found["verdict"] and found["verdict"]["label"]


def test_a_disagreement_goes_to_a_third_reader_and_nobody_sees_another_verdict(
    make_client, database_url
):
    client = make_client(readers=2, database=database_url)
    case = send(client)
    ok(answer(client, case, "red", "a", note="first"))
    assert stored(client, case) == ("disputed", None)
    assert (claim(client, "a"), left_for(client, "a"), left_for(client, "b")) == (None, 0, 1)
    assert claim(client, "b") == case
    assert [seen_by(client, "b", case)[key] for key in ("state", "verdict", "history")] == [
        "open",
        None,
        [],
    ]

    ok(answer(client, case, "blue", "b"))
    assert stored(client, case) == ("disputed", None)
    assert [left_for(client, reviewer) for reviewer in "abc"] == [0, 0, 1]
    assert [claim(client, reviewer) for reviewer in "abc"] == [None, None, case]
    for reviewer, labels in {"a": ["red"], "b": ["blue"], "c": []}.items():
        assert [entry["label"] for entry in seen_by(client, reviewer, case)["history"]] == labels

    ok(answer(client, case, "red", "c"))
    assert stored(client, case) == ("closed", "red")
    assert [left_for(client, reviewer) for reviewer in "abcd"] == [0, 0, 0, 0]
    for reviewer in "ab":
        assert problem(answer(client, case, "green", reviewer)) == (409, "second_opinion_given")


def test_one_person_cannot_be_both_readers(make_client):
    client = make_client(readers=2)
    case = send(client)
    for label in ("red", "red", "blue", "red"):
        ok(answer(client, case, label, "a"))
        assert stored(client, case) == ("disputed", None)
    ok(answer(client, case, "red", "b"))
    assert stored(client, case) == ("closed", "red")


def test_the_caller_hears_only_of_a_settled_verdict(make_client):
    with receiving() as receiver:
        client = make_client(readers=2, webhook_url=receiver.url, webhook_secret=WEBHOOK_SECRET)
        case = send(client)
        ok(answer(client, case, "red", "a"))
        ok(answer(client, case, "red", "b"))
        ok(post(client, f"{case}/undo", "b"))
        eventually(lambda: len(receiver.messages) >= 2)
    heard = sorted((each["data"]["revision"], each["type"]) for each in receiver.messages)
    assert heard == [(2, "case.decided"), (3, "case.reopened")]


def test_an_audit_gets_two_readers_even_if_the_first_agrees(make_client):
    client = make_client(readers=2, audit_rate=1)
    case = send(client, SURE)
    ok(answer(client, case, "red", "a"))
    assert claim(client, "b") == case
    ok(answer(client, case, "blue", "b"))
    ok(answer(client, case, "blue", "c"))
    (policy,) = stats(client)["policies"]
    assert (policy["audits"]["error"]["count"], policy["audits"]["error"]["of"]) == (1, 1)
    assert policy["readers"]["accepted"]["count"] == 1


def test_the_setting_reaches_the_cases_that_were_waiting(make_client):
    before = make_client()
    answered, waiting = send_many(before, [UNSURE, UNSURE])
    ok(answer(before, answered, "red"))
    client = make_client(readers=2)
    ok(answer(client, waiting, "red"))
    ok(answer(client, answered, "blue"))
    assert [stored(client, case)[0] for case in (answered, waiting)] == ["closed", "disputed"]


def test_a_later_truth_needs_no_second_reader(make_client):
    client = make_client(readers=2)
    case = send(client, reference="tile-1")
    ok(client.post("/v1/labels", json={"reference": "tile-1", "label": "blue"}))
    assert stored(client, case) == ("closed", "blue")


def test_a_reader_cannot_close_a_case_alone_by_calling_the_verdict_a_label(make_client):
    client = make_client(readers=2)
    case = send(client, reference="tile-1")
    with review_of(client).database.writing() as connection:
        reader, admin = (keys.create(connection, role, role) for role in ("review", "admin"))
    review_of(client).keyring.refresh()
    client.headers["Authorization"] = f"Bearer {reader}"
    ok(client.post("/v1/labels", json={"reference": "tile-1", "label": "blue"}))
    client.headers["Authorization"] = f"Bearer {admin}"
    assert stored(client, case) == ("disputed", None)


def shifted_mask(rows, ignored_corner=False):
    mask = np.roll(square_mask(), rows, axis=0)
    if ignored_corner:
        mask[-1, -1] = IGNORED
    return {"mask": encode_mask(mask)}


@pytest.mark.parametrize(
    ("model", "image", "first", "near", "far"),
    [
        ("redness", UNSURE_NUMBER, {"value": 5}, {"value": 5.2}, {"value": 9}),
        ("cells", UNSURE_MASK, shifted_mask(0), shifted_mask(2, True), shifted_mask(3)),
    ],
    ids=["values", "masks"],
)
def test_readers_agree_within_the_limit_of_a_wrong_answer(
    make_client, store, model, image, first, near, far
):
    {"redness": number_bundle, "cells": mask_bundle}[model](store / model)
    client = make_client(readers=2)
    states = []
    for second in (near, far):
        case = send(client, image, model=model)
        ok(post(client, f"{case}/verdict", "a", **first))
        states.append(ok(post(client, f"{case}/verdict", "b", **second))["state"])
    assert states == ["closed", "disputed"]


def test_the_monitor_warns_when_readers_disagree_more_than_the_promise_allows(make_client):
    client = make_client(readers=2)
    cases = send_many(client, [UNSURE] * 12)
    for case in cases:
        ok(answer(client, case, "red", "a"))
    for case in cases[:6]:
        ok(answer(client, case, "red", "b"))
    assert "more often than the promise allows" not in client.get("/monitor").text
    for case in cases[6:]:
        ok(answer(client, case, "blue", "b"))
    ok(post(client, f"{cases[-1]}/undo", "b"))

    readers = stats(client)["policies"][0]["readers"]
    assert (readers["referred"]["count"], readers["referred"]["of"]) == (5, 11)
    assert readers["too_often"]
    assert "more often than the promise allows" in client.get("/monitor").text


def test_a_second_reader_cannot_tell_whether_they_agreed(make_client):
    client = make_client(readers=2)
    views = []
    for case, first in zip(send_many(client, [UNSURE] * 2), ("red", "blue"), strict=True):
        ok(answer(client, case, first, "a"))
        ok(answer(client, case, "red", "b"))
        seen = seen_by(client, "b", case)
        views.append(
            (seen["state"], seen["revision"], [each["reviewer"] for each in seen["history"]])
        )
    assert views == [("closed", 2, ["b"])] * 2


def test_a_second_reader_gets_the_case_in_label_studio_with_no_prediction(make_client):
    client = make_client(readers=2)
    case = send(client)
    ok(answer(client, case, "red", "a"))
    first, second = (
        ok(client.get("/v1/models/colours/label-studio/tasks.json", params={"reviewer": name}))
        for name in "ab"
    )
    assert first == []
    assert [(task["data"]["case"], task["predictions"]) for task in second] == [(case, [])]


def test_a_file_of_verdicts_tells_a_reader_nothing_of_the_other(make_client):
    client = make_client(readers=2)
    case = send(client)

    def fate(reviewer, label):
        table = f"id,label,opinion_shown\n{case},{label},false\n"
        (row,) = ok(client.post(f"/v1/labels/file?reviewer={reviewer}", content=table))["rows"]
        return row["fate"], row["detail"]

    assert [fate("a", "red"), fate("b", "blue")] == [("recorded", "")] * 2
    assert [fate("a", "red"), fate("b", "blue")] == [("unchanged", "")] * 2
    assert stored(client, case) == ("disputed", None)


def test_the_learning_page_shows_no_verdict_that_awaits_another_reader(make_client):
    client = make_client(readers=2)
    case, shown = send(client), []
    for reviewer in "ab":
        ok(answer(client, case, "none_of_these", reviewer))
        shown.append(case in client.get("/learning").text)
    assert shown == [False, True]
