"""Starts, measures and signals all the processes of a shepherd's current job."""

import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, strftime

from msgspec.structs import replace

from xce.model.job import Usage
from xce.worker.os import processes
from xce.worker.os.cgroups import Cgroup
from xce.worker.os.confinement import Confinement
from xce.worker.os.processes import Descendants, Process

MB = 2**20
_DUPLICATE_SIGNAL_WINDOW = 2.0  # seconds


class ProcessTree:
    """The current job's processes and their usage, found through a cgroup or else as the shepherd's descendants."""

    def __init__(self, group: Cgroup | None) -> None:
        self._group = group
        self._descendants = Descendants()
        self.lost_group = False  # its shepherd then takes no other job
        self.reset(limited=False)

    def reset(self, *, limited: bool) -> None:
        """Prepare for the next job. `limited` says whether it has a memory limit."""
        self.pid = 0  # of the command that was started last
        self.status: int | None = None  # its wait status, once it has ended
        self.empty = True
        self.cpu_time = 0.0
        self.memory = 0
        self.peak_memory = 0
        self.count = 0
        self.peak_count = 0
        self.threads = 0
        self.peak_threads = 0
        self.swap = 0
        self.peak_swap = 0
        self._memory_seconds = 0.0  # the integral of the samples
        self._sampled_seconds = 0.0
        self._sampled_at = monotonic()
        self._reaped_cpu_time = 0.0
        self._total_peak = 0
        self._limited = limited
        self._limit: int | None = None
        self._tasks: dict[int, Callable[[int], None]] = {}  # by pid: the callback for each task's wait status
        self._control = 0  # the session of a running job control command, which is not among the `members`
        self._signalled: dict[int, float] = {}
        self.remote_usage = Usage()  # on the job's other hosts
        self.helpers: set[int] = set()  # the processes of a container's runtime
        self._helper_memory = 0
        self._is_accounting = True

    @contextmanager
    def starting_helpers(self) -> Iterator[None]:
        """Make helpers of the processes that start in this context, and that still run when it ends without an error.

        Helpers are not the job's: they get none of its signals, do not count as its usage, and do not keep it running.
        """
        before = {process.pid for process in self._descendants.find()}
        if self._limit is not None:
            self.limit_memory(None)
        self._is_accounting = False  # after an error, until `ending_helpers` is done
        yield
        self._is_accounting = True
        helpers = [process for process in self._descendants.find() if process.pid not in before]
        self.helpers = {process.pid for process in helpers}
        self._helper_memory = self._own_memory(helpers)
        self.empty = not self.members()

    @contextmanager
    def ending_helpers(self) -> Iterator[None]:
        """Treat the helpers as the job's processes again, so that the caller can end them."""
        self.helpers, self._helper_memory = set(), 0
        self._is_accounting = self.empty = False
        self.reap()
        yield
        self._is_accounting = True

    def is_descendant(self, pid: int) -> bool:
        return any(process.pid == pid for process in self._descendants.find())

    def confine(self, confinement: Confinement | None) -> None:
        """Set the next job's confinement, as far as this host's cgroups allow it."""
        if self._group:
            try:
                self._group.confine(confinement)
                if self._group.denies_devices:  # the job's environment depends on whether that works
                    self._group.enter()
            except OSError as error:
                self._drop_group(error)

    @property
    def hides_gpus(self) -> bool:
        return self._group is not None and self._group.denies_devices

    def spawn(self, start: Callable[[], int]) -> None:
        """Run the job's next command, which `start` makes a child of this process."""
        self._enter_group()
        self.pid = start()
        self.status = None
        self.empty = False

    def spawn_task(self, start: Callable[[], int], on_end: Callable[[int], None]) -> int:
        """Add a task's process to a running job. `on_end` is called with its wait status."""
        pid = self._spawn_beside(start, on_end)
        if self._signalled.get(signal.SIGSTOP, 0) > self._signalled.get(signal.SIGCONT, 0):
            self.signal(signal.SIGSTOP)
        return pid

    def spawn_control(self, start: Callable[[], int], on_end: Callable[[int], None]) -> None:
        """As `spawn_task`, for a job control command. The job's signals and measurements leave it out while it runs."""

        def ended(status: int) -> None:
            if self._control == pid:
                self._control = 0
            on_end(status)

        self._control = pid = self._spawn_beside(start, ended)

    def kill_control(self) -> None:
        """Kill the job control command's process group. Whatever has left that group counts as the job's."""
        if self._control:
            with suppress(OSError):
                os.killpg(self._control, signal.SIGKILL)
            self._control = 0

    def _spawn_beside(self, start: Callable[[], int], on_end: Callable[[int], None]) -> int:
        self._enter_group()
        try:
            pid = start()
        finally:
            if self._limit is not None:
                self.limit_memory(self._limit)
        self._tasks[pid] = on_end
        self.empty = False
        return pid

    def signal_task(self, pid: int, number: int) -> None:
        """Forward blaunch's signal to a task, unless the whole job has just had the same signal."""
        if monotonic() > self._signalled.get(number, -_DUPLICATE_SIGNAL_WINDOW) + _DUPLICATE_SIGNAL_WINDOW:
            with suppress(OSError):
                os.killpg(pid, number)

    def _enter_group(self) -> None:
        if self._group:
            try:
                is_unused = self.empty and not self.helpers
                if is_unused and self._group.has_memory and (self._limited or self._group.was_limited):
                    self._group.remove()  # a new one is not charged for what earlier jobs left
                self._group.enter()
            except OSError as error:  # such as the limit on cgroups; the subreaper can still track the job
                self._drop_group(error)

    def _drop_group(self, error: OSError) -> None:
        assert self._group
        with suppress(OSError):
            if self._group.confinement:
                os.write(2, f"{strftime('%Y-%m-%d %H:%M:%S')} A job runs without its cgroup: {error}\n".encode())
        with suppress(OSError):
            self._group.remove()
        self._group, self.lost_group = None, True

    def reap(self) -> None:
        while not self.empty or self.helpers:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return self._set_empty()
            if not pid:
                has_command = (self.pid and self.status is None) or self._control
                if self.helpers and not (self.empty or has_command or self.members()):
                    self._set_empty()
                return None
            if pid == self.pid and self.status is None:
                self.status = status
            if self._is_accounting and pid not in self.helpers:
                self._account_for(used)
            self.helpers.discard(pid)
            if pid in self._tasks:
                self._tasks.pop(pid)(status)
        return None

    def _set_empty(self) -> None:
        self.empty = True
        self.memory = self.count = self.threads = self.swap = 0

    def _account_for(self, used: resource.struct_rusage) -> None:
        self._reaped_cpu_time += used.ru_utime + used.ru_stime
        self.cpu_time = max(self.cpu_time, self._reaped_cpu_time)
        # A child's peak starts at its parent's, so it is the job's own only when it is above the shepherd's.
        if used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024:
            self.peak_memory = max(self.peak_memory, used.ru_maxrss * 1024)

    def members(self) -> list[Process]:
        helpers = self.helpers
        found = processes.inspect(pid for pid in self._group.members() if pid not in helpers) if self._group else []
        # A privileged job can leave its cgroup, but remains the shepherd's descendant.
        found = found or [process for process in self._descendants.find() if process.pid not in helpers]
        return [process for process in found if process.session != self._control] if self._control else found

    def measure(self, limit: int | None) -> None:
        if not self._is_accounting:
            return
        members = self.members()
        self.count = sum(not process.dead for process in members)
        self.cpu_time = max(self.cpu_time, self._reaped_cpu_time + sum(process.cpu_time for process in members))
        self.memory = sum(process.resident for process in members)
        # That sum overcounts shared pages and includes mapped files. Measure exactly where it matters.
        if (self.count > 1 and self.memory > 32 * MB) or (limit is not None and self.memory > limit):
            self.memory = min(self.memory, self._own_memory(members))
        self.peak_memory = max(self.peak_memory, self.memory)
        self.peak_count = max(self.peak_count, self.count)
        self.threads = sum(process.threads for process in members)
        self.peak_threads = max(self.peak_threads, self.threads)
        self.swap = processes.swapped(members)
        self.peak_swap = max(self.peak_swap, self.swap)
        before, self._sampled_at = self._sampled_at, monotonic()
        if self.count:  # a sample stands for the time since the one before
            self._memory_seconds += self.memory * (self._sampled_at - before)
            self._sampled_seconds += self._sampled_at - before

    def limit_memory(self, limit: int | None) -> None:
        """Set the cgroup's limit a little above `limit`, so that a job that grows slowly gets a catchable signal."""
        self._limit = limit
        if self._group and self._group.has_memory:
            with suppress(OSError):
                margin = max((limit or 0) // 10, 8 * MB) + self._helper_memory
                self._group.set_memory_limit(None if limit is None else min(limit + margin, 2**62))

    def killed_for_memory(self) -> bool:
        peak = self._group.oom_peak() if self._group else None
        self.peak_memory = max(self.peak_memory, (peak or 0) - self._helper_memory)
        return peak is not None

    def signal(self, number: int) -> None:
        """Signal every process once. STOP and KILL also catch those that are forked meanwhile."""
        self._signalled[number] = monotonic()
        reached: set[int] = set()
        for _ in range(100 if number in (signal.SIGSTOP, signal.SIGKILL) else 1):
            pids = [process.pid for process in self.members() if process.pid not in reached]
            if not pids:
                break
            processes.send(pids, number)
            reached.update(pids)

    def usage(self) -> Usage:
        return Usage(
            cpu_time=self.cpu_time,
            mem=self.memory,
            peak_mem=self.peak_memory,
            processes=self.count,
            pid=self.pid,
            avg_mem=round(self._memory_seconds / self._sampled_seconds) if self._sampled_seconds else 0,
            swap=self.swap,
            peak_swap=self.peak_swap,
            threads=self.threads,
        )

    def total_usage(self) -> Usage:
        """The job's usage on all of its hosts."""
        whole = Usage.total([self.usage(), self.remote_usage])
        self._total_peak = max(self._total_peak, whole.peak_mem)
        return replace(whole, peak_mem=self._total_peak, pid=self.pid)

    def _own_memory(self, members: list[Process]) -> int:
        if self._group and self._group.has_memory:
            with suppress(OSError):
                return max(0, self._group.own_memory() - self._helper_memory)
        return processes.own_memory(members)
