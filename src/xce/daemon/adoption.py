"""Squaring the started jobs with what a newly connected launcher holds."""

import logging
from collections.abc import Container, Iterable

from xce.control import Controller
from xce.model.job import Job
from xce.model.orders import AttemptId, Launch, Order

log = logging.getLogger("xce")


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
