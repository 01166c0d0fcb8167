"""Asks the kernel which user is at the other end of a loopback TCP connection."""

import socket
import struct
from contextlib import suppress

_ESTABLISHED = "01"  # a closed socket is listed as root's
_TABLES = {"/proc/net/tcp": b"", "/proc/net/tcp6": bytes(10) + b"\xff\xff"}  # with the prefix of an IPv4 address


def peer_uid(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """The owner of the client's socket, or None if it has gone. That of an SSH tunnel is the user who logged in."""
    for path, prefix in _TABLES.items():
        wanted = [_as_listed(prefix, *client), _as_listed(prefix, *server), _ESTABLISHED]
        with suppress(FileNotFoundError), open(path) as table:
            for fields in map(str.split, table):
                if fields[1:4] == wanted:
                    return int(fields[7])
    return None


def _as_listed(prefix: bytes, host: str, port: int) -> str:
    words = struct.iter_unpack("=I", prefix + socket.inet_aton(host))
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
