"""Simulates job execution, without processes."""

import re
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from signal import SIGCHLD, SIGCONT, SIGINT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGUSR2, SIGWINCH

from msgspec import Struct

from xce.model.job import Job, Outcome, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Order, Resume, SetLimits, Signal, Suspend, Terminate
from xce.resreq import format_amount

LengthOf = Callable[[Job], float | None]  # the seconds that a job runs if nothing ends it; None: for ever
ResultOf = Callable[[Job], tuple[int, int]]  # its exit code, or minus a signal, and its peak memory at its own end

_SLEEP = re.compile(rb"\s*(?:/usr)?(?:/bin/)?sleep\s+([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)([smhd]?)\s*;?\s*")
_SLEEP_UNITS = {b"": 1, b"s": 1, b"m": 60, b"h": 3600, b"d": 86400}
_HARMLESS = frozenset({0, SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU})
_NO_USAGE = Usage()


def sleep_length(job: Job) -> float | None:
    """Return N if the command, or a script's only command, is `sleep N`. For a sweep's chunk, N for each item."""
    match = _SLEEP.fullmatch(job.spec.program.command)
    items = job.chunk.items.count if job.chunk and job.chunk.items else 1
    return items * float(match[1]) * _SLEEP_UNITS[match[2]] if match else None


class _Process(Struct, eq=False, gc=False):
    attempt: AttemptId
    job: Job
    sequence: int  # jobs that end at the same instant end in start order
    length: float
    run_limit: int | None
    mem_limit: int | None
    clock_zero: float  # moves forward by the length of each suspension
    suspended_at: float | None = None
    due: float = inf


class VirtualWorker:
    """Executes the same orders and enforces the same limits as the real worker. Signals take effect at once."""

    def __init__(self, length_of: LengthOf, result_of: ResultOf | None = None) -> None:
        self._length_of = length_of
        self._result_of = result_of
        self.next_end = inf
        self._processes: dict[AttemptId, _Process] = {}
        self._ends: list[tuple[float, int, _Process]] = []  # a heap, whose outdated entries go as they come to the top
        self._sequence = count()

    def adopt(self, job: Job, now: float) -> Ended | None:
        """Take over a job that started earlier."""
        process = self._launch(AttemptId.of(job), job, now - job.run_time(now), now)
        if job.ending:
            return self.execute(Terminate(process.attempt, job.ending.term, job.ending.detail), now)
        return None if job.state is State.RUN else self.execute(Suspend(process.attempt), now)

    def execute(self, order: Order, now: float) -> Ended | None:
        if type(order) is Launch:
            self._launch(order.attempt, order.job, now, now)
            return None
        process = self._processes.get(order.attempt)
        if process is None:
            return None
        match order:
            case Terminate(_, term, detail):
                return self._kill(process, now, SIGUSR2 if term is Term.DEADLINE else SIGINT, term, detail)
            case Signal(_, number) if number not in _HARMLESS:
                return self._kill(process, now, number)
            case Suspend() if process.suspended_at is None:
                process.suspended_at = now
            case Resume() if process.suspended_at is not None:
                process.clock_zero += now - process.suspended_at
                process.suspended_at = None
            case SetLimits(_, run_limit, mem_limit):
                process.run_limit, process.mem_limit = run_limit, mem_limit
        self._plan_end(process, now)
        self._find_next_end()
        return None

    def end_next(self) -> Ended:
        """End the job that is due at `next_end`."""
        now, _, process = heappop(self._ends)
        attempt = process.attempt
        if process.run_limit is not None and process.length > process.run_limit:
            detail = f"The job reached its run limit of {process.run_limit:,} s."
            return self._kill(process, now, SIGUSR2, Term.RUNLIMIT, detail)
        if self._result_of:
            return self.finish(attempt, now, *self._result_of(process.job))
        self.forget(attempt)
        return Ended(attempt, Outcome(now, 0), _NO_USAGE)

    def finish(self, attempt: AttemptId, now: float, code: int, peak_mem: int = 0) -> Ended:
        """End a job now: with this exit code or minus a signal, or for its memory if the peak is over its limit."""
        process = self._processes[attempt]
        usage = Usage(peak_mem=peak_mem) if peak_mem else _NO_USAGE
        if process.mem_limit is not None and peak_mem > process.mem_limit:
            peak, limit = (format_amount("mem", amount) for amount in (peak_mem, process.mem_limit))
            detail = f"The job reached {peak} of memory; its limit is {limit}."
            return self._kill(process, now, SIGINT, Term.MEMLIMIT, detail, usage)
        if code < 0:
            return self._kill(process, now, -code, usage=usage)
        self.forget(attempt)
        return Ended(attempt, Outcome(now, code), usage)

    def forget(self, attempt: AttemptId) -> None:
        if process := self._processes.pop(attempt, None):
            process.due = inf
            self._find_next_end()

    def _find_next_end(self) -> None:
        ends = self._ends
        while ends and ends[0][2].due != ends[0][0]:
            heappop(ends)
        self.next_end = ends[0][0] if ends else inf

    def _launch(self, attempt: AttemptId, job: Job, clock_zero: float, now: float) -> _Process:
        request, length = job.spec.request, self._length_of(job)
        process = self._processes[attempt] = _Process(
            attempt,
            job,
            next(self._sequence),
            inf if length is None else length,
            request.run_limit,
            request.mem_limit,
            clock_zero,
        )
        self._plan_end(process, now)
        return process

    def _plan_end(self, process: _Process, now: float) -> None:
        length = process.length
        if process.run_limit is not None and process.run_limit < length:
            length = process.run_limit
        if process.suspended_at is not None or length == inf:
            process.due = inf
        else:
            due = process.clock_zero + length
            process.due = due = due if due > now else now
            heappush(self._ends, (due, process.sequence, process))
            if due < self.next_end:
                self.next_end = due

    def _kill(
        self,
        process: _Process,
        now: float,
        signal: int,
        term: Term | None = None,
        detail: str = "",
        usage: Usage = _NO_USAGE,
    ) -> Ended:
        self.forget(process.attempt)
        return Ended(process.attempt, Outcome(now, 128 + signal, int(signal), term, detail), usage)
