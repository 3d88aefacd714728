import base64
import csv
import io
import re

import pytest
from sqlalchemy import func, select

from demur.core.settings import Settings
from demur.monitor.ledger.counts import DAY
from demur.monitor.ledger.tables import ledger
from demur.review import retention
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, claim, ok, problem, review_of, send, stats
from tests.support.toy import SURE, UNSURE, toy_bundle

NOTE = "точно красный"


def predict(client, image=SURE, **query):
    return ok(client.post("/v1/predict", content=image, params=query))


def label(client, reviewer="lab", **body):
    return client.post("/v1/labels", json=body, params={"reviewer": reviewer})


def upload(client, content):
    return client.post("/v1/labels/file", files={"file": ("labels.csv", content)})


def late(client):
    return stats(client)["policies"][0]["late_labels"]


def test_an_accepted_image_is_labelled_by_id_or_reference_and_can_be_corrected(client):
    first, _ = predict(client), predict(client, reference="tube 2")
    predict(client)
    assert ok(label(client, id=first["id"], label="red")) == {"case": None, "changed": True}
    assert ok(label(client, id=first["id"], label="red"))["changed"] is False
    ok(label(client, reference="tube 2", outcome="none_of_these"))
    found = late(client)
    assert (found["error"]["count"], found["error"]["of"], found["unlabelled"]) == (1, 2, 1)
    ok(label(client, reference="tube 2", label="red"))
    (policy,) = stats(client)["policies"]
    assert (policy["late_labels"]["error"]["count"], policy["late_labels"]["fair"]) == (0, 0)
    assert policy["promises"][0]["basis"]["of"] == policy["audits"]["error"]["of"] == 0
    assert "Shown apart" in client.get("/monitor").text


def test_for_a_case_it_is_the_verdict_even_while_a_reviewer_holds_it(client):
    reply = predict(client, UNSURE, reference="tube")
    case = claim(client)
    assert ok(label(client, id=reply["id"], label="blue")) == {"case": case, "changed": True}
    assert problem(answer(client, case, "red", revision=0)) == (409, "stale_revision")
    ok(label(client, reference="tube", label="green", note="by culture"))
    assert ok(label(client, id=case, label="green"))["changed"] is False
    history = ok(client.get(f"/v1/cases/{case}"))["history"]
    assert [(entry["action"], entry["label"], entry["reviewer"]) for entry in history] == [
        ("verdict", "blue", "lab"),
        ("correction", "green", "lab"),
    ]
    ok(client.delete(f"/v1/cases/{case}"))
    assert label(client, reference="tube", label="red").status_code == 404
    assert label(client, id=reply["id"], label="red").status_code == 404


def test_a_label_that_could_land_on_the_wrong_image_is_refused(client):
    predict(client, reference="tile 1", group="a")
    case = send(client, reference="tile 1", group="b")
    assert problem(label(client, reference="tile 1", label="red")) == (409, "ambiguous_reference")
    assert ok(label(client, reference="tile 1", group="b", label="red"))["case"] == case
    one = {"reference": "tile 1", "group": "a"}
    assert problem(label(client, **one, model="other", label="red")) == (404, "unknown_image")
    assert problem(label(client, **one, label="pink")) == (422, "unknown_label")
    assert problem(label(client, label="red")) == (422, "invalid_request")
    assert late(client) is None


def test_a_table_is_recorded_row_by_row_and_can_be_sent_again(client):
    for name in ("=é", "b", "c", "d"):
        predict(client, reference=name)
    case = send(client, reference="e")
    rows = "Reference;Label\n'=é;red\nb;pink\nc;red\nc;blue\nd;\ne;(unusable)\nf;red\n;red\n"
    first = ok(upload(client, rows.encode("cp1252")))
    assert (first["recorded"], first["unchanged"], first["unlabelled"]) == (2, 0, 1)
    assert {each["where"] for each in first["refused"]} == {f"line {n}" for n in (3, 4, 5, 8, 9)}
    assert [(row["image"], row["fate"]) for row in first["rows"]] == [
        *(("=é", "recorded"), ("b", "refused"), ("c", "refused"), ("c", "refused")),
        *(("d", "unlabelled"), ("e", "recorded"), ("f", "refused"), ("", "refused")),
    ]
    assert ok(client.get(f"/v1/cases/{case}"))["verdict"]["outcome"] == "unusable"
    again = ok(upload(client, rows.encode("utf-16")))
    assert (again["recorded"], again["unchanged"], again["refused"]) == (0, 2, first["refused"])
    for content in (b"", SURE, b"name,class\na,red", b'id,label\n"a', b"[1]", b"{"):
        assert problem(upload(client, content)) == (422, "invalid_labels")
    assert problem(upload(client, b"id,label\n" + b"a,red\n" * 10_001))[0] == 413


def test_answers_are_forgotten_in_time_and_their_counts_stay(make_client, skip_ahead):
    client = make_client()
    reply = predict(client)
    ok(label(client, id=reply["id"], label="blue"))
    skip_ahead(3 * DAY)
    retention.forget_answers(review_of(client).database, Settings(label_days=4))
    assert ok(label(client, id=reply["id"], label="blue"))["changed"] is False
    retention.forget_answers(review_of(client).database, Settings(label_days=2))
    assert problem(label(client, id=reply["id"], label="red")) == (404, "unknown_image")
    assert late(client)["error"]["count"] == 1

    forgetful = make_client(label_days=0)
    assert label(forgetful, id=predict(forgetful)["id"], label="red").status_code == 404
    with review_of(forgetful).database.reading() as connection:
        assert connection.scalar(select(func.count()).select_from(ledger)) == 0


def test_a_page_s_labels_reach_only_its_model_and_every_row_is_accounted_for(store, make_client):
    toy_bundle(store / "other")
    client = make_client(default_model="colours")
    ours, theirs = (send(client, model=model, reference=model) for model in ("colours", "other"))
    ok(answer(client, ours, "green"))
    rows = f"id,reference,label\n,colours,blue\n,colours,blue\n,other,blue\n{theirs},,blue\n"
    page = client.post("/learning/labels?model=colours", files={"file": ("a.csv", rows)}).text
    assert "Line 2, colours: replaced. It was &#39;green&#39;." in page
    table = base64.b64decode(re.search('data:text/csv;base64,([^"]+)', page)[1]).decode()
    fates = [row["fate"] for row in csv.DictReader(io.StringIO(table))]
    assert fates == ["replaced", "repeated", "refused", "refused"]
    assert ok(client.get(f"/v1/cases/{theirs}"))["state"] == "open"


@pytest.mark.parametrize(
    "content",
    [
        b"Results of May\n\nreference,label\nt1,red\nt2,None of these\n",
        b"sep=;\r\nreference;Diagnosis\r\nt1;Red\r\nt2;(none of these)\r\n",
        b"id,reference,label\n1,t1,RED\n2,t2,none_of_these\n",
        f"reference\tlabel\tnote\nt1\tred\t{NOTE}\nt2\tNone of these\t\n".encode("cp1251"),
    ],
)
@on_sqlite
def test_a_file_is_read_as_any_other_table(client, content):
    cases = [send(client, reference=name) for name in ("t1", "t2")]
    assert ok(upload(client, content))["recorded"] == 2
    first, second = (ok(client.get(f"/v1/cases/{case}"))["verdict"] for case in cases)
    assert (first["label"], second["outcome"]) == ("red", "none_of_these")
    assert first.get("note") == (NOTE if b"note" in content else None)


@on_sqlite
def test_a_table_that_can_be_read_in_two_ways_is_refused(client):
    for content, cause in (
        (b"reference;value\nt1;1,250\nt2;7", "'1,250' on line 2 may be 1250 or 1.25"),
        (b"reference,label,actual\nt1,red,blue", "Several columns could be the label"),
    ):
        reply = upload(client, content)
        assert problem(reply) == (422, "invalid_labels")
        assert cause in reply.json()["detail"]
