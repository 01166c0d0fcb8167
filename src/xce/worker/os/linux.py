"""System calls that `os` lacks, a signal pipe, and fast readers for /proc and /sys."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

_libc = ctypes.CDLL(None, use_errno=True)

_MFD_CLOEXEC = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "s390x": 270}
_MPOL_DEFAULT, _MPOL_BIND = 0, 2


def become_reaper(name: bytes) -> None:
    """Become a subreaper: orphaned descendants become this process's children. `name` is what `top` shows."""
    _libc.prctl(_PR_SET_NAME, name, 0, 0, 0)
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "This kernel cannot track orphaned processes")


def bind_memory(nodes: Iterable[int]) -> None:
    """Make this process and its later children take memory from `nodes`, or from anywhere if there are none.

    The kernel leaves out the nodes that it lacks, and changes nothing if it lacks them all.
    """
    if (call := _SET_MEMPOLICY.get(os.uname().machine)) is not None:
        mask = (ctypes.c_uint64 * 16)()
        for node in nodes:
            if node < 1024:
                mask[node // 64] |= 1 << node % 64
        _libc.syscall(ctypes.c_long(call), _MPOL_BIND if any(mask) else _MPOL_DEFAULT, mask, ctypes.c_ulong(1025))


def memory_file() -> int:
    """Create an in-memory file. A Python built for an old C library, such as conda's, lacks `os.memfd_create`."""
    fd: int = _libc.memfd_create(b"xce", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def set_namespace(fd: int) -> None:
    """Enter the namespace that `fd` refers to. `os.setns` needs Python 3.12."""
    if _libc.setns(fd, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prepare_exec(path: bytes, argv: Sequence[bytes], environment: Mapping[bytes, bytes]) -> Callable[[], NoReturn]:
    """Return a function that calls execve without allocating, so that it works under a small data limit."""
    entries = [name + b"=" + value for name, value in environment.items()]
    arrays = [(ctypes.c_char_p * (len(texts) + 1))(*texts) for texts in (argv, entries)]
    execve = _libc.execve

    def execute() -> NoReturn:
        execve(path, *arrays)
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    return execute


def signal_pipe(*numbers: int) -> int:
    """A descriptor that yields a byte, the signal's number, whenever one of these signals arrives."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reader


def read(path: str) -> bytes:
    """Read a small file of /proc or /sys, at a third of the cost of `open`."""
    fd = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while chunk := os.read(fd, 2**16):
            content += chunk
        return content
    finally:
        os.close(fd)


def last_pid() -> int:
    """The pid that the kernel has given out last."""
    return int(read("/proc/loadavg").rpartition(b" ")[2])


def read_counters(path: str) -> dict[bytes, int]:
    """Parse a file with lines of `name number`, such as /proc/meminfo or a cgroup's memory.stat."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(b":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
