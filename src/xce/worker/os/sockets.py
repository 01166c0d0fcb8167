"""Unix sockets at paths of any length. The kernel allows 108 bytes, so the folder is addressed by a descriptor."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def listen(path: Path) -> socket.socket:
    """A blocking, listening socket. It replaces whatever is at `path`, so hold a lock that makes the path yours."""
    draft = path.with_suffix(".new")  # renamed into place, since a missing socket means a shutdown
    draft.unlink(missing_ok=True)
    with _socket_for(draft) as (sock, address):
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
        draft.rename(path)
    return sock


def connect(path: Path) -> socket.socket:
    """A blocking, connected socket. FileNotFoundError or ConnectionRefusedError means that nobody listens."""
    with _socket_for(path) as (sock, address):
        sock.connect(address)
    return sock


def peer_pid(sock: socket.socket) -> int | None:
    """The process at the other end. None if it is in another PID namespace."""
    return memoryview(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("i")[0] or None


@contextmanager
def _socket_for(path: Path) -> Iterator[tuple[socket.socket, str]]:
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        sock = socket.socket(socket.AF_UNIX)
        try:
            yield sock, f"/proc/self/fd/{folder}/{path.name}"
        except BaseException:
            sock.close()
            raise
    finally:
        os.close(folder)
