"""The client's end of an interactive job's streams, which outlives its connections to the daemon."""

import os
import select
import signal
import time
from collections import deque
from contextlib import ExitStack
from socket import socket

from xce.client import wire, write
from xce.client.streams import raw_terminal, window_size
from xce.client.wire import Channel, ClientError
from xce.protocol.resumable import CHUNK, INPUT_WINDOW, MORE, RESUMABLE, PeerStateLost, Stream

_MAX_UNWRITTEN = 2**18  # bytes of output, past which the job is held back
_SILENCE = 5.0  # seconds without a confirmation, after which the user is told of an outage
_ESCAPE = b"\r~."  # as in ssh. It works only during an outage, when Ctrl-C is kept for the job


class Attachment:
    """Copies input, output and the window size. No step blocks, so it reconnects even while nobody reads its output."""

    def __init__(self, *, is_terminal: bool) -> None:
        self._is_terminal = is_terminal and os.isatty(0)
        self._stream = Stream()
        self._raw_mode: ExitStack | None = None
        self._resized = _resize_pipe()
        self._is_resized = self._is_input_open = True
        self._input = bytearray()  # read, and not yet sent
        self._has_sent_end = False
        self._credit = INPUT_WINDOW
        self._output: deque[tuple[int, memoryview]] = deque()
        self._unwritten = 0
        self._typed_in_outage: bytes | None = None  # the last keys, once the user has been told of an outage
        self._heard_at = 0.0
        self.is_resumable = False

    def relay(self, channel: Channel, mode: bytes) -> bytes | None:
        """Serve one connection. Returns None once the job has ended, or else the daemon's reason to call again."""
        stream = self._stream
        if self.is_resumable and not mode.endswith(RESUMABLE):
            raise ClientError("The cluster's new leader runs an older XCE, which cannot continue an interactive job")
        self.is_resumable = mode.endswith(RESUMABLE)
        if self._is_terminal and not self._raw_mode:
            self._raw_mode = ExitStack()
            self._raw_mode.enter_context(raw_terminal())
        stream.attach(socket(fileno=os.dup(channel.socket.fileno())))
        if not self.is_resumable:
            stream.make_plain()
        try:
            return self._relay(channel)
        except PeerStateLost:
            raise ClientError("The job's host has lost track of its input and output") from None
        finally:
            stream.detach()
            channel.socket.setblocking(True)

    def _relay(self, channel: Channel) -> bytes | None:
        stream, self._heard_at = self._stream, time.monotonic()
        while True:
            while channel.has_frame():
                kind, payload = channel.receive()
                if kind in (wire.RELEASE, wire.RETRY):
                    return payload if kind == wire.RETRY else None
                self._heard_at, self._typed_in_outage = time.monotonic(), None
                if stream.take(kind, payload):
                    self._take(kind, payload)
            stream.is_paused = self._unwritten >= _MAX_UNWRITTEN
            may_read = self.is_resumable or not stream.is_paused
            if stream.is_delivered:
                self._heard_at = time.monotonic()
            elif self.is_resumable and time.monotonic() > self._heard_at + _SILENCE:
                self.report_outage("The cluster or the job's host does not answer")
            self._send_input()
            events = select.POLLIN * may_read | select.POLLOUT * (not stream.flush())
            if self.poll(channel, events, None if stream.is_delivered else 1):
                channel.fill()

    def poll(self, channel: Channel | None, events: int, seconds: float | None) -> bool:
        """Wait once, and serve the standard streams. Returns whether the channel is readable or closed."""
        poll, daemon = select.poll(), channel.socket.fileno() if channel else None
        poll.register(self._resized, select.POLLIN)
        if daemon is not None:
            poll.register(daemon, events)
        if self._is_input_open and len(self._input) < CHUNK and (self._raw_mode or not self._is_terminal):
            poll.register(0, select.POLLIN)
        if self._output:
            poll.register(self._output[0][0], select.POLLOUT)
        is_readable = False
        for descriptor, happened in poll.poll(None if seconds is None else seconds * 1000):
            if descriptor == daemon:
                is_readable = happened != select.POLLOUT
            elif descriptor == self._resized:
                self._is_resized = bool(os.read(descriptor, CHUNK))
            elif descriptor == 0:
                self._read_input()
            else:
                self._write_output()
        return is_readable

    def report_outage(self, why: str) -> None:
        if self._typed_in_outage is None:
            self._typed_in_outage = b"\r"
            text = f"bsub: {why}. Waiting to reconnect to the job."
            text = f"\r\n{text} To give up, type Enter ~ .\r\n" if self._raw_mode else f"{text}\n"
            self._take(wire.ERR, text.encode(errors="backslashreplace"))

    def restore_terminal(self) -> None:
        if self._raw_mode:
            self._raw_mode.close()
            self._raw_mode = None

    def finish_output(self) -> None:
        """Write all output that has arrived, and restore the terminal."""
        while self._output:
            descriptor, data = self._output.popleft()
            write(descriptor, bytes(data))
        self._unwritten = 0
        self.restore_terminal()

    def _take(self, kind: bytes, payload: bytes) -> None:
        if kind == MORE:
            self._credit += 1
        elif payload:
            self._output.append((1 if kind == wire.OUT else 2, memoryview(payload)))
            self._unwritten += len(payload)

    def _write_output(self) -> None:
        """Write what the descriptor takes without blocking, in pieces that a writable pipe always has room for."""
        descriptor, data = self._output.popleft()
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        while data and poll.poll(0):
            write(descriptor, piece := bytes(data[: select.PIPE_BUF]))
            data = data[len(piece) :]
            self._unwritten -= len(piece)
        if data:
            self._output.appendleft((descriptor, data))

    def _read_input(self) -> None:
        try:
            data = os.read(0, CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._is_input_open = bool(data)
        self._input += data
        if self._raw_mode and self._typed_in_outage is not None:
            self._typed_in_outage = self._typed_in_outage[-len(_ESCAPE) :] + data
            if _ESCAPE in self._typed_in_outage:
                raise KeyboardInterrupt

    def _send_input(self) -> None:
        stream = self._stream
        if self._is_resized:
            self._is_resized = False
            stream.put(wire.WINDOW, window_size())
        while (stream.has_room if stream.is_plain else self._credit) and not self._has_sent_end:
            if self._is_input_open and not self._input:
                break
            stream.put(wire.INPUT, bytes(self._input))
            self._has_sent_end = not self._input
            self._input.clear()
            self._credit -= 1


def _resize_pipe() -> int:
    """A descriptor that becomes readable when the window changes size."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader
