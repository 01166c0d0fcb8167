"""Chooses the life cycle of a record by its kind: an ordinary job, a sweep, or a chunk of a sweep."""

import math
from collections.abc import Callable

from xce.core.hosts.quarantine import Quarantine
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.lifecycle import WINDOW_CLOSED, Lifecycle, LifecycleContext
from xce.core.jobs.store import JobStore
from xce.core.outbox import Outbox
from xce.core.scheduler.queue.request_classes import Waits
from xce.core.scheduler.resources.ledger import Charges
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.session import Readiness
from xce.core.sweeps.lifecycle import ChunkLifecycle, SweepLifecycle
from xce.core.sweeps.manager import SweepManager
from xce.core.timers import Timers
from xce.model.changes import ClusterState
from xce.model.job import Job, Run, State, Term


class Lifecycles:
    """One `Lifecycle` for each kind of record. It is also the scheduler's `Dispatcher`."""

    def __init__(
        self,
        store: JobStore,
        eligibility: Eligibility,
        scheduler: Scheduler,
        timers: Timers,
        cluster_state: ClusterState,
        outbox: Outbox,
        quarantine: Quarantine,
    ) -> None:
        context = LifecycleContext(store, eligibility, scheduler, timers, outbox, quarantine, self.propagate)
        self._eligibility, self._scheduler = eligibility, scheduler
        self.review_limit = math.inf  # dependants that one call of `propagate` releases or ends
        self._ordinary = Lifecycle(context)
        self.sweeps = SweepManager(context, cluster_state, self._ordinary)
        self._chunk = ChunkLifecycle(context, self.sweeps)
        self._sweep = SweepLifecycle(context, self.sweeps, self._chunk)

    def of(self, job: Job) -> Lifecycle:
        return self._chunk if job.chunk else self._sweep if job.spec.sweep else self._ordinary

    def propagate(self) -> None:
        """Apply the consequences of the latest state changes: release or end dependent jobs, and update sweeps."""
        eligibility, limit = self._eligibility, self.review_limit
        while eligibility.needs_review or eligibility.orphans:
            limit -= eligibility.review(limit)
            orphans, eligibility.orphans = eligibility.orphans, []
            for job in orphans:
                self.of(job).finish_unstarted(job, State.EXIT, Term.ORPHAN, eligibility.why_orphaned(job))
        if self.sweeps.states:
            self.sweeps.review()
            if eligibility.needs_review:
                self.propagate()

    def propagate_postponed(self, should_stop: Callable[[], bool] | None) -> bool:
        """Release or end the dependants that `propagate` has postponed. Returns False if told to stop first."""
        while self._eligibility.postponed:
            self._eligibility.review_postponed()
            self.propagate()
            if should_stop and should_stop():
                return not self._eligibility.postponed
        return True

    # A session's decisions

    def readiness(self, job: Job) -> Readiness:
        readiness = self.of(job).readiness(job)
        if job.spec.job_group and readiness == "ready" and self._eligibility.group_limits.full_groups(job):
            return "nothing_to_schedule"
        return readiness

    def set_aside(self, job: Job) -> None:
        if job.spec.job_group and self.of(job).readiness(job) == "ready":
            self._eligibility.group_limits.set_aside(job)
        else:
            self.of(job).set_aside(job)

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        return self.of(job).start(job, run, waits, charges)

    def preempt(self, victim: Job, by: Job | None, *, requeue: bool) -> None:
        """`by` is None when the queue's run window closes."""
        label = self.of(by).starting_label(by) if by else ""
        if by is None:
            detail = f"{WINDOW_CLOSED} {victim.spec.request.queue} has closed."
        else:
            request = by.spec.request
            own = request.advance_reservation
            where = f"advance reservation {own}" if own else f"queue {request.queue}"
            detail = f"Displaced by job {label} of {request.user} in {where}."
        queue = self._scheduler.config.queues[victim.spec.request.queue]
        if ("preempt" if by else "window") in queue.terminate_when and not victim.chunk:
            self.of(victim).displace(victim, label, detail, State.EXIT)
        else:
            self.of(victim).preempt(victim, label, detail, requeue=requeue)

    def signal_closed_window(self, job: Job, opens: float) -> None:
        self.of(job).signal_closed_window(job, opens)

    def resume(self, job: Job) -> None:
        self.of(job).resume(job)
