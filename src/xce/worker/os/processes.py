"""Finds and measures processes through /proc."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from xce.worker.os.linux import read, read_counters

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    """The fields of /proc/PID/stat that XCE uses."""

    pid: int
    parent: int
    dead: bool  # a zombie
    cpu_time: float  # with that of the children that it has reaped
    resident: int
    ignored_signals: int
    threads: int
    group: int = 0
    session: int = 0

    def ignores(self, signal: int) -> bool:
        return bool(self.ignored_signals >> (signal - 1) & 1)


def inspect(pids: Iterable[int]) -> list[Process]:
    """Read the processes, skipping those that no longer exist."""
    found = []
    for pid in pids:
        with suppress(OSError, IndexError):
            # The name before the other fields is the process's own choice, and may hold spaces and brackets.
            fields = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            dead = fields[0] in b"ZX" and int(fields[17]) <= 1  # a first thread may exit before the others
            cpu_time = sum(map(int, fields[11:15])) / _TICKS
            resident, threads = int(fields[21]) * _PAGE, 0 if dead else int(fields[17])
            parent, group, session = map(int, fields[1:4])
            found.append(Process(pid, parent, dead, cpu_time, resident, int(fields[30]), threads, group, session))
    return found


def all_processes() -> list[Process]:
    return inspect(int(name) for name in os.listdir("/proc") if name.isdigit())


def with_descendants(processes: list[Process], is_root: Callable[[Process], bool]) -> list[Process]:
    """The processes that satisfy `is_root`, and all their descendants. Parents come first."""
    found = []
    children = defaultdict(list)
    for process in processes:
        if is_root(process):
            found.append(process)
        else:
            children[process.parent].append(process)
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


class Descendants:
    """Finds this process's descendants. As a subreaper it also keeps those whose parents have exited."""

    def __init__(self) -> None:
        # An unrelated process never becomes a descendant, so it is read only once. The inode detects a reused pid.
        self._unrelated: set[tuple[int, int]] = set()

    def find(self) -> list[Process]:
        me = os.getpid()
        present = {(int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
        self._unrelated &= present
        inodes = dict(present - self._unrelated)
        unknown = inspect(inodes)
        # A process whose parent died during this scan stays unclassified until the next scan.
        others = {pid for pid, _ in self._unrelated} | {0}
        not_mine = [process for process in unknown if process.parent != me]
        self._unrelated.update((p.pid, inodes[p.pid]) for p in with_descendants(not_mine, lambda p: p.parent in others))
        return with_descendants(unknown, lambda process: process.parent == me)


def own_memory(processes: Iterable[Process]) -> int:
    """The processes' total memory in bytes. Shared pages count once, and file-backed pages not at all."""
    total = 0
    for process in processes:
        try:
            total += _proportional_size(process.pid)
        except PermissionError:
            total += process.resident
        except OSError:
            continue
    return total


def _proportional_size(pid: int) -> int:
    """A process's PSS without file-backed pages. smaps_rollup needs Linux 4.14, and its Pss_File 5.3."""
    try:
        sizes = read_counters(f"/proc/{pid}/smaps_rollup")
    except FileNotFoundError:
        sizes = {b"Pss": sum(map(int, re.findall(rb"(?m)^Pss: +(\d+)", read(f"/proc/{pid}/smaps"))))}
    if b"Pss_File" in sizes:
        return (sizes[b"Pss"] - sizes[b"Pss_File"]) * 1024
    size, status = sizes.get(b"Pss", 0), read_counters(f"/proc/{pid}/status")
    return min(size, status.get(b"RssAnon", size) + status.get(b"RssShmem", 0)) * 1024


def swapped(processes: Iterable[Process]) -> int:
    """The bytes of the processes that are swapped out."""
    total = 0
    for process in processes:
        with suppress(OSError):
            total += read_counters(f"/proc/{process.pid}/status").get(b"VmSwap", 0) * 1024
    return total


def has_variable(pid: int, entry: bytes) -> bool:
    """Whether the process started with this NAME=value in its environment."""
    try:
        return entry in read(f"/proc/{pid}/environ").split(b"\0")
    except OSError:
        return False


def prefer_for_oom_kill(pids: Iterable[int]) -> None:
    """Have the kernel kill these processes first if the host runs out of memory. Their children inherit that."""
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
            file.write("1000")


def send(pids: Iterable[int], signal: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal)
