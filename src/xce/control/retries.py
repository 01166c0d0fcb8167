"""When a job that has failed runs again by itself."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from xce.model.config import Queue
from xce.model.job import Job, Outcome, Term
from xce.model.spec import Request
from xce.resreq import Alternative, Compound, Primary, Requirement, Usage, canonical, format_amount, parse
from xce.resreq.names import MB
from xce.sched.scheduler import Scheduler


class Retry(NamedTuple):
    request: Request
    why: str


def automatic_retry(job: Job, outcome: Outcome, scheduler: Scheduler) -> Retry | None:
    request = job.spec.request
    queue = scheduler.config.queues.get(request.queue)
    if queue is None or job.retries >= queue.max_requeues or job.spec.program.interactive:
        return None
    if outcome.term is None and outcome.exit_code in queue.requeue_exit_codes:
        return Retry(request, f"Queue {queue.name} requeues on exit code {outcome.exit_code}.")
    if outcome.term is Term.LOST and job.spec.rerunnable:
        return Retry(request, outcome.detail)
    if outcome.term is Term.MEMLIMIT:
        retry = _with_more_memory(request, queue)
        return retry if retry and not scheduler.never(retry.request) else None
    return None


def _with_more_memory(request: Request, queue: Queue) -> Retry | None:
    """The reservation grows with the limit, or the job would take memory that others were promised."""
    if not queue.memory_retry or not request.mem_limit:
        return None
    limit = _scaled(request.mem_limit, queue.memory_retry)
    limit = min(limit, queue.max_mem_limit or limit)
    if limit <= request.mem_limit:
        return None
    requirements = tuple(canonical(_grown(parse(text), limit / request.mem_limit)) for text in request.requirements)
    why = (
        f"It ran out of memory at {format_amount('mem', request.mem_limit)}; now it has {format_amount('mem', limit)}."
    )
    return Retry(replace(request, mem_limit=limit, requirements=requirements), why)


def _grown(requirement: Requirement, factor: float) -> Requirement:
    match requirement:
        case Alternative():
            grown = (replace(each, requirement=_grown(each.requirement, factor)) for each in requirement.branches)
            return replace(requirement, branches=tuple(grown))
        case Compound():
            terms = (replace(term, primary=_grown(term.primary, factor)) for term in requirement.terms)
            return replace(requirement, terms=tuple(terms))
        case Primary():
            options = (tuple(_grown_usage(usage, factor) for usage in option) for option in requirement.rusage)
            return replace(requirement, rusage=tuple(options))


def _grown_usage(usage: Usage, factor: float) -> Usage:
    if usage.resource != "mem":
        return usage
    return replace(usage, phases=tuple(replace(phase, amount=_scaled(phase.amount, factor)) for phase in usage.phases))


def _scaled(size: int, factor: float) -> int:
    return math.ceil(size * factor / MB) * MB
