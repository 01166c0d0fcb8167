"""Reads what the C front end (`front_end.c`) has done of a command before it became the Python client."""

import _signal  # type: ignore[import-not-found]  # `signal` is slow to load
import _socket
import os

from xce.client import wire

PROGRAM = "xce-client"  # the script that the front end runs: PROGRAM RECORD,CONNECTION COMMAND ARGUMENT...
NOTHING_SENT = "-"  # in place of the two descriptors

# The record has the frames that were sent, printed or answered, and these. A front end may outlast an upgrade of the
# Python files, so their meanings must stay.
_IDENTITY = b"1"  # b"INODE SECONDS NANOSECONDS": see `wire.cluster_identity`
_WRITTEN = b"2"  # how many bytes of the first unhandled frame are printed
_UNHANDLED = b"3"  # the bytes that were received and not yet handled
_BLOCKED_SIGINT = b"4"


class Handover:
    """A call in progress."""

    def __init__(self, descriptors: str) -> None:
        record, connection = map(int, descriptors.split(","))
        os.set_inheritable(connection, False)
        self.identity: tuple[int, int] | None = None
        self.printed: list[tuple[bytes, bytes]] = []
        self.read: dict[bytes, tuple[bytes, bytes]] = {}
        self.written = 0
        frames = iter(_read_frames(record))
        for kind, payload in frames:
            if kind == wire.CALL:
                self.call = payload
            elif kind in (wire.OUT, wire.ERR):
                self.printed.append((kind, payload))
            elif kind == wire.READ:
                self.read[payload] = next(frames)
            elif kind == _IDENTITY:
                inode, seconds, nanoseconds = map(int, payload.split())
                self.identity = inode, seconds * 10**9 + nanoseconds
            elif kind == _WRITTEN:
                self.written = int(payload)
            elif kind == _UNHANDLED:
                self.channel = wire.Channel(_socket.socket(fileno=connection), payload)
            elif kind == _BLOCKED_SIGINT:
                _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])


def _read_frames(descriptor: int) -> list[tuple[bytes, bytes]]:
    frames = []
    with open(descriptor, "rb") as file:
        file.seek(0)
        while header := file.read(wire.HEADER):
            frames.append((header[:1], file.read(int.from_bytes(header[1:]))))
    return frames


def name_process(name: str) -> None:
    """Keep the command's name, by which ps, top and pkill know the process."""
    try:
        with open("/proc/self/comm", "wb", buffering=0) as file:
            file.write(name.encode())
    except OSError:
        pass
