"""Samples LSF's load indices for this machine."""

import math
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from xce.worker.os.cgroups import own_groups
from xce.worker.os.linux import read, read_counters
from xce.worker.probes.owner_activity import desktop_idle_seconds, on_battery, own_ticks

_FILES = {
    "": ("memory.max", "memory.current", b"inactive_file", b"active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", b"total_inactive_file", b"total_active_file"),
}


class MemoryLimit(NamedTuple):
    """One cgroup's memory limit."""

    amount: int
    folder: str
    controller: str

    def free(self) -> int:
        """The bytes left under the limit. The page cache counts as free, since the kernel reclaims it."""
        _, usage, *cache = _FILES[self.controller]
        sizes = read_counters(f"{self.folder}/memory.stat")
        used = int(read(f"{self.folder}/{usage}")) - sum(sizes.get(name, 0) for name in cache)
        return max(0, self.amount - used)


def memory_limits(groups: dict[str, list[str]]) -> list[MemoryLimit]:
    """The memory limits of this process's cgroup and its ancestors."""
    limits = []
    for controller, (name, *_) in _FILES.items():
        for folder in groups.get(controller, ()):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                if (amount := int(read(f"{folder}/{name}"))) < 2**60:
                    limits.append(MemoryLimit(amount, folder, controller))
    return limits


class _Counters(NamedTuple):
    """The kernel's counters, cumulative since boot."""

    seconds: float = 0
    busy_ticks: int = 0
    ticks: int = 0
    pages: int = 0
    kilobytes: int = 0
    own_ticks: int = 0


class LoadSampler:
    """Samples the load indices. Rates cover the time since the previous sample."""

    def __init__(self, tmp_dir: Path | None = None) -> None:
        self._tmp_dir = tmp_dir or tempfile.gettempdir()
        self._limits = memory_limits(own_groups())
        self._before = _counters()
        self._r15s = os.getloadavg()[0]
        self._rates = {"ut": min(1.0, self._r15s / (os.cpu_count() or 1)), "pg": 0.0, "io": 0.0}

    def sample(self) -> dict[str, float]:
        """Read every index. `ut` is a fraction, `pg` pages/s, `io` KB/s, `it` minutes, and free amounts are bytes."""
        r1m, _, r15m, tasks, _ = read("/proc/loadavg").split()
        self._update_rates(runnable=max(0, int(tasks.partition(b"/")[0]) - 1))
        memory = read_counters("/proc/meminfo")
        free = memory[b"MemAvailable"] * 1024
        for limit in self._limits:
            with suppress(OSError):
                free = min(free, limit.free())
        tmp = 0
        with suppress(OSError):
            tmp = psutil.disk_usage(str(self._tmp_dir)).free
        logins = psutil.users()
        return {
            "r15s": self._r15s,
            "r1m": float(r1m),
            "r15m": float(r15m),
            **self._rates,
            "ls": len({login.name for login in logins}),
            "it": _idle_seconds([login.terminal for login in logins if login.terminal]) / 60,
            "on_battery": float(on_battery()),
            "mem": free,
            "swp": memory.get(b"SwapFree", 0) * 1024,
            "tmp": tmp,
        }

    def _update_rates(self, runnable: int) -> None:
        now = _counters()
        seconds, busy, ticks, pages, kilobytes, own = (new - old for new, old in zip(now, self._before, strict=True))
        if seconds >= 0.2 and ticks > 0:  # a shorter time holds too few ticks
            self._before = now
            self._rates = {"ut": min(1.0, max(0.0, busy / ticks)), "pg": pages / seconds, "io": kilobytes / seconds}
            self._rates["other_ut"] = min(1.0, max(0.0, (busy - max(0, own)) / ticks))  # load that is not XCE's
            self._r15s += (runnable - self._r15s) * (1 - math.exp(-seconds / 15))


def _counters() -> _Counters:
    with open("/proc/stat", "rb") as file:
        ticks = [int(word) for word in file.readline().split()[1:9]]
    events: dict[bytes, int] = {}
    with suppress(OSError):
        events = read_counters("/proc/vmstat")
    pages = events.get(b"pswpin", 0) + events.get(b"pswpout", 0)
    kilobytes = events.get(b"pgpgin", 0) + events.get(b"pgpgout", 0)
    return _Counters(time.monotonic(), sum(ticks) - ticks[3] - ticks[4], sum(ticks), pages, kilobytes, own_ticks())


def _idle_seconds(terminals: list[str]) -> float:
    """Seconds since the last input on any of the terminals or on a desktop, or else since boot."""
    idle = time.clock_gettime(time.CLOCK_BOOTTIME)
    if (desktop := desktop_idle_seconds()) is not None:
        idle = min(idle, desktop)
    for terminal in terminals:
        with suppress(OSError):
            idle = min(idle, time.time() - os.stat(f"/dev/{terminal}").st_atime)
    return max(0.0, idle)
