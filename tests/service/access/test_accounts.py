"""Sign-in by OpenID Connect, against a real provider."""

import re
import socket
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect
from sqlalchemy import text

from demur.access import accounts, keys
from demur.core.errors import ForbiddenError, OptionError
from demur.core.settings import Settings
from demur.storage.database import Database
from tests.support.both_databases import on_sqlite
from tests.support.pages import watched_page
from tests.support.provider import PASSWORD, providing
from tests.support.proxy import nginx
from tests.support.review import answer, eventually, ok, problem, review_of, send
from tests.support.server import serving_forked
from tests.support.toy import SURE

BROWSER = {"accept": "text/html", "sec-fetch-site": "same-origin"}
SOMEONE = {"iss": "https://id.example", "sub": "1"}


@pytest.fixture(scope="module")
def provider():
    with providing() as provider:
        provider.allow("http://127.0.0.1")
        yield provider


@pytest.fixture
def start(make_client, provider):
    def start(**changes):
        client = make_client(**provider.settings | changes)
        client.headers.update(BROWSER)
        client.follow_redirects = False
        return client

    return start


@pytest.fixture
def dead_address():
    """The port is the test's own, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def begin(client, next="/"):
    return client.get("/sign-in/account", params={"next": next}).headers["location"]


def sign_in(client, provider, login, next="/"):
    return client.get(provider.approve(begin(client, next), login))


def status(client):
    return client.get("/v1/cases").status_code


def test_an_account_gets_its_role_and_site_on_any_replica_until_they_end(
    start, provider, skip_ahead
):
    provider.set_user("ana", ["other", "demur-review"], ["north"], name="Ana")
    client, replica = start(), start()
    assert problem(client.get("/v1/cases")) == (401, "key_required")
    review = review_of(client)
    assert review.keyring.stored == []
    with review.database.writing() as connection:
        replica.headers["authorization"] = f"Bearer {keys.create(connection, 'line', 'predict')}"
    own, _ = (send(replica, tag=f"site:{site}") for site in ("north", "south"))
    del replica.headers["authorization"]

    back = provider.approve(begin(client, "/review?group=a%20b"), "ana")
    replica.cookies = client.cookies
    assert replica.get(back).headers["location"] == "/review?group=a%20b"
    client.cookies = replica.cookies
    assert replica.get(back).headers["location"] == "/"
    assert [case["id"] for case in ok(client.get("/v1/cases"))["items"]] == [own]
    name = ok(client.post(f"/v1/cases/{own}/verdict", json={"label": "red"}))["verdict"]["reviewer"]
    assert re.fullmatch(r"Ana \(account [0-9a-f]{8}\)", name)
    assert problem(client.post("/v1/predict", content=SURE)) == (403, "forbidden")
    assert problem(answer(client, own, "blue", "an earlier person")) == (403, "another_person")

    provider.set_user("ana", ["demur-admin"], ["*"], name="Ana Maria")
    assert sign_in(client, provider, "ana", "//other.example").headers["location"] == "/"
    assert len(ok(client.get("/v1/cases"))["items"]) == 2
    assert name in client.get("/monitor").text
    assert status(replica) == 401
    replica.cookies = client.cookies
    with review.database.writing() as connection:
        keys.revoke(connection, name)
    assert status(client) == 401
    sign_in(client, provider, "ana")
    assert (status(client), status(replica)) == (200, 401)

    replica.cookies = client.cookies
    assert "prompt" not in begin(client)
    client.post("/sign-out", follow_redirects=True)
    assert status(replica) == 401
    assert "prompt=login" in begin(client)
    sign_in(client, provider, "ana")
    assert "prompt" not in begin(client)
    with review.database.reading() as connection:
        logged = connection.execute(text("SELECT actor, action FROM events ORDER BY at")).all()
    assert [(actor, action) for actor, action in logged if action.startswith("session.")] == [
        (name, f"session.{what}") for what in ("started", "started", "started", "ended", "started")
    ]
    skip_ahead(keys.SESSION_SECONDS + 1)
    assert status(client) == 401


@on_sqlite
def test_an_account_without_a_role_or_a_site_gets_nothing_and_is_told_why(start, provider):
    provider.set_user("ben", ["demur-review"], ["north"])
    client, elsewhere = start(), start()
    sign_in(elsewhere, provider, "ben")
    assert status(elsewhere) == 200
    for roles, site, why in (
        (["admin"], ["north"], "has no role here"),
        (["demur-admin"], [], "which images are yours"),
        (["demur-admin"], ["north", "south"], "two values"),
    ):
        provider.set_user("ben", roles, site)
        reply = sign_in(client, provider, "ben")
        assert (reply.status_code, why in reply.text) == (403, True)
        assert (status(client), status(elsewhere)) == (401, 401)


@on_sqlite
def test_a_reply_counts_only_for_the_attempt_that_it_belongs_to(start, provider, caplog):
    provider.set_user("cy", ["demur-review"], ["*"])
    client = start()
    first, second = begin(client), begin(client)
    asked, other = (parse_qs(urlsplit(address).query) for address in (first, second))
    assert asked["code_challenge_method"] == ["S256"]
    back = provider.approve(first, "cy")
    assert "another browser" in start().get(back).text
    assert client.get(back.replace(asked["state"][0], other["state"][0])).status_code == 503
    address = begin(client)
    with_other_nonce = re.sub("nonce=[^&]*", "nonce=other", address)
    assert client.get(provider.approve(with_other_nonce, "cy")).status_code == 503
    assert "nonce" in caplog.text
    (state,) = parse_qs(urlsplit(begin(client)).query)["state"]
    assert (
        "access_denied" in client.get(f"/sign-in/callback?state={state}&error=access_denied").text
    )
    assert status(client) == 401
    client.get(provider.approve(first, "cy"))
    assert status(client) == 200


@on_sqlite
def test_keys_work_while_the_provider_is_down_and_another_issuers_sessions_do_not(
    start, provider, dead_address
):
    provider.set_user("di", ["demur-review"], ["*"])
    earlier, client = start(), start(oidc_issuer=dead_address)
    sign_in(earlier, provider, "di")
    client.cookies = earlier.cookies
    assert (status(earlier), status(client)) == (200, 401)
    refused = client.get("/sign-in/account")
    assert (refused.status_code, "cannot be reached" in refused.text) == (503, True)
    with review_of(client).database.writing() as connection:
        key = keys.create(connection, "di", "review")
    client.post("/sign-in", data={"key": key})
    assert (status(client), client.get("/readyz").status_code) == (200, 200)


@on_sqlite
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"oidc_issuer": None}, "Set all of"),
        ({"oidc_issuer": "http://id.example"}, "https://"),
        ({"oidc_client_secret_file": "missing"}, "Cannot read DEMUR_OIDC_CLIENT_SECRET_FILE"),
        ({"keys": "off"}, "contradicts"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(start, changes, cause):
    with pytest.raises(OptionError, match=cause):
        start(**changes)


@pytest.mark.parametrize(
    ("claim", "given", "role"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["demur-predict"]}}, "predict"),
        ("https://a.example/roles", {"https://a.example/roles": "demur-admin"}, "admin"),
        ("roles", {"roles": [{}, "demur-predict", "demur-review"]}, "review"),
        ("roles", {"roles": "not-demur-admin"}, None),
        ("realm_access.roles", {"realm_access": ["demur-admin"]}, None),
    ],
)
def test_roles_are_read_from_any_claim(claim, given, role):
    settings = Settings(oidc_roles_claim=claim)
    if role:
        assert accounts.read_account(SOMEONE | given, settings).role == role
    else:
        with pytest.raises(ForbiddenError, match="no role"):
            accounts.read_account(SOMEONE | given, settings)


def test_no_name_passes_for_another():
    ana = SOMEONE | {"preferred_username": "ana"}
    others = [{"sub": "2"}, {"iss": "https://other.example"}]
    others += [
        {"sub": "3", "preferred_username": each}
        for each in (accounts.name_of(ana), "\n\u202e", "a" * 99)
    ]
    names = [keys.checked_name(accounts.name_of(ana | other)) for other in [{}, *others]]
    assert len(set(names)) == len(names)
    with pytest.raises(OptionError, match="Only an account"):
        keys.create(None, names[0], "review")


def at_the_provider(page, login):
    page.get_by_role("link", name="Use your organisation's account").click()
    page.locator("#username").fill(login)
    page.locator("#password").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Continue").click()


def test_two_people_sign_in_with_a_browser_behind_the_proxy(browser, provider, store, tmp_path):
    variables = {f"DEMUR_{name.upper()}": value for name, value in provider.settings.items()}
    variables |= {"DEMUR_DATA_DIR": str(tmp_path), "DEMUR_ROOT_PATH": "/demur"}
    with (
        closing(Database(Settings(data_dir=tmp_path))) as database,
        serving_forked("--model-store", store, **variables) as server,
        nginx(server.url, "/demur", strips=True) as url,
        httpx.Client(base_url=url) as api,
        watched_page(browser, url) as page,
    ):
        provider.allow(url)
        for login, site in (("eva", "north"), ("finn", "south")):
            provider.set_user(login, ["demur-review"], [site])
            provider.agree(login)
        with database.writing() as connection:
            api.headers["authorization"] = f"Bearer {keys.create(connection, 'root', 'admin')}"
        cases = [send(api, tag=f"site:{site}", reference=site) for site in ("south", "north")]

        page.goto(f"{url}/review")
        at_the_provider(page, "eva")
        page.wait_for_url(f"{url}/review?case={cases[1]}")
        expect(page.locator("#stage img")).to_be_visible()
        page.get_by_role("button", name="blue").click()
        page.locator("#note").fill("typed before the end")
        with database.writing() as connection:
            connection.execute(text("UPDATE sessions SET expires_at = 0"))
        page.locator("#save").click()
        with page.expect_popup() as opened:
            page.get_by_role("link", name="Sign in again").click()
        opened.value.get_by_role("link", name="Use your organisation's account").click()
        opened.value.get_by_role("button", name="Continue").click()
        opened.value.wait_for_url(f"{url}/review*")
        opened.value.close()
        page.locator("#save").click()
        verdict = eventually(lambda: ok(api.get(f"/v1/cases/{cases[1]}"))["verdict"])
        assert (verdict["label"], verdict["note"]) == ("blue", "typed before the end")
        assert verdict["reviewer"].startswith("eva (account")

        page.get_by_role("button", name="Sign out").click()
        at_the_provider(page, "finn")
        page.wait_for_url(f"{url}/review?case={cases[0]}")
        expect(page.locator(".account")).to_contain_text("site:south")
