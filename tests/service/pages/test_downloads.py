import csv
import io

from demur.http.pages import review
from tests.support.review import answer, ok, send
from tests.support.toy import SURE

FORMULA = '=HYPERLINK("x"),\né'


def rows(reply):
    assert reply.headers["content-disposition"].startswith("attachment")
    return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"), newline="")))


def test_verdicts_come_from_every_page_with_text_kept_as_text(client, monkeypatch):
    monkeypatch.setattr(review, "CASES_READ_AT_ONCE", 2)
    send(client, group="another")
    first, *others = (send(client, reference=FORMULA, group="+lot") for _ in range(5))
    ok(answer(client, first, "green", "@ann", note="-2+3"))
    found = rows(client.get("/review/verdicts.csv", params={"group": "+lot"}))
    assert [row["case"] for row in found] == [*reversed(others), first]
    cells = [found[-1][name] for name in ("reference", "group", "label", "reviewer", "note")]
    assert cells == [f"'{FORMULA}", "'+lot", "green", "'@ann", "'-2+3"]
    assert (found[0]["state"], found[0]["label"], found[0]["opinion_seen"]) == ("open", "", "")
    assert rows(client.get("/review/verdicts.csv?state=closed&reference=hyper")) == found[-1:]


def test_a_verdict_that_awaits_a_second_opinion_is_not_given_away(make_client):
    client = make_client(audit_rate=1)
    ok(answer(client, send(client, SURE), "green", "ann"))
    (row,) = rows(client.get("/review/verdicts.csv"))
    assert (row["state"], row["label"], row["reviewer"]) == ("open", "", "")


def test_a_groups_counts_add_up_to_its_images(client):
    send(client, SURE, group="=lot")
    for label in ("red", "blue", "unusable"):
        ok(answer(client, send(client, group="=lot"), label))
    send(client, group="=lot")
    found = rows(client.get("/review/counts.csv", params={"group": "=lot"}))
    assert [list(row.values()) for row in found] == [
        ["'=lot", "colours", "label", "red", "2", "1", "1"],
        ["'=lot", "colours", "label", "blue", "1", "0", "1"],
        ["'=lot", "colours", "unusable", "", "1", "", ""],
        ["'=lot", "colours", "open", "", "1", "", ""],
    ]
    assert client.get("/review/counts.csv?group=typo").status_code == 404
