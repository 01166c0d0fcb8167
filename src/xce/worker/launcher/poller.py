"""The launcher's epoll loop. asyncio would cost start-up time, and memory in every shepherd."""

import select
from collections.abc import Callable
from typing import Any

from xce.protocol.launcher import Channel


class Poller:
    """Calls readers for readable descriptors, and flushes channels that have unsent messages."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._to_flush: dict[int, Channel[Any]] = {}
        self._full: set[int] = set()

    def watch(self, fd: int, read: Callable[[], None]) -> None:
        """Call `read` when `fd` is readable. It must tolerate a call with nothing to read."""
        self._readers[fd] = read
        self._epoll.register(fd, select.EPOLLIN)

    def forget(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def close(self, channel: Channel[Any]) -> None:
        self.forget(channel.fd)
        self._to_flush.pop(channel.fd, None)
        self._full.discard(channel.fd)
        channel.socket.close()

    def send(self, channel: Channel[Any], message: object) -> None:
        channel.put(message)
        self._to_flush[channel.fd] = channel

    def flush_later(self, channel: Channel[Any]) -> None:
        self._to_flush[channel.fd] = channel

    def turn(self, timeout: float | None) -> None:
        """Run one iteration: flush the channels, wait for events, and call the readers."""
        for fd, channel in list(self._to_flush.items()):
            if channel.flush():
                del self._to_flush[fd]
                if fd in self._full:
                    self._full.remove(fd)
                    self._epoll.modify(fd, select.EPOLLIN)
            elif fd not in self._full:
                self._full.add(fd)
                self._epoll.modify(fd, select.EPOLLIN | select.EPOLLOUT)
        for fd, _ in self._epoll.poll(timeout):
            if read := self._readers.get(fd):
                read()
