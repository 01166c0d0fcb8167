"""Copies a job's output file for bpeek, and controls the terminal for interactive jobs."""

import os
import select
import signal
import stat
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from xce.client import wire
from xce.client.wire import Channel

Write = Callable[[int, bytes], None]  # takes an offset in the file, and the data there

_CHUNK = 65536
_FOLLOW_INTERVAL = 0.1


def peek(channel: Channel, wanted: bytes, write: Write, resume_at: int | None = None) -> tuple[bytes, bytes]:
    """Copy a growing file to `write` until the daemon says that it is complete. Returns the reply frame."""
    last, _, path = wanted.partition(b" ")
    offset = -int(last) if resume_at is None else resume_at
    if int(last) < 0:  # only check the file: read one byte at most, and discard it
        offset, write = -1, lambda _offset, _data: None
    while True:
        last_round = channel.has_frame()
        if last_round:
            channel.receive()
        copied = _copy(path, offset, write)
        if last_round:
            return (wire.ERROR, copied.encode()) if isinstance(copied, str) else (wire.ANSWER, b"")
        if isinstance(copied, int):  # else the job may have yet to create the file
            offset = copied
        if select.select([channel.socket], [], [], _FOLLOW_INTERVAL)[0]:
            channel.fill()


def _copy(path: bytes, offset: int, write: Write) -> int | str:
    """Copy from `offset`, which counts from the end if negative. Returns the new offset, or an error message."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        return f"{os.fsdecode(path)!a}: {error.strerror}"
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return f"{os.fsdecode(path)!a} is not a regular file"
        offset = 0 if status.st_size < abs(offset) else offset + status.st_size * (offset < 0)
        while offset < status.st_size and (data := os.pread(descriptor, _CHUNK, offset)):
            write(offset, data)
            offset += len(data)
        return offset
    finally:
        os.close(descriptor)


def window_size() -> bytes:
    """The terminal's rows and columns; 0 if there is none."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            size = os.get_terminal_size(descriptor)
            return b"%d %d" % (size.lines, size.columns)
    return b"0 0"


@contextmanager
def raw_terminal() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    for fatal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(fatal, signal.default_int_handler)  # so that the terminal is restored on the way out
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
