"""The fuzzers' targets on fixed input: good samples, with something awkward in each place in turn."""

import re
from contextlib import nullcontext

import pytest

from tests.fast.fuzz import targets
from tests.fast.fuzz.samples import samples

NUMBERS = [b"0", b"7", b"-1", b"nan", b"1e308", b"9" * 19, b"9" * 400, "²".encode()]
WORDS = [b"", b"\xff", b"\0", b"*", b"\\udcff", b"\\u0000", b"9" * 19]
_PLACES = 16  # of each kind, in one sample


def target(name):
    return targets.daemon() if name == "socket" else nullcontext(targets.PLAIN[name])


def variants(sample):
    yield sample
    for pattern, stand_ins in ((rb"\d+(?:\.\d+)?", NUMBERS), (rb"\b(?<!-)[A-Za-z]\w*+(?!\":)", WORDS)):
        for found in list(re.finditer(pattern, sample))[-_PLACES:]:
            for stand_in in stand_ins:
                yield sample[: found.start()] + stand_in + sample[found.end() :]


@pytest.mark.parametrize("name", [*targets.PLAIN, "socket"])
def test_an_awkward_value_is_taken_or_refused(name):
    for sample in samples(name):
        with target(name) as parse:
            for data in variants(sample):
                try:
                    parse(data)
                except Exception as error:
                    error.add_note(f"The input was {data!r}")
                    raise
