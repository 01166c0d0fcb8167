"""A shepherd's connection to its launcher, or to the next launcher if that one dies."""

import os
import select
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from xce.model.job import Term
from xce.model.orders import Ended, Running
from xce.protocol.launcher import Channel, Close, Downward, decode_downward, encode
from xce.worker.os import sockets
from xce.worker.os.linux import signal_pipe
from xce.worker.spool import ShepherdFiles


class LauncherConnection:
    """The shepherd's socket to the launcher, and its event loop.

    `wait` is the only place where a shepherd sleeps. A message, a child's exit or a signal wakes it.
    """

    def __init__(self, sock: socket.socket, files: ShepherdFiles) -> None:
        self.inbox: deque[Downward] = deque()
        self.orphaned = False  # the launcher that forked this shepherd has died
        self.got_sigterm = False  # as when the machine shuts down
        self.client_gone: tuple[Term, str] | None = None  # why an interactive job has lost its client
        self._files = files
        self._readers: dict[int, Callable[[], object]] = {}
        self._signals = signal_pipe(signal.SIGCHLD, signal.SIGTERM)
        self._on_alarm: Callable[[], None] | None = None
        signal.signal(signal.SIGALRM, lambda *_: self._on_alarm and self._on_alarm())
        self._poll = select.poll()
        self._poll.register(self._signals, select.POLLIN)
        self._channel: Channel[Downward] | None = None
        self._last_result: Ended | None = None
        self._attach(sock)
        self._listener: socket.socket | None = None
        self._listen()

    def set_reader(self, fd: int, callback: Callable[[], object] | None) -> None:
        """Have `wait` call `callback` whenever `fd` is readable. None unregisters it."""
        if callback:
            self._readers[fd] = callback
            self._poll.register(fd, select.POLLIN)
        else:
            del self._readers[fd]
            self._poll.unregister(fd)

    def set_alarm(self, callback: Callable[[], None] | None) -> None:
        """Call `callback` from SIGALRM in 0.1 s. An exception that it raises interrupts a blocked system call."""
        self._on_alarm = callback
        signal.setitimer(signal.ITIMER_REAL, 0.1 if callback else 0)

    def wait(self, seconds: float | None) -> None:
        """Sleep for up to `seconds`, and queue the messages that arrive in `inbox`."""
        for fd, _ in self._poll.poll(None if seconds is None else max(0.0, seconds * 1000)):
            if fd == self._signals:
                self.got_sigterm |= signal.SIGTERM in os.read(fd, 4096)
            elif self._channel and fd == self._channel.fd:
                messages = self._channel.receive()
                if messages is None:
                    self._detach()
                    if not self._files.socket.exists():  # a cleaner of temporary files has deleted it
                        self._listen()
                        return
                else:
                    self.inbox += messages
            elif fd in self._readers:
                self._readers[fd]()
            elif self._listener and fd == self._listener.fileno():
                self._detach()
                self._attach(self._listener.accept()[0])
                return

    def is_cluster_deleted(self) -> bool:
        """Whether the cluster's folder has been deleted, so that no launcher can ever ask for a result."""
        return self._channel is None and not self._files.folder.exists()

    def report(self, running: Running) -> None:
        """Send a usage report, or drop it if the socket is full: a stalled launcher must not block monitoring."""
        if self._channel and self._channel.flush():
            self._channel.put(running)
            self._channel.flush()

    def finish(self, result: Ended, *, last: bool) -> None:
        """Send a job's result. With `last`, also tell the launcher to send no more jobs."""
        self._last_result = result
        if self.orphaned:
            self.save_result()
        if channel := self._channel:
            if last:
                channel.put(Close())
            channel.put(result)
            while not channel.flush():
                select.select([], [channel.fd], [])

    def save_result(self) -> bool:
        """Write the last result to disk for the next launcher, since the dead one may not have recorded it."""
        if self._last_result is None:
            return False
        with suppress(OSError):
            draft = self._files.result.with_suffix(".new")
            draft.write_bytes(encode(self._last_result))
            draft.replace(self._files.result)
        return True

    def _listen(self) -> None:
        with suppress(OSError):  # on a full disk the shepherd still works, but cannot be adopted
            old, self._listener = self._listener, sockets.listen(self._files.socket)
            self._poll.register(self._listener, select.POLLIN)
            if old:
                self._poll.unregister(old.fileno())
                old.close()

    def _attach(self, sock: socket.socket) -> None:
        self._channel = Channel(sock, decode_downward)
        self._poll.register(sock, select.POLLIN)

    def _detach(self) -> None:
        self.orphaned = True
        if self._channel:
            self._poll.unregister(self._channel.fd)
            self._channel.socket.close()
            self._channel = None
