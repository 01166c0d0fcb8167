"""The manual's links, and the files and tests that it names, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
SOURCE = ROOT / "src/xce"
ARCHITECTURE = ROOT / "docs/internals/architecture.md"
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
    parts = {path.stem for path in SOURCE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    named = set(re.findall(r"`(\w+)`", ARCHITECTURE.read_text()))
    assert parts - {"__init__"} <= named


def test_the_named_tests_exist():
    page = (ROOT / "docs/internals/testing.md").read_text()
    named = re.findall(r"`(tests/\S+?\.py)::(\w+)`", page)
    assert len(named) == page.count("::") > 0
    assert [name for path, name in named if f"\ndef {name}(" not in (ROOT / path).read_text()] == []


@pytest.mark.parametrize("page", [ROOT / "CONTRIBUTING.md", ARCHITECTURE], ids=lambda page: page.name)
def test_the_cited_source_exists(page):
    cited = re.findall(r"`([^`\s]+)`", prose(page))
    paths = [name for name in cited if re.fullmatch(r"\w[\w/]*/[\w.]*", name)]
    names = [name for name in cited if re.fullmatch(r"[A-Z][a-z]\w*(\.\w+)?", name)]
    sources = [path.read_text() for path in SOURCE.rglob("*.py")]

    def is_defined(name):
        owner, _, method = name.partition(".")
        return any(
            re.search(rf"(?m)^class {owner}\b", text) and (not method or f" {method}(" in text) for text in sources
        )

    assert paths and names
    assert [path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()] == []
    assert [name for name in names if not is_defined(name)] == []
