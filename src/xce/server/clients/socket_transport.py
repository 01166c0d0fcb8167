"""The transport of an accepted connection."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

_READ_SIZE = 2**16
_HIGH_WATER, _LOW_WATER = 2**16, 2**14  # unsent bytes at which the protocol's writing is paused, and resumed


class SocketTransport(asyncio.Transport):
    """Connects a socket to a protocol, and passes on at once what the client has already sent.

    asyncio's own transport needs a task and four iterations of the event loop for that, a sixth of a bsub's cost.
    """

    def __init__(self, sock: socket.socket, protocol: asyncio.Protocol, on_closed: Callable[[], None]) -> None:
        super().__init__({"socket": sock})
        sock.setblocking(False)
        self._socket, self._fd = sock, sock.fileno()
        self._protocol, self._on_closed = protocol, on_closed
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._is_reading = self._is_writing_paused = self._is_closing = self._is_lost = False

    def start(self) -> None:
        try:
            self._protocol.connection_made(self)
        except BaseException:
            self.abort()
            raise
        self.resume_reading()
        if self._is_reading:
            self._read()

    def is_reading(self) -> bool:
        return self._is_reading

    def is_closing(self) -> bool:
        return self._is_closing

    def pause_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._fd)

    def resume_reading(self) -> None:
        if not (self._is_reading or self._is_closing):
            self._is_reading = True
            self._loop.add_reader(self._fd, self._read)

    def write(self, data: Any) -> None:
        if self._is_lost:
            return
        if not self._unsent:
            data = memoryview(data)[self._send(data) :]
            if not data or self._is_lost:
                return
            self._loop.add_writer(self._fd, self._flush)
        self._unsent += data
        if len(self._unsent) > _HIGH_WATER and not self._is_writing_paused:
            self._is_writing_paused = True
            self._protocol.pause_writing()

    def close(self) -> None:
        """Close once everything has been sent."""
        self._is_closing = True
        self.pause_reading()
        if not self._unsent:
            self.abort()

    def abort(self) -> None:
        if not self._is_lost:
            self._is_closing = self._is_lost = True
            self.pause_reading()
            if self._unsent:
                self._unsent.clear()
                self._loop.remove_writer(self._fd)
            self._loop.call_soon(self._finish)

    def _finish(self) -> None:
        try:
            self._protocol.connection_lost(None)
        finally:
            del self._protocol  # which refers to this transport
            self._socket.close()
            self._on_closed()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            self.abort()
            return
        if data:
            self._protocol.data_received(data)
        else:
            self.close()

    def _send(self, data: bytes | bytearray) -> int:
        """Send what the socket accepts, and return how much that was. An error ends the connection."""
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            self.abort()
            return 0

    def _flush(self) -> None:
        del self._unsent[: self._send(self._unsent)]
        if self._is_lost:
            return
        if self._is_writing_paused and len(self._unsent) <= _LOW_WATER:
            self._is_writing_paused = False
            self._protocol.resume_writing()
        if not self._unsent:
            self._loop.remove_writer(self._fd)
            if self._is_closing:
                self.abort()
