"""Accepts connections on the daemon's UNIX socket."""

import asyncio
import logging
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xce.server.clients.connection import Connection
from xce.server.clients.socket_transport import SocketTransport
from xce.worker.os.locks import CHECK_INTERVAL, MissingFileTimer, is_deleted
from xce.worker.os.sockets import listen
from xce.worker.shortages import ShortageNotice

log = logging.getLogger("xce")

_RESERVED = 48  # descriptors for the journal, the log, the launcher and child processes
_BATCH = 64  # connections accepted in one turn of the event loop


class Acceptor:
    """Accepts as many clients as the limit on open files allows, and recreates the socket if it is deleted.

    Further clients wait in the kernel's backlog. Half of the capacity is reserved for short commands and the shepherds
    of interactive jobs: past it, a connection `is_crowded`, and a command that would block on it is told to retry.
    """

    def __init__(self, home: Path, path: Path, on_open: Callable[[Connection], None], mode: int = 0o600) -> None:
        self._path, self._on_open, self._mode = path, on_open, mode
        self._loop = asyncio.get_running_loop()
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = max(self._limit - _RESERVED, 8)
        self._clients = 0  # with an open descriptor
        self._notice = ShortageNotice(home, "clients", log.warning)
        self._absence = MissingFileTimer(path)
        self._home = os.open(home, os.O_PATH)
        self._socket = self._listen()
        self._is_accepting = False
        self._resume()
        self._timer = self._loop.call_later(CHECK_INTERVAL, self._check)

    def close(self) -> None:
        """Accept no more clients. Those that are connected stay so."""
        self._timer.cancel()
        self._pause()
        self._socket.close()
        self._notice.set(None)
        os.close(self._home)

    @property
    def _is_crowded(self) -> bool:
        return self._clients >= self._capacity // 2

    def _listen(self) -> socket.socket:
        listener = listen(self._path)
        listener.setblocking(False)
        self._path.chmod(self._mode)
        return listener

    def _pause(self) -> None:
        if self._is_accepting:
            self._is_accepting = False
            self._loop.remove_reader(self._socket)

    def _resume(self) -> None:
        if not self._is_accepting and self._socket.fileno() >= 0:
            self._is_accepting = True
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        for _ in range(_BATCH):
            if self._clients >= self._capacity:
                self._pause()
                return
            try:
                client, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._notice.set(f"Commands wait, because no connection can be accepted: {error.strerror}")
                self._pause()
                return
            if is_crowded := self._is_crowded:
                self._notice.set(
                    f"Waiting commands such as bsub -K and bwait are slower, because XCE may open only {self._limit} "
                    "files. Raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd) and restart XCE"
                )
            connection = Connection(self._on_open)
            connection.is_crowded = is_crowded
            self._clients += 1
            SocketTransport(client, connection, self._release).start()

    def _release(self) -> None:
        self._clients -= 1
        self._resume()

    def _check(self) -> None:
        self._timer = self._loop.call_later(CHECK_INTERVAL, self._check)
        if self._is_accepting and not self._is_crowded:
            self._notice.set(None)
        if self._absence.has_lasted() and not is_deleted(self._home):  # else the path may be another cluster's
            with suppress(OSError):
                listener = self._listen()
                self._pause()
                self._socket.close()
                self._socket = listener
                log.warning("The socket %s was deleted, and has been created again", self._path)
        self._resume()
