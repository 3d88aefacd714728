import getpass
import re
from datetime import UTC, datetime

import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import text

from demur.access import accounts
from demur.core.errors import StorageError
from demur.core.settings import Settings
from demur.http.logged_requests import ACTIONS, UNLOGGED
from demur.monitor.ledger.counts import DAY
from demur.review import retention
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.outages import locked
from tests.support.review import answer, claim, eventually, ok, review_of, send
from tests.support.toy import SURE, toy_bundle, toy_policy

TERMINAL = f"{getpass.getuser()} (terminal)"


def logged(client, **query):
    found = ok(client.get("/v1/events", params={"limit": 500, **query}))["items"]
    return [event for event in found[::-1] if event["action"] not in ("guard", "events.searched")]


def test_the_database_refuses_to_change_the_log(client):
    ok(client.post("/v1/models/colours/hold"))
    before, database = logged(client), review_of(client).database
    statements = ["DELETE FROM events", "UPDATE events SET actor = 'x'", "UPDATE events SET at = 0"]
    for statement in statements if database.file else [*statements, "TRUNCATE events"]:
        with pytest.raises(StorageError) as refusal, database.writing() as connection:
            connection.execute(text(statement))
        assert "can only be added to" in str(refusal.value.__cause__)
    if database.file:
        columns = "id, at, 'x', action, model, details, unannounced, subject"
        with database.writing() as connection:
            connection.execute(text(f"REPLACE INTO events SELECT {columns} FROM events"))
    assert logged(client) == before
    assert "promise.held" in [event["action"] for event in before]


@on_sqlite
def test_every_route_is_logged_unless_it_is_exempt_and_never_with_a_name(client):
    client.app.get("/added-later/{name}")(lambda name: "a patient's image")
    case, seen = send(client, group="Secret", reference="Secret"), []
    add = review_of(client).log.add
    review_of(client).log.add = lambda event, _: seen.append(event) or add(event, None)
    routes = {
        f"{method} {route.original_route.path}": (method, route)
        for route in iter_route_contexts(client.app.routes)
        for method in route.methods or ()
    }
    assert {*ACTIONS, *UNLOGGED} <= routes.keys()
    for key, (method, route) in routes.items():
        if method != "GET" or route.path.startswith(
            ("/livez", "/readyz", "/v2/health", "/sign-in")
        ):
            continue
        name = "colours" if "/models/" in route.path else "Secret"
        path = route.path_format.format(id=case, name=name, version="1")
        for query in ("", "?group=Secret", "?reference=Secret"):
            seen.clear()
            succeeded = client.get(path + query, follow_redirects=False).status_code < 400
            expected = [key] if succeeded and key not in UNLOGGED else []
            assert [event.details["route"] for event in seen] == expected
    assert logged(client, action="request")[0]["details"] == {"route": "GET /added-later/{name}"}
    assert "Secret" not in client.get("/v1/events?format=csv").text


def test_looking_again_is_logged_once_and_exporting_every_time(client, skip_ahead):
    case = send(client)
    for _ in range(2):
        claim(client, "ana", case=case)
        for path in ("", "/preview", "/image"):
            client.get(f"/v1/cases/{case}{path}?reviewer=ana").raise_for_status()
    ok(client.get("/v1/models/colours/label-studio/tasks.json"))
    assert logged(client, action="cases.exported")[0]["details"]["cases"] == [case]
    ok(answer(client, case, "red", "ana"))
    skip_ahead(3_700)
    ok(client.get(f"/v1/cases/{case}?reviewer=ana"))
    ok(client.delete(f"/v1/cases/{case}?reviewer=ana"))
    assert [event["action"] for event in logged(client, subject=case, actor="ana")] == [
        *("case.opened", "image.opened", "image.exported", "image.exported"),
        *("verdict.given", "case.opened", "answers.erased"),
    ]


@on_sqlite
def test_what_is_opened_while_nothing_can_be_written_is_logged_afterwards(
    make_client, database_url
):
    client = make_client(database_seconds=0.5)
    case = send(client)
    with locked(database_url):
        client.get(f"/v1/cases/{case}/image").raise_for_status()
    assert eventually(lambda: logged(client, subject=case))[0]["action"] == "image.exported"


@on_sqlite
def test_commands_reloads_and_retention_are_logged(
    make_client, store, tmp_path, database_url, skip_ahead, monkeypatch
):
    client, models = make_client(keys="off"), ("--model-store", store)
    monkeypatch.setenv("DEMUR_DATABASE", database_url)
    case = send(client)
    send(client, SURE)
    ok(answer(client, case, "red"))
    first = logged(client, action="model.served")
    newer = toy_bundle(tmp_path / "new" / "colours", policies={"risk-2": toy_policy(threshold=0.1)})
    for command in (
        ("keys", "create", "ana", "--role", "review"),
        ("keys", "revoke", "ana"),
        ("cases", "export", "--out", tmp_path / "export"),
        ("backup", tmp_path / "backup", *models),
        ("models", "add", "colours", newer.folder, *models),
        ("models", "promote", "colours", "--force", *models),
        ("models", "hold", "colours", *models),
    ):
        assert demur(*command) is None
    client.app.state.service.models.refresh()
    done = logged(client, actor=TERMINAL)
    assert [event["details"].get("change", event["action"]) for event in done] == [
        *("key.created", "key.revoked", "cases.exported", "backup.begun"),
        *("keep", "add", "promote", "promise.held"),
    ]
    assert done[2]["details"] == {"cases": [case]}
    # A second replica sees the same, and has nothing to add.
    other = make_client(keys="off")
    assert logged(other, actor=TERMINAL) == done
    served = logged(other, action="model.served")
    assert (served[:1], len(served)) == (first, 2)
    assert served[1]["details"]["policies"]["risk-2"]["version"] == newer.policy_versions["risk-2"]

    skip_ahead(31 * DAY)
    retention.sweep(review_of(client).database, 1)
    retention.forget_answers(review_of(client).database, Settings())
    assert logged(client, action="cases.expired")[0]["details"]["cases"] == [case]
    assert logged(client, action="answers.expired")[0]["details"]["after_days"] == 30


def test_the_report_of_a_period(make_client):
    client, today = make_client(audit_rate=1), datetime.now(UTC).date()
    cases = [send(client, SURE, group="Secret", reference=f"Secret {n}") for n in range(4)]
    for case, label in zip(cases, ("red", "red", "blue"), strict=False):
        ok(answer(client, case, label, "<b>ana"))
    send(client)
    ok(client.delete("/v1/answers?reference=Secret 3"))
    ok(client.post("/v1/models/colours/hold", json={"note": "A new lamp."}))

    def report(first, last):
        reply = client.get("/v1/audit-report", params={"first": first, "last": last})
        assert "attachment" in reply.headers["content-disposition"]
        assert not re.search("Secret|<b>|src=|href=", reply.text)
        return " ".join(re.sub("<[^>]*>", " ", reply.text).split())

    words = report(today, "9999-12-31")
    totals = "Answers 5 Given alone 4 Referred to people 1 Random audits found wrong 1 of 3"
    for expected in (totals, "Answers erased 1", "A new lamp.", "ana verdict.given 3", "1 erased"):
        assert expected in words
    assert ok(client.get(f"/v1/answers/{cases[2]}"))["id"] in words
    later, earlier = report("2999-01-01", "2999-01-01"), report("0001-01-01", "2020-01-01")
    assert ("Answers 0" in later, "A new lamp." in later, "risk-2" in later) == (True, True, True)
    assert ("Answers 0" in earlier, "A new lamp." in earlier) == (True, False)
    assert 'action="/v1/audit-report"' in client.get("/monitor").text


def test_an_account_is_logged_whenever_it_gets_other_rights(make_client):
    client, person = make_client(keys="off"), {"iss": "https://id.example", "sub": "7"}
    settings = Settings()
    for role in ("review", "review", "admin"):
        account = accounts.read_account(
            person | {settings.oidc_roles_claim: f"demur-{role}"}, settings
        )
        with review_of(client).database.writing() as connection:
            accounts.store(connection, account)
    actions = [event["action"] for event in logged(client, actor=person["iss"])]
    assert actions == ["key.created", "key.changed"]
    assert "with the role admin" in client.get("/v1/audit-report").text
