"""Similar training images on the review page, and groups of unknown cases on the monitor."""

import re

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from demur.review import new_classes as unknown
from tests.support.familiar import familiar_bundle
from tests.support.review import answer, ok, problem, send
from tests.support.server import serving_forked
from tests.support.toy import SURE, picture, toy_bundle

MARKUP = '"><img src=x onerror="document.title=1">'
YELLOWS = [picture((200 + step, 200, 40)) for step in range(5)]
CYANS = [picture((40, 200, 200 + step)) for step in range(3)]
PURPLE = picture((200, 40, 200))
# Stranger than any training image, but nearer to the red ones.
ORANGE = picture((220, 130, 70))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    familiar_bundle(store / "colours", tmp_path_factory.mktemp("data"))
    toy_bundle(store / "plain")
    return store


@pytest.fixture
def api(make_client, models):
    return make_client(model_store=models, default_model="colours")


def none_of_these(client, images, **query):
    cases = [send(client, image, **query) for image in images]
    for case in cases:
        ok(answer(client, case, "none_of_these"))
    return set(cases)


def rows_shown(client, **query):
    """The cases under each heading."""
    parts = client.get("/monitor/unknown", params=query).text.split("<h3>")[1:]
    return {part.split("</h3>")[0]: set(re.findall(r"case=(\w+)", part)) for part in parts}


def test_similar_images_count_as_seeing_the_opinion(api):
    case = send(api, ORANGE)
    shown = api.post(f"/review/cases/{case}/similar", params={"reviewer": "a"}).text
    assert re.findall(r">(\w+)</span>", shown) == ["red"] * 6
    assert ok(answer(api, case, "red"))["verdict"]["opinion_seen"]
    assert problem(api.post("/review/cases/none/similar")) == (404, "unknown_case")


def test_a_model_that_kept_no_images_shows_none(api):
    reply = api.post(f"/review/cases/{send(api, model='plain')}/similar")
    assert (reply.status_code, reply.text.strip()) == (200, "")


def test_unknown_cases_fall_into_their_kinds(make_client, models, database_url):
    api = make_client(model_store=models, default_model="colours", database=database_url)
    cyans, purple, yellows = (none_of_these(api, images) for images in (CYANS, [PURPLE], YELLOWS))
    ok(answer(api, send(api, YELLOWS[0]), "red"))
    send(api, YELLOWS[1])
    assert list(rows_shown(api).items()) == [
        ("5 alike", yellows),
        ("3 alike", cyans),
        ("1 in no group", purple),
    ]
    ok(api.delete(f"/v1/cases/{yellows.pop()}"))
    assert rows_shown(api)["4 alike"] == yellows
    assert rows_shown(api, model="plain") == {}


def test_cases_are_listed_where_they_cannot_be_compared(api, monkeypatch):
    cases = none_of_these(api, YELLOWS, model="plain")
    assert rows_shown(api) == {"5 in no group": cases}
    monkeypatch.setattr(unknown, "MOST_CASES", 2)
    page = api.get("/monitor/unknown").text
    assert "not grouped" in page
    assert "Only the latest 2" in page


def test_a_disputed_audit_stays_hidden_from_its_second_reviewer(make_client, models):
    api = make_client(model_store=models, default_model="plain", audit_rate=1)
    (case,) = none_of_these(api, [SURE])
    assert rows_shown(api) == {}
    ok(answer(api, case, "none_of_these", reviewer="b"))
    assert rows_shown(api) == {"1 in no group": {case}}


def test_scattered_images_make_no_group():
    directions = np.random.default_rng(0).normal(size=(40, 500)).astype(np.float32)
    assert unknown.group_similar(directions / np.linalg.norm(directions, axis=1)[:, None]) == []


def test_both_pages_show_the_pictures(browser, models):
    with (
        serving_forked("--model-store", models, DEMUR_DEFAULT_MODEL="colours") as server,
        httpx.Client(base_url=server.url, timeout=30) as client,
        browser.new_context(base_url=server.url) as context,
    ):
        none_of_these(client, YELLOWS, reference=MARKUP)
        context.add_init_script("localStorage.reviewer = 'me'")
        page = context.new_page()
        page.goto(f"/review?case={send(client, ORANGE)}")
        expect(page.locator("#similar img")).to_have_count(0)
        page.click("#reveal")
        expect(page.locator("#similar span")).to_have_text(["red"] * 6, timeout=30_000)
        expect(page.locator("#similar img").first).to_have_js_property("naturalWidth", 8)
        page.goto("/monitor")
        expect(page.locator(".alike h3")).to_have_text("5 alike", timeout=30_000)
        expect(page.locator(".alike img").first).to_have_attribute("alt", MARKUP)
        page.get_by_role("link", name="Make a class of these").click()
        expect(page.locator("#new-class :checked")).to_have_count(5)
