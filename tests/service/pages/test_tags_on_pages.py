from playwright.sync_api import expect

from demur.core.policy import PartRule
from tests.support.pages import watched_page
from tests.support.server import serving
from tests.support.toy import UNSURE, toy_bundle, toy_policy


def test_an_upload_takes_a_tag_and_a_reviewer_can_keep_to_it(browser, tmp_path):
    parts = {"site:a": PartRule(thresholds={"predictive_entropy": 0.4})}
    bundle = toy_bundle(tmp_path / "m", policies={"p": toy_policy(tags=("site",), parts=parts)})
    with (
        serving("--model-store", bundle.folder) as server,
        watched_page(browser, server.url) as page,
    ):
        page.goto("/")
        for count, site in enumerate("ab", start=1):
            page.get_by_label("Tag for the site").fill(f"site:{site}")
            file = {"name": f"{site}.png", "mimeType": "image/png", "buffer": UNSURE}
            with page.expect_response(lambda response: response.request.method == "POST"):
                page.set_input_files("[name=file]", file)
            expect(page.locator("#rows tr")).to_have_count(count)
        page.goto("/review?tag=site:b")
        expect(page.get_by_text("b.png · site:b · m")).to_be_visible()
        expect(page.locator("#left")).to_contain_text("1")
