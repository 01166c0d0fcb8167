"""The bytes that each release stored or sent are still read, and written back with the same names, tags and values."""

import base64
from pathlib import Path

import pytest
from msgspec import msgpack

from tests.fast.formats.types import TYPES, reencoded


def assert_kept(old, new):
    """Fields may have been added, also at the end of a structure that is stored as an array."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for name in old:
            assert_kept(old[name], new[name])
    elif isinstance(old, list):
        for one, other in zip(old, new[: len(old)], strict=True):
            assert_kept(one, other)
    else:
        assert old == new


@pytest.mark.parametrize("name", TYPES)
def test_released_bytes_are_read_and_written_alike(name):
    lines = [line.split("\t") for file in Path(__file__).parent.glob("*.txt") for line in file.read_text().splitlines()]
    samples = [base64.b64decode(data) for kind, data in lines if kind == name]
    assert samples
    for data in samples:
        assert_kept(msgpack.decode(data), msgpack.decode(reencoded(data, TYPES[name])))
