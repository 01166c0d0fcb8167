import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/admin/reliability.md").read_text()
_NAMED_TEST = re.compile(r"`(tests/\S+\.py)::(\w+)`")


def test_each_promise_has_its_small_print_and_names_a_test():
    promises = PAGE.split("\n## ")[1].split("\n### ")[1:]
    assert promises
    for promise in promises:
        assert "*Small print.*" in promise
        assert _NAMED_TEST.search(promise), promise


def test_the_named_tests_exist():
    named = _NAMED_TEST.findall(PAGE)
    assert len(named) == PAGE.count("::")
    assert [name for path, name in named if f"\ndef {name}(" not in (ROOT / path).read_text()] == []
