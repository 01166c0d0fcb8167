"""The tasks that blaunch and battach start. They are children of the job's shepherd, and so part of the job."""

import os
import resource
import select
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU

from xce.model.job import Job
from xce.model.spec import digest
from xce.protocol import resumable
from xce.protocol.launcher import StartTask
from xce.protocol.resumable import CHUNK, PeerStateLost, Stream
from xce.worker.job_setup.environment import PID_VARIABLES, job_environment, pinning
from xce.worker.job_setup.failures import CannotStart, cannot
from xce.worker.job_setup.rlimits import limits_of
from xce.worker.job_setup.shell import command_argv, shell_argv
from xce.worker.os import sockets
from xce.worker.os.accounts import Account, account_of
from xce.worker.os.spawn import FileAction, pinned, spawn
from xce.worker.shepherd.container import JobContainer
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.monitor import exit_code_and_signal
from xce.worker.shepherd.relay import resize_terminal

MAX_TASKS = 4096  # of one job on one machine, at once

_LAST_READS = 32  # reads; more than it takes to drain a terminal
_SHEPHERD = b"K"  # the first frame to the daemon
_FORWARDED = {b"%d" % number: number for number in (SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU)}


class Task:
    """One process of blaunch or battach, with its pipes and its stream to the client."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.stream = Stream()
        self.pid = 0
        self.status: int | None = None
        self.input: int | None = None
        self.pending_input = b""
        self.outputs: dict[int, bytes] = {}  # the kind of frame that each pipe is sent in
        self.is_finished = False
        self.terminal: int | None = None  # the master side, which is also among the outputs
        self.polled: list[int] = []


class TaskServer:
    """Starts a job's tasks on this host, and relays their input, output and signals.

    It is created when the job first needs it. The shepherd exits after that job.
    `container` returns the container in which a task should start, if any, or raises CannotStart.
    """

    def __init__(
        self,
        context: ShepherdContext,
        job: Job,
        on_end: Callable[[], None],
        container: Callable[[], JobContainer | None],
    ) -> None:
        self._context, self._job, self._on_end, self._container = context, job, on_end, container
        self._tasks: dict[bytes, Task] = {}
        self._epoll = select.epoll()
        self._handlers: dict[int, tuple[bytes, Callable[[], None]]] = {}
        context.must_exit = True
        context.connection.set_reader(self._epoll.fileno(), self._serve)

    def connect_task(self, order: StartTask) -> None:
        """Connect to the daemon, which joins the socket to the waiting blaunch. After a failure blaunch retries."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < min(hard, 4 * len(self._tasks) + 100):  # only when it must be, since tasks inherit it
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * soft), hard))
        try:
            sock = sockets.connect(self._context.settings.daemon_socket)
        except OSError:
            return
        with suppress(OSError):
            sock.sendall(resumable.frame(_SHEPHERD, order.ticket))
        task = self._tasks.setdefault(order.task, Task(order.host))
        self._step(order.task, partial(task.stream.attach, sock))

    def close(self) -> None:
        self._serve()
        self._context.connection.set_reader(self._epoll.fileno(), None)
        for task in self._tasks.values():
            task.stream.detach()

    def _serve(self) -> None:
        for fd, _ in self._epoll.poll(0):
            if fd in self._handlers:  # an earlier step may have unregistered it
                self._step(*self._handlers[fd])

    def _step(self, key: bytes, work: Callable[[], None]) -> None:
        task = self._tasks[key]
        while task.polled:
            self._epoll.unregister(fd := task.polled.pop())
            del self._handlers[fd]
        work()
        if task.status is not None and not task.outputs and not task.is_finished:
            self._on_end()
            self._finish_task(task, resumable.EXIT, b"%d" % exit_code_and_signal(task.status)[0])
        stream, is_sent = task.stream, task.stream.flush()
        if (task.is_finished and stream.is_delivered) or not (stream.socket or stream.received):
            stream.detach()
            del self._tasks[key]
            return
        if stream.socket:
            events = select.EPOLLIN if is_sent else select.EPOLLIN | select.EPOLLOUT
            self._poll(key, stream.socket.fileno(), events, partial(self._listen, key, task))
        if task.pending_input and task.input is not None:
            self._poll(key, task.input, select.EPOLLOUT, partial(self._feed, task))
        for fd in task.outputs if stream.has_room else ():
            self._poll(key, fd, select.EPOLLIN, partial(self._forward_output, task, fd))

    def _poll(self, key: bytes, fd: int, events: int, handler: Callable[[], None]) -> None:
        self._epoll.register(fd, events)
        self._handlers[fd] = (key, handler)
        self._tasks[key].polled.append(fd)

    def _listen(self, key: bytes, task: Task) -> None:
        try:
            frames = task.stream.receive()
        except PeerStateLost:
            frames = None
        if frames is None or (not task.stream.is_joined and frames):
            return task.stream.detach()
        for kind, payload in frames:
            if task.is_finished:
                break
            if kind in (resumable.START, resumable.ATTACH) and not task.pid:
                self._start_or_fail(key, task, kind, payload)
            elif kind == resumable.WINDOW and task.terminal is not None and task.terminal in task.outputs:
                resize_terminal(task.terminal, payload)
            elif kind == resumable.INPUT and not payload:
                self._close_input(task)
            elif kind == resumable.INPUT and task.input is not None:
                task.pending_input = payload
                self._feed(task)
            elif kind == resumable.SIGNAL and payload in _FORWARDED and task.pid and task.status is None:
                self._context.tree.signal_task(task.pid, _FORWARDED[payload])
        return None

    def _start_or_fail(self, key: bytes, task: Task, kind: bytes, payload: bytes) -> None:
        try:
            if len(self._tasks) > MAX_TASKS:
                raise CannotStart(f"A job may have {MAX_TASKS:,} tasks on a machine at once.")
            if kind == resumable.ATTACH:
                self._start_shell(key, task, *payload.split(b"\0", 2))
            else:
                self._start_command(key, task, *payload.split(b"\0", 3))
        except CannotStart as failure:
            self._finish_task(task, resumable.FAILED, str(failure).encode(errors="backslashreplace"))
        except (OSError, ValueError, TypeError) as error:
            folder = getattr(error, "filename", None)
            shell = shell_argv(self._job_shell())[0]
            shell = payload.partition(b"\0")[0] if kind == resumable.ATTACH else shell
            is_folder = isinstance(folder, bytes) and folder != shell
            why = cannot("enter the directory", folder or b"", error) if is_folder else cannot("run", shell, error)
            self._finish_task(task, resumable.FAILED, why.encode())
        else:
            task.stream.put(resumable.MORE)

    def _start_command(
        self, key: bytes, task: Task, number: bytes, directory: bytes, command: bytes, given: bytes
    ) -> None:
        account, variables = self._environment(task, given)
        variables |= {b"LSF_PM_TASKID": number, b"PWD": directory}
        if container := self._container():
            variables = container.environment(variables, from_inside=True)
        argv = command_argv(command, variables, self._job_shell())
        self._start(key, task, account, argv, variables)

    def _start_shell(self, key: bytes, task: Task, shell: bytes, size: bytes, terminal_type: bytes) -> None:
        # An older leader sends no environment to a job's other hosts, where the shepherd then has another job's.
        is_own = digest(self._context.environment) == self._job.spec.program.environment
        account, variables = self._environment(task, self._context.environment if is_own else b"")
        if size and terminal_type:
            variables[b"TERM"] = terminal_type
        if container := self._container():
            variables = container.environment(variables)
        self._start(key, task, account, [shell], variables, size)

    def _job_shell(self) -> str | None:
        return container.job_shell if (container := self._container()) else self._context.settings.job_shell

    def _environment(self, task: Task, given: bytes) -> tuple[Account, dict[bytes, bytes]]:
        context, job = self._context, self._job
        assert job.run
        account = account_of(job.spec.request.user, allow_root=context.settings.root_jobs)
        variables = job_environment(job, task.host, account, given, context.settings)
        context.write_host_files(job.run.allocation, account, variables)
        return account, variables

    def _start(
        self,
        key: bytes,
        task: Task,
        account: Account,
        argv: list[bytes],
        variables: dict[bytes, bytes],
        terminal_size: bytes = b"",
    ) -> None:
        job = self._job
        assert job.run
        with ExitStack() as child_ends:
            if terminal_size:
                actions = _open_terminal(task, account, child_ends, terminal_size)
            else:
                actions = _open_pipes(task, account, child_ends)
            os.umask(job.spec.program.umask)
            start = partial(spawn, account, argv[0], argv, variables, actions, variables[b"PWD"])
            start = partial(start, limits=limits_of(job), pid_variables=PID_VARIABLES)
            if container := self._container():
                start = partial(start, namespaces=container.namespaces)
            with pinned(*pinning(job.run.allocation, task.host)):
                task.pid = self._context.tree.spawn_task(start, partial(self._reaped, key, task))

    def _reaped(self, key: bytes, task: Task, status: int) -> None:
        task.status = status
        self._step(key, partial(self._close_terminal, task))

    def _close_terminal(self, task: Task) -> None:
        """Drain and close a task's terminal when its shell exits, even if a background process has it open."""
        if task.terminal is not None and task.terminal in task.outputs:
            with suppress(OSError):
                for _ in range(_LAST_READS):
                    task.stream.put(resumable.OUT, os.read(task.terminal, CHUNK))
            del task.outputs[task.terminal]
            os.close(task.terminal)

    def _finish_task(self, task: Task, kind: bytes, payload: bytes) -> None:
        self._close_input(task)
        while task.outputs:
            os.close(task.outputs.popitem()[0])
        task.is_finished = True
        task.stream.put(kind, payload)

    def _feed(self, task: Task) -> None:
        assert task.input is not None
        try:
            task.pending_input = task.pending_input[os.write(task.input, task.pending_input) :]
        except BlockingIOError:
            return
        except OSError:  # the pipe or the terminal is closed
            task.pending_input = b""
        if not task.pending_input:
            task.stream.put(resumable.MORE)

    def _close_input(self, task: Task) -> None:
        if task.input is not None:
            os.close(task.input)
        task.input, task.pending_input = None, b""

    def _forward_output(self, task: Task, fd: int) -> None:
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return
        except OSError:  # a terminal ends with EIO
            data = b""
        if data:
            task.stream.put(task.outputs[fd], data)
        else:
            del task.outputs[fd]
            os.close(fd)


def _open_pipes(task: Task, account: Account, child_ends: ExitStack) -> list[FileAction]:
    actions: list[FileAction] = []
    for stream, kind in enumerate((None, resumable.OUT, resumable.ERR)):
        theirs, ours = os.pipe()[:: -1 if kind else 1]
        child_ends.callback(os.close, theirs)
        actions.append((os.POSIX_SPAWN_DUP2, theirs, stream))
        if kind:
            task.outputs[ours] = kind
        else:
            task.input = ours
        os.set_blocking(ours, False)
        account.chown(ours)
    return actions


def _open_terminal(task: Task, account: Account, child_ends: ExitStack, size: bytes) -> list[FileAction]:
    master, slave = os.openpty()
    child_ends.callback(os.close, slave)
    task.terminal, task.outputs[master] = master, resumable.OUT
    task.input = os.dup(master)
    os.set_blocking(master, False)
    account.chown(slave)
    resize_terminal(master, size)
    # A new session takes the first terminal that it opens as its controlling one.
    take_terminal = (os.POSIX_SPAWN_OPEN, 3, os.fsencode(os.ttyname(slave)), os.O_RDWR, 0)
    return [*((os.POSIX_SPAWN_DUP2, slave, stream) for stream in range(3)), take_terminal]
