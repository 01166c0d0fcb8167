"""The launcher's pool of shepherds: forks, reuses and adopts them, and cleans up after dead ones."""

import gc
import os
import resource
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from time import monotonic

from xce.model.job import Outcome, Term, Usage
from xce.model.orders import AttemptId, Ended, Report, Running, Terminate
from xce.protocol.launcher import Channel, Close, Control, Settings, Upward, decode_upward
from xce.worker.launcher import cleanup
from xce.worker.launcher.headroom import Headroom
from xce.worker.launcher.poller import Poller
from xce.worker.os import processes, sockets
from xce.worker.os.cgroups import Hierarchy
from xce.worker.os.linux import read
from xce.worker.shepherd.main import run_shepherd
from xce.worker.shepherd.monitor import REPORT_INTERVAL
from xce.worker.spool import LauncherFiles, ShepherdFiles

IDLE_TIMEOUT = 5.0
REPORT_TIMEOUT = 30.0  # seconds; a shepherd reports every few unless it is blocked, as on a dead file server
CLEANUP_TIMEOUT = 10.0  # seconds for killed processes to exit
CHECK_INTERVAL = 1.0  # between two checks for stopped shepherds
_OVERDUE = REPORT_INTERVAL + 0.5


class NoCapacity(Exception):
    """No job can start now, for lack of descriptors or processes. The message is a clause to follow "because"."""


class Shepherd:
    """The launcher's record of one shepherd process."""

    def __init__(self, files: ShepherdFiles, pid: int | None, channel: Channel[Upward] | None) -> None:
        self.files = files
        self.pid = pid  # None if it is not known
        self.channel = channel
        self.reusable = pid is not None  # not if an earlier launcher forked it
        self.settings: Settings | None = None
        self.attempt: AttemptId | None = None
        self.usage = Usage()
        self.ending: Terminate | None = None
        self.since = monotonic()  # when it last reported, was told to end its job, or died
        self.stopped_at: float | None = None  # when it was first found stopped after its last report


class ShepherdPool:
    """Assigns jobs to shepherds, forwards orders to them, and passes their reports to `report`."""

    def __init__(
        self,
        layout: LauncherFiles,
        name: str,
        hierarchy: Hierarchy | None,
        poller: Poller,
        report: Callable[[Report], None],
    ) -> None:
        self.busy: dict[AttemptId, Shepherd] = {}
        self._layout = layout
        self._names = (f"{name}-{number}" for number in count(1))
        self._hierarchy = hierarchy
        self._poller = poller
        self._report = report
        self._alive: set[Shepherd] = set()
        self._idle: list[Shepherd] = []  # the most recently used is last
        self._dead: list[Shepherd] = []
        self._children: set[int] = set()
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # a socket for each shepherd; jobs get the old limit back
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)
        self._headroom = Headroom(lambda: sum(not shepherd.usage.pid for shepherd in self.busy.values()))
        self._check_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self._alive or self._dead or self._children)

    def adopt(self, running: dict[AttemptId, str]) -> None:
        """Reconnect to the shepherds that earlier launchers left. `running` is from the launcher's log."""
        attempts = {name: attempt for attempt, name in running.items()}
        for name in attempts.keys() | os.listdir(self._layout.shepherds):
            shepherd = Shepherd(ShepherdFiles(self._layout, name), None, None)
            if name in attempts:
                shepherd.attempt = attempts[name]
                self.busy[attempts[name]] = shepherd
            else:  # a job that a full disk kept out of the log counts as lost, and may be run again
                cleanup.kill_strays(shepherd.files, self._children)
            try:
                sock = sockets.connect(shepherd.files.socket)
                shepherd.pid = sockets.peer_pid(sock)
                self._connect(shepherd, sock)
            except OSError:
                self._dead.append(shepherd)

    def warm_up(self) -> None:
        if not self._alive:
            with suppress(OSError):
                self._idle.append(self._fork())

    def assign(self, attempt: AttemptId, settings: Settings) -> tuple[str, Channel[Upward]]:
        """Take a shepherd for the job, and return its name and channel. After NoCapacity, try again later."""
        if cause := self._headroom.take(len(self._alive), needs_shepherd=not self._idle, is_first=not self.busy):
            raise NoCapacity(cause)
        try:
            shepherd = self._idle.pop() if self._idle else self._fork()
        except OSError as error:
            raise NoCapacity(f"the launcher cannot start a process: {error.strerror}") from None
        assert shepherd.channel
        if shepherd.settings is not settings:
            shepherd.settings = settings
            shepherd.channel.put(settings)
        shepherd.attempt, shepherd.usage = attempt, Usage()
        self.busy[attempt] = shepherd
        self._poller.flush_later(shepherd.channel)
        return shepherd.files.name, shepherd.channel

    def stop_idle(self) -> None:
        while self._idle:
            if channel := self._idle.pop().channel:
                self._poller.send(channel, Close())

    def forward(self, order: Control) -> None:
        shepherd = self.busy.get(order.attempt)
        if shepherd and shepherd.channel:
            self._poller.send(shepherd.channel, order)
            if isinstance(order, Terminate) and shepherd.ending is None:
                shepherd.ending, shepherd.since = order, monotonic()

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not os.WIFSTOPPED(status):
                    self._children.discard(pid)
                elif pid in self._children:  # `_check` handles adopted shepherds and repeated stops
                    os.kill(pid, signal.SIGCONT)
                    for shepherd in self._alive:
                        if shepherd.pid == pid and shepherd.attempt:
                            shepherd.stopped_at = shepherd.stopped_at or monotonic()

    def run_timers(self, *, closing: bool) -> float | None:
        """Retire idle shepherds, check live ones and clean up dead ones. Returns the seconds until the next call.

        One idle shepherd is kept unless `closing`.
        """
        now = monotonic()
        spare = 0 if closing else 1
        while len(self._idle) > spare and (closing or now - self._idle[0].since > IDLE_TIMEOUT):
            if channel := self._idle.pop(0).channel:
                self._poller.send(channel, Close())
        if now >= self._check_at or closing:
            self._check_at = now + CHECK_INTERVAL
            for shepherd in self._alive:
                self._check(shepherd, now)
        if self._dead:
            self._dead = [shepherd for shepherd in self._dead if not self._clean_up(shepherd)]
            return 0.02
        return self._check_at - now if self.busy or len(self._idle) > spare else None

    def _check(self, shepherd: Shepherd, now: float) -> None:
        """Continue a stopped shepherd, which would enforce no limit, and kill one that stays unresponsive.

        Its pid cannot have been reused: it is an unreaped child, or its connection was open in this iteration.
        """
        is_due = not shepherd.attempt or shepherd.ending or now - shepherd.since > _OVERDUE
        if shepherd.pid is None or not is_due or not (state := _state(shepherd.pid)):
            return
        if state in b"Tt":
            shepherd.stopped_at = (shepherd.stopped_at or now) if shepherd.attempt else None
            processes.send([shepherd.pid], signal.SIGCONT)
        silent_since = shepherd.stopped_at or (shepherd.since if shepherd.ending else now)
        if now - silent_since > REPORT_TIMEOUT:
            processes.send([shepherd.pid], signal.SIGKILL)

    def _fork(self) -> Shepherd:
        files = ShepherdFiles(self._layout, next(self._names))
        ours, theirs = socket.socketpair()
        with theirs:
            gc.freeze()  # so that the child's collector leaves shared pages alone
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if pid == 0:
                self._become_shepherd(theirs, files)
        shepherd = Shepherd(files, pid, None)
        self._children.add(pid)
        self._connect(shepherd, ours)
        return shepherd

    def _become_shepherd(self, sock: socket.socket, files: ShepherdFiles) -> None:
        try:
            signal.set_wakeup_fd(-1)
            os.dup2(sock.fileno(), 3, inheritable=False)
            os.closerange(4, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            run_shepherd(socket.socket(fileno=3), self._layout, files, self._hierarchy)
        except BaseException:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S")
            os.write(2, f"{stamp} Shepherd {files.name} crashed\n{traceback.format_exc()}".encode(errors="replace"))
        finally:
            os._exit(0)

    def _connect(self, shepherd: Shepherd, sock: socket.socket) -> None:
        shepherd.channel = Channel(sock, decode_upward)
        self._alive.add(shepherd)
        self._poller.watch(shepherd.channel.fd, lambda: self._read(shepherd))

    def _read(self, shepherd: Shepherd) -> None:
        assert shepherd.channel
        messages = shepherd.channel.receive()
        shepherd.since, shepherd.stopped_at = monotonic(), None
        if messages is None:
            self._poller.close(shepherd.channel)
            shepherd.channel = None
            self._alive.remove(shepherd)
            if shepherd in self._idle:
                self._idle.remove(shepherd)
            self._dead.append(shepherd)
        for message in messages or ():
            match message:
                case Close():
                    shepherd.reusable = False
                case Running():
                    shepherd.usage = message.usage
                    self._report(message)
                case Ended() if message.attempt == shepherd.attempt:
                    self._release(shepherd, message)
                    if shepherd.reusable:
                        self._idle.append(shepherd)

    def _release(self, shepherd: Shepherd, result: Ended) -> None:
        del self.busy[result.attempt]
        shepherd.attempt = shepherd.ending = None
        self._report(result)

    def _clean_up(self, shepherd: Shepherd) -> bool:
        """Advance the clean-up after a dead shepherd, and return whether it is complete.

        Its job is reported as lost only after the job's processes have exited.
        """
        in_time = monotonic() - shepherd.since < CLEANUP_TIMEOUT
        if shepherd.attempt is not None:
            result = cleanup.saved_result(shepherd.files)
            if result is None or result.attempt != shepherd.attempt:
                is_early = monotonic() - shepherd.since < CLEANUP_TIMEOUT / 2
                if cleanup.kill_strays(shepherd.files, self._children, spare_helpers=is_early) and in_time:
                    return False
                result = Ended(shepherd.attempt, self._lost(shepherd.ending), shepherd.usage)
            self._release(shepherd, result)
            return False  # the result must reach the log before its file is deleted
        return cleanup.remove(shepherd.files) or not in_time

    def _lost(self, ending: Terminate | None) -> Outcome:
        if ending:
            return Outcome(time.time(), term=ending.term, detail=ending.detail)
        detail = (
            "The job's shepherd process was killed or crashed, or its host restarted, so the job's result is "
            f"unknown. A crash is logged in {os.fsencode(self._layout.log).decode(errors='replace')} on that host."
        )
        return Outcome(time.time(), term=Term.LOST, detail=detail)


def _state(pid: int) -> bytes:
    """The process's state letter, or nothing if it has gone."""
    try:
        return read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
    except OSError:
        return b""
