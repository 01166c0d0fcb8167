"""The client side of blaunch and battach tasks: relays input, output and signals, and collects exit codes."""

import os
import resource
import select
import signal
import time
from contextlib import suppress

from xce.client import FAILED, connect, wire, write
from xce.client.wire import ClientError
from xce.protocol import resumable
from xce.protocol.resumable import Frame, PeerStateLost, Stream

START_TIMEOUT = 120  # seconds. Once a task has started there is no timeout, since an unreachable task may be alive

_RETRY_INTERVAL = 0.5
FATAL = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_FORWARDED = (*FATAL, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Task:
    """One task, and its stream to the shepherd that runs it."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.key = os.urandom(12).hex()
        self.stream = Stream()
        self.wants_input = False
        self.code: int | None = None
        self.last_error = ""
        self.retry_at = 0.0


class TaskClient:
    """Runs a set of tasks to their ends, reconnecting to the daemon when a connection is lost."""

    def __init__(self, job: str, starts: list[tuple[str, Frame]], has_input: bool) -> None:
        """`job` is its id and index, with a space between. `starts` has each task's host and first frame."""
        self._job = job
        self._tasks = [Task(host) for host, _ in starts]
        self._has_input = has_input
        self._start_deadline = time.monotonic() + START_TIMEOUT
        self._signals = _signal_pipe()
        with suppress(ValueError, OSError):  # a connection for each task
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        for task, (_, frame) in zip(self._tasks, starts, strict=True):
            task.stream.put(*frame)
            if not has_input:
                task.stream.put(resumable.INPUT)

    def run(self) -> int:
        """Run the tasks, and return the exit code of the first that failed, in host order."""
        while running := [task for task in self._tasks if task.code is None]:
            self._poll_once(running)
        return next((task.code for task in self._tasks if task.code), 0)

    def _poll_once(self, running: list[Task]) -> None:
        poll, connected = select.poll(), {}
        for task in running:
            if not task.stream.socket and time.monotonic() >= task.retry_at:
                self._connect(task)
            if sock := task.stream.socket:
                poll.register(sock, select.POLLIN if task.stream.flush() else select.POLLIN | select.POLLOUT)
                connected[sock.fileno()] = task
        poll.register(self._signals, select.POLLIN)
        if self._has_input and all(task.wants_input for task in running):
            poll.register(0, select.POLLIN)
        for fd, _ in poll.poll(None if len(connected) == len(running) else _RETRY_INTERVAL * 1000):
            if fd == self._signals:
                for number in os.read(fd, 64):
                    self._signal(number)
            elif fd == 0:
                self._forward_input(running)
            elif connected[fd].code is None:
                self._receive(connected[fd])

    def _connect(self, task: Task) -> None:
        try:
            channel = connect(create=False, timeout=0)
        except ClientError as error:
            task.last_error = str(error)
            return self._disconnect(task)
        channel.send(wire.TASK, os.fsencode(f"{self._job} {task.key} {task.host}"))
        return task.stream.attach(channel.socket)

    def _disconnect(self, task: Task) -> None:
        task.stream.detach()
        task.retry_at = time.monotonic() + _RETRY_INTERVAL
        if not task.stream.received and time.monotonic() > self._start_deadline:
            self._fail(task, task.last_error or "The host does not answer")

    def _receive(self, task: Task) -> None:
        try:
            frames = task.stream.receive()
        except PeerStateLost:
            return self._fail(task, "The task was lost, as when its host restarts")
        for kind, payload in frames or ():
            if kind in (resumable.OUT, resumable.ERR):
                self._print(1 if kind == resumable.OUT else 2, payload)
            elif kind == resumable.MORE:
                task.wants_input = True
            elif kind == resumable.EXIT:
                self._end(task, int(payload))
            elif kind in (resumable.FAILED, wire.DENIED):
                self._fail(task, payload.decode(errors="replace"))
            elif kind == wire.ERROR:
                task.last_error = payload.decode(errors="replace")
        return self._disconnect(task) if frames is None else None

    def _print(self, descriptor: int, data: bytes) -> None:
        try:
            write(descriptor, data)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            self._signal(signal.SIGHUP)

    def _forward_input(self, running: list[Task]) -> None:
        try:
            data = os.read(0, resumable.CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._has_input = bool(data)
        for task in running:
            task.wants_input = False
            task.stream.put(resumable.INPUT, data)

    def _signal(self, number: int) -> None:
        for task in self._tasks:
            task.stream.put(resumable.SIGNAL, b"%d" % number)
            if number in FATAL and task.code is None and not task.stream.is_joined:
                self._end(task, 128 + number)

    def _fail(self, task: Task, why: str) -> None:
        self._print(2, f"blaunch: {task.host[:100]}: {why}\n".encode(errors="backslashreplace"))
        self._end(task, FAILED)

    def _end(self, task: Task, code: int) -> None:
        task.code = code
        task.stream.flush()
        task.stream.detach()


def _signal_pipe() -> int:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    return reader
