"""Squaring the started jobs with what a newly connected launcher holds."""

import logging
from collections.abc import Container, Iterable

from xce.core import Controller
from xce.model.indices import Indices
from xce.model.job import Job, Term
from xce.model.orders import AttemptId, Launch, Order, Terminate
from xce.model.selection import JobRef

log = logging.getLogger("xce")

_MAX_REPORTED_ID = 2**31  # a host's word must not be able to use up the ids


def adopt(
    controller: Controller, jobs: Iterable[Job], known: Container[AttemptId], *, same_lineage: bool
) -> list[Order]:
    """The orders that the launcher may have missed. A job that it may have had, and lacks now, is lost."""
    orders: list[Order] = []
    for job in jobs:
        if AttemptId.of(job) in known:
            orders += [order for order in controller.orders_for(job) if not isinstance(order, Launch)]
        elif same_lineage:  # its launch never arrived
            orders += controller.orders_for(job)
        else:
            log.warning("Job %s was lost with its launcher", job.label, extra={"job": job.label})
            controller.lost(job, "The process that watched the job ended, or the machine restarted")
    return orders


def reserve_reported_ids(controller: Controller, known: Iterable[AttemptId]) -> None:
    """A launcher may hold jobs that are newer than a restored journal. Their ids must not be given out again."""
    newer = sorted({each.job for each in known if controller.standing.next_id <= each.job < _MAX_REPORTED_ID})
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
