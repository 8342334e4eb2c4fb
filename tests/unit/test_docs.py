"""The manual's links, and the source files that it names, exist."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
PAGES_ABOUT_THE_SOURCE = ["architecture.md", "walkthrough.md", "adding-a-family.md", "contributing.md"]
SOURCE_ROOTS = [REPOSITORY, REPOSITORY / "server/quartet_server", REPOSITORY / "operator/quartet_operator"]


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("name", PAGES_ABOUT_THE_SOURCE)
def test_every_file_and_folder_that_is_named_exists(name):
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.h))`", (REPOSITORY / "docs" / name).read_text())
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in SOURCE_ROOTS)] == []


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
