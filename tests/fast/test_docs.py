"""The manual's links, and the files and tests that it names, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Each link into the repository, as its file and its anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, ROOT / "CONTRIBUTING.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} <= {file for file, _ in links(README)}


def test_the_architecture_names_every_package():
    parts = {path.stem for path in (ROOT / "src/xce").iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/internals/architecture.md").read_text()))
    assert parts - {"__init__"} <= named


def test_the_named_tests_exist():
    page = (ROOT / "docs/internals/testing.md").read_text()
    named = re.findall(r"`(tests/\S+?\.py)::(\w+)`", page)
    assert len(named) == page.count("::") > 0
    assert [name for path, name in named if f"\ndef {name}(" not in (ROOT / path).read_text()] == []
