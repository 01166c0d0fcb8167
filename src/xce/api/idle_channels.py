"""The connections that a process keeps open between its requests to private daemons."""

import os
import weakref
from typing import NamedTuple

from xce.client.wire import Channel

MAX_IDLE = 8  # in one process, however many clients it has


class _Route(NamedTuple):
    """What must stay the same for a connection to be reused."""

    pid: int
    uid: int  # the daemon identified its caller when it accepted the connection
    socket_file: tuple[int, int]  # device and inode: a new cluster may be in the folder while the old daemon still runs


# Oldest first. Whoever pops a channel owns it. That needs no lock, on which a fork or a finalizer could deadlock.
_idle: dict[Channel, tuple[object, _Route]] = {}


class IdleChannels:
    """One client's idle connections. Threads may share it. A forked child and a pickled copy start with none."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._owner = object()
        self._finalizer = weakref.finalize(self, _close_all_of, self._owner)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return IdleChannels, (self._path,)

    def route(self) -> _Route | None:
        """The route that a connection opened now would have. None if no daemon has a socket."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return _Route(os.getpid(), os.geteuid(), (status.st_dev, status.st_ino))

    def take(self, route: _Route | None) -> Channel | None:
        """Remove and return the latest connection with this route. Those with another are closed."""
        for channel, (owner, earlier) in reversed(_idle.copy().items()):
            if owner is self._owner:
                if earlier != route:
                    _close(channel)
                elif _idle.pop(channel, None):
                    return channel
        return None

    def put(self, channel: Channel, route: _Route) -> None:
        """Keep a connection that has no request under way. `route` is from before it was opened."""
        if not self._finalizer.alive:  # the interpreter is exiting
            channel.close()
            return
        _idle[channel] = (self._owner, route)
        for oldest in list(_idle)[:-MAX_IDLE]:
            _close(oldest)

    def close(self) -> None:
        _close_all_of(self._owner)


def _close(channel: Channel) -> None:
    if _idle.pop(channel, None):
        channel.close()


def _close_all_of(owner: object) -> None:
    for channel, (each, _) in _idle.copy().items():
        if each is owner:
            _close(channel)


def _close_all() -> None:
    for channel in _idle.copy():
        _close(channel)


os.register_at_fork(after_in_child=_close_all)
