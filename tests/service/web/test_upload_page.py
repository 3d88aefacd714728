import base64

import pytest
from playwright.sync_api import expect

from demur.web.samples import SAMPLES
from tests.support.server import serving
from tests.support.toy import SURE, UNSURE, toy_bundle

HOSTILE = "<img src=x onerror=alert(1)>"
SEND_FILE = """([type, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), c => c.charCodeAt(0))], "sent.jpg"));
  const event = type === "drop"
    ? new DragEvent(type, {dataTransfer: data, bubbles: true})
    : new ClipboardEvent(type, {clipboardData: data, bubbles: true});
  document.body.dispatchEvent(event);
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def toy_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store") / "colours"
    with serving("--model-store", toy_bundle(folder, (HOSTILE, "green", "blue")).folder) as server:
        yield server.url


@pytest.fixture(scope="module")
def shipped_url():
    with serving() as server:
        yield server.url


def picked(**contents):
    return [
        {"name": name, "mimeType": "image/png", "buffer": data} for name, data in contents.items()
    ]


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
    assert card.locator(".gauges > div").count() == 6
    assert card.locator(".draws circle").count() == 200
    assert (
        card.locator("img.seen").evaluate("image => image.decode().then(() => image.naturalWidth)")
        == 32
    )
    assert all(url.startswith((shipped_url, "data:")) for url in requests)
    assert complaints == []


@pytest.mark.parametrize("script", [True, False], ids=["scripted", "plain form"])
def test_many_files_each_get_a_card_and_text_stays_text(browser, toy_url, script):
    page = browser.new_page(java_script_enabled=script)
    page.goto(toy_url)
    page.locator("[type=file]").set_input_files(picked(**{HOSTILE: SURE}, grey=UNSURE, junk=b"?"))
    if not script:
        page.get_by_role("button", name="Classify").click()
    expect(page.locator(".card .badge")).to_have_text(
        ["Accepted", "Referred to a person", "Not assessed"]
    )
    expect(page.locator(".card .file")).to_have_text([HOSTILE, "grey", "junk"])
    expect(page.locator(".accepted h2")).to_contain_text(HOSTILE)
    expect(page.locator(".failed h2")).to_contain_text("not an image")
    assert page.locator("img[src=x]").count() == 0


def test_a_sample_by_keyboard_on_a_phone_under_another_policy(browser, toy_url):
    page = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark")
    page.goto(toy_url)
    page.get_by_label("Referral policy").select_option("mean")
    expect(page.locator("#promise")).to_contain_text("promises nothing")
    page.locator("[type=file]").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("1 accepted")
    expect(page.locator(".card")).to_contain_text("Policy mean")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_plain_form_names_what_is_wrong(browser, toy_url):
    page = browser.new_page(java_script_enabled=False)
    assert page.goto(f"{toy_url}/?model=nope").status == 404
    expect(page.locator(".failed")).to_contain_text("no model 'nope'")
    page.get_by_role("button", name="Classify").click()
    expect(page.locator(".failed")).to_contain_text("Choose an image first")
