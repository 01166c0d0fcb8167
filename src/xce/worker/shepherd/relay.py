"""Relays an interactive job's streams to the user's client, through the daemon.

A frame is a type byte, a four-byte length and a payload. Each direction has its own thread, so a slow reader blocks
nothing else. The threads end when the shepherd exits.
"""

import os
import socket
import termios
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, Thread

from xce.model.orders import AttemptId
from xce.worker.os import sockets

_WINDOW_TIMEOUT = 2.0


class Relay:
    """The pipes or pseudo-terminal of `bsub -I`, and the threads that copy between them and the daemon."""

    def __init__(self, daemon_socket: Path, attempt: AttemptId, *, terminal: bool) -> None:
        self.socket = sockets.connect(daemon_socket)
        self._sending = Lock()
        self._sized = Event()
        self._daemon_answered = False
        self._copies: dict[bytes, int] = {}  # by the kind of frame: a file that also gets it
        self._send(b"J", b"%d %d %d" % attempt)
        self.terminal: bytes | None = None
        if terminal:
            self._input, slave = os.openpty()
            self.terminal = os.fsencode(os.ttyname(slave))
            self.fds = dict.fromkeys(range(3), slave)
            outputs = {b"o": self._input}
        else:
            (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.fds = {0: stdin, 1: stdout, 2: stderr}
            outputs = {b"o": out, b"e": err}
        self._pumps = [_thread(self._pump_output, kind, fd) for kind, fd in outputs.items()]
        _thread(self._pump_input)

    def copy_output(self, files: Mapping[int, int]) -> None:
        """Also write the job's output to these descriptors, by stream number. A terminal's is all stream 1."""
        output, errors = files.get(1), files.get(2, files.get(1))
        self._copies = {kind: fd for kind, fd in ((b"o", output), (b"e", errors)) if fd is not None}

    def wait_for_client(self) -> None:
        """Wait for the client's window size, so that a program that asks at once gets the right one."""
        if self.terminal:
            self._sized.wait(_WINDOW_TIMEOUT)

    def close_job_side(self) -> None:
        for fd in set(self.fds.values()):
            os.close(fd)

    def delivered(self) -> bool:
        """Whether all output has been sent, and the daemon has answered, so that the result cannot overtake it."""
        return self._daemon_answered and not any(pump.is_alive() for pump in self._pumps)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _send(self, kind: bytes, payload: bytes) -> None:
        with self._sending:
            self.socket.sendall(kind + len(payload).to_bytes(4) + payload)

    def _pump_output(self, kind: bytes, fd: int) -> None:
        with suppress(OSError):  # a terminal ends with EIO
            while data := os.read(fd, 2**16):
                if kind in self._copies:
                    _write(self._copies[kind], data)
                with suppress(OSError):  # keep draining after the client has gone, or the job would block
                    self._send(kind, data)

    def _pump_input(self) -> None:
        is_open = at_line_start = True
        with suppress(OSError), self.socket.makefile("rb") as frames:
            while len(head := frames.read(5)) == 5:
                kind, payload = head[:1], frames.read(int.from_bytes(head[1:]))
                self._daemon_answered = True
                if kind == b"w":
                    self._resize(payload)
                elif kind == b"i" and is_open and payload:
                    self._feed(payload)
                    at_line_start = payload.endswith((b"\n", b"\r"))
                elif kind == b"i" and is_open:
                    is_open = False
                    if self.terminal:
                        self._feed(b"\x04" if at_line_start else b"\x04\x04")  # the first only ends the line
                    else:
                        os.close(self._input)
        self._daemon_answered = True  # closing the connection counts as an answer

    def _feed(self, data: bytes) -> None:
        _write(self._input, data)

    def _resize(self, payload: bytes) -> None:
        if self.terminal:
            resize_terminal(self._input, payload)
        self._sized.set()


def resize_terminal(terminal: int, size: bytes) -> None:
    """`size` is the client's rows and columns, with a space between."""
    with suppress(ValueError, OverflowError, termios.error):
        rows, columns = map(int, size.split())
        termios.tcsetwinsize(terminal, (rows, columns) if rows and columns else (24, 80))


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]


def _thread(target: Callable[..., None], *arguments: object) -> Thread:
    thread = Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
