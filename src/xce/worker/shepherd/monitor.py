"""Monitors one running job: handles orders, enforces limits, and sends the signals that end it."""

import math
import os
from collections.abc import Callable
from signal import NSIG, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR2, SIGXCPU
from time import monotonic, process_time
from typing import TypeVar

from msgspec.structs import replace

from xce.model.job import Job, Term, Usage
from xce.model.orders import AttemptId, Resume, Running, SetLimits, Signal, Suspend, Terminate
from xce.protocol.launcher import RemoteUsage, Settings, StartTask
from xce.util.backoff import Backoff
from xce.util.text import duration, size
from xce.worker.host_lease import has_expired
from xce.worker.os.processes import prefer_for_oom_kill
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.job_controls import JobControls
from xce.worker.shepherd.memory_series import MemoryRecorder
from xce.worker.shepherd.process_tree import ProcessTree

T = TypeVar("T")

REPORT_INTERVAL = 2.0
FIRST_SAMPLE = 0.05
LEFTOVER_DELAY = 0.2  # seconds for a finished command's leftover processes, such as a `tee`, to exit by themselves
SHORT_GRACE = 1.0  # seconds between signals for leftover processes, and for a job over its memory limit
FORK_TIMEOUT = 600.0  # seconds for which a job retries a fork that the process limit refuses
LSF_WARNING_PERIOD = 600.0  # under strict_lsf, from the USR2 of a run limit or a deadline to the next signal

_FIRST_SIGNAL = {Term.RUNLIMIT: SIGUSR2, Term.DEADLINE: SIGUSR2, Term.CPULIMIT: SIGXCPU}

_LIMITS = (Term.RUNLIMIT, Term.MEMLIMIT, Term.CPULIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)


class SetupInterrupted(Exception):
    """The job was ended while the shepherd was blocked on its files."""


class JobMonitor:
    """Handles a running job's orders, samples its usage, and ends it when it passes a limit.

    `term` is why XCE is ending the job, or None. Ending escalates from a catchable signal through TERM to KILL.
    """

    controls: JobControls | None = None  # the site's, which replace the default signals for the job's own command
    follows_client = True  # whether losing an interactive client ends the job
    command_was_late = False  # the latest command passed the time limit of `wait_for_command`
    is_requeued = False  # the order that ended the job sends it back to its queue
    _latest_term: Term | None = None
    _suspend_reasons = 0
    _earlier_cpu_time = 0.0  # of a chunk's earlier items

    def __init__(
        self, attempt: AttemptId, job: Job, settings: Settings, connection: LauncherConnection, tree: ProcessTree
    ) -> None:
        self.term: Term | None = None
        self.on_start_task: Callable[[StartTask], None] | None = None
        self._detail = ""
        self._attempt = attempt
        self._connection = connection
        self._tree = tree
        self._grace = settings.kill_grace
        self._host_lease = settings.lease if job.spec.rerunnable else None
        self._run_limit: float | None = job.spec.request.run_limit
        self._mem_limit = job.spec.request.mem_limit
        self._predicted_mem = job.run.predicted_mem if job.run else 0  # 0 once it has outgrown that
        self._urgent_above = math.inf  # from then on the peak that was last reported, since its reservation must follow
        self._cpu_limit = job.spec.program.cpu_limit
        self._swap_limit = job.spec.program.swap_limit
        self._process_limit = job.spec.program.process_limit
        self._thread_limit = job.spec.program.thread_limit
        self._warning = job.spec.program.warning
        self._has_warning_period = settings.strict_lsf and not job.chunk
        self._in_warning_period = False
        now = monotonic()
        self._started, self._memory = now, MemoryRecorder()
        self._clock_zero = now  # moves forward by the length of each suspension
        self._suspended_at: float | None = None
        self._next_sample = now + FIRST_SAMPLE
        self._next_report = now + REPORT_INTERVAL
        self._signals: list[int] = []  # still to send
        self._last_signal: int | None = None
        self._next_signal = math.inf
        self._signal_gap = self._grace

    @property
    def run_time(self) -> float:
        return (self._suspended_at or monotonic()) - self._clock_zero

    @property
    def detail(self) -> str:
        if self.term is Term.MEMLIMIT and self._mem_limit is not None and not self._detail:
            peak = self._tree.total_usage().peak_mem
            return f"The job reached {size(peak)} of memory; its limit is {size(self._mem_limit)}."
        return self._detail

    def usage(self) -> Usage:
        """The job's usage on this host, with the memory series of all of its hosts."""
        series = self._memory.series()
        return replace(self._tree.usage(), mem_series=series) if series else self._tree.usage()

    def wait_for_command(self, time_limit: float = math.inf) -> int:
        """Monitor the command that was just started until it exits, and return its wait status."""
        tree = self._tree
        if self._mem_limit is not None:
            tree.limit_memory(self._mem_limit)
        if self._suspended_at is not None:
            self._suspend_processes()
        self.command_was_late, late_at = False, self.run_time + time_limit
        while True:
            self._sleep(late_at - self.run_time if self._suspended_at is None else math.inf)
            if tree.status is not None:  # checked first, so that a job that has exited is not ended for a limit
                return tree.status
            if self.run_time >= late_at and self._suspended_at is None:
                self.command_was_late, late_at = True, math.inf
                self._escalate(SIGTERM, min(self._grace, SHORT_GRACE))
            self._handle_events()

    def end_remaining_processes(self) -> None:
        """End the job's remaining processes, and return when none is left."""
        tree = self._tree
        if not tree.empty and not self._signals:
            self._escalate(SIGTERM, min(self._grace, SHORT_GRACE), delay=LEFTOVER_DELAY)
        backoff = Backoff(0.005, 0.5)
        while not tree.empty:
            # Skip the grace period if every process ignores the signal, as a shell's background commands do INT.
            if (last := self._last_signal) and all(member.ignores(last) for member in tree.members()):
                self._next_signal = min(self._next_signal, monotonic())
            self._step(backoff.next_delay())
        self._signals, self._last_signal, self._next_signal = [], None, math.inf
        self._in_warning_period = False

    def wait_for(self, condition: Callable[[], bool], is_cut_off: Callable[[], bool] = bool) -> None:
        """Wait for `condition` after the job's processes have exited. If the job was ended, wait only briefly.

        A job that only passed a limit also waits while its client `is_cut_off`.
        """
        deadline = math.inf
        backoff = Backoff(0.001, 0.1)
        while not condition() and monotonic() < deadline:
            self._step(backoff.next_delay())
            if self._latest_term in _LIMITS and is_cut_off():
                deadline = math.inf
            elif self.term:
                deadline = min(deadline, monotonic() + 2 * SHORT_GRACE)

    def wait_unless_late(self, condition: Callable[[], bool], timeout: float) -> None:
        """Wait for `condition`, for `timeout` seconds at most, without sending signals or handling orders."""
        deadline = monotonic() + timeout
        while not condition() and (left := deadline - monotonic()) > 0:
            self._connection.wait(left)
            self._tree.reap()

    def retry_fork(self, spawn: Callable[[], None]) -> None:
        """Call `spawn`, retrying while the process limit refuses it. Raises its error if the job is ended."""
        began, backoff = monotonic(), Backoff(0.05, 1.0)
        while True:
            try:
                return spawn()
            except BlockingIOError:
                if monotonic() > began + FORK_TIMEOUT:
                    raise
                pause = backoff.next_delay()
                if self._suspended_at is None:  # waiting does not count towards the run limit
                    self._clock_zero += pause
                resume_at = monotonic() + pause
                while not self.term and (left := resume_at - monotonic()) > 0:
                    self._step(left)
                if self.term:
                    raise

    def run_interruptibly(self, work: Callable[[], T]) -> T:
        """Run work that may block, such as opening a FIFO. Raises SetupInterrupted if the job is ended meanwhile."""
        self._connection.set_alarm(self._poll_from_alarm)
        try:
            return work()
        finally:
            self._connection.set_alarm(None)

    def end(self, term: Term, detail: str = "", first_signal: int | None = None) -> None:
        """Begin to end the job. The first cause is the one that is reported."""
        self._latest_term = term
        if self.term is None:
            self.term, self._detail = term, detail
            gap = min(self._grace, SHORT_GRACE) if term in (Term.MEMLIMIT, Term.SWAP) else self._grace
            self._escalate(first_signal or _FIRST_SIGNAL.get(term, SIGINT), gap)
            self._in_warning_period = self._has_warning_period and self._signals[0] == SIGUSR2
            if self.controls:
                self.controls.stop()
                if first_signal is None and term is not Term.LOST:
                    self._terminate_by_control(self.controls, gap)
        elif self._in_warning_period and term not in (Term.RUNLIMIT, Term.DEADLINE):  # bkill cuts the period short
            self._in_warning_period = False
            self._escalate(SIGINT, self._grace)

    def _terminate_by_control(self, controls: JobControls, gap: float) -> None:
        """Replace the first signal with the site's signal or command. TERM and KILL still follow."""

        def after_command(succeeded: bool) -> None:
            if self._signals == [SIGKILL]:  # the host lease has expired meanwhile
                return
            self._escalate(SIGTERM if succeeded else SIGINT, gap, delay=gap if succeeded else 0)

        if not controls.has_terminate_control or self._tree.empty:
            return
        self._in_warning_period = False
        if number := controls.terminate_signal:
            self._escalate(number, gap)
        else:
            self._next_signal = math.inf
            controls.run_terminate_command(after_command)

    def check_host_lease(self) -> None:
        """Kill a rerunnable job at once if the host lease has expired: the controller will soon start it elsewhere."""
        if self._host_lease and has_expired(self._host_lease):
            self.end(
                Term.LOST, "The host lost contact with the controller, and stopped the job so that it can be rerun."
            )
            self._signals, self._next_signal = [SIGKILL], monotonic()

    def _poll_from_alarm(self) -> None:
        self._step(0)
        if self.term:
            raise SetupInterrupted
        self._connection.set_alarm(self._poll_from_alarm)

    def _step(self, longest: float) -> None:
        self._sleep(longest)
        self._handle_events()

    def _sleep(self, longest: float) -> None:
        connection, tree = self._connection, self._tree
        if not connection.inbox:
            due = min(self._next_sample, self._next_report, self._next_signal, self._next_run_limit_event())
            due = min(due, self.controls.deadline) if self.controls else due
            connection.wait(min(longest, due - monotonic()))
        tree.reap()
        if self._mem_limit is not None and tree.killed_for_memory():
            if self.term is None:  # the kernel acted between two samples
                self._memory.add(monotonic() - self._started, tree.peak_memory)
            self.end(Term.MEMLIMIT)

    def _handle_events(self) -> None:
        connection = self._connection
        while connection.inbox:
            self._handle_order(connection.inbox.popleft())
        if connection.client_gone and self.follows_client:
            self.follows_client = False
            if self.term:  # the order to end it came first, and a shell ignores that order's signals
                self._tree.signal(SIGHUP)
            self.end(*connection.client_gone, SIGHUP)
        if connection.got_sigterm:
            self.end(Term.LOST, "The job's shepherd received SIGTERM, as when a host shuts down.", SIGTERM)
        self._run_timers(monotonic())

    def _handle_order(self, order: object) -> None:
        if getattr(order, "attempt", None) != self._attempt:
            return
        match order:
            case Terminate():
                self.is_requeued = order.requeues
                self.end(order.term, order.detail)
            case Signal() if self._tree.empty:
                if order.number in (SIGINT, SIGTERM, SIGKILL):  # no process exists yet to receive it
                    self.end(Term.OWNER)
            case Signal() if 0 < order.number < NSIG:
                self._tree.signal(order.number)
            case Suspend() if self._suspended_at is None and (self._in_warning_period or not self._signals):
                self._suspended_at, self._suspend_reasons = monotonic(), order.reasons
                self._suspend_processes()
            case StartTask() if self.on_start_task:
                self.on_start_task(order)
            case RemoteUsage():
                self._tree.remote_usage = order.usage
                self._next_sample = min(self._next_sample, monotonic() + FIRST_SAMPLE)
            case Resume():
                self._resume()
            case SetLimits():
                self._run_limit = order.run_limit
                if order.mem_limit != self._mem_limit and self.term is None:
                    self._mem_limit = order.mem_limit
                    self._tree.limit_memory(order.mem_limit)
                    self._next_sample = monotonic()

    def _run_timers(self, now: float) -> None:
        if now >= self._next_sample:
            self._sample(now)
        if now >= self._next_run_limit_event() and self._run_limit is not None:
            if self._warning:
                self._tree.signal(self._warning[0])
                self._warning = None
            else:
                self.end(
                    Term.RUNLIMIT, f"The job reached its run limit of {duration(round(self._run_limit), exact=True)}."
                )
        if self.controls and now >= self.controls.deadline:
            self.controls.end_late_command()
        if monotonic() >= self._next_signal:
            self._send_next_signal()
        if now >= self._next_report:
            self._next_report = now + REPORT_INTERVAL
            self._connection.report(self._running())
            self.check_host_lease()
            if self._connection.is_cluster_deleted():
                self._grace = min(self._grace, SHORT_GRACE)
                self.end(Term.LOST, "The cluster's folder was deleted.")

    def _running(self) -> Running:
        usage = self.usage()
        if is_urgent := usage.peak_mem > self._urgent_above:
            self._urgent_above = usage.peak_mem
        return Running(self._attempt, usage, is_urgent=is_urgent)

    def _sample(self, now: float) -> None:
        tree = self._tree
        cost = -process_time()
        if not tree.empty:
            tree.measure(self._swap_limit if self._mem_limit is None else self._mem_limit)
        cost += process_time()
        # Sample often while the job is young or its memory is watched, and less often where sampling is expensive.
        is_watched = self._mem_limit is not None or self._predicted_mem
        steady_interval = min(max(0.25, 200 * cost), 1) if is_watched else min(max(1.0, 1000 * cost), 10)
        self._next_sample = now + max(FIRST_SAMPLE / 2, min(self.run_time / 4, steady_interval), min(20 * cost, 10))
        used = tree.total_usage()
        if used.processes:
            self._memory.add(monotonic() - self._started, used.mem)
        if 0 < self._predicted_mem < used.peak_mem:
            self._predicted_mem, self._urgent_above, self._next_report = 0, 0, now
            prefer_for_oom_kill(member.pid for member in tree.members())
        self._check_limits(used)

    def _check_limits(self, used: Usage) -> None:
        # As with LSF's control groups, -v is what the job may hold beyond -M, in memory and swap together.
        virtual_limit = math.inf if self._swap_limit is None else self._swap_limit + (self._mem_limit or 0)
        if self._mem_limit is not None and used.mem > self._mem_limit:
            self.end(Term.MEMLIMIT)
        elif self._cpu_limit is not None and used.cpu_time - self._earlier_cpu_time > self._cpu_limit:
            self.end(Term.CPULIMIT, f"The job reached its CPU time limit of {duration(self._cpu_limit, exact=True)}.")
        elif (held := used.mem + used.swap) > virtual_limit:
            limit = size(int(virtual_limit))
            self.end(Term.SWAP, f"The job reached {size(held)} of memory and swap; its limit is {limit}.")
        elif self._process_limit is not None and used.processes > self._process_limit:
            self.end(Term.PROCESSLIMIT, f"The job had {used.processes} processes; its limit is {self._process_limit}.")
        elif self._thread_limit is not None and used.threads > self._thread_limit:
            self.end(Term.THREADLIMIT, f"The job had {used.threads} threads; its limit is {self._thread_limit}.")

    def _next_run_limit_event(self) -> float:
        if self._run_limit is None or self._suspended_at is not None or self.term:
            return math.inf
        return self._clock_zero + self._run_limit - (self._warning[1] if self._warning else 0)

    def _escalate(self, first: int, gap: float, delay: float = 0) -> None:
        self._signals = list(dict.fromkeys([first, SIGTERM, SIGKILL]))
        self._signal_gap = gap
        self._next_signal = monotonic() + delay

    def _send_next_signal(self) -> None:
        self._last_signal = number = self._signals.pop(0) if len(self._signals) > 1 else SIGKILL
        if not self._tree.empty:
            self._tree.signal(number)
        self._resume()  # a stopped process cannot catch it
        self._in_warning_period &= number == SIGUSR2
        gap = LSF_WARNING_PERIOD if self._in_warning_period else self._signal_gap
        self._next_signal = monotonic() + (0.1 if number == SIGKILL else gap)

    def _suspend_processes(self) -> None:
        if self.controls and not self.term:
            self.controls.suspend(self._suspend_reasons)
        else:
            self._tree.signal(SIGSTOP)

    def _resume(self) -> None:
        if self._suspended_at is not None:
            self._clock_zero += monotonic() - self._suspended_at
            self._suspended_at = None
            if self.controls and not self._signals:
                self.controls.resume()
            else:
                self._tree.signal(SIGCONT)


def exit_code_and_signal(status: int) -> tuple[int, int | None]:
    """Convert a wait status to a shell's exit code, and the signal that ended the process, if any."""
    code = os.waitstatus_to_exitcode(status)
    return (code, None) if code >= 0 else (128 - code, -code)
