"""A refusal that would never end must not hold up the other images."""

from demur.access import keys
from tests.support.review import ok, review_of
from tests.support.toy import SURE
from tests.support.watching import decisions, result


def test_an_image_that_was_erased_before_its_reply_came_stays_erased(site):
    site.put("a.png", SURE)
    site.loses_replies = True
    assert "waits" in site.once()
    site.loses_replies = False
    ok(site.service.delete("/v1/answers?reference=a.png"))
    site.put("b.png", SURE)
    assert [site.once(), site.once()] == [None, None]
    assert decisions(site.out) == [("a.png", "error"), ("b.png", "accept")]
    assert result(site.out, "a.png")["reasons"] == ["answer_erased"]
    assert [each["reference"] for each in ok(site.service.get("/v1/answers"))["items"]] == ["b.png"]


def test_another_sites_image_is_set_aside(site, monkeypatch):
    with review_of(site.service).database.writing() as connection:
        monkeypatch.setenv("DEMUR_API_KEY", keys.create(connection, "w", "predict", "site:north"))
    review_of(site.service).keyring.refresh()
    for name in ("south/a.png", "north/b.png"):
        site.put(name, SURE)
    site.once("--tag", "site:{1}")
    assert result(site.out, "south/a.png")["reasons"] == ["beyond_limit"]
    assert result(site.out, "north/b.png")["id"]
