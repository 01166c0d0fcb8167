"""Letting the jobs that gave way run again."""

from collections.abc import Callable

from xce.model.job import Job, State
from xce.sched.backfill import Backfill
from xce.sched.backlog import Backlog
from xce.sched.lines import Tier
from xce.sched.machinery import Machinery
from xce.sched.reservations import expected_end


def resume(
    machinery: Machinery,
    backlog: Backlog,
    tier: Tier,
    backfill: Backfill,
    paused_queues: set[str],
    carry_on: Callable[[Job], None],
    now: float,
) -> None:
    """They go before their tier's waiting jobs.

    They ignore a reservation that counts on their end: it may be waiting for the very memory that they hold.
    """
    reservations, live = backfill.reservations, machinery.books.live
    queues, is_last = machinery.config.queues, tier is backlog.tiers[-1]
    reclaimed = {machinery.table.names[host] for host in machinery.table.reclaimed.nonzero()[0]}
    for tenant in sorted(machinery.occupancy.suspended.values(), key=lambda tenant: tenant.number):
        job, queue = tenant.job, queues.get(tenant.job.spec.request.queue)
        if job.state is not State.SSUSP or job.ending or job.spec.request.queue in paused_queues:
            continue
        if not (queue.priority == tier.priority if queue else is_last) or reservations.holds_for(job):
            continue
        if reclaimed and job.run and not reclaimed.isdisjoint(job.run.allocation.tasks_by_host()):
            continue
        backfill.settle()
        charges = machinery.occupancy.given_up(job)
        caps, end = machinery.books.caps(charges), expected_end(job, now)
        is_forced = job.run and job.run.forced_by  # it may have more tasks than there will ever be room for
        if not is_forced and not (reservations.view(now) or live).covers(charges):
            reservations.hold_now(job, charges)
        elif is_forced or (reservations.view(min(end, tenant.end), caps) or live).covers(charges):
            carry_on(job)
            reservations.started(job, charges, caps, end)
