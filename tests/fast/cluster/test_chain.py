"""The replicated journal's messages."""

import random

import pytest

from xce.cluster.replication.chain import BrokenChain, ChainReader, Position, Record, encode_record
from xce.cluster.transport.bus import MAX_PAYLOAD
from xce.model.changes import Changes, ClusterState

START = Position(100, 0, b"")
LARGE = Record(Changes(contents={b"digest": random.Random(1).randbytes(2 * MAX_PAYLOAD)}))


def small(number):
    return Record(Changes(cluster_state=ClusterState(number)), {"fact": b"%d" % number})


def term(after, *records):
    """A leader's messages, from its takeover."""
    epoch, messages = after.sequence + 1, []
    for record in records:
        sealed, after = encode_record(record, after, epoch)
        messages += sealed
    return messages, after


def read(messages):
    reader = ChainReader(START)
    return list(filter(None, map(reader.take, messages))), reader.tip


def test_records_of_any_size_come_back_from_messages_that_nats_takes():
    messages, end = term(START, small(1), LARGE, small(2))
    assert max(map(len, messages)) < MAX_PAYLOAD + 100
    assert read(messages) == ([small(1), LARGE, small(2)], end)


def test_a_takeover_discards_a_half_written_record():
    half = term(START, small(1), LARGE)[0][:-1]
    later, _ = term(read(half)[1], small(2))
    assert read(half + later)[0] == [small(1), small(2)]


def test_any_changed_byte_is_noticed():
    (first, last), _ = term(START, small(1), small(2))
    for place in range(len(last)):
        with pytest.raises(BrokenChain, match="Message 102"):
            read([first, last[:place] + bytes([last[place] ^ 1]) + last[place + 1 :]])


@pytest.mark.parametrize("order", [(0, 2), (0, 2, 1), (0, 0), (1,)])
def test_a_gap_a_swap_or_a_repeat_is_noticed(order):
    messages, _ = term(START, small(1), small(2), small(3))
    with pytest.raises(BrokenChain, match="does not follow"):
        read([messages[place] for place in order])


def test_a_deposed_leader_cannot_write_behind_its_successor():
    first, end = term(START, small(1))
    second, later = term(end, small(2))
    stale, _ = encode_record(small(3), later, end.epoch)
    with pytest.raises(BrokenChain, match="was not the leader"):
        read(first + second + stale)
