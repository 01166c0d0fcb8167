"""The daemon's transport behaves as asyncio's does."""

import asyncio
import socket

import pytest

from xce.client import wire
from xce.server.clients.connection import Connection, ConnectionClosed
from xce.server.clients.socket_transport import SocketTransport

LARGE = bytes(range(256)) * 20_000


@pytest.fixture(params=["ours", "asyncio"])
def talk(request):
    """Run a coroutine function with a connection and the socket at its other end, and then see the connection close."""

    async def main(conversation):
        loop, connection = asyncio.get_running_loop(), Connection(lambda _: None)
        accepted, peer = socket.socketpair()
        peer.setblocking(False)
        if request.param == "ours":
            SocketTransport(accepted, connection, lambda: None).start()
        else:
            await loop.connect_accepted_socket(lambda: connection, accepted)
        with peer:
            await conversation(loop, connection, peer)
        await connection.closed()
        assert accepted.fileno() == -1

    return lambda conversation: asyncio.run(asyncio.wait_for(main(conversation), 60))


def test_a_writer_waits_for_a_slow_reader_and_closing_loses_nothing(talk):
    async def conversation(loop, connection, peer):
        sending = asyncio.create_task(connection.send(wire.OUT, LARGE))
        received = await loop.sock_recv(peer, 10)
        assert not sending.done()
        connection.post(wire.EXIT, b"0")
        connection.close()
        while data := await loop.sock_recv(peer, 2**20):
            received += data
        await sending
        assert received == wire.frame(wire.OUT, LARGE) + wire.frame(wire.EXIT, b"0")

    talk(conversation)


def test_frames_arrive_whole_also_after_a_hang_up(talk):
    async def conversation(loop, connection, peer):
        sending = asyncio.create_task(loop.sock_sendall(peer, wire.frame(wire.INPUT, LARGE) * 2))
        sending.add_done_callback(lambda _: peer.close())
        assert [await connection.receive(wire.INPUT) for _ in range(2)] == [(wire.INPUT, LARGE)] * 2
        with pytest.raises(ConnectionClosed):
            await connection.receive(wire.INPUT)

    talk(conversation)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_waiting_writer_is_released_when_the_connection_ends(talk, is_aborted):
    async def conversation(loop, connection, peer):
        sending = asyncio.create_task(connection.send(wire.OUT, LARGE))
        await loop.sock_recv(peer, 10)
        (connection.abort if is_aborted else peer.close)()
        await sending
        assert connection.is_lost

    talk(conversation)
