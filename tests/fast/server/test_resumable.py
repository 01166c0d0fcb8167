import random
import socket

import pytest

from xce.protocol.resumable import PeerStateLost, Stream


def connect(ends):
    for end, sock in zip(ends, socket.socketpair(), strict=True):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that frames are cut
        end.attach(sock)


@pytest.mark.parametrize("seed", range(20))
def test_frames_arrive_once_and_in_order_whenever_connections_break(seed):
    dice, ends, sent, got = random.Random(seed), (Stream(), Stream()), ([], []), ([], [])
    connect(ends)
    for step in range(100_000):
        side, roll = dice.randrange(2), dice.random()
        if step < 500 and roll < 0.05:
            connect(ends)
        elif step < 500 and roll < 0.3:
            sent[side].append((b"o", dice.randbytes(dice.choice((0, 10, 20_000)))))
            ends[side].put(*sent[side][-1])
        elif roll < 0.65:
            ends[side].flush()
        else:
            got[1 - side].extend(ends[side].receive())
        if step >= 500 and all(end.is_delivered for end in ends):
            break
    for end in ends:
        end.detach()
    assert got == sent


def test_a_side_that_has_forgotten_is_noticed():
    old, other, new = Stream(), Stream(), Stream()
    connect((old, other))
    old.put(b"s", b"only once")
    while not old.is_delivered:
        for end in (old, other):
            end.flush()
            end.receive()
    connect((old, new))
    new.flush()
    with pytest.raises(PeerStateLost):
        old.receive()
    for end in (old, other, new):
        end.detach()
