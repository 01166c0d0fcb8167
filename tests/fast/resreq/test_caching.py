"""Requirements that differ only in their numbers share their parsing, and each still reads as it would alone."""

import pytest

from xce.resreq import ResreqError, parse
from xce.resreq.caching import CachingParser
from xce.resreq.parsing import grammar

TEXTS = (
    "rusage[mem={}]",
    "select[mem>{0}] rusage[tmp=5, mem={0}:duration=10:decay=1] span[hosts=1]",
    "rusage[mem={}/task,ngpus_physical=1:gmem=4G]",
    "rusage[mem={} || mem=1]",
    "rusage[mem=({} 7):duration=(1 2)]",
    "rusage[mem={0},mem={0}]",
    "2*{{rusage[mem={0}]}} + {{select[hname==n{0}]}}",
    "select[model=='rusage[mem={}]']",
    "rusage[mem={}] span[",
)


def outcome(read, text):
    try:
        return read(text)
    except ResreqError as error:
        return str(error)


@pytest.mark.parametrize("text", TEXTS)
def test_shared_parsing_gives_the_same_tree_or_message(text, monkeypatch):
    texts = [text.format(amount) for amount in ("0", "5", "9", "4096", "8192", "16G", "2GB", "1.5", "999999T")]
    parser = CachingParser(None)
    shared = [outcome(parser, each) for each in texts]
    monkeypatch.setattr(grammar._GRAMMAR, "_any_digits", False)
    assert shared == [outcome(parse, each) for each in texts]


def test_a_thousand_amounts_are_parsed_once_for_each_length():
    before = grammar._GRAMMAR._template.cache_info().misses
    assert len({parse(f"select[mem>{amount}]") for amount in range(1000)}) == 1000
    assert grammar._GRAMMAR._template.cache_info().misses - before <= 3
