"""Copies a job's output and input on the client's side, for bpeek and interactive jobs."""

import os
import select
import signal
import socket
import stat
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from xce.client import wire
from xce.client.wire import Channel

Write = Callable[[int, bytes], None]

_CHUNK = 65536
_FOLLOW_INTERVAL = 0.1


def peek(channel: Channel, wanted: bytes, write: Write) -> tuple[bytes, bytes]:
    """Copy a growing file to standard output until the daemon says that it is complete. Returns the reply frame."""
    last, _, path = wanted.partition(b" ")
    offset = -int(last)
    if int(last) < 0:  # only check the file: read one byte at most, and discard it
        offset, write = -1, lambda _descriptor, _data: None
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
            write(1, data)
            offset += len(data)
        return offset
    finally:
        os.close(descriptor)


def attach(channel: Channel, terminal: bool, write: Write) -> None:
    """Relay input, output and the window size until the daemon releases the client."""
    with ExitStack() as stack:
        resized = stack.enter_context(_resizes())
        if terminal and os.isatty(0):
            stack.enter_context(raw_terminal())
        unsent = _relay(channel, resized, write)
    with suppress(ConnectionError):
        channel.socket.sendall(unsent)


def _relay(channel: Channel, resized: int, write: Write) -> bytes:
    """The relay's loop. Returns the unsent bytes. Sending never blocks, since a job may write much before it reads."""
    unsent = _window()
    input_open = True
    while True:
        while channel.has_frame():
            kind, payload = channel.receive()
            if kind == wire.RELEASE:
                return unsent
            write(1 if kind == wire.OUT else 2, payload)
        daemon = channel.socket.fileno()
        sources = [daemon, resized, *([0] if input_open and not unsent else [])]
        readable, writable, _ = select.select(sources, [daemon] if unsent else [], [])
        if writable:
            with suppress(BlockingIOError, ConnectionError):
                unsent = unsent[channel.socket.send(unsent, socket.MSG_DONTWAIT) :]
        if resized in readable:
            os.read(resized, _CHUNK)
            unsent += _window()
        if 0 in readable:
            try:
                data = os.read(0, _CHUNK)
            except OSError:
                data = b""
            input_open = bool(data)
            unsent += wire.frame(wire.INPUT, data)
        if daemon in readable:
            channel.fill()


def _window() -> bytes:
    return wire.frame(wire.WINDOW, window_size())


def window_size() -> bytes:
    """The terminal's rows and columns; 0 if there is none."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            size = os.get_terminal_size(descriptor)
            return b"%d %d" % (size.lines, size.columns)
    return b"0 0"


@contextmanager
def _resizes() -> Iterator[int]:
    """A descriptor that becomes readable when the window changes size."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(-1)
        os.close(reader)
        os.close(writer)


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
