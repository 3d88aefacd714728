from playwright.sync_api import expect

from demur.core.policy import Alternative
from demur.core.settings import Settings
from demur.models.versions import add_version
from tests.support.server import serving_forked
from tests.support.toy import UNSURE, toy_bundle, toy_policy

STEPS = [
    Alternative(max_error=0.01, threshold=0.1, referred=400, wrongly_accepted=1),
    Alternative(max_error=0.05, threshold=2, referred=50, wrongly_accepted=30),
]


def test_an_admin_moves_the_target_promotes_rolls_back_and_retrains(browser, tmp_path):
    store = tmp_path / "store"
    first = toy_bundle(store / "colours", policies={"risk-2": toy_policy(alternatives=STEPS)})
    second = toy_bundle(tmp_path / "second", ("red", "green", "<b>blue"))
    (second.folder / "report.html").write_text("Of the second")
    add_version("colours", second.folder, Settings(model_store=store))
    with serving_forked("--model-store", store) as server, browser.new_context() as context:
        page, stale = context.new_page(), context.new_page()

        def reply():
            return context.request.post(f"{server.url}/v1/predict", data=UNSURE).json()

        for tab in (stale, page):
            tab.goto(f"{server.url}/models")
        # It starts no looser than the promise in force.
        expect(page.locator("output")).to_contain_text("40.0% referred")
        page.get_by_role("slider").fill("1")
        expect(page.locator("output")).to_contain_text("5.0% referred")
        page.get_by_role("button", name="Certify").click()
        expect(page.locator("#in-service .default")).to_contain_text("at most 5% of accepted")
        expect(page.get_by_role("button", name="Certify")).to_be_disabled()
        referral = reply()["referral"]
        assert (referral["policy"], referral["refer"]) == ("target-5", False)
        assert referral["guarantee"]["targets"][0]["max"] == 0.05

        stale.get_by_role("button", name="Dismiss").click()
        expect(stale.get_by_role("alert")).to_contain_text("changed 'colours' meanwhile")

        stale.locator("#challenger").get_by_role("link", name="report").click()
        expect(stale.locator("body")).to_have_text("Of the second")

        expect(page.locator("#challenger")).to_contain_text("'<b>blue' is new")
        page.locator("#challenger").get_by_label("all the same").check()
        page.get_by_role("button", name="Promote version 2").click()
        expect(page.locator("#history")).to_contain_text("Promoted version 2. Forced.")
        assert reply()["model"]["version"] == second.version
        page.get_by_role("button", name="Roll back to version 3").click()
        expect(page.locator("#in-service")).to_contain_text("Version 3")
        assert reply()["model"]["version"] == first.version

        # The toy has nothing to learn from, and the page must say so of its own accord.
        page.get_by_role("button", name="Retrain").click()
        expect(page.locator("#job .notice.bad")).to_be_visible(timeout=60_000)
        expect(page.get_by_role("button", name="Retrain")).to_be_visible()
