import base64
import csv
import hashlib
import io
import json

import httpx
import pytest
from sqlalchemy import event

import demur
from demur.core.errors import NotFoundError, OptionError
from demur.http.routes import record
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, ok, problem, review_of, send
from tests.support.server import serving_forked
from tests.support.tasks import findings_bundle, mask_bundle, number_bundle
from tests.support.toy import SURE, UNSURE


def predict(client, image=SURE, **query):
    return ok(client.post("/v1/predict", content=image, params=query))


def ids(client, **query):
    return [item["id"] for item in ok(client.get("/v1/answers", params=query))["items"]]


def test_every_answer_is_read_back_as_it_was_given(client):
    replies = [predict(client, image, reference="r", group="g") for image in (SURE, UNSURE)]
    ok(client.post("/v1/models/colours/hold"))
    replies.append(predict(client))
    ok(answer(client, replies[1]["referral"]["case"], "blue"))
    ok(client.post("/v1/labels", json={"id": replies[0]["id"], "label": "red"}))
    found = [ok(client.get(f"/v1/answers/{reply['id']}")) for reply in replies]
    for kept, reply, image in zip(found, replies, (SURE, UNSURE, SURE), strict=True):
        same = ("refer", "reasons", "policy", "policy_version", "threshold", "guard", "case")
        assert {key: kept[key] for key in same} == {key: reply["referral"][key] for key in same}
        assert (kept["model"], kept["score"]) == (reply["model"], reply["referral"]["value"])
        assert kept["answer"] == {"label": reply["prediction"]["label"]}
        assert kept["image_sha256"] == [hashlib.sha256(image).hexdigest()]
    assert [kept["verdict"] for kept in found] == [
        {"outcome": "label", "truth": {"label": "red"}, "result": "right"},
        {"outcome": "label", "truth": {"label": "blue"}, "result": "wrong"},
        None,
    ]
    assert ok(client.get("/v1/answers"))["items"] == found[::-1]
    assert ok(client.get(f"/v1/answers/{found[1]['case']}")) == found[1]
    for missing in ("0" * 32, "%00"):
        assert problem(client.get(f"/v1/answers/{missing}")) == (404, "unknown_answer")


@on_sqlite
@pytest.mark.parametrize("audit_rate", [0, 1])
def test_masks_numbers_findings_and_studies_are_on_the_record(make_client, store, audit_rate):
    for make in (mask_bundle, number_bundle, findings_bundle):
        make(store / make.__name__)
    client = make_client(audit_rate=audit_rate)
    mask = predict(client, model="mask_bundle", include="mask")["mask"]
    value = predict(client, model="number_bundle")["prediction"]["value"]
    labels = predict(client, model="findings_bundle")["labels"]
    files = [("file", ("a.png", image)) for image in (SURE, UNSURE)]
    ok(client.post("/v1/predict/study?model=colours", files=files))
    study, *others = ok(client.get("/v1/answers"))["items"]
    assert study["image_sha256"] == [hashlib.sha256(each).hexdigest() for each in (SURE, UNSURE)]
    shown = {"mask_sha256": hashlib.sha256(base64.b64decode(mask)).hexdigest()}
    assert [each["answer"] for each in others] == [{"labels": labels}, {"value": value}, shown]
    assert ok(client.get(f"/v1/answers/{others[2]['id']}"))["answer"] == shown | {"mask": mask}
    assert repr(value) in client.get("/v1/answers?format=csv").text


def test_filters_pages_and_exports_agree(make_client, monkeypatch):
    client, auditing = make_client(), make_client(audit_rate=1)
    monkeypatch.setattr(record, "EXPORTED_AT_ONCE", 2)
    accepted = predict(client, reference="=1+1", group="a", tag="site:north")["id"]
    referred = predict(client, UNSURE, group="a")["id"]
    audit = predict(auditing, tag="site:north")["id"]
    files = [("file", ("a.png", SURE))] * 4
    batch = ok(client.post("/v1/predict/batch", files=files, params={"group": "b"}))["results"]
    everything = ids(client)
    assert everything[4:] == [audit, referred, accepted]
    assert set(everything[:4]) == {item["result"]["id"] for item in batch}
    moment = ok(client.get(f"/v1/answers/{audit}"))["created_at"]
    for query, expected in (
        ({"group": "a"}, [referred, accepted]),
        ({"group": "a", "tag": "site:north", "model": "colours"}, [accepted]),
        ({"reference": "=1+1", "group": "b"}, []),
        ({"tag": "site:north"}, [audit, accepted]),
        ({"model": "colours"}, everything),
        ({"model": "other"}, []),
        ({"state": "open"}, [audit, referred]),
        ({"audit": True}, [audit]),
        ({"changed_within": 60}, []),
        ({"state": "open", "audit": False}, [referred]),
        ({"since": "2999-01-01"}, []),
        ({"until": moment, "state": "open", "audit": False}, [referred]),
    ):
        assert ids(client, **query) == expected, query

    lines = client.get("/v1/answers?format=jsonl").text.splitlines()
    assert list(map(json.loads, lines)) == ok(client.get("/v1/answers"))["items"]
    text = client.get("/v1/answers?format=csv").content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["id"] for row in rows] == everything
    assert (rows[-1]["reference"], rows[-1]["answer"]) == ("'=1+1", "red")
    assert problem(client.get("/v1/answers?cursor=x")) == (422, "invalid_cursor")


@on_sqlite
def test_no_search_reads_the_whole_ledger(client):
    send(client, tag="site:north")
    engine, asked = review_of(client).database.engine, []

    def note(_connection, _cursor, statement, values, *_):
        if statement.startswith("SELECT ledger.at, ledger.id"):
            asked.append((statement, values))

    event.listen(engine, "before_cursor_execute", note)
    for query, index in (
        ("", "ledger_in_order"),
        ("tag=site:north", "ledger_by_stream"),
        ("model=colours&audit=false", "ledger_by_stream"),
        ("state=open&model=colours", "ledger_by_state"),
        ("audit=true&tag=site:north", "ledger_audits"),
        ("group=g&state=open&audit=true&model=colours", "ledger_by_group"),
        ("reference=r&group=g", "ledger_by_reference"),
    ):
        ok(client.get(f"/v1/answers?{query}&since=2020-01-01&cursor=9999999999.5_{'0' * 32}"))
        statement, values = asked.pop()
        with engine.connect() as connection:
            plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values).all()
        assert f"SEARCH ledger USING INDEX {index} " in str(plan), query


@on_sqlite
def test_the_client_and_a_kill_right_after_a_reply(store, database_url, make_client):
    with serving_forked(
        "--model-store", store, "--database", database_url, DEMUR_AUDIT_RATE="0"
    ) as server:
        with demur.Client(server.url) as caller:
            for name in ("..", "ward 3/../Åsa 李?#%2F\n"):
                reply = caller.predict(SURE, group=name, reference="r")
                assert list(caller.answers(group=name)) == [caller.answer(reply.id)]
                assert caller.erase(group=name).answers == 1
                with pytest.raises(NotFoundError):
                    caller.answer(reply.id)
            with pytest.raises(OptionError):
                caller.erase(group="g", reference="")
        with httpx.Client() as plain:
            given = [ok(plain.post(f"{server.url}/v1/predict", content=SURE))["id"] for _ in "abc"]
            server.process.kill()
        server.process.join()
        log = server.log.read_text()
    assert "/v1/groups/" in log
    assert "ward" not in log
    assert ids(make_client()) == given[::-1]
