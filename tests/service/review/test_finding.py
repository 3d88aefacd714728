"""Finding cases and groups by name, and cases that have no image."""

import re
from urllib.parse import quote

from sqlalchemy import update

from demur.review.tables import originals
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.review import answer, eventually, ok, problem, review_of, send
from tests.support.toy import SURE, UNSURE


def test_any_group_that_is_accepted_is_found(client):
    names = ["a", "a\n", "a\nb", "\r\n", "a\u2028b", "/a/", "a/../b", " a", "a?b#c"]
    for name in names:
        send(client, SURE, group=name)
    for name in names:
        found = ok(client.get(f"/v1/groups/{quote(name, safe='')}"))
        assert (found["name"], found["images"]) == (name, 1)


def test_the_page_finds_a_case_by_any_name_that_it_shows(client):
    def found(**query):
        return re.findall(r"review\?case=(\w+)", client.get("/review/cases", params=query).text)

    tile = send(client, reference="Tile_12", group="Slide-7")
    other = send(client, reference="tile-13", group="Slide-70")
    named = ok(client.post("/v1/predict", files={"file": ("Grey.png", UNSURE)}))["referral"]["case"]
    nameless = send(client)
    assert found(reference=" TILE_12 ") == found(reference="e_1") == [tile]
    assert found(reference="tile") == [other, tile]
    assert found(reference="grey.png") == [named]
    assert found(reference=f"Case {nameless[-8:]}") == found(reference=nameless) == [nameless]
    assert (found(group="Slide-7 "), found(group="e-70"), found(reference="%")) == (
        *([tile], [other], []),
    )
    assert "Several groups" in client.get("/review/cases?group=slide").text
    assert "No group has" in client.get("/review/cases?group=slyde").text
    assert ok(client.get("/v1/cases?reference=tile"))["items"] == []


def test_a_case_without_an_image_says_so_and_takes_a_verdict(client):
    bare, whole = send(client), send(client)
    with review_of(client).database.writing() as connection:
        connection.execute(update(originals).where(originals.c.case_id == bare).values(image=b""))
    listed = {case["id"]: case["has_image"] for case in ok(client.get("/v1/cases"))["items"]}
    assert listed == {bare: False, whole: True}
    for route in ("image", "preview"):
        assert problem(client.get(f"/v1/cases/{bare}/{route}")) == (404, "no_image")
    assert ok(answer(client, bare, "red"))["state"] == "closed"


@on_sqlite
def test_a_group_s_counts_do_not_give_an_open_audit_s_class_away(make_client, database_url, capsys):
    client = make_client(audit_rate=1)
    send(client, SURE, group="small")
    assert ok(client.get("/v1/groups/small"))["counts"] == {"red": 1}
    assert client.get("/review/counts.csv?group=small").text.splitlines()[1:] == [
        "small,colours,open,,1,,"
    ]
    assert ">red<" not in client.get("/review/cases?group=small").text
    assert demur("keys", "create", "ana", "--role", "review", "--database", database_url) is None
    client.headers["Authorization"] = f"Bearer {capsys.readouterr().out.strip()}"
    eventually(lambda: review_of(client).keyring.required)
    group = ok(client.get("/v1/groups/small"))
    assert (group["counts"], group["open"], group["open_audits"], group["images"]) == ({}, 1, 0, 1)
