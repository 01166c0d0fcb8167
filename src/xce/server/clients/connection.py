"""A connection to the daemon, and the identity of its caller."""

import asyncio
import resource
import select
import socket
from collections.abc import Callable
from typing import NamedTuple, cast

from xce.client import wire
from xce.model.errors import XceError

FIRST_FRAME_TIMEOUT = 60
_MAX_DESCRIPTORS = 65536  # each waiting command holds one
_READ_AHEAD = 256 * 1024
_HANG_UP_INTERVAL = 0.25


class ConnectionClosed(Exception):
    """The other side has closed the connection."""


class RetryLater(Exception):
    """The client must call again after a pause. Without a message, the daemon is too short of descriptors to wait."""


class Caller(NamedTuple):
    """A client's identity, from the kernel and, across hosts, from a certificate. It never comes from a message."""

    user: str
    host: str
    conf_dir: str  # where lsf.conf is on that host
    is_daemon: bool  # the user is the one who runs XCE there
    is_outdated: bool = False  # that host runs XCE 0.1.0


class Connection(asyncio.Protocol):
    """Sends and receives the frames of `xce.client.wire`, with back-pressure in both directions."""

    def __init__(self, on_open: Callable[["Connection"], None]) -> None:
        self.on_hang_up: Callable[[], object] | None = None
        self._on_open = on_open
        self._received = bytearray()
        self._wanted = 0
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._next_poll: asyncio.TimerHandle | None = None
        self._lost = asyncio.Event()
        self.is_lost = False
        self.is_cut_off = False  # it was lost with a node's channel, so the other side may be alive
        self.is_crowded = False  # the daemon is short of file descriptors, so no command may block on this connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket: socket.socket | None = transport.get_extra_info("socket")  # a tunnel has none
        if self._socket:
            self.uid = wire.peer_uid(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) >= self._wanted:
            self._arrived.set()
            if len(self._received) > _READ_AHEAD:
                self._transport.pause_reading()
                self._poll_for_hang_up()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._lost.set()
        self._arrived.set()
        self._writable.set()
        self._hang_up()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def receive(self, kinds: bytes) -> tuple[bytes, bytes]:
        """The next frame, which must be of one of `kinds`. Frames that came before a hang-up are still delivered."""
        await self._fill(wire.HEADER)
        kind, size = bytes(self._received[:1]), int.from_bytes(self._received[1 : wire.HEADER])
        if kind not in kinds:
            raise XceError("This is not XCE's protocol")
        if size > wire.MAX_FRAME:
            raise XceError(f"A message may have {wire.MAX_FRAME // 2**20} MiB; this one has {size:,} bytes")
        await self._fill(wire.HEADER + size)
        payload = bytes(self._received[wire.HEADER : wire.HEADER + size])
        del self._received[: wire.HEADER + size]
        return kind, payload

    async def receive_first(self, kinds: bytes) -> tuple[bytes, bytes]:
        """As `receive`, but raises TimeoutError if the other side keeps silent. Usually the frame is there already."""
        if len(self._received) >= wire.HEADER + int.from_bytes(self._received[1 : wire.HEADER]):
            return await self.receive(kinds)
        async with asyncio.timeout(FIRST_FRAME_TIMEOUT):
            return await self.receive(kinds)

    def post(self, kind: bytes, payload: bytes = b"") -> None:
        """Queue a frame without waiting for the other side to read."""
        if not self._transport.is_closing():
            self._transport.write(wire.frame(kind, payload))

    async def send(self, kind: bytes, payload: bytes = b"") -> None:
        self.post(kind, payload)
        await self._writable.wait()

    async def read(self) -> bytes:
        """Return the raw bytes that have arrived, once there are any."""
        await self._fill(1)
        data = bytes(self._received)
        self._received.clear()
        return data

    async def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
        await self._writable.wait()

    def close(self) -> None:
        self.on_hang_up = None
        self._transport.close()

    async def closed(self) -> None:
        """Return once the connection has ended, which after `close` is when all has been sent."""
        await self._lost.wait()

    def abort(self) -> None:
        """Close without sending what is left."""
        self._transport.abort()

    async def _fill(self, size: int) -> None:
        self._wanted = size
        while len(self._received) < size:
            if self.is_lost:
                raise ConnectionClosed
            self._arrived.clear()
            self._transport.resume_reading()
            await self._arrived.wait()

    def _poll_for_hang_up(self) -> None:
        """Poll for a disconnect, which the event loop cannot see while reading is paused."""
        if self.on_hang_up and self._socket and not self._transport.is_reading() and not self._transport.is_closing():
            poll = select.poll()
            poll.register(self._socket.fileno(), select.POLLHUP)
            if poll.poll(0):
                self._hang_up()
            else:
                if self._next_poll:
                    self._next_poll.cancel()
                self._next_poll = asyncio.get_running_loop().call_later(_HANG_UP_INTERVAL, self._poll_for_hang_up)

    def _hang_up(self) -> None:
        on_hang_up, self.on_hang_up = self.on_hang_up, None
        if on_hang_up:
            on_hang_up()


def allow_many_descriptors() -> None:
    """Raise the soft limit on open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_DESCRIPTORS)), hard))
