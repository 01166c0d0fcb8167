"""Starts a program as the job's owner, in a new session, with default signal handling."""

import errno
import os
import select
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from xce.worker.job_setup import rlimits
from xce.worker.os.accounts import Account
from xce.worker.os.linux import bind_memory, last_pid, prepare_exec
from xce.worker.os.namespaces import Namespaces

FileAction = tuple[int, int] | tuple[int, int, int] | tuple[int, int, bytes, int, int]

_CATCHABLE = tuple(int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
_IGNORED = tuple(number for number in _CATCHABLE if signal.getsignal(number) == signal.SIG_IGN)
_NO_LIMITS: Mapping[int, rlimits.Limit] = {}
_PID_TRIES = 2  # then a fork finds out its own pid, or why the program cannot start
_EXEC_TIMEOUT = 2000  # milliseconds. The job's owner could stop the child, which must not block the shepherd


def spawn(
    account: Account,
    path: bytes,
    argv: Sequence[bytes],
    environment: Mapping[bytes, bytes],
    actions: Sequence[FileAction],
    directory: bytes | None = None,
    *,
    limits: Mapping[int, rlimits.Limit] = _NO_LIMITS,
    pid_variables: Sequence[bytes] = (),
    namespaces: Namespaces | None = None,
) -> int:
    """Start the program, and return its pid. The pid is also put in the `pid_variables` of its environment.

    `limits` are its resource limits. An OSError's `filename` is `directory` if that could not be entered.
    With `namespaces`, `path` and `directory` are those of a container.
    """
    # posix_spawn avoids copying the shepherd, but supports none of these.
    if not (account.is_other or directory is not None or limits or namespaces):
        with suppress(NotImplementedError):  # a Python built for an old C library, such as conda's, lacks `setsid`
            if not pid_variables:
                return _posix_spawn(path, argv, environment, actions)
            if pid := _spawn_with_next_pid(path, argv, environment, actions, pid_variables):
                return pid
    if any(b"\0" in word for word in (path, *argv)):
        raise ValueError("embedded null byte")
    reader, writer = os.pipe()
    try:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)  # or the child would run the shepherd's handlers
        try:
            if (pid := os.fork()) == 0:
                own = dict.fromkeys(pid_variables, b"%d" % os.getpid())
                _execute(account, path, argv, {**environment, **own}, actions, directory, limits, namespaces, writer)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(writer)
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        failure = os.read(reader, 2) if poll.poll(_EXEC_TIMEOUT) else b""
    finally:
        os.close(reader)
    if failure:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise OSError(failure[0], os.strerror(failure[0]), directory if failure[1] else path)
    return pid


def _posix_spawn(
    path: bytes, argv: Sequence[bytes], environment: Mapping[bytes, bytes], actions: Sequence[FileAction]
) -> int:
    return os.posix_spawn(
        path, list(argv), environment, file_actions=actions, setsid=True, setsigdef=_CATCHABLE, setsigmask=()
    )


def _spawn_with_next_pid(
    path: bytes,
    argv: Sequence[bytes],
    environment: Mapping[bytes, bytes],
    actions: Sequence[FileAction],
    pid_variables: Sequence[bytes],
) -> int | None:
    """Spawn with the kernel's next pid in `pid_variables`. None if the program was not started.

    The child first opens /proc/self/task/PID. If another process has taken that pid, this fails, and nothing is run.
    """
    spare_fd = 1 + max([2, *(action[1] for action in actions)])
    variables = dict(environment)
    for _ in range(_PID_TRIES):
        with suppress(OSError):
            pid = b"%d" % (last_pid() + 1)
            variables.update(dict.fromkeys(pid_variables, pid))
            check = (os.POSIX_SPAWN_OPEN, spare_fd, b"/proc/self/task/" + pid, os.O_PATH, 0)
            return _posix_spawn(path, argv, variables, [check, (os.POSIX_SPAWN_CLOSE, spare_fd), *actions])
    return None


def _execute(
    account: Account,
    path: bytes,
    argv: Sequence[bytes],
    environment: Mapping[bytes, bytes],
    actions: Sequence[Any],
    directory: bytes | None,
    limits: Mapping[int, rlimits.Limit],
    namespaces: Namespaces | None,
    error_pipe: int,
) -> NoReturn:
    is_entering = False
    try:
        os.setsid()
        account.become()
        for kind, fd, *rest in actions:
            if kind == os.POSIX_SPAWN_DUP2:
                os.dup2(fd, rest[0])
            elif kind == os.POSIX_SPAWN_OPEN:  # only for its effect: the descriptor closes with the exec
                os.open(*rest)
        if namespaces:
            namespaces.enter()
        if directory is not None:
            is_entering = True
            os.chdir(directory)
            is_entering = False
        for number in (*_IGNORED, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if limits:
            execute = prepare_exec(path, argv, environment)
            rlimits.apply(limits)
            execute()
        os.execve(path, list(argv), environment)
    except BaseException as error:
        os.write(error_pipe, bytes([getattr(error, "errno", None) or errno.EINVAL, is_entering]))
    finally:
        os._exit(126)


@contextmanager
def pinned(threads: frozenset[int], nodes: frozenset[int]) -> Iterator[None]:
    """Pin the shepherd temporarily, so that a child inherits the affinity. CPUs that this machine lacks are ignored."""
    allowed = os.sched_getaffinity(0) if threads else set()
    if usable := allowed & threads:
        os.sched_setaffinity(0, usable)
    if nodes:
        bind_memory(nodes)
    try:
        yield
    finally:
        if usable:
            os.sched_setaffinity(0, allowed)
        if nodes:
            bind_memory(())
