"""Reconciles the journal's running jobs with a launcher's, after a restart, a reconnect or a failover."""

import logging
from collections.abc import Collection, Iterable

from xce.core import Controller
from xce.model.indices import Indices
from xce.model.job import Job, Term
from xce.model.orders import AttemptId, Launch, Order, Terminate
from xce.model.selection import JobRef

log = logging.getLogger("xce")

_MAX_REPORTED_ID = 2**31  # so that a faulty host cannot use up the job ids


def reconcile(
    controller: Controller,
    jobs: Iterable[Job],
    known: Collection[AttemptId],
    *,
    same_lineage: bool,
    amended: Collection[AttemptId] | None = None,
) -> list[Order]:
    """Return the orders that the launcher may have missed, and end the jobs that it has lost.

    `jobs` run on its host according to the journal, and `known` is what it holds. Its lineage is an id that changes
    whenever it may have lost a job. So a job that it lacks is launched again if that is the same, or else is lost.
    The caller commits the new lineage together with the losses, or a crash between the two would run lost jobs again.

    If the host says which jobs it may have `amended` since their launch, any other needs no order unless it has events.
    """
    _reserve_reported_ids(controller, known)
    orders: list[Order] = []
    for job in jobs:
        if (attempt := AttemptId.of(job)) in known:
            if job.events or job.ending or job.chunk or amended is None or attempt in amended:
                orders += [order for order in controller.orders_for(job) if not isinstance(order, Launch)]
        elif same_lineage:  # its launch never arrived
            orders += controller.orders_for(job)
        else:
            log.warning("Job %s was lost with its launcher", job.label, extra={"job": job.label})
            controller.lost(job, "The process that watched the job ended, or the machine restarted")
    return orders


def _reserve_reported_ids(controller: Controller, known: Iterable[AttemptId]) -> None:
    """Mark as used the ids of jobs that are newer than a restored journal."""
    newer = sorted({each.job for each in known if controller.cluster_state.next_id <= each.job < _MAX_REPORTED_ID})
    for job in newer:
        log.warning("Job %d is newer than the journal. Its id stays used", job, extra={"job": str(job)})
    if newer:
        controller.reserve_ids(newer[-1])


def orders_for_removed(controller: Controller, known: Iterable[AttemptId]) -> list[Order]:
    """Kill what the launcher still has of finished jobs: it may have missed the order of a `bkill -r`."""
    return [
        Terminate(attempt, Term.LOST, "The job has been removed.")
        for attempt in known
        if not controller.running(attempt)
        for job in controller.find(JobRef(attempt.job, Indices.one(attempt.element) if attempt.element else None))
        if job.outcome and job.attempt == attempt.attempt
    ]
