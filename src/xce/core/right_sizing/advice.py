"""Works out how much memory a job should reserve."""

from typing import NamedTuple

from msgspec.structs import replace

from xce.core.prediction import memory
from xce.core.scheduler.request.compiler import PluginError, lowered_amount
from xce.core.scheduler.scheduler import Scheduler
from xce.model.errors import XceError
from xce.model.job import Allocation, Job
from xce.model.prediction import MemoryAdvice
from xce.model.spec import Request
from xce.resreq.tree import Scope


class Asked(NamedTuple):
    """A request's `rusage[mem]`, once it is merged with its queue's and its profile's."""

    amount: int
    scope: Scope
    min_tasks: int

    @property
    def least(self) -> int:
        """The bytes that its smallest run reserves."""
        return self.amount * (self.min_tasks if self.scope == "task" else 1)

    def total(self, allocation: Allocation) -> int:
        return self.amount * {"task": allocation.tasks, "host": len(allocation.buckets), "job": 1}[self.scope]


def asked_memory(scheduler: Scheduler, request: Request) -> Asked | None:
    """Return the request's memory, if that is one constant amount."""
    try:
        terms = scheduler.scheduler_state.compiler.compile(replace(request, mem_reservation=None)).terms
    except (XceError, PluginError):
        return None
    for usage, scope in terms[0].host_usage if len(terms) == 1 else ():
        if usage.resource == "mem" and usage.phases[0].duration is None:
            return Asked(usage.amount, scope, terms[0].ask.min_tasks)
    return None


def closest_peaks(scheduler: Scheduler, job: Job) -> memory.Peaks | None:
    found = memory.closest([(level, group.peaks) for level, group in scheduler.predictor.similar(job)])
    return found[1] if found else None


def may_lower(scheduler: Scheduler, job: Job) -> bool:
    """Whether a job's next run may get a smaller reservation.

    A job that outgrows it can be suspended or requeued, so this rules out the jobs that either could end.
    """
    spec = job.spec
    return scheduler.config.right_size_of(spec.request.queue) == "apply" and not (
        spec.keep_mem
        or job.attempt
        or spec.sweep
        or spec.program.interactive
        or spec.rerunnable is False
        or spec.deadline is not None
        or spec.request.advance_reservation
    )


def advise(scheduler: Scheduler, job: Job) -> MemoryAdvice | None:
    """Return a smaller request for a job like this one, if its similar jobs justify one."""
    request = job.spec.request
    if job.spec.keep_mem or scheduler.config.right_size_of(request.queue) == "off":
        return None
    peaks = closest_peaks(scheduler, job)
    if peaks is None or (asked := asked_memory(scheduler, request)) is None:
        return None
    better = replace(peaks, largest=max(peaks.largest, job.usage.peak_mem if job.usage else 0)).reservation(asked.least)
    amount = lowered_amount(asked.amount, asked.scope, asked.min_tasks, better)
    if amount >= asked.amount:
        return None
    is_applied = bool(job.run.asked_mem) if job.run else not job.outcome and may_lower(scheduler, job)
    suffix = "" if asked.scope == scheduler.config.default_scope("mem") else f"/{asked.scope}"
    return MemoryAdvice(asked.least, better, amount, suffix, peaks.largest, peaks.remembered, is_applied)
