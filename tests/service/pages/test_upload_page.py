import base64
import csv
import itertools
import secrets

import httpx
import pytest
from playwright.sync_api import expect

from demur.bundles.manifest import REPORT
from demur.http.pages.upload import SAMPLES
from demur_training.writing import add_policies
from tests.support.pages import intercept_next, watched_page
from tests.support.review import answer, eventually, ok
from tests.support.server import serving_forked
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

HOSTILE = "<img src=x onerror=alert(1)>"
SEND_FILE = """([type, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), c => c.charCodeAt(0))], "sent.jpg"));
  const event = type === "drop"
    ? new DragEvent(type, {dataTransfer: data, bubbles: true})
    : new ClipboardEvent(type, {clipboardData: data, bubbles: true});
  document.body.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def toy_url(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    toy_bundle(store / "colours", (HOSTILE, "green", "blue"))
    (toy_bundle(store / "twin").folder / REPORT).write_text("<main></main>")
    toy_bundle(store / "strict", policies={"none-pass": toy_policy(0.0)})
    with serving_forked("--model-store", store, DEMUR_DEFAULT_MODEL="colours") as server:
        yield server.url


@pytest.fixture(scope="module")
def shipped_url():
    with serving_forked() as server:
        yield server.url


def picked(**contents):
    return [
        {"name": name, "mimeType": "image/png", "buffer": data} for name, data in contents.items()
    ]


def cases_named(url, name):
    return [case for case in ok(httpx.get(f"{url}/v1/cases"))["items"] if case["file"] == name]


@pytest.fixture
def page(browser, toy_url):
    with watched_page(browser, toy_url) as page:
        page.goto("/")
        yield page


def upload(page, **contents):
    page.locator("[type=file]").set_input_files(picked(**contents))


@pytest.mark.parametrize("gesture", ["drop", "paste"])
def test_a_cat_comes_back_assessed_with_no_other_host_asked(browser, shipped_url, gesture):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(shipped_url)
    expect(page.get_by_role("list", name="Classes")).to_contain_text("truck")
    page.evaluate(SEND_FILE, [gesture, base64.b64encode(SAMPLES["cat"].read()).decode()])
    card = page.locator(".card.accepted, .card.referred")
    expect(card.locator("h2")).to_contain_text("cat, ")
    # The six scores, and novelty.
    assert card.locator(".gauges > div").count() == 7
    expect(card.locator(".checks")).to_contain_text("novelty")
    assert card.locator(".draws circle").count() == 200
    assert (
        card.locator("img.seen").evaluate("image => image.decode().then(() => image.naturalWidth)")
        == 32
    )
    assert all(url.startswith((shipped_url, "data:")) for url in requests)
    assert complaints == []


@pytest.mark.parametrize("script", [True, False], ids=["scripted", "plain form"])
def test_many_files_each_get_a_row_and_text_stays_text(browser, toy_url, script):
    page = browser.new_page(java_script_enabled=script)
    page.goto(toy_url)
    page.locator("[type=file]").set_input_files(picked(**{HOSTILE: SURE}, grey=UNSURE, junk=b"?"))
    if not script:
        page.get_by_role("button", name="Classify").click()
    expect(page.locator("#rows .badge")).to_have_text(
        ["Accepted answer", "Referred to a person", "Not assessed"]
    )
    expect(page.locator("#rows .name")).to_have_text([HOSTILE, "grey", "junk"])
    card = page.locator(".card:visible")
    expect(card.locator("h2")).to_contain_text(HOSTILE)
    expect(card).to_contain_text("Model colours")
    page.get_by_role("link", name="junk").click()
    expect(card.locator("h2")).to_contain_text("not an image")
    assert page.locator("img[src=x]").count() == 0


def test_a_sample_by_keyboard_on_a_phone_under_another_policy(browser, toy_url):
    page = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark")
    page.goto(toy_url)
    page.get_by_label("Referral policy").select_option("mean")
    expect(page.locator("#promises p:visible")).to_contain_text("promises nothing")
    page.locator("[type=file]").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("accepted. In all, 1 accepted")
    expect(page.locator("#results-title")).to_be_focused()
    expect(page.locator(".card h2")).to_be_in_viewport()
    expect(page.locator(".card")).to_contain_text("Policy mean")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_plain_form_names_what_is_wrong(browser, toy_url):
    page = browser.new_page(java_script_enabled=False)
    assert page.goto(f"{toy_url}/?model=nope").status == 404
    expect(page.locator(".card")).to_contain_text("no model 'nope'")
    page.get_by_role("button", name="Classify").click()
    expect(page.locator(".card")).to_contain_text("Choose an image first")


def test_a_batch_is_filtered_and_downloaded_with_text_kept_as_text(page):
    intercept_next(page, "**/?*cards_only*")
    upload(page, **{"@lost": SURE})
    expect(page.locator("#status")).to_have_text("1 not assessed")
    upload(page, **{'=1+"é",2': UNSURE, "sure": SURE})
    expect(page.locator("#status")).to_have_text("1 accepted, 1 referred, 1 not assessed")

    def downloaded():
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    referred, sure, lost = downloaded()
    assert (referred["file"], referred["refer"]) == ('\'=1+"é",2', "TRUE")
    assert (sure["label"], sure["model"], sure["case"]) == (HOSTILE, "colours", "")
    assert (lost["file"], lost["case"]) == ("'@lost", "")
    page.get_by_label("Show", exact=True).select_option("referred")
    expect(page.locator("#rows tr:visible")).to_have_count(1)
    assert downloaded() == [referred]
    page.get_by_label("Show", exact=True).select_option("")
    page.get_by_label("Find a file or class").fill("SUR")
    expect(page.locator(".card .file")).to_have_text("sure")


def test_results_and_the_policy_outlast_back_and_a_reload(page):
    upload(page, grey=UNSURE, sure=SURE)
    expect(page.locator("#status")).to_have_text("1 accepted, 1 referred")
    page.get_by_label("Referral policy").select_option("mean")
    page.get_by_role("link", name="Review this case").click()
    expect(page.locator("#work")).to_be_visible()
    for come_back in (page.go_back, page.reload, page.get_by_role("link", name="Upload").click):
        come_back()
        expect(page.locator("#rows .name")).to_have_text(["grey", "sure"])
        expect(page.get_by_label("Referral policy")).to_have_value("mean")
        expect(page.locator("#promises p:visible")).to_contain_text("promises nothing")
    expect(page.locator(".card")).to_contain_text("Model colours")
    page.goto("/?model=strict&policy=mean")
    expect(page.locator("#no-such-policy")).to_contain_text("has no policy “mean”")
    page.get_by_role("button", name="Clear").click()
    page.reload()
    expect(page.locator("#results")).to_be_hidden()


def test_the_model_and_its_policy_stay_chosen_by_every_way_back(page):
    policy = page.get_by_label("Referral policy")
    page.get_by_role("link", name="twin").click()
    expect(page.locator(".scripted .about h2")).to_contain_text("twin")
    policy.select_option("mean")
    for links in (("report", "Back to Demur"), ("Cases", "Upload"), ("strict", "twin")):
        for name in links:
            page.get_by_role("link", name=name).click()
        page.wait_for_url("**/?model=twin&policy=mean")
        expect(policy).to_have_value("mean")


def test_default_follows_the_default_while_the_page_stays_open(browser, tmp_path):
    bundle = toy_bundle(tmp_path / "colours")
    with (
        serving_forked("--model-store", bundle.folder, DEMUR_RELOAD_SECONDS="0.1") as server,
        watched_page(browser, server.url) as page,
    ):
        page.goto("/")
        add_policies(bundle, {"tight": toy_policy(0.0)}, default="tight")
        described = f"{server.url}/v1/models/colours"
        eventually(lambda: ok(httpx.get(described))["default_policy"] == "tight")
        upload(page, sure=SURE)
        expect(page.locator(".card.referred")).to_contain_text("Policy tight")
        expect(page.locator("#promises p:visible")).to_contain_text("The default is tight")


def test_a_result_says_what_became_of_its_case(page, toy_url):
    name, card = secrets.token_hex(4), page.locator(".card")
    with httpx.Client(base_url=toy_url) as api:
        for _ in range(2):
            upload(page, **{name: UNSURE})
            expect(card).to_contain_text("It is in the review queue")
            (case,) = cases_named(toy_url, name)
            ok(answer(api, case["id"], "green", "ben"))
            upload(page, **{name: UNSURE})
            expect(card).to_contain_text("The verdict of ben is: green")
            ok(api.delete(f"/v1/cases/{case['id']}"))
            page.reload()
            expect(card).to_contain_text("Its case has been deleted")
    expect(page.locator("#rows tr")).to_have_count(1)


def test_files_chosen_again_after_a_reload_have_one_row_each(page, tmp_path):
    files = [tmp_path / name for name in ("junk", *"abcdefg")]
    for file in files:
        file.write_bytes(b"?" if file.name == "junk" else SURE)
    sent = itertools.count()
    page.on("dialog", lambda dialog: dialog.accept())
    page.route("**/?*cards_only*", lambda route: next(sent) < 3 and route.continue_())
    page.reload()
    page.locator("[type=file]").set_input_files(files)
    expect(page.locator("#status")).to_have_text("2 accepted, 1 not assessed, 5 waiting")
    page.reload()
    page.unroute_all()
    page.locator("[type=file]").set_input_files(files)
    expect(page.locator("#status")).to_have_text("7 accepted, 1 not assessed")


def test_without_a_script_the_report_opens_beside_the_results(browser, toy_url):
    page = browser.new_page(java_script_enabled=False)
    page.goto(f"{toy_url}/?model=twin")
    page.get_by_role("button", name="Cat").click()
    expect(page.locator(".card")).to_be_visible()
    with page.context.expect_page() as beside:
        page.get_by_role("link", name="report").click()
    expect(beside.value.get_by_role("link", name="Back to Demur")).to_be_visible()


def test_a_hung_request_holds_up_no_other_and_sending_it_again_makes_no_second_case(page, toy_url):
    name, hung = secrets.token_hex(4), []
    intercept_next(page, "**/?*cards_only*", lambda route: hung.append(route))
    upload(page, **{name: UNSURE}, other=UNSURE, third=SURE, fourth=SURE)
    expect(page.locator("#status")).to_have_text("2 accepted, 1 referred, 1 waiting")
    with page.context.expect_page() as beside:
        page.get_by_role("link", name="Review", exact=True).last.click()
    beside.value.close()
    hung[0].fulfill(status=502)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#status")).to_have_text("2 accepted, 2 referred")
    page.reload()
    upload(page, **{name: UNSURE})
    expect(page.get_by_role("status")).to_contain_text("In all, 2 accepted, 2 referred.")
    assert len(cases_named(toy_url, name)) == 1


def test_a_file_sent_again_for_its_map_is_not_queued_twice(page, toy_url):
    upload(page, mapped=UNSURE)
    expect(page.locator(".card.referred")).to_be_visible()
    expect(page.locator(".heatmap")).to_have_count(0)
    page.get_by_label("Show where to look").check()
    upload(page, mapped=UNSURE)
    expect(page.locator(".card .heatmap")).to_have_js_property("naturalWidth", 24)
    assert len(cases_named(toy_url, "mapped")) == 1
