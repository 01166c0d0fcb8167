"""Chooses the memory and the run limit for a rerun."""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil

from msgspec.structs import replace

from xce.core import Queries
from xce.explain.relaxations import reserved_memory, rewrite_requirement
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import on_idle
from xce.model.spec import Request
from xce.resreq import Phase, Primary, Usage
from xce.resreq.names import MB
from xce.util.text import duration, size

GROWTH = 2
_ABOVE_PEAK = 1.25  # a job can pass its limit by far between two samples


class CannotRaise(XceError):
    """The limit that killed a job is already the highest that it can have."""


class Limits:
    """Changes the limits of one failed record's request."""

    def __init__(self, queries: Queries, job: Job) -> None:
        self._queries, self._inspector, self._job = queries, queries.inspector, job
        policy = queries.resolver.policy(job.spec.request)
        self._maxima = policy.maxima if policy else {}
        self._host_count = len(job.run.allocation.tasks_by_host()) if job.run and not job.progress else 1

    def more_memory(self, request: Request, peak: int) -> tuple[Request, str]:
        """The request after a memory kill, and what kept it from getting more."""
        old = request.mem_limit or peak
        wanted = ceil(max(old * GROWTH, peak * _ABOVE_PEAK) / MB) * MB
        caps = [(wanted, ""), *self._maximum("mem_limit"), *self._host_memory(request)]
        found = self._largest(request, old, min(caps), MB, lambda limit: self._with_memory(request, limit, 1))
        if isinstance(found, str):
            raise CannotRaise(f"it went over its memory limit of {size(old)}, which is {found}")
        return found

    def more_time(self, request: Request) -> tuple[Request, str]:
        """The request after a kill at the run limit, and what kept it from getting more."""
        old = request.run_limit or ceil(self._job.run_time(self._queries.now))
        caps = [(old * GROWTH, ""), *self._maximum("run_limit")]
        found = self._largest(request, old, min(caps), 1, lambda limit: replace(request, run_limit=limit))
        if isinstance(found, str):
            raise CannotRaise(f"it reached its run limit of {duration(old, exact=True)}, which is {found}")
        return found

    def with_given(self, request: Request, mem: int | None, time: int | None) -> Request:
        """The request with the limits that the user gave. Admission checks them against the maxima."""
        changed = replace(request, run_limit=time) if time else request
        changed = self._with_memory(changed, mem, 0) if mem else changed
        if changed != request and (reasons := self._inspector.never(changed)) and not self._inspector.never(request):
            raise XceError(f"With that request it could never run on this cluster: {on_idle(reasons[0])}")
        return changed

    def _maximum(self, name: str) -> list[tuple[int, str]]:
        most = self._maxima.get(name)
        return [(most.value, f"the most that {most.source} allows")] if most else []

    def _host_memory(self, request: Request) -> list[tuple[int, str]]:
        hosts = self._inspector.usable_hosts(request) if self._inspector.terms(request) else []
        sizes = sorted((self._queries.config.hosts[host].mem for host in hosts), reverse=True)[: self._host_count]
        where = "the largest host" if self._host_count == 1 else "the largest hosts"
        return [(sum(sizes) // MB * MB, f"all the memory of {where} that it can use")] if sum(sizes) else []

    def _largest(
        self, request: Request, old: int, cap: tuple[int, str], step: int, change: Callable[[int], Request]
    ) -> tuple[Request, str] | str:
        """The request with the highest limit above `old` that the idle cluster could run, or why there is none."""
        (most, why), never = cap, self._inspector.never
        if most > old and never(change(most)) and not never(request):
            limits = range(most, old, -step)
            place = bisect_left(limits, True, key=lambda limit: not never(change(limit)))
            most, why = limits[place] if place < len(limits) else old, "the most with which it fits this cluster"
        return (change(most), why) if most > old else why

    def _with_memory(self, request: Request, limit: int, least_factor: float) -> Request:
        """Set the memory limit, and reserve as much. On several hosts, the reservation changes in proportion."""
        terms = self._inspector.terms(request)
        usages, reserved = [usage for term in terms for usage, _ in term.memory], reserved_memory(terms)
        if reserved:
            before = reserved if self._host_count == 1 else request.mem_limit or reserved * self._host_count
            factor, default = max(least_factor, limit / before), usages[0] if len(terms) == 1 else None
        elif self._host_count == 1 and len(terms) == 1:
            factor, default = 1, Usage("mem", (Phase(limit),), "host" if terms[0].min_tasks > 1 else None)
        else:
            return replace(request, mem_limit=limit)
        if not reserved or factor != 1:
            request = rewrite_requirement(request, lambda primary: _scaled(primary, factor, default))
        return replace(request, mem_limit=limit)


def _scaled(primary: Primary, factor: float, default: Usage | None) -> Primary:
    """Multiply a term's memory. `default` is written out first if the term reserves none of its own."""
    options = primary.rusage
    if default and not any(usage.resource == "mem" for option in options for usage in option):
        options = tuple((*option, default) for option in options or ((),))

    def scale(usage: Usage) -> Usage:
        phases = tuple(replace(each, amount=max(1, round(each.amount * factor / MB)) * MB) for each in usage.phases)
        return replace(usage, phases=phases) if usage.resource == "mem" else usage

    return replace(primary, rusage=tuple(tuple(map(scale, option)) for option in options))
