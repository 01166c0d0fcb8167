"""The launcher's keepers: forking, adopting, retiring and burying them."""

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
from xce.worker import processes, remains, sockets
from xce.worker.cgroups import Hierarchy
from xce.worker.headroom import Headroom
from xce.worker.keeper import keep
from xce.worker.linux import read
from xce.worker.poller import Poller
from xce.worker.spool import KeeperFiles, Layout
from xce.worker.watch import REPORT_INTERVAL
from xce.worker.wire import Channel, Close, Control, Settings, Upward, decode_upward

IDLE_LIFE = 5.0
SILENCE = 30.0  # a keeper reports every few seconds unless the kernel holds it, as on a dead file server
BURIAL = 10.0  # for killed processes to go
CHECK_INTERVAL = 1.0  # between two checks for stopped keepers
_OVERDUE = REPORT_INTERVAL + 0.5


class NoRoom(Exception):
    """No job can start now. The message completes "Jobs wait, because"."""


class Keeper:
    def __init__(self, files: KeeperFiles, pid: int | None, channel: Channel[Upward] | None) -> None:
        self.files = files
        self.pid = pid  # None if it is not known
        self.channel = channel
        self.reusable = pid is not None  # not if an earlier launcher forked it
        self.settings: Settings | None = None
        self.attempt: AttemptId | None = None
        self.usage = Usage()
        self.ending: Terminate | None = None
        self.since = monotonic()  # when it last spoke, was told to end its job, or died
        self.stopped_at: float | None = None  # when it was first found stopped, since it last spoke


class Pool:
    def __init__(
        self, layout: Layout, name: str, hierarchy: Hierarchy | None, poller: Poller, report: Callable[[Report], None]
    ) -> None:
        self.busy: dict[AttemptId, Keeper] = {}
        self._layout = layout
        self._names = (f"{name}-{number}" for number in count(1))
        self._hierarchy = hierarchy
        self._poller = poller
        self._report = report
        self._living: set[Keeper] = set()
        self._idle: list[Keeper] = []  # the one that worked last is last
        self._dead: list[Keeper] = []
        self._children: set[int] = set()
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # a socket for each keeper; jobs get the old limit back
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)
        self._headroom = Headroom(lambda: sum(not keeper.usage.pid for keeper in self.busy.values()))
        self._check_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self._living or self._dead or self._children)

    def adopt(self, running: dict[AttemptId, str]) -> None:
        """Take over what earlier launchers have left."""
        attempts = {name: attempt for attempt, name in running.items()}
        for name in attempts.keys() | os.listdir(self._layout.keepers):
            keeper = Keeper(KeeperFiles(self._layout, name), None, None)
            if name in attempts:
                keeper.attempt = attempts[name]
                self.busy[attempts[name]] = keeper
            else:  # a job that a full disk kept out of the ledger will count as lost, and may be run again
                remains.kill_strays(keeper.files, self._children)
            try:
                sock = sockets.connect(keeper.files.socket)
                keeper.pid = sockets.peer_pid(sock)
                self._connect(keeper, sock)
            except OSError:
                self._dead.append(keeper)

    def warm_up(self) -> None:
        if not self._living:
            with suppress(OSError):
                self._idle.append(self._fork())

    def assign(self, attempt: AttemptId, settings: Settings) -> tuple[str, Channel[Upward]]:
        """The name and the channel of a keeper that is ready for this job. NoRoom: try again later."""
        if cause := self._headroom.take(len(self._living), needs_keeper=not self._idle, is_first=not self.busy):
            raise NoRoom(cause)
        try:
            keeper = self._idle.pop() if self._idle else self._fork()
        except OSError as error:
            raise NoRoom(f"the launcher cannot start a process: {error.strerror}") from None
        assert keeper.channel
        if keeper.settings is not settings:
            keeper.settings = settings
            keeper.channel.put(settings)
        keeper.attempt, keeper.usage = attempt, Usage()
        self.busy[attempt] = keeper
        self._poller.flush_later(keeper.channel)
        return keeper.files.name, keeper.channel

    def dismiss_idle(self) -> None:
        while self._idle:
            if channel := self._idle.pop().channel:
                self._poller.send(channel, Close())

    def forward(self, order: Control) -> None:
        keeper = self.busy.get(order.attempt)
        if keeper and keeper.channel:
            self._poller.send(keeper.channel, order)
            if isinstance(order, Terminate) and keeper.ending is None:
                keeper.ending, keeper.since = order, monotonic()

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not os.WIFSTOPPED(status):
                    self._children.discard(pid)
                elif pid in self._children:  # at once; `_check` sees to adopted keepers, and to repeated stops
                    os.kill(pid, signal.SIGCONT)
                    for keeper in self._living:
                        if keeper.pid == pid and keeper.attempt:
                            keeper.stopped_at = keeper.stopped_at or monotonic()

    def tend(self, *, closing: bool) -> float | None:
        """Do what has come due, and return the seconds until more may. One idle keeper stays until `closing`."""
        now = monotonic()
        spare = 0 if closing else 1
        while len(self._idle) > spare and (closing or now - self._idle[0].since > IDLE_LIFE):
            if channel := self._idle.pop(0).channel:
                self._poller.send(channel, Close())
        if now >= self._check_at or closing:
            self._check_at = now + CHECK_INTERVAL
            for keeper in self._living:
                self._check(keeper, now)
        if self._dead:
            self._dead = [keeper for keeper in self._dead if not self._bury(keeper)]
            return 0.02
        return self._check_at - now if self.busy or len(self._idle) > spare else None

    def _check(self, keeper: Keeper, now: float) -> None:
        """A stopped keeper enforces no limit and obeys no order, so it is continued. If it stays silent, it is killed.

        Its pid is still its own: it is a child that has not been reaped, or its connection was open in this turn.
        """
        is_due = not keeper.attempt or keeper.ending or now - keeper.since > _OVERDUE
        if keeper.pid is None or not is_due or not (state := _state(keeper.pid)):
            return
        if state in b"Tt":
            keeper.stopped_at = (keeper.stopped_at or now) if keeper.attempt else None
            processes.send([keeper.pid], signal.SIGCONT)
        silent_since = keeper.stopped_at or (keeper.since if keeper.ending else now)
        if now - silent_since > SILENCE:
            processes.send([keeper.pid], signal.SIGKILL)

    def _fork(self) -> Keeper:
        files = KeeperFiles(self._layout, next(self._names))
        ours, theirs = socket.socketpair()
        with theirs:
            gc.freeze()  # so that the child's collector leaves shared pages alone
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if pid == 0:
                self._become_keeper(theirs, files)
        keeper = Keeper(files, pid, None)
        self._children.add(pid)
        self._connect(keeper, ours)
        return keeper

    def _become_keeper(self, sock: socket.socket, files: KeeperFiles) -> None:
        try:
            signal.set_wakeup_fd(-1)
            os.dup2(sock.fileno(), 3, inheritable=False)
            os.closerange(4, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            keep(socket.socket(fileno=3), self._layout, files, self._hierarchy)
        except BaseException:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S")
            os.write(2, f"{stamp} Keeper {files.name} crashed\n{traceback.format_exc()}".encode(errors="replace"))
        finally:
            os._exit(0)

    def _connect(self, keeper: Keeper, sock: socket.socket) -> None:
        keeper.channel = Channel(sock, decode_upward)
        self._living.add(keeper)
        self._poller.watch(keeper.channel.fd, lambda: self._read(keeper))

    def _read(self, keeper: Keeper) -> None:
        assert keeper.channel
        messages = keeper.channel.receive()
        keeper.since, keeper.stopped_at = monotonic(), None
        if messages is None:
            self._poller.close(keeper.channel)
            keeper.channel = None
            self._living.remove(keeper)
            if keeper in self._idle:
                self._idle.remove(keeper)
            self._dead.append(keeper)
        for message in messages or ():
            match message:
                case Close():
                    keeper.reusable = False
                case Running():
                    keeper.usage = message.usage
                    self._report(message)
                case Ended() if message.attempt == keeper.attempt:
                    self._release(keeper, message)
                    if keeper.reusable:
                        self._idle.append(keeper)

    def _release(self, keeper: Keeper, result: Ended) -> None:
        del self.busy[result.attempt]
        keeper.attempt = keeper.ending = None
        self._report(result)

    def _bury(self, keeper: Keeper) -> bool:
        """Say whether it is over. A job is reported as lost only once its processes have gone."""
        patient = monotonic() - keeper.since < BURIAL
        if keeper.attempt is not None:
            result = remains.saved_result(keeper.files)
            if result is None or result.attempt != keeper.attempt:
                if remains.kill_strays(keeper.files, self._children) and patient:
                    return False
                result = Ended(keeper.attempt, self._lost(keeper.ending), keeper.usage)
            self._release(keeper, result)
            return False  # the ledger takes the result before its file goes
        return remains.remove(keeper.files) or not patient

    def _lost(self, ending: Terminate | None) -> Outcome:
        if ending:
            return Outcome(time.time(), term=ending.term, detail=ending.detail)
        detail = (
            "The process that watched the job was killed or crashed, or its host restarted, so the job's result is "
            f"unknown. A crash is logged in {os.fsencode(self._layout.log).decode(errors='replace')} on that host."
        )
        return Outcome(time.time(), term=Term.LOST, detail=detail)


def _state(pid: int) -> bytes:
    """The process's state letter, or nothing if it has gone."""
    try:
        return read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
    except OSError:
        return b""
