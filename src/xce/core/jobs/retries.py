"""Automatic requeues: after a failed pre-execution command, a listed exit code, a lost host or a memory kill."""

import math
from signal import SIGKILL
from typing import NamedTuple

from msgspec.structs import replace

from xce.config.resolver import JobPolicy, Setting
from xce.config.schema import Queue
from xce.core.scheduler.scheduler import Scheduler
from xce.model.job import EventKind, Job, Outcome, Term
from xce.model.requeue import MAX_PRE_EXEC_TRIES, parse_requeue_codes, retries_pre_exec
from xce.model.spec import Request
from xce.resreq import (
    Alternative,
    Compound,
    Primary,
    Requirement,
    Usage,
    canonical,
    format_amount,
    parse,
    with_size_unit,
)
from xce.resreq.names import MB
from xce.util.text import capitalised, counted

PRE_EXEC_DELAY = 2  # seconds before the second try; each later one waits three times as long
IMMEDIATE_RERUNS = 5
RERUN_DELAY = 10  # seconds before each rerun after those, so that an endless loop stays cheap


class Retry(NamedTuple):
    """How a job is to run again: with which request, why, and after what delay or hold."""

    request: Request
    why: str
    delay: float = 0
    hold: bool = False


def automatic_retry(job: Job, outcome: Outcome, scheduler: Scheduler) -> Retry | None:
    """How a job that has ended by itself is to run again, if it is."""
    request = job.spec.request
    if retries_pre_exec(job, outcome):
        return _after_pre_exec(job, outcome)
    policy = scheduler.resolver.policy(request)
    if policy is None or job.spec.program.interactive:
        return None
    retry = _on_exit_code(job, outcome, scheduler.resolver.requeue_codes(job.spec))
    if job.retries >= policy.max_requeues:
        if retry and scheduler.config.strict_lsf:
            why = f"{retry.why} It has been requeued {counted(job.retries, 'time')}, and is held until bresume."
            return Retry(retry.request, why, hold=True)
        return None
    if outcome.term is Term.LOST and job.spec.rerunnable:
        return Retry(request, outcome.detail)
    if _was_killed_on_short_host(job, outcome, scheduler):
        return Retry(request, "It was killed while its host was short of memory, because a prediction was too low.")
    if outcome.term is Term.MEMLIMIT:
        retry = _with_more_memory(
            request, scheduler.config.queues[request.queue], policy, scheduler.config.unit_for_limits
        )
        return retry if retry and not scheduler.never(retry.request) else None
    return retry


def _was_killed_on_short_host(job: Job, outcome: Outcome, scheduler: Scheduler) -> bool:
    """Whether the kernel's OOM killer is likely to have ended a job, after right-sizing overcommitted its host."""
    assert job.run
    if (
        not scheduler.short_of_memory
        or outcome.exit_code != 128 + SIGKILL
        or outcome.term
        or job.spec.rerunnable is False
    ):
        return False
    was_signalled = any(each.what is EventKind.SIGNALLED and each.time >= job.run.started for each in job.events)
    return not was_signalled and not scheduler.short_of_memory.isdisjoint(job.run.allocation.tasks_by_host())


def _after_pre_exec(job: Job, outcome: Outcome) -> Retry:
    assert job.run
    request, host = job.spec.request, job.run.allocation.buckets[0].host
    avoided = tuple(sorted({*request.avoided_hosts, host}))
    why = f"Try {job.pre_exec_failures + 1} of {MAX_PRE_EXEC_TRIES} failed on {host}. {outcome.detail}".rstrip()
    return Retry(replace(request, avoided_hosts=avoided), why, PRE_EXEC_DELAY * 3**job.pre_exec_failures)


def _on_exit_code(job: Job, outcome: Outcome, codes: Setting | None) -> Retry | None:
    """Requeue a job whose exit code is listed. A job that a signal ended is not requeued."""
    assert job.run
    request, code = job.spec.request, outcome.exit_code
    if outcome.term or outcome.signal:
        return None
    delay = RERUN_DELAY if job.retries >= IMMEDIATE_RERUNS else 0
    if not codes or code not in (listed := parse_requeue_codes(codes.value)).codes:
        return None
    why = f"{capitalised(codes.source) or 'Its -Q'} requeues on exit code {code}"
    if code in listed.excluding and job.run.allocation.tasks == 1:  # as in LSF, not for parallel jobs
        host = job.run.allocation.buckets[0].host
        request = replace(request, excluded_hosts=tuple(sorted({*request.excluded_hosts, host})))
        why += f", and excludes host {host}"
    return Retry(request, f"{why}.", delay)


def _with_more_memory(request: Request, queue: Queue, policy: JobPolicy, unit: str) -> Retry | None:
    """Raise the memory limit, and the reservation with it, or the job would use memory reserved for others."""
    if not queue.memory_retry or not request.mem_limit:
        return None
    limit = _scaled(request.mem_limit, queue.memory_retry)
    limit = min(limit, most.value) if (most := policy.maxima.get("mem_limit")) else limit
    if limit <= request.mem_limit:
        return None
    requirements = tuple(canonical(_grown(parse(text), limit / request.mem_limit)) for text in request.requirements)
    if unit != "MB":  # users would read a bare size in that unit
        requirements = tuple(with_size_unit(text, "MB") for text in requirements)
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
