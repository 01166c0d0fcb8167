"""The launcher's main loop: passes jobs to shepherds, and holds their results until the daemon acknowledges them."""

import os
import signal
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from xce.model.job import Outcome, Term, Usage
from xce.model.orders import AttemptId, Ended, Report, Signal, Terminate
from xce.protocol.launcher import (
    PROTOCOL,
    Acknowledge,
    Channel,
    Close,
    Control,
    Downward,
    Environment,
    Hello,
    RemoteUsage,
    Script,
    Settings,
    Start,
    decode_downward,
)
from xce.worker.launcher.headroom import RETRY_INTERVAL
from xce.worker.launcher.log import Assigned, LauncherLog
from xce.worker.launcher.poller import Poller
from xce.worker.launcher.pool import NoCapacity, ShepherdPool
from xce.worker.launcher.result_batch import ResultBatch
from xce.worker.os import cgroups, sockets
from xce.worker.os.accounts import own_account
from xce.worker.os.enforcement import Enforcement
from xce.worker.os.linux import become_reaper, signal_pipe
from xce.worker.os.locks import LockFile, MissingFileTimer, is_deleted, lock_folder
from xce.worker.shortages import ShortageNotice
from xce.worker.spool import LauncherFiles, make_traversable

LINGER = 2.0  # seconds for which an idle launcher waits for a dead daemon to restart
_BACKLOG = 2**20  # bytes that the daemon may be behind before usage reports are dropped


class _Waiting(NamedTuple):
    """A job for which there is no shepherd yet."""

    start: Start
    environment: Environment
    script: Script
    orders: list[Control]  # received while it waited


class Launcher:
    """Serves one daemon at a time. A new connection replaces the previous one."""

    def __init__(
        self, files: LauncherFiles, lock: int, listener: socket.socket, hierarchy: cgroups.Hierarchy | None
    ) -> None:
        self._files = files
        self._lock = lock  # of its folder
        self._socket_timer = MissingFileTimer(files.socket)
        self._waiting = OrderedDict[AttemptId, _Waiting]()
        self._shortage = ShortageNotice(files.home, "jobs", _log)
        self._listener = listener
        self._tracking = hierarchy.version.title if hierarchy else "process tracking"
        self._enforcement = Enforcement.of(hierarchy)
        self._enforcement.save(files)
        self._job_log = LauncherLog(files)
        self._batch = ResultBatch()
        self._poller = Poller()
        self._pool = ShepherdPool(files, os.urandom(4).hex(), hierarchy, self._poller, self._report)
        self._daemon: Channel[Downward] | None = None
        self._greeted = False
        self._closing = False
        self._exit_at = monotonic() + 5 * LINGER
        self._settings, self._environment, self._script = Settings(), Environment(), Script()
        self._signals = signal_pipe(signal.SIGCHLD)
        listener.setblocking(False)
        self._poller.watch(self._signals, self._reap)
        self._poller.watch(listener.fileno(), self._accept)
        self._pool.adopt(self._job_log.running)

    def run(self) -> None:
        pool = self._pool
        while True:
            has_daemon = self._daemon is not None and not self._closing
            deleted = not has_daemon and is_deleted(self._lock)
            if deleted:
                self._end_all_jobs()
            elif not has_daemon and self._socket_timer.has_lasted():
                self._restore_socket()
            self._start_waiting()
            exiting = not has_daemon and not pool.busy and (deleted or monotonic() >= self._exit_at)
            timeout = pool.run_timers(closing=exiting)
            self._job_log.flush()  # before a shepherd gets a job, or the daemon a result
            if exiting and pool.is_empty:
                if deleted or self._job_log.save_for_successor() or not self._job_log.results:
                    return
                self._disconnect()  # the disk is full: hold the results until a daemon comes or there is room
            if self._waiting or not has_daemon:
                timeout = min(timeout or RETRY_INTERVAL, RETRY_INTERVAL)
            if delay := self._batch.delay(monotonic(), self._settings.min_new_jobs):
                timeout = min(timeout or delay, delay)
            elif delay == 0 and self._daemon:
                self._poller.flush_later(self._daemon)
            self._poller.turn(timeout)

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
        self._pool.reap()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError:
            return
        self._disconnect()  # a dead daemon's unread launches are not `known`, so they are sent again
        self._daemon = Channel(sock, decode_downward)
        self._poller.watch(self._daemon.fd, self._read)
        job_log = self._job_log
        hello = Hello(os.getpid(), self._tracking, job_log.lineage, [*job_log.running, *job_log.results], PROTOCOL)
        self._poller.send(self._daemon, hello)

    def _disconnect(self) -> None:
        if self._daemon:
            self._poller.close(self._daemon)
            self._exit_at = monotonic() + (0 if self._closing else LINGER)
        self._waiting.clear()  # they are not `known`, so the next daemon sends them again
        self._daemon = None
        self._greeted = self._closing = False
        self._environment, self._script = Environment(), Script()

    def _read(self) -> None:
        assert self._daemon
        try:
            messages = self._daemon.receive()
        except DecodeError:
            messages = None
        if messages is None:
            self._disconnect()
        for message in messages or ():
            self._handle_message(message)

    def _handle_message(self, message: Downward) -> None:
        match message:
            case Start():
                self._start(message)
            case Acknowledge():
                self._job_log.record(message)
            case Environment():
                self._environment = message
            case Script():
                self._script = message
            case Settings():
                self._configure(message)
            case Close():
                # If no job runs, keep the connection open until exit, so that the daemon can wait for it.
                self._closing, self._exit_at = True, 0
                self._waiting.clear()
                if self._pool.busy:
                    self._disconnect()
            case _:
                self._forward(message)

    def _configure(self, settings: Settings) -> None:
        self._settings = settings
        enforcement = replace(
            self._enforcement, confine_jobs=settings.confine_jobs, has_gpus=bool(settings.gpu_devices)
        )
        if enforcement != self._enforcement:
            self._enforcement = enforcement
            enforcement.save(self._files)
        if self._daemon and not self._greeted:
            self._greeted = True
            for result in self._job_log.results.values():
                self._poller.send(self._daemon, result)
            self._pool.warm_up()

    def _start(self, start: Start) -> None:
        if start.attempt not in self._job_log and start.attempt not in self._waiting:
            self._waiting[start.attempt] = _Waiting(start, self._environment, self._script, [])
            if len(self._waiting) == 1:
                self._start_waiting()

    def _start_waiting(self) -> None:
        """Give waiting jobs to shepherds, first come first served, while there is capacity."""
        while self._waiting:
            start, environment, script, orders = next(iter(self._waiting.values()))
            self._job_log.flush()
            if self._job_log.is_stale:  # the file may list an older job for a reused shepherd, so use a new one
                self._pool.stop_idle()
            try:
                shepherd, channel = self._pool.assign(start.attempt, self._settings)
            except NoCapacity as cause:
                self._shortage.set(f"Some jobs that show as running have yet to start, because {cause}")
                return
            del self._waiting[start.attempt]
            self._job_log.record(Assigned(start.attempt, shepherd))
            self._batch.note_start(start.attempt, monotonic(), self._settings.result_window)
            channel.put_start(start, environment, script)
            for order in orders:
                self._pool.forward(order)
        self._shortage.set(None)

    def _forward(self, order: Control) -> None:
        if order.attempt not in self._waiting:
            self._pool.forward(order)
        elif isinstance(order, Terminate):
            self._end_waiting(order.attempt, order.term, order.detail)
        elif isinstance(order, Signal):  # no process exists yet to receive it
            if order.number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
                self._end_waiting(order.attempt, Term.OWNER, "")
        elif not isinstance(order, RemoteUsage):  # usage is sent periodically, so it can be dropped
            self._waiting[order.attempt].orders.append(order)

    def _end_waiting(self, attempt: AttemptId, term: Term, detail: str) -> None:
        del self._waiting[attempt]
        self._report(Ended(attempt, Outcome(time.time(), term=term, detail=detail), Usage()))

    def _restore_socket(self) -> None:
        with suppress(OSError):
            old, self._listener = self._listener, sockets.listen(self._files.socket)
            self._poller.forget(old.fileno())
            old.close()
            self._listener.setblocking(False)
            self._poller.watch(self._listener.fileno(), self._accept)

    def _report(self, report: Report) -> None:
        daemon = self._daemon if self._greeted else None
        if isinstance(report, Ended):
            self._job_log.record(report)
            self._batch.note_result(report.attempt)
            if daemon:
                daemon.put(report)
        elif daemon and len(daemon.unsent) <= _BACKLOG:
            self._poller.send(daemon, report)

    def _end_all_jobs(self) -> None:
        """End every job after the cluster's folder was deleted, since nobody can stop them or collect their results."""
        for attempt, shepherd in self._pool.busy.items():
            if shepherd.ending is None:
                self._pool.forward(Terminate(attempt, Term.LOST, "The cluster's folder was deleted."))
            elif monotonic() - shepherd.since > 1:
                self._pool.forward(Signal(attempt, signal.SIGKILL))


def _log(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))


def main(home: str) -> None:
    """Start the launcher as a detached process, and exit once it listens."""
    files = LauncherFiles(Path(home))
    os.umask(0o077)
    try:
        lock = lock_folder(files.folder)
        lock_file = LockFile(files.lock)  # visible to earlier releases and to other hosts, unlike the folder's lock
    except BlockingIOError:
        return
    for folder in (files.folder, files.shepherds):
        make_traversable(folder)
    listener = sockets.listen(files.socket)
    with suppress(OSError):  # before Linux 6.2, the move to a systemd scope resets the daemon's CPU affinity
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    hierarchy = cgroups.detect(os.urandom(4).hex(), {os.getpid(), os.getppid()})
    if os.fork() == 0:
        become_reaper(b"xce-launcher")
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        own_account()  # looked up once, for all shepherds
        Launcher(files, lock, listener, hierarchy).run()
        lock_file.release()
        os.close(lock)  # before the daemon sees its connection close, and starts another
    os._exit(0)
