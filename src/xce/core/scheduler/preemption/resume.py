"""Resumes the jobs that the scheduler suspended."""

from collections.abc import Callable

from xce.core.scheduler.backfill.host_reservations import expected_end
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.queue.pending import PendingQueue
from xce.core.scheduler.queue.request_classes import PriorityTier
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job, State


def resume_preempted_jobs(
    state: SchedulerState,
    pending: PendingQueue,
    tier: PriorityTier,
    backfill: Backfill,
    closed_queues: set[str],
    resume: Callable[[Job], None],
    now: float,
) -> None:
    """Resume a tier's suspended jobs whose slots are free, and reserve the slots of the others.

    They go before the tier's pending jobs. They ignore a reservation that counts on their end: it may be waiting for
    the memory that they hold. A job whose remaining run would overlap an advance reservation stays suspended.
    """
    reservations, live, calendar = backfill.reservations, state.ledgers.live, state.calendar
    queues, is_last = state.config.queues, tier is pending.tiers[-1]
    reclaimed = {state.table.names[host] for host in state.table.reclaimed.nonzero()[0]}
    lack_memory = {key for keys in state.suspended_for_memory.values() for key in keys}
    for running_job in sorted(state.running_jobs.suspended.values(), key=lambda running_job: running_job.number):
        job, queue = running_job.job, queues.get(running_job.job.spec.request.queue)
        if (
            job.state is not State.SSUSP
            or job.ending
            or job.spec.request.queue in closed_queues
            or job.key in lack_memory
        ):
            continue
        if not (queue.priority == tier.priority if queue else is_last) or reservations.holds_for(job):
            continue
        if reclaimed and job.run and not reclaimed.isdisjoint(job.run.allocation.tasks_by_host()):
            continue
        if calendar.entries and queue and calendar.reservation_of(job.spec.request) != tier.advance_reservation:
            continue
        backfill.reserve_for_blocked()
        charges = state.running_jobs.released_by_suspension(job)
        caps, end = state.ledgers.caps(charges), expected_end(job, now)
        is_forced = job.run and job.run.forced_by  # it may have more tasks than there will ever be room for
        if calendar.entries and not is_forced and not calendar.may_resume(running_job, charges, now):
            continue
        if not is_forced and not (reservations.view(now) or live).covers(charges):
            reservations.hold_now(job, charges)
        elif is_forced or (reservations.view(min(end, running_job.end), caps) or live).covers(charges):
            resume(job)
            reservations.started(job, charges, caps, end)
