"""Driving a page in the browser without depending on how fast the machine is."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.review import eventually

# On a busy machine, a page can take longer than Playwright's five seconds.
expect.set_options(timeout=30_000)

OWN_ADDRESSES = ("http://127.0.0.1:", "data:", "blob:")
PROBE = "/static/icon.svg?intercepted"


@contextmanager
def watched_page(browser, url):
    """Fails the test on a script's error, a breach of the policy, or a request to another host."""
    with browser.new_context(base_url=url) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda to: to.url.startswith(OWN_ADDRESSES) or faults.append(to.url))
        yield page
    assert faults == [], faults


def intercept_next(page, pattern, handler=lambda route: route.abort()):
    """Give the open page's next such request to `handler`.

    `page.route` returns before a loaded page has begun to pass its requests through the browser's
    interception, and on a busy machine a key press gets there first. So this waits for a probe.
    """

    def is_probe(url):
        return url.endswith(PROBE)

    page.route(pattern, handler, times=1)
    page.route(is_probe, lambda route: route.fulfill(status=418))
    eventually(lambda: page.evaluate("url => fetch(url).then(got => got.status)", PROBE) == 418)
    page.unroute(is_probe)


def lose_next_reply(page, pattern):
    """The next such request takes effect, but the browser never hears of it."""
    intercept_next(page, pattern, lambda route: (route.fetch(), route.abort()))
