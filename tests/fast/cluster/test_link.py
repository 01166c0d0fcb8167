"""Links and tunnels, over a wire that loses, repeats and reorders packets."""

import asyncio
import random

import pytest

from xce.cluster.transport import channel as links
from xce.cluster.transport import multiplexer as tunnelling
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import Data, SessionId, decode_up
from xce.cluster.transport.multiplexer import Multiplexer
from xce.server.clients.connection import ConnectionClosed


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    for name, value in {"PACKET_BYTES": 500, "WINDOW_BYTES": 4000, "RESEND_AFTER": 0.004}.items():
        monkeypatch.setattr(links, name, value)
    monkeypatch.setattr(links, "_ACKNOWLEDGE_AFTER", 0.001)
    monkeypatch.setattr(tunnelling, "WINDOW", 20_000)


class Wire:
    def __init__(self, seed, loss):
        self.dice, self.loss = random.Random(seed), loss
        self.arrived = ([], [])
        self.listeners = [each.append for each in self.arrived]
        self.ends = [ReliableChannel(SessionId(1, 1), self._carrier(1 - side), decode_up) for side in (0, 1)]

    def _carrier(self, side):
        def deliver(packet):
            for message in self.ends[side].take(packet):
                self.listeners[side](message)

        def carry(packet):
            for _ in range(self.dice.choices([0, 1, 2], [self.loss, 1, self.loss])[0]):
                delay = 0.002 if self.dice.random() < self.loss else 0
                asyncio.get_running_loop().call_later(delay, deliver, packet)

        return carry

    def tunnels(self):
        """A node's tunnels, and the connections that arrive at the leader's."""
        opened = asyncio.Queue()
        sides = [
            Multiplexer(end, lambda _, connection: opened.put_nowait(connection), is_leader=bool(side))
            for side, end in enumerate(self.ends)
        ]
        self.listeners = [side.take for side in sides]
        return sides[0], opened


async def everything(connection):
    data = b""
    try:
        while True:
            data += await connection.read()
    except ConnectionClosed:
        return data


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_once_and_in_order(seed):
    async def scenario():
        wire = Wire(seed, loss=0.15)
        sent = [[Data(n, wire.dice.randbytes(wire.dice.choice([0, 10, 3000]))) for n in range(30)] for _ in wire.ends]
        for pair in zip(*sent, strict=True):
            for end, message in zip(wire.ends, pair, strict=True):
                end.put(message)
            await asyncio.sleep(0)
        while any(end.backlog for end in wire.ends):
            await asyncio.sleep(0.005)
        assert list(wire.arrived) == sent[::-1]

    asyncio.run(scenario())


def test_a_tunnel_that_nobody_reads_holds_up_no_other_and_loses_nothing():
    async def scenario():
        near, opened = Wire(0, loss=0.01).tunnels()
        flood, quiet, data = near.open(), near.open(), random.Random(0).randbytes(500_000)
        far_flood, far_quiet = await opened.get(), await opened.get()
        writing = asyncio.create_task(flood.write(data))
        for _ in range(200):
            await quiet.send(b"o", b"ping")
            assert await far_quiet.receive(b"o") == (b"o", b"ping")
        assert not writing.done()
        flood.close()
        assert await everything(far_flood) == data

    asyncio.run(scenario())


def test_two_ends_that_both_close_with_much_unsent_both_finish():
    async def scenario():
        near, opened = Wire(0, loss=0).tunnels()
        ends = [near.open(), await opened.get()]
        for end in ends:
            end.post(b"o", bytes(400_000))
        await asyncio.sleep(0.2)
        for end in ends:
            end.close()
        await asyncio.gather(*map(everything, ends))
        assert all(end.is_lost for end in ends)

    asyncio.run(scenario())
