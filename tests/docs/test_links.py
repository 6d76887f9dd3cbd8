"""Every relative link in the README and the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """The anchors that GitHub gives to the page's headings. A repeated heading gets a number."""
    tokens, seen = parse(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links(page):
    """Each relative link and image of the page, as its text, the file that it names, and its anchor."""
    for token in parse(page):
        for part in token.children or ():
            link = part.attrGet("href") or part.attrGet("src")
            if link and not (url := urlsplit(link)).scheme:
                target = page.parent / unquote(url.path) if url.path else page
                yield link, target.resolve(), unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = {target for _, target, _ in links(PAGES[0])}
    assert [page for page in PAGES[1:] if page.resolve() not in listed] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `--flag`, twice\n# Again\n# Again\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the---flag-twice", "other.md#again-1", "#here", "https://example.com/x"]
    bad = ["gone.md", "other.md#again-2", "other.md#comment", "#there"]
    rows = "".join(f"| [a\\|b]({link}) |\n" for link in good + bad)
    (tmp_path / "page.md").write_text(f"# Here\n\n| Links |\n|---|\n{rows}\n![picture](gone.png)\n")
    assert broken_links(tmp_path / "page.md") == [*bad, "gone.png"]
