"""Grows the reservations of jobs that outgrow them, and protects the other jobs on their hosts.

A host is short of memory while it has such a job and its reservations exceed its memory. It then takes no new jobs.
If those jobs also use memory that is reserved for others, they are suspended until there is room.
"""

from collections.abc import Iterable
from signal import SIGKILL

from msgspec.structs import replace

from xce.core.job_kinds import Lifecycles
from xce.core.jobs.store import JobStore, Key
from xce.core.prediction.memory import round_up
from xce.core.right_sizing.waiting import WaitingReservations
from xce.core.scheduler.resources.ledger import SLOTS
from xce.core.scheduler.scheduler import Scheduler
from xce.model.job import OUTGROWN, Allocation, EventKind, Job, State
from xce.model.orders import Ended, Report


class GrowingReservations:
    """Follows the running jobs whose reservations were lowered. All that it knows comes from their records."""

    def __init__(
        self, scheduler: Scheduler, store: JobStore, lifecycles: Lifecycles, waiting: WaitingReservations
    ) -> None:
        self._scheduler, self._store, self._lifecycles, self._waiting = scheduler, store, lifecycles, waiting
        self.outgrown: dict[str, dict[Key, Job]] = {}  # by host; some may have ended since its last review

    def restore(self, jobs: Iterable[Job]) -> None:
        for job in filter(_has_outgrown, jobs):
            self._note(job)
        self.review_all()

    def report(self, job: Job, report: Report) -> None:
        """Apply a report about a job, and then review its hosts."""
        assert job.run
        hosts = job.run.allocation.tasks_by_host()
        if report.usage.peak_mem > job.run.allocation.memory < job.run.asked_mem:
            self._grow(job, report.usage.peak_mem)
        if isinstance(report, Ended) and report.outcome.exit_code == 128 + SIGKILL:
            self._scheduler.update(job)
            for host in self.outgrown.keys() & hosts:  # `automatic_retry` asks whether the host ran short
                self._scheduler.set_short_of_memory(host, self._free(host) < 0 and bool(self._jobs_on(host)))
        self._lifecycles.of(job).report(job, report)
        for host in hosts:
            self.review(host)

    def _grow(self, job: Job, peak: int) -> None:
        """Raise a reservation to the peak, and at most to the request. Use beyond that is charged as any job's is."""
        assert job.run
        job.run = replace(job.run, allocation=_with_memory(job.run.allocation, min(round_up(peak), job.run.asked_mem)))
        self._store.touch(job)
        self._scheduler.update(job)
        self._note(job)
        self._scheduler.predictor.learn_peak(job, peak)
        self._waiting.history_changed(job)

    def _note(self, job: Job) -> None:
        assert job.run
        for host in job.run.allocation.tasks_by_host():
            self.outgrown.setdefault(host, {})[job.key] = job

    def review_all(self) -> None:
        for host in list(self.outgrown):
            self.review(host)

    def review(self, host: str) -> None:
        """Close or open a host, and choose which of its outgrown jobs may not run. A session resumes the others."""
        if host not in self.outgrown:
            return
        jobs = self._jobs_on(host)
        if not jobs:
            del self.outgrown[host]
        is_short = bool(jobs) and self._free(host) < 0
        self._scheduler.set_short_of_memory(host, is_short)
        stopped = self._to_suspend(host, jobs) if is_short else []
        self._scheduler.set_suspended_for_memory(host, {job.key for job in stopped})
        for job in stopped:
            if job.state is State.RUN and not job.ending:
                why = f"{OUTGROWN}, and host {host} has too little memory for its other jobs."
                self._lifecycles.of(job).suspend(job, EventKind.STOPPED, "", State.SSUSP, why)

    def _jobs_on(self, host: str) -> list[Job]:
        """The outgrown jobs that still hold memory on a host, earliest start first."""
        running, noted = self._scheduler.scheduler_state.running_jobs.by_key, self.outgrown[host]
        for key in [key for key, job in noted.items() if key not in running or not _has_outgrown(running[key].job)]:
            del noted[key]
        return sorted(noted.values(), key=lambda job: running[job.key].number)

    def _free(self, host: str) -> int:
        state = self._scheduler.scheduler_state
        number = state.table.ids.get(host)
        return 0 if number is None else state.ledgers.live.free[state.ledgers.accounts["mem"]][number]

    def _to_suspend(self, host: str, jobs: list[Job]) -> list[Job]:
        """Where only outgrown jobs are left, the earliest runs on, so that they never all wait for one another."""
        if self._free(host) + sum(_unused(job, host) for job in jobs) >= 0:
            return []
        state = self._scheduler.scheduler_state
        number = state.table.ids[host]
        in_use = state.ledgers.drained.free[SLOTS][number] - state.ledgers.live.free[SLOTS][number]
        buckets = (bucket for job in jobs if job.run and not job.preempted for bucket in job.run.allocation.buckets)
        return jobs if in_use > sum(bucket.slots for bucket in buckets if bucket.host == host) else jobs[1:]


def _has_outgrown(job: Job) -> bool:
    return job.run is not None and 0 < job.run.predicted_mem < job.run.allocation.memory


def _unused(job: Job, host: str) -> int:
    """The part of a job's reservation on a host that it does not use at present."""
    assert job.run
    allocation, usage = job.run.allocation, job.usage
    here = Allocation(tuple(bucket for bucket in allocation.buckets if bucket.host == host)).memory
    return max(0, allocation.memory - usage.mem - usage.swap) * here // allocation.memory if usage else 0


def _with_memory(allocation: Allocation, total: int) -> Allocation:
    """Scale the memory on each host, so that the sum is `total`."""
    before, buckets = allocation.memory, []
    for bucket in allocation.buckets:
        holds = (replace(h, amount=-(-h.amount * total // before)) if h.resource == "mem" else h for h in bucket.holds)
        buckets.append(replace(bucket, holds=tuple(holds)))
    return replace(allocation, buckets=tuple(buckets))
