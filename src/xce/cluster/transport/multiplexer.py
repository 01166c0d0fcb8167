"""Multiplexes client connections (tunnels) over one channel. Each has its own window, so a slow one blocks no other."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from xce.cluster.tasks import first_of
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import CloseTunnel, Credit, Data, OpenTunnel, Tunnelled
from xce.server.clients.connection import Connection, ConnectionClosed

WINDOW = 256 * 1024


class Multiplexer:
    """One end's tunnels. The leader numbers those that it opens evenly, and a node oddly."""

    def __init__(
        self, channel: ReliableChannel[Any], on_open: Callable[[OpenTunnel, Connection], None], *, is_leader: bool
    ) -> None:
        self._channel = channel
        self._on_open = on_open
        self._open: dict[int, _Tunnel] = {}
        self._first_number = 2 if is_leader else 1
        self._numbers = count(self._first_number, 2)

    def open(self, user: str = "", *, is_daemon: bool = False, service: str = "") -> Connection:
        number = next(self._numbers)
        self._channel.put(OpenTunnel(number, user, is_daemon, service))
        tunnel = self._add(number)
        if self._channel.is_closed:
            tunnel.finish()
        return tunnel.connection

    def take(self, message: Tunnelled) -> None:
        tunnel = self._open.get(message.tunnel)
        if tunnel is None:
            if isinstance(message, OpenTunnel):
                self._on_open(message, self._add(message.tunnel).connection)
        elif isinstance(message, Data):
            tunnel.take(message.data)
        elif isinstance(message, Credit):
            tunnel.add_credit(message.size)
        else:
            tunnel.finish()

    def hang_up(self) -> None:
        """Abort the tunnels that this end opened, and keep the others."""
        for number, tunnel in list(self._open.items()):
            if number % 2 == self._first_number % 2:
                tunnel.connection.is_cut_off = True
                tunnel.abort()

    def expect_close(self) -> None:
        """Note that the other end is stopping, so that the end of a tunnel no longer means that its client exited."""
        for tunnel in self._open.values():
            tunnel.connection.is_cut_off = True

    def close(self) -> None:
        self.expect_close()
        for tunnel in list(self._open.values()):
            tunnel.finish()

    def _add(self, number: int) -> "_Tunnel":
        tunnel = self._open[number] = _Tunnel(self._channel, number, self._open)
        return tunnel


class _Tunnel(asyncio.Transport):
    """An asyncio transport for one tunnel, with credit-based flow control."""

    def __init__(self, channel: ReliableChannel[Any], number: int, siblings: dict[int, "_Tunnel"]) -> None:
        super().__init__()
        self._channel, self._number, self._siblings = channel, number, siblings
        self._unsent = bytearray()
        self._credit = WINDOW
        self._uncredited = 0
        self._is_reading = True
        self._is_closing = False
        self.connection = Connection(lambda _: None)
        self.connection.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._unsent += data
        self._push()

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self.resume_reading()  # or two ends that both close with unsent data would deadlock
            self._push()

    def abort(self) -> None:
        self._unsent.clear()
        self._is_closing = True
        self._push()

    def is_closing(self) -> bool:
        return self._is_closing

    def is_reading(self) -> bool:
        return self._is_reading

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._send_credit()

    def take(self, data: bytes) -> None:
        self._uncredited += len(data)
        if not self._is_closing:
            self.connection.data_received(data)
        self._send_credit()

    def add_credit(self, size: int) -> None:
        self._credit += size
        self._push()

    def finish(self) -> None:
        self._is_closing = True
        if self._siblings.pop(self._number, None):
            self.connection.connection_lost(None)

    def _send_credit(self) -> None:
        if self._is_reading and self._uncredited >= WINDOW // 2:
            self._channel.put(Credit(self._number, self._uncredited))
            self._uncredited = 0

    def _push(self) -> None:
        if self._number not in self._siblings:
            return
        if self._unsent and self._credit > 0:
            data = bytes(self._unsent[: self._credit])
            del self._unsent[: self._credit]
            self._credit -= len(data)
            self._channel.put(Data(self._number, data))
        if self._unsent:
            self.connection.pause_writing()
        elif self._is_closing:
            self._channel.put(CloseTunnel(self._number))
            self.finish()
        else:
            self.connection.resume_writing()


async def join(one: Connection, other: Connection) -> None:
    """Copy bytes both ways, until one side has closed and all that it sent has been forwarded."""
    try:
        await first_of(_copy(one, other), _copy(other, one))
    finally:
        one.close()
        other.close()


async def _copy(source: Connection, target: Connection) -> None:
    with suppress(ConnectionClosed):
        while True:
            await target.write(await source.read())
