"""Two real servers on one PostgreSQL, under a path prefix, with a webhook and a proxy."""

import base64
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest

from demur.access import keys
from demur.core.settings import Settings
from demur.storage.database import Database
from tests.support.data import demur
from tests.support.proxy import nginx
from tests.support.review import (
    WEBHOOK_SECRET,
    answer,
    claim,
    eventually,
    ok,
    post,
    problem,
    receiving,
    send,
    send_many,
)
from tests.support.server import metric, serving_forked
from tests.support.toy import SURE, UNSURE, toy_bundle

PREFIX = "/lab/demur"


@pytest.fixture(scope="module")
def site(postgres_cluster, tmp_path_factory):
    store, url = tmp_path_factory.mktemp("store"), postgres_cluster.new_database()
    for name in ("colours", "drifting", "held"):
        toy_bundle(store / name)
    with ExitStack() as stack:
        receiver = stack.enter_context(receiving())
        database = stack.enter_context(closing(Database(Settings(database=url))))
        database.prepare()

        def make_key(name, role):
            with database.writing() as connection:
                return keys.create(connection, name, role)

        def clients(name, role):
            """One for each replica, with one new key."""
            headers = {"Authorization": f"Bearer {make_key(name, role)}"}
            made = (httpx.Client(base_url=s.url, headers=headers, timeout=60) for s in servers)
            return list(map(stack.enter_context, made))

        settings = {
            "DEMUR_DEFAULT_MODEL": "colours",
            "DEMUR_ROOT_PATH": PREFIX,
            "DEMUR_WEBHOOK_URL": receiver.url,
            "DEMUR_WEBHOOK_SECRET": WEBHOOK_SECRET,
        }
        make_key("first", "admin")
        options = ("--model-store", store, "--database", url)
        servers = [stack.enter_context(serving_forked(*options, **settings)) for _ in range(2)]
        yield SimpleNamespace(
            url=url,
            servers=servers,
            receiver=receiver,
            make_key=make_key,
            clients=clients,
            admins=clients("boss", "admin"),
        )


def test_a_revoked_key_stops_on_both_and_its_cases_come_back(site):
    ana, ben = site.clients("ana", "review"), site.clients("ben", "review")
    case = send(site.admins[0])
    assert claim(ana[0], case=case) == claim(ana[1], case=case) == case
    assert problem(answer(ben[1], case, "red")) == (409, "case_held")
    assert demur("keys", "revoke", "ana", "--database", site.url) is None
    eventually(lambda: [client.get("/v1/cases").status_code for client in ana] == [401, 401])
    assert claim(ben[1], case=case) == case


def test_reviewers_on_both_never_get_the_same_case(site):
    cases = send_many(site.admins[1], [UNSURE] * 24, group="shared")
    reviewers = [site.clients(f"reviewer {n}", "review")[n % 2] for n in range(4)]

    def work(client):
        taken = []
        while case := claim(client, group="shared"):
            ok(answer(client, case, "red"))
            taken.append(case)
        return taken

    with ThreadPoolExecutor(4) as pool:
        taken = [case for own in pool.map(work, reviewers) for case in own]
    assert sorted(taken) == cases


def test_drift_is_judged_on_the_traffic_of_both(site):
    def level(client):
        return metric(client.get("/metrics"), "drift_level", model="drifting")

    def alarms():
        return [
            message
            for message in site.receiver.messages
            if message["type"] == "drift.raised" and message["data"]["model"]["name"] == "drifting"
        ]

    one, other = site.admins
    send_many(one, [UNSURE] * 3, model="drifting")
    alone = eventually(lambda: level(other))
    send_many(other, [UNSURE] * 3, model="drifting")
    # A detector for each replica would reach the same level twice.
    eventually(lambda: level(one) > alone)
    for client in site.admins:
        send_many(client, [UNSURE] * 60, model="drifting")
    eventually(alarms)
    for client in site.admins:
        assert metric(client.get("/metrics"), "drift_alarm", model="drifting") == 1
    signals = [message["data"]["alarm"]["signal"] for message in alarms()]
    assert len(signals) == len(set(signals))


def test_a_verdict_is_sent_once_and_signed_as_the_specification_says(site):
    case = send(site.admins[0], reference="Größe")
    decided = ok(answer(site.admins[1], case, "blue"))
    eventually(lambda: ok(site.admins[0].get("/v1/stats"))["webhook"]["waiting"] == 0)
    # The receiver has checked it with the library that also signed it. This check uses none.
    ((headers, body),) = [each for each in site.receiver.requests if case.encode() in each[1]]
    secret = base64.b64decode(WEBHOOK_SECRET.removeprefix("whsec_"))
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    expected = base64.b64encode(hmac.digest(secret, signed, "sha256")).decode()
    assert headers["webhook-signature"] == f"v1,{expected}"
    assert json.loads(body)["data"] == decided


@pytest.mark.parametrize("strips", [False, True], ids=["prefix kept", "prefix stripped"])
def test_a_reviewer_signs_in_and_out_behind_a_proxy(site, browser, strips):
    group = f"behind a proxy {strips}"
    key, case = site.make_key(group, "review"), send(site.admins[1], group=group)
    with nginx(site.servers[0].url, PREFIX, strips=strips) as url, browser.new_context() as context:
        page, failed = context.new_page(), []
        page.on("response", lambda reply: reply.status < 400 or failed.append(reply.url))
        page.goto(f"{url}/review?case={case}")
        assert page.url.startswith(f"{url}/sign-in?")
        page.fill("[name=key]", key)
        with page.expect_response(f"{url}/v1/cases/{case}/preview*"):
            page.press("[name=key]", "Enter")
        (cookie,) = context.cookies()
        assert (cookie["path"], cookie["httpOnly"]) == (PREFIX, True)
        assert problem(post(site.admins[1], "claim", case=case)) == (409, "case_held")

        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{url}/sign-in?left=true")
        assert (context.cookies(), failed) == ([], [])
    assert claim(site.admins[1], case=case) == case
    stale = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert httpx.get(f"{site.servers[1].url}/v1/cases", headers=stale).status_code == 401


def test_a_hold_on_one_reaches_the_other_within_two_seconds_and_is_announced_once(site):
    def reasons(client):
        reply = client.post("/v1/predict", content=SURE, params={"model": "held"})
        return ok(reply)["referral"]["reasons"]

    def announced():
        return [each["type"] for each in site.receiver.messages if each["type"][:8] == "promise."]

    first, second = site.admins
    ok(first.post("/v1/models/held/hold"))
    assert reasons(first) == ["held"]
    time.sleep(2)
    assert reasons(second) == ["held"]
    assert all("Model held is held" in server.log.read_text() for server in site.servers)
    ok(second.delete("/v1/models/held/hold"))
    eventually(lambda: reasons(first) == [])
    eventually(lambda: len(announced()) == 2)
    assert sorted(announced()) == ["promise.held", "promise.resumed"]


def test_an_answer_of_one_can_be_labelled_on_the_other_at_once(site):
    for sender, labeller in (site.admins, site.admins[::-1]):
        reply = ok(sender.post("/v1/predict", content=SURE))
        assert ok(labeller.post("/v1/labels", json={"id": reply["id"], "label": "red"}))["changed"]
