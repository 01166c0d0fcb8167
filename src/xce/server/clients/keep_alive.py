"""Keeps a client's connection to a private daemon open for its next request."""

import asyncio
import resource

from xce.client import wire
from xce.server.clients.connection import Connection

IDLE_TIMEOUT = 60  # seconds
MAX_IDLE = 256
_DESCRIPTORS_PER_IDLE = 16  # under a low limit on open files, idle connections get this small a share


class KeepAlive:
    """The idle connections. A new one beyond their limit replaces the oldest."""

    def __init__(self, stopping: asyncio.Event) -> None:
        self._stopping = stopping
        self._limit = min(MAX_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_IDLE)
        self._idle: dict[Connection, asyncio.TimerHandle] = {}  # oldest first

    async def next_request(self, connection: Connection) -> bytes | None:
        """Wait for another request. None if the connection was dropped instead, and the client told to ask again."""
        self._idle[connection] = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self._drop, connection)
        if len(self._idle) > self._limit:
            self._drop(next(iter(self._idle)))
        try:
            _, payload = await connection.receive(wire.REQUEST)
        except asyncio.CancelledError:
            self._drop(connection)
            raise
        else:
            if self._stopping.is_set():
                self._drop(connection)
            return payload if connection in self._idle else None
        finally:
            if timer := self._idle.pop(connection, None):
                timer.cancel()

    def _drop(self, connection: Connection) -> None:
        """Close an idle connection. A request may be on its way, so the last frame says that none was served."""
        if timer := self._idle.pop(connection, None):
            timer.cancel()
            connection.post(wire.RETRY)
            connection.close()
