"""A simulated machine: its clocks, its disk, its Unix sockets, and processes that block in `poll`."""

import errno
import os
import sqlite3
from collections import deque
from contextlib import suppress
from itertools import count

from tests.slow.faults.simulation.loop import CURRENT, Killed, Process
from xce.config.schema import Host
from xce.server.clients.connection import Connection

EPOCH = 1_800_000_000
_SHORTEST_SLEEP = 0.25  # which spares a shepherd its samples of a young job


class Machine:
    def __init__(self, world, name, slots):
        self.world, self.loop, self.name = world, world.loop, name
        self.folder = world.folder / name
        self.folder.mkdir()
        self.hardware = Host(name, slots, 2**33)
        self.clock_error = 0.0
        self.booted = -100.0
        self._pace = world.random.uniform(0.997, 1.003)
        self.disk_full_until = self.cut_off_until = 0.0
        self.processes = []
        self.sockets, self.listeners, self.descriptors = {}, {}, count(10**6)

    def time(self):
        return EPOCH + self.loop.now + self.clock_error

    def uptime(self):
        return (self.loop.now - self.booted) * self._pace

    @property
    def disk_is_full(self):
        return self.loop.now < self.disk_full_until

    def spawn(self, name, kind=Process):
        self.processes.append(process := kind(self, name))
        return process

    def living(self, *names):
        return [each for each in self.processes if each.is_alive and (not names or each.name in names)]


def here():
    """The running process. A dead one is stopped at its next call on the kernel."""
    process = CURRENT.get()
    if not process.is_alive:
        raise Killed
    return process


# The disk


def unless_disk_is_full(write):
    def attempt(*args):
        if CURRENT.get() and here().machine.disk_is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*args)

    return attempt


class Database(sqlite3.Connection):
    """Its commits can fail, and its process can die just before or after one."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        if process := CURRENT.get():
            process.open_files.append(self)

    def execute(self, statement, *values):
        process = CURRENT.get() and here()
        if statement != "COMMIT" or not process:
            return super().execute(statement, *values)
        if process.machine.disk_is_full:
            raise sqlite3.OperationalError("database or disk is full")
        process.machine.world.may_crash("before a commit")
        cursor = super().execute(statement)
        process.machine.world.may_crash("after a commit")
        return cursor


# Sockets


class Socket:
    def __init__(self, owner):
        self.owner, self.peer = owner, None
        self.fd = next(owner.machine.descriptors)
        self.received = bytearray()
        self.is_closed = False
        self._reader = None
        owner.machine.sockets[self.fd] = self
        owner.open_files.append(self)

    @property
    def is_ready(self):
        return bool(self.received) or bool(self.peer and self.peer.is_closed)

    def fileno(self):
        return self.fd

    def setblocking(self, flag):
        pass

    def send(self, data, flags):
        here().machine.world.may_crash("before a write to a socket")
        if self.peer.is_closed:
            raise BrokenPipeError
        self.peer.received += data
        self.peer.notify()
        return len(data)

    def recv(self, size):
        if not self.is_ready:
            raise BlockingIOError
        data = bytes(self.received[:size])
        del self.received[:size]
        return data

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            if self.peer:
                self.peer.notify()

    def set_reader(self, callback):
        self._reader = callback
        self.notify()

    def notify(self):
        if isinstance(self.owner, Sleeper):
            self.owner.wake()
        else:
            self.owner.call_later(0.001, self._read)

    def _read(self):
        if self._reader and self.is_ready and not self.is_closed:
            self._reader()
            if self.is_ready:
                self.notify()


def socket_pair(one, other):
    ours, theirs = Socket(one), Socket(other)
    ours.peer, theirs.peer = theirs, ours
    return ours, theirs


class Listener(Socket):
    def __init__(self, path, owner=None):
        super().__init__(owner or here())
        self.received = deque()  # connections
        self.protocol_factory = None
        self.owner.machine.listeners[path] = self
        path.touch()

    def accept(self):
        if not self.received:
            raise BlockingIOError
        return self.received.popleft(), None


class Acceptor(Listener):
    def __init__(self, home, path, on_open, mode=None):
        super().__init__(path)
        self.protocol_factory = lambda: Connection(on_open)


def connect(path):
    listener = here().machine.listeners.get(path)
    if listener is None or listener.is_closed:
        raise ConnectionRefusedError
    ours, theirs = socket_pair(here(), listener.owner)
    listener.received.append(theirs)
    listener.notify()
    return ours


# Processes without asyncio


class Asleep(BaseException):
    pass


class Sleeper(Process):
    """It cannot block, so `Poll` unwinds it, and `main` is called afresh each time that it wakes."""

    main = None
    has_just_woken = False
    _alarm = None

    def wake(self, seconds=0.001):
        if self._alarm and self._alarm[0] <= self.loop.now + seconds:
            return
        if self._alarm:
            self._alarm[1].cancel()
        self._alarm = (self.loop.now + seconds, self.call_later(seconds, self._run))

    def _run(self):
        self._alarm, self.has_just_woken = None, True
        with suppress(Asleep):
            self.main()
            self.kill()


class Poll:
    """Stands for both `select.epoll` and `select.poll`, which counts in other units."""

    def __init__(self, unit):
        self._unit, self._sockets = unit, {}

    def register(self, socket, events):
        fd = socket if isinstance(socket, int) else socket.fd
        self._sockets[fd] = here().machine.sockets[fd]

    def unregister(self, fd):
        del self._sockets[fd]

    def poll(self, timeout):
        process = here()
        process.machine.world.may_crash("before a poll")
        ready = [(fd, 1) for fd, socket in self._sockets.items() if socket.is_ready]
        if ready or process.has_just_woken:
            process.has_just_woken = False
            return ready
        if timeout is not None:
            process.wake(max(timeout * self._unit, _SHORTEST_SLEEP))
        raise Asleep
