"""Opens the files of a command's redirections, such as `> log 2>&1`, for a job that starts without a shell."""

import os
import stat
from collections.abc import Callable, Iterable

from xce.worker.job_setup.shell import Redirection
from xce.worker.os.spawn import FileAction

_FLAGS = {
    b"<": os.O_RDONLY,
    b">": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    b">>": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}
_NULL = os.fsencode(os.devnull)


def open_redirections(redirections: Iterable[Redirection], on_open: Callable[[int], object]) -> list[FileAction] | None:
    """Return the spawn actions that redirect as a shell would, or None if a shell must do it or report the error.

    Call it as the job's user, in the job's directory. `on_open` gets each descriptor, which the caller must close.
    """
    actions: list[FileAction] = []
    for stream, operator, target in redirections:
        if operator == b">&":
            fd = int(target)
        else:
            try:
                if _needs_shell(target, is_input=operator == b"<"):
                    return None
                fd = os.open(target, _FLAGS[operator] | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
            except OSError:  # also for a FIFO without a reader, for which the shell waits
                return None
            on_open(fd)
            os.set_blocking(fd, True)
        actions.append((os.POSIX_SPAWN_DUP2, fd, stream))
    return actions


def _needs_shell(path: bytes, *, is_input: bool) -> bool:
    """Whether the file may depend on who opens it, as /dev/stdout and /dev/tty do, or is a FIFO to be read."""
    if path == _NULL:
        return False
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    if stat.S_ISFIFO(status.st_mode):
        return is_input
    return not stat.S_ISREG(status.st_mode) or status.st_dev == os.stat("/proc/self").st_dev
