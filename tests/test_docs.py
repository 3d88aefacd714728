"""The generated page is current, and the links between Markdown files lead somewhere."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from demur.core.settings import Settings
from scripts import reference
from tests.support.manual import tokens_of

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "deploy", "docs", "model_store", "tests")
PAGES = sorted(
    [*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))]
)


def links_in(page):
    for block in tokens_of(page):
        for token in block.children or ():
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href", token.attrs.get("src"))


def anchors_in(page):
    """As GitHub makes them from the headings."""
    tokens, seen = tokens_of(page), Counter()
    for number, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[number + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    broken = []
    for link in links_in(page):
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.parent / unquote(address.path) if address.path else page
        anchor = unquote(address.fragment)
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(link)
    return broken


def test_every_relative_link_leads_somewhere():
    assert ROOT / "docs" / "concepts.md" in PAGES
    broken = {str(page.relative_to(ROOT)): broken_links(page) for page in PAGES}
    assert {page: links for page, links in broken.items() if links} == {}


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `first` one\n\n[a](#the-first-one) [b](page.md#second) ![c](gone.png) `[d](e.md)`"
    )
    assert broken_links(page) == ["page.md#second", "gone.png"]


def test_every_setting_is_described():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []


def test_the_page_of_commands_and_settings_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run scripts/write-reference."
