"""Checks whether the limits on descriptors and processes allow the launcher another job."""

import math
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from xce.worker.os import cgroups, processes
from xce.worker.os.linux import read

RETRY_INTERVAL = 0.5  # seconds between two counts of processes, and between two tries to fork

_RESERVED_DESCRIPTORS = 24  # the launcher's own
_RESERVED_PROCESSES = 16  # for running jobs to fork, and for commands such as bkill
_JOB_PROCESSES = 2  # a shell and its command
_PLENTY = 1000


class Headroom:
    """Counts free descriptors and processes, keeping some in reserve for running jobs and commands."""

    def __init__(self, starting: Callable[[], int]) -> None:
        """`starting` counts the jobs that have a shepherd, and may not have forked yet."""
        self._starting = starting
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._groups = _groups_with_limits()
        self._free, self._limit_name = 0.0, ""
        self._count_at = 0.0
        self._is_short = False

    def take(self, shepherds: int, *, needs_shepherd: bool, is_first: bool) -> str | None:
        """Reserve room for one more job, or return why it must wait. The only job may use the reserve."""
        if needs_shepherd and shepherds >= max(1, self._descriptors - _RESERVED_DESCRIPTORS):
            return (
                f"the launcher may open only {self._descriptors} files, and needs one for each job. "
                "Raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd) and restart XCE when no job runs"
            )
        needed = _JOB_PROCESSES + needs_shepherd
        wanted = needed + (0 if is_first else _RESERVED_PROCESSES)
        if monotonic() >= self._count_at or (self._free < wanted and (is_first or not self._is_short)):
            self._count_at = monotonic() + RETRY_INTERVAL
            self._free, self._limit_name = min([_free_for_user(), *map(_free_in_group, self._groups)])
            if self._free < math.inf:
                self._free -= _JOB_PROCESSES * self._starting()
        self._is_short = self._free < wanted
        if self._is_short:
            return f"the limit on processes is nearly reached. Raise {self._limit_name}"
        self._free -= needed
        return None


def _groups_with_limits() -> list[str]:
    """This process's control groups, and those above them, that can limit the number of processes."""
    groups = cgroups.own_groups()
    return [group for group in groups.get("pids") or groups.get("", []) if os.path.exists(f"{group}/pids.max")]


def _free_in_group(group: str) -> tuple[float, str]:
    try:
        free: float = int(read(f"{group}/pids.max")) - int(read(f"{group}/pids.current"))
    except (OSError, ValueError):  # "max"
        free = math.inf
    return free, f"{group}/pids.max (TasksMax under systemd)"


def _free_for_user() -> tuple[float, str]:
    """The processes left under RLIMIT_NPROC. The user's threads are counted only if the machine's total is near it."""
    limit, uid, name = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid(), "ulimit -u, and restart XCE"
    if uid == 0 or limit == resource.RLIM_INFINITY:
        return math.inf, name
    with suppress(OSError, ValueError, IndexError):
        total_threads = int(read("/proc/loadavg").split()[3].partition(b"/")[2])
        if total_threads and limit - total_threads > _PLENTY:
            return limit - total_threads, name
    own = []
    for entry in os.scandir("/proc"):
        with suppress(OSError):
            if entry.name.isdigit() and entry.stat().st_uid == uid:
                own.append(int(entry.name))
    return limit - sum(max(1, process.threads) for process in processes.inspect(own)), name
