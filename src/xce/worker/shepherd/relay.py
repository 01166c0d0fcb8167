"""Relays an interactive job's streams to the user's client, through the daemon.

One thread polls the job's pipes and the connection, so the streams flow even while the shepherd is blocked on a file.
While the client is cut off, the thread keeps reconnecting, and a job that has filled the stream's window blocks.
"""

import math
import os
import select
import termios
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from socket import SHUT_RDWR
from threading import Event, Thread
from time import monotonic

from xce.model.orders import AttemptId
from xce.protocol.resumable import CHUNK, ERR, INPUT, INPUT_WINDOW, MORE, OUT, WINDOW
from xce.worker.os import sockets
from xce.worker.shepherd.client_link import ClientLink

_WINDOW_TIMEOUT = 2.0
_RETRY_INTERVAL = 0.25  # seconds between two tries to connect


class Relay:
    """The pipes or pseudo-terminal of `bsub -I`, and the thread that copies between them and the daemon."""

    def __init__(self, daemon_socket: Path, attempt: AttemptId, *, terminal: bool) -> None:
        self.link = ClientLink(attempt)
        self.gone_event = os.eventfd(0)  # readable once `link.gone` is set
        self._daemon_socket = daemon_socket
        self._retry_at = 0.0
        self._sized, self._delivered = Event(), Event()
        self._copies: dict[bytes, int] = {}  # by the kind of frame: a file that also gets it
        self._unfed: deque[bytes] = deque()  # input that the job has yet to take; empty at its end
        self._at_line_start = self._wants_input = True
        self._input: int | None
        self.terminal: bytes | None = None
        if terminal:
            self._master, slave = os.openpty()
            self._input = os.dup(self._master)
            self.terminal = os.fsencode(os.ttyname(slave))
            self.fds = dict.fromkeys(range(3), slave)
            self._outputs = {self._master: OUT}
        else:
            (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.fds = {0: stdin, 1: stdout, 2: stderr}
            self._outputs = {out: OUT, err: ERR}
        os.set_blocking(self._input, False)
        self._connect()  # now, since the shepherd will soon act as the job's user for a while
        Thread(target=self._run, daemon=True).start()

    def copy_output(self, files: Mapping[int, int]) -> None:
        """Also write the job's output to these descriptors, by stream number. A terminal's is all stream 1."""
        output, errors = files.get(1), files.get(2, files.get(1))
        self._copies = {kind: fd for kind, fd in ((OUT, output), (ERR, errors)) if fd is not None}

    def wait_for_client(self) -> None:
        """Wait for the client's window size, so that a program that asks at once gets the right one."""
        if self.terminal:
            self._sized.wait(_WINDOW_TIMEOUT)

    def close_job_side(self) -> None:
        self._wants_input = False  # or endless input would keep the stream from ever being confirmed whole
        for fd in set(self.fds.values()):
            os.close(fd)

    def delivered(self) -> bool:
        """Whether all output has reached the client, or at least a daemon that passes it on before the result."""
        return self._delivered.is_set()

    def is_cut_off(self) -> bool:
        return not (self.link.is_answered or self.link.gone)

    def close(self) -> None:
        """Close the connection, so that the daemon stops waiting for output. The thread ends with the shepherd."""
        self._retry_at = math.inf
        with suppress(OSError):
            if sock := self.link.stream.socket:
                sock.shutdown(SHUT_RDWR)

    def _run(self) -> None:
        link, is_reported = self.link, False
        while True:
            self._poll_once()
            if link.gone and not is_reported:
                is_reported = True
                os.eventfd_write(self.gone_event, 1)

    def _connect(self) -> None:
        self._retry_at = monotonic() + _RETRY_INTERVAL
        with suppress(OSError):
            self.link.connect(sockets.connect(self._daemon_socket))

    def _poll_once(self) -> None:
        link, stream, poll = self.link, self.link.stream, select.poll()
        if not (stream.socket or link.gone) and monotonic() >= self._retry_at:
            self._connect()
        may_read = len(self._unfed) <= INPUT_WINDOW  # only an older client sends more
        if stream.socket:
            events = select.POLLIN * may_read | select.POLLOUT * (not link.flush())
            poll.register(stream.socket, events | select.POLLRDHUP)
        if not self._outputs and link.is_delivered:
            self._delivered.set()
        if self._unfed and self._input is not None:
            poll.register(self._input, select.POLLOUT)
        for fd in self._outputs if stream.has_room or link.gone else ():
            poll.register(fd, select.POLLIN)
        for fd, events in poll.poll(None if stream.socket or link.gone else _RETRY_INTERVAL * 1000):
            if fd in self._outputs:
                self._forward_output(fd)
            elif fd == self._input:
                self._feed(is_closed=not events & select.POLLOUT)
            elif events != select.POLLOUT and stream.socket and fd == stream.socket.fileno():
                self._receive()

    def _receive(self) -> None:
        for kind, payload in self.link.receive():
            if kind == WINDOW:
                if self.terminal:
                    resize_terminal(self._master, payload)
                self._sized.set()
            elif kind == INPUT and self._input is not None:
                if self.terminal and not payload:
                    payload = b"\x04" if self._at_line_start else b"\x04\x04"  # the first only ends the line
                self._at_line_start = payload.endswith((b"\n", b"\r"))
                self._unfed.append(payload)

    def _feed(self, *, is_closed: bool) -> None:
        assert self._input is not None
        try:
            rest = self._unfed[0][os.write(self._input, self._unfed[0]) :]
        except BlockingIOError:
            if not is_closed:
                return
            rest = b""
        except OSError:  # the job has closed its input
            rest = b""
        if rest:
            self._unfed[0] = rest
        elif not self._unfed.popleft():
            os.close(self._input)
            self._input = None
        elif self._wants_input and not (self.link.stream.is_plain or self.link.gone):
            self.link.stream.put(MORE)

    def _forward_output(self, fd: int) -> None:
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return
        except OSError:  # a terminal ends with EIO
            data = b""
        kind = self._outputs[fd]
        if not data:
            del self._outputs[fd]
            return
        if kind in self._copies:
            _write(self._copies[kind], data)
        if not self.link.gone:  # keep draining after the client has gone, or the job would block
            self.link.stream.put(kind, data)


def resize_terminal(terminal: int, size: bytes) -> None:
    """`size` is the client's rows and columns, with a space between."""
    with suppress(ValueError, OverflowError, termios.error):
        rows, columns = map(int, size.split())
        termios.tcsetwinsize(terminal, (rows, columns) if rows and columns else (24, 80))


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]
